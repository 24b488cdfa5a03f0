"""The benchmark's own models."""

import torch
from torch import nn


def mlp(inputs, width, depth, classes=10):
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.GELU())]
    return nn.Sequential(nn.Linear(inputs, width), *hidden, nn.Linear(width, classes))


def token_mlp(inputs, width, depth):
    """An MLP at every position, then pooled: large activations from few weights."""
    return nn.Sequential(mlp(inputs, width, depth), MeanOverPositions())


def convolutional(width, depth):
    layers = [nn.Conv2d(3, width, 3, padding=1)]
    for index in range(depth):
        stride = 2 if index % 3 == 2 else 1
        layers += [nn.Conv2d(width, width * stride, 3, stride, 1), nn.BatchNorm2d(width * stride), nn.ReLU()]
        width *= stride
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


class MeanOverPositions(nn.Module):
    def forward(self, values):
        return values.mean(1)


class Tagger(nn.Module):
    def __init__(self, width, depth, vocabulary, dropout=0.1):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens):
        return self.head(self.encoder(self.embedding(tokens)))


class Translator(nn.Module):
    def __init__(self, width, depth, vocabulary):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.transformer = nn.Transformer(width, 4, depth, depth, 4 * width, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, source, target):
        return self.head(self.transformer(self.embedding(source), self.embedding(target)))


class Recurrent(nn.Module):
    def __init__(self, width, depth, vocabulary):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, depth, batch_first=True, dropout=0.2)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0])


class Recommender(nn.Module):
    """DLRM-like: large dense embedding tables, pairwise interactions and an MLP."""

    def __init__(self, tables, rows, width, hidden):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for _ in range(tables))
        self.top = mlp(tables * tables, hidden, 4, classes=2)

    def forward(self, ids):
        vectors = torch.stack([table(ids[:, index]) for index, table in enumerate(self.tables)], dim=1)
        return self.top((vectors @ vectors.transpose(1, 2)).flatten(1))


class TinyAttention(nn.Module):
    """So small that fused attention's limit of 65,535 on the batch comes before memory does."""

    def __init__(self):
        super().__init__()
        self.project, self.head = nn.Linear(1, 8), nn.Linear(8, 2)

    def forward(self, values):
        heads = self.project(values[:, None, :, None])
        attended = nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1 * self.training)
        return self.head(attended.mean((1, 2)))
