"""Cap a run's memory, keep it from skipping work, and decide when it has run long enough."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from batchfit._compat import dynamo
from batchfit._compat.tensors import stored_values
from batchfit.core.recording import STEPS_THAT_PROVE_A_TREND, Recording
from batchfit.core.requests import TrialRequest
from batchfit.devices.base import Device
from batchfit.report import messages
from batchfit.trial.model_sizes import held_parameters
from batchfit.trial.wrapping import wrapped

MOST_EXTRA_STEPS = 10


class Control:
    def __init__(self, device: Device, request: TrialRequest, any_rank: Callable[[bool], bool]) -> None:
        self._device, self._request, self._any_rank = device, request, any_rank
        self.budget_bytes: int | None = None
        self.cap_bytes: int | None = None

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        with dynamo.failing_at_recompile_limit(), torch.enable_grad(), no_skipped_steps(), _endless_schedules():
            self.cap(before_model=True)
            yield

    def cap(self, before_model: bool = False) -> None:
        self.budget_bytes = self._device.budget_bytes()
        if self.budget_bytes is not None:
            self.cap_bytes = int(self.budget_bytes * (1 - self._request.margin))
            if before_model and (self._device.baseline_bytes or 0) > self.cap_bytes:
                # Under a limit that is already passed, even the interpreter cannot be relied on.
                raise torch.OutOfMemoryError(messages.BASELINE_OVER_CAP)
            # The CPU's cap is a thread that reads the memory all the time. The caller's watch is enough for a timing.
            if not (self._request.is_timing and self._device.spec.kind == "cpu"):
                self._device.cap(self.cap_bytes)

    def follow_budget(self) -> None:
        """Lowers the cap as memory is taken outside the allocator. A trial's budget is the least that it has seen."""
        budget = self._device.budget_bytes() if self._device.budget_changes else None
        if budget is not None and self.budget_bytes is not None and budget < self.budget_bytes:
            self.budget_bytes, self.cap_bytes = budget, int(budget * (1 - self._request.margin))
            self._device.cap(self.cap_bytes)

    def scale_waste(self, recording: Recording) -> None:
        """After the first step of a probe that a size will be predicted from."""
        level, peak = self._device.reserved_bytes(), recording.peak_bytes
        if self._request.forecast_up_to and not self._request.validation and level and peak and self.cap_bytes:
            self._device.waste_in_proportion((peak - level) / max(1, self.cap_bytes - level))

    def wants_step(self, recording: Recording, planned: int, is_traced: bool) -> bool:
        """True for the planned steps, and then for as long as the last one leaves a doubt on any rank."""
        done = len(recording.steps)
        doubt = recording.is_compiling() or (self._request.validation and self._is_unsettled(recording, is_traced))
        return self._any_rank(done < planned or (doubt and done < planned + MOST_EXTRA_STEPS))

    def wants_short_batch(self, has_compiled_for_full_ones: bool) -> bool:
        return self._request.validation and self._any_rank(has_compiled_for_full_ones)

    def _is_unsettled(self, recording: Recording, is_traced: bool) -> bool:
        # Replays judge the retries with no further steps.
        trends = (recording.growing_steps(), 0 if is_traced else recording.retrying_steps())
        if any(0 < steps < STEPS_THAT_PROVE_A_TREND for steps in trends):
            return True
        return not recording.growth_bytes() and recording.peak_rose_by(0.005 * (self.budget_bytes or 0))


@contextlib.contextmanager
def no_skipped_steps() -> Iterator[None]:
    scaler = torch.amp.GradScaler
    with wrapped(scaler, "unscale_", _zero_overflow), wrapped(scaler, "step", _zero_overflow):
        yield


@contextlib.contextmanager
def _endless_schedules() -> Iterator[None]:
    """At a large size the real run may have fewer steps than a trial. A schedule that is over stays where it ended."""
    step, thread = LRScheduler.step, threading.get_ident()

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
