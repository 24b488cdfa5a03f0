"""A sequence-to-sequence project for the sweep examples.

batchfit preflight transformer.yaml --factory project.py:build --html report.html
"""

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import batchfit

VOCABULARY = 100
DEFAULTS = {
    "attention_heads": 4,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "embedding_size": 32,
    "hidden_size": 64,
    "dropout": 0.1,
    "label_smoothing": 0.0,
    "learning_rate": 1e-3,
    "samples": 4096,
}


class Translator(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.smoothing, width = config["label_smoothing"], config["embedding_size"]
        self.embedding = nn.Embedding(VOCABULARY, width)
        layers = config["encoder_layers"], config["decoder_layers"]
        self.transformer = nn.Transformer(
            width, config["attention_heads"], *layers, config["hidden_size"], config["dropout"], batch_first=True
        )
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, source, target):
        logits = self.head(self.transformer(self.embedding(source), self.embedding(target)))
        return nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten(), label_smoothing=self.smoothing)


def pad(pairs):
    return [pad_sequence(field, batch_first=True) for field in zip(*pairs, strict=True)]


def build(config):
    """The factory: a configuration in, find_batch_size's arguments out."""
    config = DEFAULTS | dict(config)
    lengths = torch.randint(8, 33, (config["samples"], 2), generator=torch.Generator().manual_seed(0)).tolist()
    pairs = [tuple(torch.ones(length, dtype=torch.long) for length in pair) for pair in lengths]
    return {
        "model": Translator(config),
        "data": DataLoader(pairs, shuffle=True, collate_fn=pad),
        "optimizer": lambda parameters: torch.optim.Adam(parameters, config["learning_rate"]),
    }


def train(config, micro_batch_size=None):
    """One run of the sweep: an epoch at the configuration's batch size, in as many parts as memory needs."""
    made = build(config)
    if micro_batch_size is None:
        micro_batch_size = batchfit.find_batch_size(**made, target_batch_size=config["batch_size"]).batch_size
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = made["model"].to(device)
    optimizer = made["optimizer"](model.parameters())
    accumulator = batchfit.Accumulator(model, micro_batch_size)
    for batch in DataLoader(made["data"].dataset, config["batch_size"], shuffle=True, collate_fn=pad):
        optimizer.zero_grad()
        loss = accumulator.backward(lambda model, part: model(*(field.to(device) for field in part)), batch)
        optimizer.step()
    return loss.item()
