"""Keep a trial from leaving out work that the real run does."""

import contextlib
import functools
import threading
from collections.abc import Iterator

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from batchfit._compat.tensors import stored_values
from batchfit.trial.model_sizes import held_parameters
from batchfit.trial.wrapping import wrapped


@contextlib.contextmanager
def no_skipped_steps() -> Iterator[None]:
    scaler = torch.amp.GradScaler
    with wrapped(scaler, "unscale_", _zero_overflow), wrapped(scaler, "step", _zero_overflow):
        yield


@contextlib.contextmanager
def endless_schedules() -> Iterator[None]:
    """At a large size the real run may have fewer steps than a trial. A schedule that is over stays where it ended."""
    step = LRScheduler.step
    thread = threading.get_ident()

    @functools.wraps(step)
    def step_unless_over(scheduler: LRScheduler, *arguments: int | None, **named: int | None) -> None:
        try:
            step(scheduler, *arguments, **named)
        except (ValueError, IndexError, ZeroDivisionError):
            if scheduler.last_epoch < 1 or threading.get_ident() != thread:
                raise

    LRScheduler.step = step_unless_over  # type: ignore[assignment]
    try:
        yield
    finally:
        LRScheduler.step = step


def _zero_overflow(scaler: torch.amp.GradScaler, optimizer: Optimizer | None = None, *_: object) -> None:
    """The scaler skips a step that overflows, and a skipped step allocates no state."""
    for parameter in held_parameters([optimizer]) if optimizer and scaler.is_enabled() else ():
        if parameter.grad is not None:
            stored_values(parameter.grad).nan_to_num_(0.0, 0.0, 0.0)
