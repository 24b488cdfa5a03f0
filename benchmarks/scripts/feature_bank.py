"""Inference with no optimizer: every feature stays on the device, and they are joined at the end."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=32)
args = parser.parse_args()
model = nn.Sequential(nn.Linear(64, 8192), nn.GELU(), nn.Linear(8192, 1024)).cuda().eval()
loader = DataLoader(TensorDataset(torch.zeros(1, 8, 64).expand(150_000, -1, -1)), args.batch_size)
features = []
with torch.inference_mode():
    for (x,) in loader:
        features.append(model(x.cuda()).mean(1))
bank = torch.cat(features)
print(bank.shape)
