"""An Accelerate loop over padded text with a few long samples, with accumulation."""

import argparse
import random

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=32)
args = parser.parse_args()
chance = random.Random(0)
texts = [torch.ones(400 if n % 1500 == 1499 else chance.randint(10, 120), dtype=torch.long) for n in range(6000)]


def pad(samples):
    return nn.utils.rnn.pad_sequence(samples, batch_first=True)


layer = nn.TransformerEncoderLayer(384, 6, 1536, batch_first=True)
model = nn.Sequential(nn.Embedding(8000, 384), nn.TransformerEncoder(layer, 4), nn.Linear(384, 2000))
accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision="bf16")
model, optimizer, train, val = accelerator.prepare(
    model,
    torch.optim.AdamW(model.parameters()),
    DataLoader(texts[:5000], args.batch_size, shuffle=True, collate_fn=pad),
    DataLoader(texts[5000:], args.batch_size, collate_fn=pad),
)
for _ in range(3):
    model.train()
    for tokens in train:
        with accelerator.accumulate(model):
            logits = model(tokens)
            accelerator.backward(nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()))
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
    for tokens in val:
        with torch.no_grad():
            logits = model(tokens)
        accelerator.gather_for_metrics(logits[:, 0].argmax(-1))
