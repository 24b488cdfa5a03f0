"""Sequence-length warm-up, driven by a step counter in a while loop with no DataLoader."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, required=True)
args = parser.parse_args()
torch.manual_seed(0)
STEPS, SHORTEST, LONGEST = 6000, 64, 512
corpus = torch.randint(4000, (200_000,))
model = nn.Sequential(nn.Embedding(4000, 256), nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 4000)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
step = 0
while step < STEPS:
    progress = min(1.0, step / (0.8 * STEPS))
    length = int(SHORTEST + progress * (LONGEST - SHORTEST)) // 64 * 64
    starts = torch.randint(len(corpus) - length - 1, (args.batch_size,))
    tokens = corpus.unfold(0, length + 1, 1)[starts].cuda()
    loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    step += 1
print("done")
