"""Two ranks under torchrun. Only the first one validates."""

import argparse
import os

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=32)
args = parser.parse_args()
torch.distributed.init_process_group("gloo")
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
net = nn.Sequential(nn.Linear(32, 512), *[nn.Sequential(nn.Linear(512, 512), nn.GELU()) for _ in range(4)]).cuda()
model = nn.parallel.DistributedDataParallel(net, [rank])
optimizer = torch.optim.AdamW(model.parameters())
data = TensorDataset(torch.zeros(1, 128, 32).expand(12_000, -1, -1))
loader = DataLoader(data, args.batch_size, sampler=(sampler := DistributedSampler(data)))
for epoch in range(3):
    sampler.set_epoch(epoch)
    for (x,) in loader:
        optimizer.zero_grad()
        model(x.cuda()).square().mean().backward()
        optimizer.step()
    if rank == 0:
        with torch.no_grad():
            for (x,) in DataLoader(TensorDataset(data.tensors[0][:3000]), args.batch_size):
                net(x.cuda().repeat(1, 6, 1)).mean().item()
    torch.distributed.barrier()
torch.distributed.destroy_process_group()
