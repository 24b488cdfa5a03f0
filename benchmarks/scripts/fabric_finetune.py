"""Fabric: the body is unfrozen in the third epoch, and a weight average is made in the fifth."""

import argparse

import torch
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=32)
args = parser.parse_args()
fabric = Fabric(devices=1)
body = nn.Sequential(*[layer for _ in range(8) for layer in (nn.Linear(1536, 1536), nn.GELU())]).requires_grad_(False)
net = nn.Sequential(body, nn.Flatten(), nn.Linear(1536 * 16, 10))
model, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters()))
data = TensorDataset(torch.zeros(1, 16, 1536).expand(12_000, -1, -1), torch.randint(10, (12_000,)))
loader, average = fabric.setup_dataloaders(DataLoader(data, args.batch_size, shuffle=True)), None
for epoch in range(6):
    if epoch == 2:
        body.requires_grad_(True)
    if epoch == 4:
        average = torch.optim.swa_utils.AveragedModel(net)
    for x, y in loader:
        optimizer.zero_grad()
        fabric.backward(nn.functional.cross_entropy(model(x), y))
        optimizer.step()
    if average:
        average.update_parameters(net)
