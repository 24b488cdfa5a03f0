"""Cap a run's memory."""

import contextlib

from batchfit.devices.base import Device
from batchfit.recording.recording import Recording


class Control:
    """Keeps the cap at the budget less the margin, and notes both in the recording.

    A tentative one only measures: a scout cannot know that the CPU is not just where a model is tried before it moves.
    """

    def __init__(self, device: Device, recording: Recording, is_tentative: bool) -> None:
        self.is_capping = False  # so that a program's own call to set a limit can be told from ours
        self.caps_host = device.kind.is_host and not is_tentative
        self._caps_device = not is_tentative and not (recording.request.is_timing and device.cap_takes_time)
        self._device = device
        self._recording = recording
        self._figures = recording.device

    def cap(self) -> None:
        self.read_budget()
        self._set_cap(self._figures.cap_bytes)

    def read_budget(self) -> None:
        self._set_budget(self._device.budget_bytes())

    def follow_budget(self) -> None:
        """Lowers the cap as memory is taken outside the allocator. A trial's budget is the least that it has seen."""
        budget = self._device.budget_bytes() if self._device.budget_changes else None
        if budget is not None and budget < (self._figures.budget_bytes or 0):
            self._set_budget(budget)
            self._set_cap(self._figures.cap_bytes)

    def lift(self) -> None:
        """Putting things back, and describing an error, need memory too."""
        with contextlib.suppress(RuntimeError):  # a ruined context refuses, and the trial's end reports that
            self.follow_budget()
            self._set_cap(None)

    def scale_waste(self) -> None:
        """After the first step of a probe that a size will be predicted from."""
        request = self._recording.request
        peak = self._recording.peak_bytes
        cap = self._figures.cap_bytes
        level = self._device.reserved_bytes()
        if request.forecast_up_to and not request.validation and level and peak and cap:
            self._device.waste_in_proportion((peak - level) / max(1, cap - level))

    def _set_budget(self, budget: int | None) -> None:
        self._figures.budget_bytes = budget
        self._figures.cap_bytes = None if budget is None else int(budget * (1 - self._recording.request.margin))

    def _set_cap(self, cap_bytes: int | None) -> None:
        if not self._caps_device:
            return
        self.is_capping = True
        try:
            self._device.cap(cap_bytes)
        finally:
            self.is_capping = False
