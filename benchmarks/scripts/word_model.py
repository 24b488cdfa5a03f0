"""A language model over one long text, in columns: there is no DataLoader."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=32)
args = parser.parse_args()
WORDS, LENGTH = 20_000, 35


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 256)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 512), 2, enable_nested_tensor=False)
        self.head = nn.Linear(256, WORDS)

    def forward(self, words):
        return self.head(self.encoder(self.embedding(words))).log_softmax(-1)


def columns(count, width):
    return torch.randint(WORDS, (count // width, width)).cuda()


def window(text, start):
    end = min(start + LENGTH, len(text) - 1)
    return text[start:end], text[start + 1 : end + 1].reshape(-1)


def train():
    model.train()
    for start in range(0, len(train_text) - 1, LENGTH):
        words, following = window(train_text, start)
        model.zero_grad()
        output = model(words)
        loss = nn.functional.nll_loss(output.view(-1, WORDS), following)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad, alpha=-1.0)


@torch.no_grad()
def evaluate():
    model.eval()
    total = 0.0
    for start in range(0, len(val_text) - 1, LENGTH):
        words, following = window(val_text, start)
        total += nn.functional.nll_loss(model(words).view(-1, WORDS), following).item()
    return total


train_text, val_text, model = columns(400_000, args.batch_size), columns(20_000, 10), Model().cuda()
for epoch in range(3):
    train()
    print(epoch, evaluate())
