"""What a recording says of its size: whether it fits, its peak in the real run, and what the user should know.

Pure functions, for every entry point. They need no torch, no process and no clock.
"""

import statistics
from dataclasses import replace

from batchfit.core.heap import HeapGrowth
from batchfit.core.records import Outcome, Phase
from batchfit.core.requests import Failure, TrialReply
from batchfit.core.units import format_bytes
from batchfit.recording import trends
from batchfit.recording.recording import Recording
from batchfit.verdict import queues
from batchfit.verdict.bounds import Bounds, bounds_of
from batchfit.verdict.evaluation import evaluation_in
from batchfit.verdict.findings import blamed_on_growth, findings, gaps, growth_warning, memory_taken
from batchfit.verdict.heap import heap_growth, outgrown
from batchfit.verdict.projection import Projection, project, size_after_running_out
from batchfit.verdict.replays import CONSTANT_RETRIES, Replayed, fits_under_cap, fragmented, replay
from batchfit.verdict.speed import timed_of

_PILE_FILL = 0.98  # of the cap: what is computed has none of the allocator's waste


def judge(recording: Recording, failure: Failure | None = None) -> TrialReply:
    """``failure`` is what ended the run, if anything did."""
    request = recording.request
    device = recording.device
    trial = replace(request.blank_trial(pid=0), budget_bytes=device.budget_bytes, cap_bytes=device.cap_bytes)
    if request.is_timing:
        reply = TrialReply(trial, timed=timed_of(recording.stretches))
        return reply.failed_by(failure) if failure else reply

    projection = project(recording)
    growth = heap_growth(recording)
    failure = failure or _objection(recording, projection, growth)
    replayed = Replayed() if failure else replay(recording, projection)
    failure = blamed_on_growth(recording, failure) if failure else replayed.failure
    if not failure and recording.allocations.events and device.cap_bytes and projection.measured_peak_bytes:
        # A cache that filled before kernels had loaded, and so lowered the cap, has been replayed under it.
        projection.measured_peak_bytes = min(projection.measured_peak_bytes, device.cap_bytes)
    bounds = Bounds() if failure else bounds_of(recording)
    warnings = []
    unseen = []
    if request.validation and not failure:
        unseen = [*recording.notes.unseen, *gaps(recording, projection), *bounds.gaps]
        warnings = [*recording.notes.warnings, replayed.warning, *findings(recording, projection, growth)]
    trial = replace(
        trial,
        steps=len(recording.steps),
        samples=recording.samples,
        peak_bytes=projection.peak_bytes,
        rank_peak_bytes=(projection.peak_bytes,),
        phase_bytes=projection.phase_bytes,
        piled_bytes=projection.piled_bytes,
        extra_context_bytes=device.extra_context_bytes,
        forecast_size=replayed.forecast or size_after_running_out(recording, projection, failure),
        seconds_per_sample=statistics.median(recording.sample_seconds) if recording.sample_seconds else None,
    )
    reply = TrialReply(
        trial,
        memory=recording.memory,
        assumptions=tuple(dict.fromkeys(recording.notes.assumptions)),
        warnings=tuple(filter(None, warnings)),
        unseen=tuple(unseen),
        stretch=recording.notes.stretch * bounds.stretch,
        memory_taken=memory_taken(recording),
        has_batch_norm=recording.has_batch_norm,
        needs_two_samples=recording.needs_two_samples,
        growth_warning=growth_warning(recording, projection),
        host_size_limit=queues.size_limit(recording),
        kept_output_bytes=recording.notes.kept_output_bytes,
        meetings=recording.meetings,
        others_bytes=device.others_bytes,
        heap_growth=growth,
        block_counts=recording.allocations.large_counts,
        evaluation=evaluation_in(recording),
        decisions=(*recording.decisions.values(), *_describe_peak(recording, projection)),
    )
    return reply.failed_by(failure) if failure else reply


def _objection(recording: Recording, projection: Projection, growth: HeapGrowth | None) -> Failure | None:
    """Why a trial that raised nothing is still no fit."""
    return (
        _constant_retries(recording)
        or _over_cap(recording, projection)
        or _pile_over_cap(recording, projection)
        or outgrown(recording, growth, projection.peak_bytes)
        or queues.overflow(recording)
    )


def _constant_retries(recording: Recording) -> Failure | None:
    if not recording.request.validation or recording.allocations.events:  # replays judge that
        return None
    is_constant = trends.retrying_steps(recording) >= trends.STEPS_THAT_PROVE_A_TREND
    return fragmented(CONSTANT_RETRIES, recording) if is_constant else None


def _over_cap(recording: Recording, projection: Projection) -> Failure | None:
    """For a cap that the backend does not enforce, or that came down after the cache had filled."""
    peak = projection.measured_peak_bytes
    cap = recording.device.cap_bytes
    if not (peak and cap) or peak <= cap + recording.device.overshoot_bytes or fits_under_cap(recording, cap):
        return None
    return Failure(Outcome.OUT_OF_MEMORY, f"The peak of {format_bytes(peak)} is over the limit of {format_bytes(cap)}.")


def _pile_over_cap(recording: Recording, projection: Projection) -> Failure | None:
    """A probe's piles follow its own, larger, number of steps, so only a validation fails by them."""
    peak = projection.tensor_peak_bytes
    cap = recording.device.cap_bytes
    if not (cap and recording.request.validation and projection.missing_bytes) or peak <= _PILE_FILL * cap:
        return None
    loop, pile = max(projection.missing_bytes.items(), key=lambda entry: entry[1])
    return Failure(
        Outcome.OUT_OF_MEMORY,
        f"With the {format_bytes(pile)} that {loop} would pile up in the real run, the peak is {format_bytes(peak)}, "
        f"which leaves the allocator too little of {format_bytes(cap)}.",
    )


def _describe_peak(recording: Recording, projection: Projection) -> list[str]:
    phases = projection.phase_bytes
    if not phases:
        return []
    if projection.tensor_peak_bytes == recording.tensor_peak_bytes:
        phase = recording.peak_at[0]
        when = f"in step {recording.peak_at[1]:,}"
    else:
        phase = max(phases, key=phases.__getitem__)
        when = "as computed for the real run"
    name = phase.replace(Phase.LOADING, "the time between steps", 1).replace(Phase.EVALUATION, "evaluation", 1)
    return [f"the peak of {format_bytes(projection.tensor_peak_bytes)} in tensors was set {when}, by {name}"]
