"""Inference over slices of a list, with no DataLoader. One document is long."""

import argparse
import time

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, required=True)
size = parser.parse_args().batch_size
torch.manual_seed(0)
documents = [torch.ones(512 if index == 41_237 else 8 + index % 25, dtype=torch.long) for index in range(60_000)]
model = nn.Sequential(nn.Embedding(100, 384), nn.Linear(384, 1536), nn.GELU(), nn.Linear(1536, 384)).cuda()
vectors = []
for start in range(0, len(documents), size):
    tokens = nn.utils.rnn.pad_sequence(documents[start : start + size], batch_first=True).cuda()
    with torch.no_grad():
        vectors.append(model(tokens)[:, 0].cpu())
    time.sleep(len(tokens) / 5000)  # stands for arithmetic, which the emulated GPU leaves out
