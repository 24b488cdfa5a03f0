"""The state that cuDNN's RNNs keep for dropout, for the life of the process."""

import torch
from torch import nn

from batchfit._compat import cuda


def set_dropout_state_aside(index: int, stream: torch.cuda.Stream) -> None:
    """Moves it to the stream's own segment. It cannot be freed, and where it lies it can pin gigabytes."""
    if not torch.backends.cudnn.enabled or not torch.backends.cudnn.is_available() or torch.version.hip:
        return
    blocks = (block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"])
    live = {block["requested_size"] for block in blocks if block["state"] == "active_allocated"}
    with torch.cuda.device(index), torch.cuda.stream(stream), torch.random.fork_rng([index]), torch.no_grad():
        if cuda.new_dropout_state(index).numel() in live:
            torch.cuda.manual_seed(0)  # a new seed makes the next RNN replace it
            rnn = nn.RNN(1, 1, num_layers=2, dropout=0.5, device="cuda", dtype=torch.float32)
            rnn(torch.zeros(1, 1, 1, device="cuda", dtype=torch.float32))


def reserved_on(index: int, stream: torch.cuda.Stream) -> int:
    segments = torch.cuda.memory_snapshot()
    return sum(one["total_size"] for one in segments if (one["device"], one["stream"]) == (index, stream.cuda_stream))
