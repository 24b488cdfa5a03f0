"""torchdata's StatefulDataLoader, which has an __iter__ of its own. One text is long."""

import argparse

import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, required=True)
size = parser.parse_args().batch_size
torch.manual_seed(0)
short = torch.zeros(128, dtype=torch.long)
texts = [torch.zeros(512, dtype=torch.long) if index == 7777 else short for index in range(1_000_000)]
loader = StatefulDataLoader(texts, size, shuffle=True, collate_fn=lambda rows: nn.utils.rnn.pad_sequence(rows, True))
model = nn.Sequential(nn.Embedding(100, 512), nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 100)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for tokens in loader:
    optimizer.zero_grad()
    model(tokens.cuda()).sum().backward()
    optimizer.step()
