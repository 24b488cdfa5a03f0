"""A loop over steps, with a longer context after a warm-up, and an evaluation every 1,500 steps."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--steps", type=int, default=3001)
args = parser.parse_args()
text = torch.randint(5000, (100_000,))
layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
model = nn.Sequential(nn.Embedding(5000, 256), layer, nn.Linear(256, 5000)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)


def loss_on(context):
    tokens = text[torch.randint(len(text) - context, (args.batch_size, 1)) + torch.arange(context)].cuda()
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())


for step in range(args.steps):
    loss = loss_on(64 if step < 2200 else 128)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step and step % 1500 == 0:
        with torch.no_grad():
            print(sum(loss_on(256).item() for _ in range(5)))
