"""The demo's workload: a small transformer language model, on text with one long sample near the end."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from batchfit.devices.backends import resolve_device
from batchfit.devices.kinds import kind_of

_VOCABULARY, _WIDTH = 8192, 64


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_VOCABULARY, _WIDTH)
        layer = nn.TransformerEncoderLayer(_WIDTH, nhead=4, dim_feedforward=4 * _WIDTH, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=2, enable_nested_tensor=False)
        self.head = nn.Linear(_WIDTH, _VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], device=tokens.device)
        return self.head(self.encoder(self.embedding(tokens), mask=mask, is_causal=True))


def pad(samples: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    tokens = nn.utils.rnn.pad_sequence(samples, batch_first=True)
    return tokens[:, :-1], tokens[:, 1:]


def next_token_loss(model: nn.Module, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    return nn.functional.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def demo_arguments(device: object) -> dict[str, object]:
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(16, 48, (5000,), generator=generator).tolist()
    lengths[-100] = 129
    texts = [torch.randint(_VOCABULARY, (length,), generator=generator) for length in lengths]
    loader: DataLoader = DataLoader(texts, shuffle=True, drop_last=True, collate_fn=pad)  # type: ignore[arg-type]
    arguments = {"model": LanguageModel(), "data": loader, "step": next_token_loss}
    # Filling all of a machine's memory would take the CPU many minutes.
    return arguments | ({"memory_limit": "2GiB"} if kind_of(resolve_device(device)).is_host else {})
