"""What the user should know about a finished search."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from batchfit.core.records import Limit, Outcome, Phase, Plan, Trial
from batchfit.core.requests import Failure, TrialReply
from batchfit.core.units import format_bytes
from batchfit.report import messages
from batchfit.report.coupling import coupling_warnings
from batchfit.report.text import first_line
from batchfit.search.bracket import Bracket
from batchfit.search.estimate import Estimate
from batchfit.search.space import Space

_MUCH = 1.1  # times the size


def search_warnings(
    replies: Sequence[TrialReply],
    final: TrialReply,
    plan: Plan,
    limit: Limit,
    space: Space,
    isolated: bool,
    fatal: Failure | None,
) -> Iterator[str]:
    trials = [reply.trial for reply in replies]
    if final.growth_warning:
        yield final.growth_warning
    if final.memory_taken:
        yield f"{final.memory_taken} The size allows for that."
    if leaks := [trial for trial in trials if trial.leaked_bytes]:
        after = "The worker was replaced each time." if isolated else "That memory is still held by this process."
        yield (
            f"{len(leaks)} trial(s) leaked memory: up to {format_bytes(max(t.leaked_bytes for t in leaks))} stayed "
            f"reserved after the model was dropped, probably in a global or a cache. {after}"
        )
    if unclean := next((reply for reply in replies if reply.clean_up_error), None):
        yield f"Cleaning up after size {unclean.trial.batch_size} failed too ({first_line(unclean.clean_up_error)})."
    if fatal:
        yield (
            f"The search ended on an error that is not lack of memory: {first_line(fatal.message)} Size "
            f"{final.trial.batch_size} had been validated before it. If the cause is a bug or a bad sample rather than "
            "a larger size, the real run can meet it too."
        )
    elif failure := Bracket.of(trials).failure:
        said = f"Batch size {failure.batch_size} failed ({first_line(failure.message)})"
        if failure.ambiguous:
            yield f"{said}. That has other possible causes; it was taken as a limit because smaller sizes pass."
        if failure.outcome is Outcome.HOST_OUT_OF_MEMORY:
            yield f"Host memory limits the size, and the margin does not cover it. {messages.LESS_HOST_MEMORY}"
        elif failure.outcome is Outcome.KERNEL_LIMIT:
            yield f"{said}. That is a kernel's limit: more memory will not help, but accumulation will."
    if limit is Limit.HOST_MEMORY and all(trial.outcome is not Outcome.HOST_OUT_OF_MEMORY for trial in trials):
        yield f"The batches in the loader's queues limit the size. {messages.LESS_HOST_MEMORY}"
    if limit is Limit.MAX_TRIALS:
        yield "The search stopped at max_trials; a larger size may fit."

    target = space.settings.target_batch_size
    if target is not None and plan.effective_batch_size != target:
        yield (
            f"target_batch_size={target} has no efficient exact split, so the plan's effective batch is "
            f"{plan.effective_batch_size}, within 1%."
        )
    if final.has_batch_norm and plan.accumulation_steps > 1:
        yield (
            f"BatchNorm sees the micro-batch of {plan.micro_batch_size}, not the effective batch of "
            f"{plan.effective_batch_size}, so its statistics differ from those of one large batch."
        )
    yield from coupling_warnings(replies, plan)
    if space.leaves_lone_sample(plan.micro_batch_size):
        yield "Each epoch's last batch would hold one sample, which BatchNorm1d refuses. Set drop_last=True."


def lean_loop_gain(trials: Sequence[Trial], final: TrialReply, limit: Limit) -> Iterator[str]:
    """From the measured lines, less what only an ordinary loop keeps."""
    estimate = Estimate.of(trials)
    trial = final.trial
    output = final.kept_output_bytes
    if not (estimate and output and final.memory and trial.cap_bytes and limit is Limit.MEMORY):
        return
    anchor = estimate.anchor
    per_sample = output / trial.batch_size
    gradients = final.memory.gradients_bytes if trial.accumulation_steps == 1 else 0
    phases = {
        phase: int(used - per_sample * anchor.batch_size) - (gradients if phase.startswith(Phase.FORWARD) else 0)
        for phase, used in anchor.phase_bytes.items()
    }
    slopes = {phase: max(0.0, slope - per_sample) for phase, slope in estimate.bytes_per_sample.items()}
    lean = Estimate(replace(anchor, phase_bytes=phases), slopes)
    if _MUCH < (gain := lean.size_for(trial.cap_bytes) / max(1.0, estimate.size_for(trial.cap_bytes))) < math.inf:
        yield messages.LEAN_GAIN.format(size=int(gain * trial.batch_size))
