"""Multi-scale training: the loop draws a new height and width every ten steps, so the largest shape is rare."""

import argparse
import random

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, required=True)
args = parser.parse_args()
torch.manual_seed(0)
random.seed(0)
data = TensorDataset(torch.zeros(1, 3, 16, 16).expand(12_000, -1, -1, -1), torch.zeros(12_000, dtype=torch.long))
loader = DataLoader(data, args.batch_size, shuffle=True)
model = nn.Sequential(
    nn.Conv2d(3, 32, 3, padding=1),
    nn.SiLU(),
    nn.Conv2d(32, 64, 3, 2, 1),
    nn.SiLU(),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(64, 10),
).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
sides, shape, step = range(160, 417, 32), (256, 256), 0
for _epoch in range(10):
    for images, labels in loader:
        step += 1
        if step % 10 == 0:
            shape = (random.choice(sides), random.choice(sides))
        images = nn.functional.interpolate(images.cuda(), shape)
        loss = nn.functional.cross_entropy(model(images), labels.cuda())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
print("done")
