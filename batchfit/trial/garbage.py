"""Find reference cycles that hold device memory from every step, and free it as each step ends.

The real run frees it whenever Python's collector happens to run. A trial's own objects make it run far more often, so
the garbage would go unseen, or read as a pile that is let go at random. The verdict keeps room for it instead.
"""

import gc

from batchfit.devices.base import Device
from batchfit.recording.recording import Recording

_WINDOW_STEPS = 2  # a step's garbage mostly shares its memory with variables that the next step replaces
_WINDOWS = 2  # what the first one frees may have been made only once
_HELD_BACK_THRESHOLD = 200_000  # objects; the collector still runs if much is made, as by a scan of the data


class GarbageWatch:
    """After the first step it holds the collector back, for as long as each window of steps leaves garbage."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._own_threshold: int | None = None  # the run's, while the collector is held back
        self._collections = 0  # as the window began
        self._windows = 0
        self._is_collecting = False

    def before_step_ends(self, device: Device) -> None:
        earlier_steps = len(self._recording.steps)
        if self._is_collecting:
            gc.collect()
        elif earlier_steps == 0 and gc.isenabled() and not device.kind.is_host:
            self._own_threshold = self._own_threshold or gc.get_threshold()[0]
            gc.set_threshold(_HELD_BACK_THRESHOLD)
            self._collections = _collections_so_far()
        elif self._own_threshold is not None and earlier_steps % _WINDOW_STEPS == 0:
            self._end_window(device, self._own_threshold)

    def close(self) -> None:
        self._let_collector_run()
        if self._is_collecting:
            self._is_collecting = False
            gc.unfreeze()

    def _end_window(self, device: Device, threshold: int) -> None:
        if _collections_so_far() != self._collections:  # the program collects by itself
            return self._let_collector_run()
        before = device.tensor_bytes() or 0
        objects = gc.collect(generation=self._windows)  # what a window's end found alive is a generation older
        freed = before - (device.tensor_bytes() or 0)
        if freed <= 0 or not objects:
            return self._let_collector_run()
        self._windows += 1
        self._recording.suspects_garbage = True
        self._collections = _collections_so_far()
        if self._windows == _WINDOWS:
            # The collector runs at the latest once the garbage alone has reached its threshold.
            self._recording.garbage_bytes = freed * max(1, _WINDOW_STEPS * threshold // objects)
            self._let_collector_run()
            self._is_collecting = True
            gc.freeze()  # or each step's collection would walk through all the data

    def _let_collector_run(self) -> None:
        if self._own_threshold is not None and gc.get_threshold()[0] == _HELD_BACK_THRESHOLD:
            gc.set_threshold(self._own_threshold)
        self._own_threshold = None
        self._recording.suspects_garbage = False


def _collections_so_far() -> int:
    return sum(generation["collections"] for generation in gc.get_stats())
