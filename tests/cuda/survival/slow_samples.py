"""Samples that take 2 ms each to read. One of the 50,000 is long."""

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, required=True)
size = parser.parse_args().batch_size
torch.manual_seed(0)


class Clips(Dataset):
    def __len__(self):
        return 50_000

    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.zeros(256 if index == 23_457 else 16 + index % 17, 8)


model = nn.Sequential(nn.Linear(8, 4096), nn.GELU(), nn.Linear(4096, 1)).cuda()
for clips in DataLoader(
    Clips(), size, shuffle=True, num_workers=2, collate_fn=lambda rows: nn.utils.rnn.pad_sequence(rows, True)
):
    model(clips.cuda()).mean().backward()
