"""Steps that take half a second each, in a while loop, and then an evaluation on longer inputs."""

import argparse
import time

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, required=True)
size = parser.parse_args().batch_size
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 4096), nn.GELU(), nn.Linear(4096, 1)).cuda()
step = 0
while step < 200:
    model(torch.zeros(size, 64, 8, device="cuda")).mean().backward()
    time.sleep(0.5)  # stands for arithmetic, which the emulated GPU leaves out
    step += 1
with torch.no_grad():
    model(torch.zeros(size, 512, 8, device="cuda"))
