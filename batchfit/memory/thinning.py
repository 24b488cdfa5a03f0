"""Shorten a trace with many micro-batches, so that replays meet the worst batch more often in the same time."""

import itertools

from batchfit.memory.events import Event
from batchfit.memory.trace import StepKind


def thinned(events: list[Event], starts: dict[int, StepKind]) -> tuple[list[Event], dict[int, StepKind]]:
    """Each step keeps its first micro-batch and its last two. Of the others, only blocks that reach outside stay.

    A rare step stays whole, since its own work may be in any of them.
    """
    spans = list(itertools.pairwise([*sorted({0, *starts}), len(events)]))
    continues = []
    is_rare = False
    for kind in (starts.get(start) for start, _ in spans):
        if kind != "micro-batch":
            is_rare = kind == "rare"
        continues.append(kind == "micro-batch" and not is_rare)
    is_middle = [continues[index : index + 3] == [True] * 3 for index in range(len(spans))]
    kept: list[Event] = []
    kept_starts: dict[int, StepKind] = {}
    for middle, group in itertools.groupby(zip(is_middle, spans, strict=True), key=lambda entry: entry[0]):
        run = [span for _, span in group]
        if middle:
            kept += reaching_outside(events[run[0][0] : run[-1][1]])
            continue
        for start, end in run:
            if start in starts:
                kept_starts[len(kept)] = starts[start]
            kept += events[start:end]
    return kept, kept_starts


def reaching_outside(stretch: list[Event]) -> list[Event]:
    """Without the blocks that come and go within it."""
    inside = {block for block, count in stretch if count} & {block for block, count in stretch if not count}
    return [event for event in stretch if event[0] not in inside]
