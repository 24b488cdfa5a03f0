"""Small programs to size."""

import contextlib
import json
import sys
import textwrap
from pathlib import Path

import batchfit
from tests.support.program_template import forking_programs

HEAD = """
import atexit, gc, json, os, sys
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

atexit.register(gc.freeze)  # Python's last collections take seconds
size = int(sys.argv[1])
model = nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)

def note(*what):
    with open("notes", "a") as file:
        print(json.dumps([size, *what]), file=file)

def train(x):
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()
"""


class Script:
    """A program in the working folder. What it passes to ``note`` outlasts the trial."""

    def __init__(self, body):
        Path("train.py").write_text(HEAD + textwrap.dedent(body))
        self.command = [sys.executable, "train.py", "{batch_size}"]

    def size(self, command=None, **options):
        options = {"max_size": 16, "allow_writes": ["notes"], "progress": False} | options
        with contextlib.nullcontext() if command else forking_programs():
            return batchfit.size_program(command or self.command, **options)

    def notes(self, size=None):
        rows = map(json.loads, Path("notes").read_text().splitlines())
        return [row[1:] if size else row for row in rows if size in (None, row[0])]

    def place(self, text):
        lines = Path("train.py").read_text().splitlines()
        return f"train.py:{next(number for number, line in enumerate(lines, 1) if text in line)}"
