"""Run a plan in a plain loop, and recover when memory runs out all the same."""

import contextlib
import gc
import itertools
import logging
import math
from collections.abc import Callable
from typing import Any, SupportsFloat

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from batchfit._compat.training import BatchNorm, NormWithStatistics
from batchfit.accumulator.ddp import synchronised_after
from batchfit.accumulator.undo import Undo
from batchfit.core.errors import DoesNotFitError, InputError
from batchfit.core.records import Outcome
from batchfit.core.settings import positive_int
from batchfit.data import batches, splitting
from batchfit.devices.kinds import kind_of
from batchfit.trial.failures import classify
from batchfit.workloads.plain import is_sharded

_log = logging.getLogger("batchfit")
_LONGEST_WAIT_BATCHES = 256  # before it tries larger parts again, as memory may have come free

Step = Callable[[Any, Any], torch.Tensor]
Weight = Callable[[Any], SupportsFloat]


class Accumulator:
    """Computes a batch's gradients in parts of at most ``micro_batch_size`` samples.

    Args:
        model: The model, wrapped in DistributedDataParallel if the run is.
        micro_batch_size: The planned size of a part.
        scaler: A ``GradScaler``, to scale each part's loss with.
    """

    def __init__(self, model: nn.Module, micro_batch_size: int, *, scaler: torch.amp.GradScaler | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"model must be an nn.Module, not a {type(model).__name__}.")
        self.model = model
        self.micro_batch_size = positive_int(micro_batch_size, "micro_batch_size")
        self._scaler = scaler
        self._ddp = next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)
        self._norms = [module for module in model.modules() if isinstance(module, NormWithStatistics)]
        # Sharded ranks communicate inside every part, so one of them cannot redo a batch alone.
        self._can_recover = not is_sharded(model)
        self._reduced_size = self.micro_batch_size
        self._batches_to_wait = self._next_wait = 0

    def backward(self, step: Step, batch: object, weight: Weight | None = None) -> torch.Tensor:
        """Add the whole batch's gradients to the model's, and return its loss, detached.

        Args:
            step: ``(model, part) -> loss``, a mean over the part. A batch on the host moves part by part.
            batch: A tensor, or tuples, dicts and dataclasses of them, with the samples along the first axis.
            weight: ``(part) -> number``: what the loss is a mean over, such as tokens. By default, samples.
        """
        if weight is not None and not callable(weight):
            raise InputError(f"weight must be a function (part) -> number, not a {type(weight).__name__}.")
        parameters = list(self.model.parameters())
        device = parameters[0].device if parameters else torch.device("cpu")
        with synchronised_after(self._ddp, device) if self._ddp else contextlib.nullcontext():
            statistics = [
                b for norm in self._norms if norm.training for b in norm.buffers() if not nn.parameter.is_lazy(b)
            ]
            undo = Undo(parameters, statistics)
            try:
                return self._until_it_fits(step, batch, weight, device, undo)
            except BaseException:
                undo.discard_attempt()
                raise
            finally:
                undo.add_back_earlier_gradients()

    def _until_it_fits(
        self, step: Step, batch: object, weight: Weight | None, device: torch.device, undo: Undo
    ) -> torch.Tensor:
        count = splitting.count_samples(batch)
        is_planned = self._batches_to_wait == 0
        size = first_size = min(count, self.micro_batch_size if is_planned else self._reduced_size)
        while True:
            losses = []
            parts = self._parts(batch, count, size, weight)
            for part, _, share in parts:
                if (loss := self._try_part(step, part, share, device)) is None:
                    break
                losses.append(loss)
            else:
                self._note_outcome(is_planned, size if size < first_size else None)
                return torch.stack(losses).sum()

            undo.discard_attempt()
            _free_memory(device)
            shapes = batches.describe_shapes(part)
            if size == 1:
                raise DoesNotFitError(
                    f"Sample {parts[len(losses)][1]} of this batch does not fit on {device} even alone: {shapes}. "
                    "Shorten or drop it, or use gradient checkpointing or lower precision."
                )
            size = math.ceil(size / 2)
            _log.warning("Ran out of memory on a part (%s); redoing the batch in parts of %d.", shapes, size)

    def _parts(self, batch: object, count: int, size: int, weight: Weight | None) -> list[tuple[object, int, float]]:
        """Each part, where it starts, and its share of the loss."""
        edges = [*range(0, count, size), count]
        if size > 2 and count > size and count % size == 1 and any(isinstance(n, BatchNorm) for n in self._norms):
            edges[-2] -= 1  # BatchNorm refuses a lone sample
        spans = list(itertools.pairwise(edges))
        parts = [splitting.take(batch, start, stop, count) for start, stop in spans]
        weights = [float(weight(part)) for part in parts] if weight else []
        if not all(0 <= value < math.inf for value in weights):
            raise InputError(f"weight must return a finite number that is not negative, but returned {weights}.")
        if not any(weights):
            weights = [stop - start for start, stop in spans]
        total = sum(weights)
        # A part with nothing to average over has no loss but NaN.
        return [
            (part, span[0], value / total) for part, span, value in zip(parts, spans, weights, strict=True) if value
        ]

    def _try_part(self, step: Step, part: object, share: float, device: torch.device) -> torch.Tensor | None:
        """None if memory ran out. By the time this returns, the error and the tensors in its frames are gone."""
        try:
            if not kind_of(device).is_host and all(tensor.is_cpu for tensor in batches.tensors(part)):
                part = batches.move(part, device)
            loss = step(self.model, part)
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                found = f"one of shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
                raise InputError(f"step must return the loss as a tensor with one value, not {found}.")
            loss = loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32)) * share
            # The caller's autocast is for the forward pass.
            with torch.autocast(device.type, enabled=False):
                (self._scaler.scale(loss) if self._scaler else loss).backward()
            return loss.detach()
        except Exception as error:
            failure = classify(error, device)
            # cuDNN, for one, hides lack of memory in errors that have other causes too. A lone sample decides.
            is_doubtful = failure.ambiguous and (kind_of(device).is_host or splitting.count_samples(part) == 1)
            if failure.outcome is not Outcome.OUT_OF_MEMORY or is_doubtful or not self._can_recover:
                raise
            return None

    def _note_outcome(self, was_planned: bool, reduced_to: int | None) -> None:
        """One long sample costs one batch. While memory stays short, the planned size is tried ever more seldom."""
        if reduced_to is not None:
            self._reduced_size = reduced_to
            self._batches_to_wait = self._next_wait
            self._next_wait = min(max(1, 2 * self._next_wait), _LONGEST_WAIT_BATCHES)
        elif not was_planned:
            self._batches_to_wait -= 1
        elif self._next_wait:
            self._next_wait = 0
            _log.info("Back at the planned micro-batch size of %d.", self.micro_batch_size)


def _free_memory(device: torch.device) -> None:
    torch.clear_autocast_cache()
    gc.collect()
    if device.type in ("cuda", "xpu", "mps"):
        getattr(torch, device.type).empty_cache()
