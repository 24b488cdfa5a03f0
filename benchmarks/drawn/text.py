"""Put a script's text together from pieces that refer to each other as ``$name``."""

import re
import textwrap

_IMPORTS = [
    {"argparse.": "import argparse", "os.path": "import os", "random.": "import random", "time.sleep": "import time"},
    {
        "lightning.": "import lightning",
        "torch.": "import torch",
        "F.": "import torch.nn.functional as F",
        "Accelerator": "from accelerate import Accelerator",
        "nn.": "from torch import nn",
        "pad_sequence": "from torch.nn.utils.rnn import pad_sequence",
    },
]
_FROM_DATA = ("BatchSampler", "DataLoader", "IterableDataset", "TensorDataset", "WeightedRandomSampler")


def fill(text, pieces):
    """A ``$name`` alone on its line stands for a block, which takes that line's indentation and may be empty."""
    lines = []
    for line in textwrap.dedent(str(text)).strip().splitlines():
        if block := re.fullmatch(r"( *)\$(\w+)", line):
            lines += textwrap.indent(fill(pieces[block[2]], pieces), block[1]).splitlines()
        else:
            lines.append(re.sub(r"\$(\w+)", lambda name: fill(pieces[name[1]], pieces), line))
    return "\n".join(lines)


def with_imports(body):
    standard, libraries = ([line for use, line in group.items() if use in body] for group in _IMPORTS)
    if names := [name for name in _FROM_DATA if name in body]:
        libraries.append(f"from torch.utils.data import {', '.join(names)}")
    if "TrainingArguments" in body:
        libraries.append("from transformers import Trainer, TrainingArguments")
    return "\n\n".join(["\n".join(standard), "\n".join(libraries), body])


def tidy(text):
    """Empty blocks leave blank lines behind, and definitions need theirs."""
    text = re.sub(r"\n{3,}", "\n\n", text)
    text = re.sub(r"(?m)^( .*\n)\n(?=\S)", r"\1\n\n", text)
    return re.sub(r"(?<!no_grad\(\))\n+(?=def |class |@)", "\n\n\n", text) + "\n"
