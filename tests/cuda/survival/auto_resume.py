"""A requeued job: each start trains two epochs, and resumes from a checkpoint that it loads onto the GPU and keeps."""

import argparse
import os

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, required=True)
args = parser.parse_args()
torch.manual_seed(0)
loader = DataLoader(TensorDataset(torch.zeros(1, 128, 64).expand(4000, -1, -1)), args.batch_size, shuffle=True)
model = nn.Sequential(
    nn.Linear(64, 4096),
    nn.GELU(),
    nn.Linear(4096, 4096),
    nn.GELU(),
    nn.Linear(4096, 4096),
    nn.GELU(),
    nn.Linear(4096, 4096),
    nn.Linear(4096, 1),
).cuda()
average = torch.optim.swa_utils.AveragedModel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
first = 0
if os.path.exists("last.pt"):
    saved = torch.load("last.pt", map_location="cuda")
    model.load_state_dict(saved["model"])
    average.load_state_dict(saved["average"])
    first = saved["epoch"] + 1
for epoch in range(first, first + 2):  # noqa: B007
    for (inputs,) in loader:
        loss = model(inputs.cuda()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    average.update_parameters(model)
torch.save({"model": model.state_dict(), "average": average.state_dict(), "epoch": epoch}, "last.pt")
print("done")
