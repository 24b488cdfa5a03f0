import random

import pytest

from batchfit.recording.learned import Pile
from batchfit.recording.piles import PassLevels, find_pile, join_factor, missing_bytes, rate_of


def passes(*all_rises, kept=False, length=1000):
    found, before = [], 0
    for number, rises in enumerate(all_rises):
        found.append(PassLevels(number, length, before, full_rises=list(rises), turns=len(rises)))
        before += sum(rises) * kept
    return found


@pytest.mark.parametrize(
    ("levels", "pile"),
    [
        (passes([0] * 100), None),
        (passes([0] * 50 + [9999] + [0] * 50), None),
        (passes([8] * 100, [8] * 4, [8] * 4), Pile(0, None, False, False)),
        (passes([8] * 100, [8] * 4, [8] * 4, kept=True), Pile(0, None, True, True)),
        (passes([0] * 100, [0] * 4, [8] * 4, [8] * 4), Pile(2, None, False, False)),
        (passes([0] * 100, [8] * 4, [0] * 4), None),
        (passes(([0] * 9 + [8]) * 20, []), Pile(0, None, False, False)),
        (passes([8] * 20 + [0] * 100, []), Pile(0, 22, False, False)),
        (passes(([8] * 20 + [-160]) * 9, []), Pile(0, 22, True, False)),
    ],
    ids="flat once epoch run late chance every-tenth queue cleared".split(),  # noqa: SIM905
)
def test_the_shape_of_a_pile(levels, pile):
    assert find_pile(levels, 0) == pile


def test_batches_of_changing_size_are_no_pile():
    for seed in range(50):
        chance = random.Random(seed)
        heights = [chance.randrange(1000) for _ in range(300)]
        assert find_pile(passes([b - a for a, b in zip(heights, heights[1:], strict=False)]), 0) is None  # noqa: RUF007


@pytest.mark.parametrize(("earlier", "first_turn", "rate"), [([0] * 90, 89, 8), ([5, -5] * 45, 0, 80 / 100)])
def test_a_pile_that_begins_after_flat_turns_has_its_own_rate(earlier, first_turn, rate):
    levels = PassLevels(0, 1000, before=0)
    for index, rise in enumerate(earlier + [8] * 10):
        levels.add_rise(index, rise, is_small=False, noise_bytes=0)
        levels.forget_flat_start(0)
    assert (levels.first_turn, rate_of(levels)) == (first_turn, rate)


@pytest.mark.parametrize(("first", "grows_over_run"), [([8] * 100, False), (([0] * 9 + [8]) * 20, True)])
def test_short_later_passes_that_keep_nothing_end_only_a_pile_that_began_in_those_turns(first, grows_over_run):
    later = [PassLevels(number, 1000, before=sum(first), small_rises=[0] * 4) for number in (1, 2)]
    pile = find_pile([PassLevels(0, 1000, before=0, small_rises=first), *later], 0)
    assert pile.outlives_pass and pile.grows_over_run == grows_over_run


def test_what_the_real_run_adds():
    levels = passes([8] * 100, [8] * 4)
    assert missing_bytes(Pile(0, None, False, False), levels, 5000) == 8 * 900
    assert missing_bytes(Pile(0, None, True, True), levels, 5000) == 8 * (5000 - 104)
    assert missing_bytes(Pile(0, 300, False, False), levels, 5000) == 8 * 200
    levels[0].join_bytes, levels[1].join_bytes = 50 + 3 * 800, 50 + 3 * 32
    assert join_factor(Pile(0, None, False, False), levels) == 3


@pytest.mark.parametrize(("level", "grows_over_run"), [(9_000, True), (600, False)])
def test_a_pile_is_let_go_only_if_that_of_the_earlier_passes_is_gone_too(level, grows_over_run):
    long = PassLevels(0, 100, before=500, small_rises=[100] * 90, settled=500)
    rushed = PassLevels(1, 100, before=9_500, small_rises=[100] * 3)
    rushed.see_beginning("a final evaluation", level)  # the gradients have been freed by then
    assert find_pile([long, rushed], 0).grows_over_run == grows_over_run
