"""One size in, one record out."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from batchfit import verdict
from batchfit._compat import dynamo
from batchfit.core import interrupts
from batchfit.core.collecting import without_collecting
from batchfit.core.records import Stage
from batchfit.core.requests import Beat, Failure, TrialReply
from batchfit.devices.base import Device
from batchfit.recording.recording import DeviceRecord, Recording
from batchfit.trial.control import Control
from batchfit.trial.failures import classify
from batchfit.trial.garbage import GarbageWatch
from batchfit.trial.host_queues import note_room
from batchfit.trial.no_skipping import no_skipped_steps
from batchfit.trial.recorder import Recorder
from batchfit.trial.stopwatch import Stopwatch


class TrialRun:
    """One process's part in a trial, of a workload or of a program.

    The run happens inside ``watching``. ``attach`` gives it its device, and the cap comes on with ``control.cap``.
    Whoever serves the batches calls ``end_step``. Then ``stop`` ends the recording, and ``reply`` has it judged. A
    timing goes the same way, with the stopwatch in place of the recorder's hooks.
    """

    def __init__(
        self, recording: Recording, heartbeat: Callable[[Beat], None], any_rank: Callable[[bool], bool] = bool
    ) -> None:
        self.recording = recording
        self.request = recording.request
        self.any_rank = any_rank
        self.recorder = Recorder(recording, self.beat)
        self.device: Device | None = None
        self.control: Control | None = None
        self.stopwatch: Stopwatch | None = None
        self._heartbeat = heartbeat
        self._garbage = GarbageWatch(recording)
        self._earlier_refusals = 0
        self._started = time.monotonic()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        hooks = contextlib.nullcontext() if self.request.is_timing else self.recorder.watching()
        with hooks, dynamo.on_compilation(self._on_compilation), no_skipped_steps():
            yield

    def attach(self, device: Device, is_tentative: bool = False, holds_weights: bool = False) -> Control:
        """The device is at its baseline."""
        self.lift_cap()
        self.device = device
        self.recording.device = DeviceRecord(
            device.spec.name,
            device.kind.is_host,
            device.baseline_bytes,
            growth_noise_bytes=device.growth_noise_bytes,
            pile_noise_bytes=device.pile_noise_bytes,
        )
        note_room(self.recording, device.spec.sharers)
        self._earlier_refusals = device.refusal_count()
        self.control = Control(device, self.recording, is_tentative)
        self.recorder.attach(device, holds_weights)
        if self.request.is_timing:
            self.stopwatch = Stopwatch(device, self.recording.stretches, self.any_rank)
        elif self.request.validation or self.request.forecast_up_to:
            self.recorder.start_trace()
        elif not self.request.fixed_counts:
            self.recorder.start_sample()
        return self.control

    def beat(self, busy_with: Stage | None = None) -> None:
        caps_host = bool(self.control and self.control.caps_host)
        is_busy = busy_with is not None or self.request.is_timing
        stage = busy_with or (Stage.STEPS if self.recording.work or self.request.is_timing else Stage.STARTING)
        self._heartbeat(Beat(self.recording.device.cap_bytes, caps_host, is_busy, stage=stage))

    def end_step(self) -> None:
        if self.device:
            self._garbage.before_step_ends(self.device)
        self.recorder.end_step()
        if self.control is None:
            return
        if len(self.recording.steps) == 1:
            self.control.cap()  # the run's own set-up may have replaced it, or changed the allocator's settings
            self.control.scale_waste()
        self.control.follow_budget()

    def lift_cap(self) -> None:
        if self.control:
            self.control.lift()

    def classify(self, error: BaseException) -> Failure:
        self.lift_cap()
        return classify(error, self.recording.device.name)

    def stop(self, clean_up: Callable[[], None] = lambda: None) -> Failure | None:
        """Returns an error that the device has kept until now."""
        self.lift_cap()
        self._garbage.close()
        try:
            self.recorder.finish()
            clean_up()
            self._read_device()
        except Exception as error:
            failure = self.classify(error)
            message = f"{failure.message} (raised while cleaning up, where a device's asynchronous errors arrive)"
            return replace(failure, message=message, ruins_process=True)
        return None

    def reply(self, failure: Failure | None) -> TrialReply:
        if failure is None:
            self.beat(Stage.REPLAYS)
        with interrupts.allowed(), without_collecting():
            reply = verdict.judge(self.recording, failure)
        return replace(reply, trial=replace(reply.trial, pid=os.getpid(), seconds=time.monotonic() - self._started))

    def _on_compilation(self) -> None:
        self.recorder.on_compilation()
        if self.stopwatch:
            self.stopwatch.on_compilation()
        self.beat(Stage.COMPILING)

    def _read_device(self) -> None:
        if (device := self.device) is None:
            return
        figures = self.recording.device
        figures.overshoot_bytes = device.overshoot_bytes()
        figures.unused_bytes = device.unused_bytes()
        figures.extra_context_bytes = device.extra_context_bytes
        figures.callers_bytes, figures.others_bytes = device.taken_bytes()
        figures.refusals = device.refusal_count() - self._earlier_refusals
