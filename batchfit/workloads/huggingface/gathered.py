"""The predictions that a Trainer's evaluation gathers, brought to their real length without running every batch."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping

import torch
from transformers.trainer_pt_utils import EvalLoopContainer

from batchfit.data import batches
from batchfit.trial.wrapping import wrapped


class Gathered:
    """The containers of one evaluation loop: of its losses, logits, labels and inputs."""

    def __init__(self) -> None:
        self._containers: dict[int, EvalLoopContainer] = {}
        self.added_bytes = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[Gathered]:
        try:
            with wrapped(EvalLoopContainer, "add", self._on_add):
                yield self
        finally:
            self._containers.clear()

    def grow(self, more: float) -> None:
        """They hold one batch. Make that as long as if that many more had come before it."""

        def longer(tensor: torch.Tensor) -> torch.Tensor:
            return tensor[:1].expand(math.ceil(len(tensor) * (1 + more)), *tensor.shape[1:]).clone()

        for container in self._containers.values():
            if container.do_nested_concat:
                container.tensors = _mapped(longer, container.tensors)
            elif container.tensors:
                container.tensors += [_mapped(torch.clone, container.tensors[0]) for _ in range(math.ceil(more))]

    def keep(self, share: float) -> None:
        """The last of them, so that a trial neither copies nor scores what ``grow`` made up."""

        def last(rows: torch.Tensor) -> torch.Tensor:
            return rows[-math.ceil(len(rows) * share) :]

        for container in self._containers.values():
            held = container.tensors
            container.tensors = _mapped(last, held) if container.do_nested_concat else held and last(held)

    def _on_add(self, container: EvalLoopContainer, tensors: object = None) -> None:
        self._containers[id(container)] = container
        self.added_bytes += batches.bytes_of(batches.tensors(tensors))


def _mapped(function: Callable[[torch.Tensor], torch.Tensor], value: object) -> object:
    if isinstance(value, torch.Tensor):
        return function(value) if value.dim() and len(value) else value
    if isinstance(value, (list, tuple, Mapping)):
        return batches.map_children(lambda item: _mapped(function, item), value)
    return value
