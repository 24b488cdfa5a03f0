import math

from batchfit.advice.change import Change
from batchfit.advice.combining import Answer, explore
from batchfit.core.records import ChangeName, Limit

LEAN, FUSED, LIGHTER = ChangeName.LEAN_LOOP, ChangeName.FUSED_OPTIMIZER, ChangeName.LIGHTER_OPTIMIZER
CHECKPOINTING, MIXED, CUTTING = ChangeName.CHECKPOINTING, ChangeName.MIXED_PRECISION, ChangeName.CUTTING


def explored(today, gains, ceiling=math.inf):
    """The combinations that are shown, and all that were tried. A gain of None cannot be checked."""
    tried = []

    def answer(size):
        return Answer(ceiling, Limit.DATASET) if size >= ceiling else Answer(int(size))

    def attempt(changes):
        tried.append(names := tuple(change.name for change in changes))
        return None if gains[names[-1]] is None else answer(today * math.prod(gains[name] for name in names))

    changes = [Change(name, "", optimizer_code="x" * (name in (FUSED, LIGHTER))) for name in gains]
    shown = [tuple(change.name for change in one) for one in explore(changes, answer(today), attempt)]
    assert sorted(shown[: len(gains)]) == sorted((name,) for name in gains)
    return shown[len(gains) :], tried[len(gains) :]


def test_changes_that_keep_the_results_are_combined_first():
    shown, _ = explored(100, {MIXED: 1.8, CHECKPOINTING: 3, LEAN: 1.2})
    assert shown == [(LEAN, CHECKPOINTING), (LEAN, CHECKPOINTING, MIXED)]


def test_what_gains_nothing_or_cannot_be_checked_costs_no_further_search():
    assert explored(100, {MIXED: 2, CHECKPOINTING: 2, LIGHTER: 1.01, CUTTING: None})[1] == [(CHECKPOINTING, MIXED)]


def test_the_lighter_optimizer_takes_the_fused_ones_place():
    assert explored(100, {FUSED: 1.1, MIXED: 2, LIGHTER: 1.5})[0] == [(FUSED, MIXED), (MIXED, LIGHTER)]


def test_changes_that_fit_only_together_are_found():
    assert explored(0.2, {FUSED: 2, CHECKPOINTING: 2, MIXED: 2})[0] == [(FUSED, CHECKPOINTING, MIXED)]


def test_a_change_that_gains_only_after_a_later_one_gets_a_second_turn():
    sizes = {(FUSED,): 2, (LIGHTER,): 9, (FUSED, CHECKPOINTING): 2, (CHECKPOINTING, LIGHTER): 40}
    changes = [
        Change(name, "", optimizer_code="x" * (name != CHECKPOINTING)) for name in (FUSED, CHECKPOINTING, LIGHTER)
    ]
    *_, last = explore(changes, Answer(0), lambda some: Answer(sizes.get(tuple(one.name for one in some), 0)))
    assert [change.name for change in last] == [CHECKPOINTING, LIGHTER]


def test_combining_stops_when_memory_is_no_longer_the_limit():
    assert explored(100, {LEAN: 2, CHECKPOINTING: 2, MIXED: 2}, ceiling=300)[1] == [(LEAN, CHECKPOINTING)]
