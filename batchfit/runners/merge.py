"""One record from the replies of several ranks."""

import math
from collections.abc import Sequence
from dataclasses import replace

from batchfit.core.records import Protection
from batchfit.core.requests import DataFacts, Failure, Timed, TrialReply


def root_cause(failures: Sequence[Failure | None]) -> Failure | None:
    """A bug outranks lack of memory, a certain cause an ambiguous one, and anything a lost connection."""
    ranked = [(rank, failure) for rank, failure in enumerate(failures) if failure]
    if not ranked:
        return None
    rank, cause = min(ranked, key=lambda entry: (entry[1].symptom, not entry[1].is_fatal, entry[1].ambiguous))
    return replace(cause, message=f"Rank {rank}: {cause.message}") if len(failures) > 1 else cause


def merge_replies(replies: Sequence[TrialReply]) -> TrialReply:
    if len(replies) == 1:
        return replies[0]
    trials = [reply.trial for reply in replies]
    failure = root_cause([reply.failure for reply in replies])
    short = [reply for reply in replies if reply.trial.available_size is not None]
    if short and (failure is None or failure.symptom):
        decider = min(short, key=lambda reply: reply.trial.available_size or 0)
        failure = None
    elif failure:
        decider = next(r for r in replies if r.failure and failure.message.endswith(r.failure.message))
    else:
        decider = min(replies, key=_room_bytes)
    trial = replace(
        decider.trial,
        steps=min(trial.steps for trial in trials),
        baseline_restored=all(trial.baseline_restored for trial in trials),
        leaked_bytes=max(trial.leaked_bytes for trial in trials),
        forecast_size=min((trial.forecast_size for trial in trials if trial.forecast_size), default=None),
        rank_peak_bytes=tuple(trial.peak_bytes for trial in trials),
        message=failure.message if failure else decider.trial.message,
    )
    return replace(
        decider,
        trial=trial,
        failure=failure,
        held_back_writes=tuple(path for reply in replies for path in reply.held_back_writes),
        protection=Protection.weakest(reply.protection for reply in replies),
        unseen=tuple(dict.fromkeys(gap for reply in replies for gap in reply.unseen)),
        stretch=max(reply.stretch for reply in replies),
        warnings=tuple(dict.fromkeys(warning for reply in replies for warning in reply.warnings)),
        change=next((reply.change for reply in replies if reply.change), ""),
        host_size_limit=min((r.host_size_limit for r in replies if r.host_size_limit is not None), default=None),
        timed=min(filter(None, (reply.timed for reply in replies)), key=_speed, default=None),
        decisions=tuple(dict.fromkeys(decision for reply in (replies[0], decider) for decision in reply.decisions)),
        others_bytes=max(reply.others_bytes for reply in replies),
        memory_taken=" ".join(reply.memory_taken for reply in replies if reply.memory_taken) or None,
        # After a failure the ranks are out of step, and their group is of no further use.
        reusable=all(reply.reusable and reply.trial.fits for reply in replies),
    )


def merge_facts(facts: Sequence[DataFacts]) -> DataFacts:
    shortest = min(facts, key=lambda entry: entry.length or math.inf)
    warnings = tuple(dict.fromkeys(warning for entry in facts for warning in entry.warnings))
    unseen = tuple(dict.fromkeys(gap for entry in facts for gap in entry.unseen))
    return replace(shortest, warnings=warnings, unseen=unseen, stretch=max(entry.stretch for entry in facts))


def _speed(timed: Timed) -> float:
    return sum(one.samples for one in timed.stretches) / sum(one.seconds for one in timed.stretches)


def _room_bytes(reply: TrialReply) -> float:
    trial = reply.trial
    return (trial.cap_bytes or math.inf) - (trial.tensor_peak_bytes or 0)
