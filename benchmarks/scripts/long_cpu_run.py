"""A run of over ten minutes on the CPU, with variable lengths and validation."""

import argparse
import random

import torch
from torch import nn
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=32)
args = parser.parse_args()
chance = random.Random(0)
texts = [torch.randint(4000, (chance.randint(16, 96),)) for _ in range(11_000)]


def pad(samples):
    return nn.utils.rnn.pad_sequence(samples, batch_first=True)


def loss_on(tokens):
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())


layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
model = nn.Sequential(nn.Embedding(4000, 128), nn.TransformerEncoder(layer, 2), nn.Linear(128, 4000))
optimizer = torch.optim.AdamW(model.parameters())
for epoch in range(5):
    model.train()
    for tokens in DataLoader(texts[:10_000], args.batch_size, shuffle=True, collate_fn=pad):
        loss = loss_on(tokens)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        print(
            epoch, sum(loss_on(tokens).item() for tokens in DataLoader(texts[10_000:], args.batch_size, collate_fn=pad))
        )
    torch.save(model.state_dict(), "model.pt")
