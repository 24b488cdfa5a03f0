"""What replays of a trial's allocations say about its size."""

from dataclasses import dataclass

from batchfit.core.records import Outcome
from batchfit.core.requests import Failure, TrialRequest
from batchfit.core.units import format_bytes
from batchfit.devices.base import Device
from batchfit.memory.allocator import CachingAllocator
from batchfit.memory.batch_shapes import BatchShapes
from batchfit.memory.events import Event
from batchfit.memory.mixture_replay import MixtureReplays
from batchfit.memory.replay import Replays, Room
from batchfit.memory.trace import NotTracedError
from batchfit.report import messages
from batchfit.trial.control import Control
from batchfit.trial.recorder import Recorder

# A validation whose tensors took this share of its cap leaves too little to gain from a forecast.
_FULL_SHARE = 0.92


@dataclass(frozen=True)
class Judgement:
    failure: Failure | None = None  # one that only a longer run would meet
    forecast: int | None = None  # the size that should pass validation
    warning: str | None = None


def judge(
    recorder: Recorder, control: Control, device: Device, request: TrialRequest, shapes: tuple[BatchShapes, BatchShapes]
) -> Judgement:
    """Where the trace cannot be replayed, it sets ``recorder.not_traced``."""
    cap, budget, held = control.cap_bytes, control.budget_bytes, device.baseline_bytes or 0
    if not (recorder.step_starts and cap and budget) or recorder.not_traced:
        return Judgement()
    in_trial = min(cap, budget - device.extra_context_bytes)
    room = Room(in_trial - held, budget - held, recorder.max_split_bytes, budget - cap)
    try:
        kind = MixtureReplays if shapes[0].is_mixture else Replays
        replays = kind(recorder.events, recorder.step_starts, request.size, shapes, room, recorder.batch_extents)
        if request.validation and (objection := replays.objection()):
            return Judgement(fragmented(objection), _forecast(replays, request, request.size - 1))
    except Exception as error:  # batchfit's own trouble says nothing of the size
        recorder.not_traced = str(error) if isinstance(error, NotTracedError) else f"a replay raised {error!r}"
        return Judgement()
    if request.validation and max(recorder.recording.phase_bytes.values(), default=0) > _FULL_SHARE * cap:
        return Judgement(None, request.size, replays.warning)
    return Judgement(None, _forecast(replays, request, request.forecast_up_to), replays.warning)


def over_cap(recorder: Recorder, events: list[Event], control: Control, device: Device) -> Failure | None:
    """For a cap that the backend does not enforce, or that came down after the cache had filled."""
    peak, cap = recorder.recording.peak_bytes, control.cap_bytes
    if not (peak and cap) or peak <= cap or peak <= cap + device.overshoot_bytes():
        return None
    if events and CachingAllocator(cap - (device.baseline_bytes or 0), recorder.max_split_bytes).run(events):
        return None
    return Failure(Outcome.OUT_OF_MEMORY, messages.PEAK_OVER_CAP.format(peak=format_bytes(peak), cap=format_bytes(cap)))


def fragmented(message: str) -> Failure:
    return Failure(Outcome.OUT_OF_MEMORY, message, remedy=f"{message} {messages.LESS_FRAGMENTATION}")


def _forecast(replays: Replays, request: TrialRequest, most: int | None) -> int | None:
    try:
        if most and request.plan_within:
            return replays.forecast_among(request.plan_within, most)
        return replays.forecast(most) if most else None
    except Exception:  # it only saves trials: the search does without, and validation is replayed anew
        return None
