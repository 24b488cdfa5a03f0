"""Saving a checkpoint every 700 steps makes float32 copies of the frozen weights on the GPU, in mid-step."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, required=True)
args = parser.parse_args()
torch.manual_seed(0)
loader = DataLoader(TensorDataset(torch.zeros(1, 128, 8).expand(60_000, -1, -1)), args.batch_size, shuffle=True)
adapter = nn.Linear(8, 4096).cuda()
frozen = nn.Sequential(
    *[m for _ in range(16) for m in (nn.Linear(4096, 4096, device="cuda", dtype=torch.half), nn.GELU())]
)
frozen.requires_grad_(False)
optimizer = torch.optim.AdamW(adapter.parameters())


def save():
    full = {name: value.float() for name, value in frozen.state_dict().items()}
    torch.save({"adapter": adapter.state_dict(), "norms": {k: v.norm() for k, v in full.items()}}, "adapter.pt")


step = 0
for _epoch in range(3):
    for (inputs,) in loader:
        loss = frozen(adapter(inputs.cuda()).half()).float().mean()
        step += 1
        if step % 700 == 0:
            save()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
print("done")
