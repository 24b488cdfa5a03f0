"""Replay a trial's allocations through the real allocator, with no arithmetic.

Rounding and fragmentation are the allocator's own doing, so a replay at another size shows what that size would
reserve, and replays of longer runs show what the real one would meet. Each takes milliseconds.
"""

from __future__ import annotations

import time
from dataclasses import dataclass

from batchfit.devices.base import Device
from batchfit.replay.history import History
from batchfit.replay.recording import Recording
from batchfit.replay.stage import Stage

_MOST_HISTORIES = 24
_CALM_HISTORIES = 3  # enough, if the allocator never ran short in them
_FORECAST_ROOM = 0.99  # validation draws other histories, and should pass them all the same
_NEIGHBOURHOOD = 0.05
_PRECISION = 0.005
_STEP_DOWN = 0.015
_MOST_SECONDS = 20.0

FRAGMENTS = "It ran, but replays of its allocations show that fragmentation would end a longer run."
CONSTANT_RETRIES = "It fits only through allocator retries at every step, which is slow."


@dataclass
class Rehearsal:
    recording: Recording
    device: Device
    training: Stage
    validation: Stage
    cap_bytes: int
    budget_bytes: int

    def __post_init__(self) -> None:
        self._deadline = time.monotonic() + _MOST_SECONDS
        self._room_bytes = self.budget_bytes - self.recording.left_out_bytes
        varies = self.training.shapes_vary or self.validation.shapes_vary
        accumulates = len(self.recording.later("worst")[0].parts) > 1
        self._seeds = list(range(_MOST_HISTORIES if varies else 4 if accumulates else 2))

    def objection(self, size: int, room_share: float = 1.0) -> str | None:
        """What a longer run at this size would suffer. It gets the whole budget: this is what the margin is for."""
        if not self._lasts(size, int(room_share * self._room_bytes)):
            return FRAGMENTS
        if (settling := self._retries(size, 3)) and self._retries(size, 7) >= settling + 4:
            return CONSTANT_RETRIES
        return None

    def _retries(self, size: int, steps: int) -> int:
        before = self.device.retry_count()
        self.device.replay(self.recording.steady_run(size, steps), self._room_bytes)
        return self.device.retry_count() - before

    def _lasts(self, size: int, room_bytes: int) -> bool:
        retries = self.device.retry_count()
        for done, seed in enumerate(self._seeds):
            is_calm = done >= _CALM_HISTORIES and self.device.retry_count() == retries
            if is_calm or (done and self._is_late()):
                break
            history = History(self.recording, self.training, self.validation, self._size_in(seed, size), seed)
            if not self.device.replay(history.events(), room_bytes):
                self._seeds.insert(0, self._seeds.pop(done))  # it is the likeliest to end the next size too
                return False
        return True

    def _size_in(self, seed: int, size: int) -> int:
        """The worst batch joins every field's longest sample, and real ones pack a little differently.

        So a size that lasts only through a lucky packing is not trusted: a third of the histories run just below it.
        """
        if seed % 3 < 2 or max(len(self.training.fields), len(self.validation.fields)) < 2:
            return size
        return round(size * (1 - _NEIGHBOURHOOD * (seed + 1) / _MOST_HISTORIES))

    def _is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def forecast(self, most: int) -> int | None:
        """The largest size up to ``most`` that should pass validation; None if the replays cannot tell."""
        low, high = 0, min(most, self.recording.tensor_limit(self.cap_bytes)) + 1
        size = high - 1
        while high - low > max(1, _PRECISION * low) and not self._is_late():
            low, high = (size, high) if self._fits_margin(size) else (low, size)
            size = min(high - 1, max((low + high) // 2, int(high * 0.9)))
        for size in range(low, low // 3, -max(1, int(low * _STEP_DOWN))):
            if self._is_late() or (self._fits_margin(size) and not self.objection(size, _FORECAST_ROOM)):
                return size
        return None

    def _fits_margin(self, size: int) -> bool:
        return self.device.replay(self.recording.at_size(size), self.cap_bytes)
