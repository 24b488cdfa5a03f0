"""What was met only with small batches is bounded, what varies is extrapolated, and the size keeps room for both."""

import random

import pytest

from batchfit.core.records import Limit, MemoryUse, Outcome, Trial
from batchfit.core.requests import DataFacts, TrialReply
from batchfit.core.settings import Settings
from batchfit.recording import rising_costs
from batchfit.recording.costs import Costs
from batchfit.recording.forced_bound import has_outgrown_bound, take_forced_turn
from batchfit.recording.learned import Draw, Learned, Mark, Position
from batchfit.recording.loop_book import LoopBook
from batchfit.recording.loops import Loop
from batchfit.recording.novelty import COST, WIDTH, Novelty
from batchfit.recording.ramps import Climbs
from batchfit.recording.recording import WITHOUT_GRADIENTS
from batchfit.search.headroom import stretch_of, with_headroom
from batchfit.search.space import Space
from batchfit.verdict.bounds import bounds_of
from tests.engine.runs import recording_of


def costs_of(size, values):
    costs = Costs(size)
    for value in values:
        costs.add(value, 0, has_jumped=False)
    return costs


def validation_with(full_costs, real_turns=5000, **learned):
    recording = recording_of(earlier=Learned(**learned))
    loop = Loop(
        "train", "train.py:5", is_range=False, works=True, was_cut=True, turns=20, skipped_turns=real_turns - 20
    )
    loop.costs[True] = costs_of(16, full_costs)
    recording.course.loops["train"] = loop
    recording.course.reached_end = True
    return recording


@pytest.mark.parametrize(
    ("excess", "turn", "stretch", "has_gap"),
    [
        (("train", 100, 2), 700, 1.5, False),  # 800 at size 16, on top of 1600
        (("train", 0, 2), 700, 1.0, False),
        (("train", 100, 2), 7000, 1.0, False),  # the real run is over by then
        (("train", 10_000, 2), 700, 1.0, True),
        (None, 700, 1.0, True),
    ],
)
def test_a_turn_that_only_the_scout_met_is_computed_at_full_size_or_said(excess, turn, stretch, has_gap):
    recording = validation_with([1600] * 5)
    position = Position(0, turn, turn, False, turn)
    recording.course.novelty.awaited["train.py:9"] = Mark(1, {"train": position}, turn, "train.py:9", excess)
    bounds = bounds_of(recording)
    assert bounds.stretch == stretch
    assert ["train.py:9" in gap for gap in bounds.gaps] == [True] * has_gap


def test_a_wider_input_that_a_failed_trial_met_is_said_and_given_its_room_wherever_the_scout_met_it():
    key = f"{WIDTH}forward at train.py:9"
    beyond_end = Mark(100, {"train": Position(0, 7000, 7000, False, 7000)}, 7000, "train.py:9")
    recording = validation_with([1600] * 5, marks={key: beyond_end})
    recording.earlier.add_from_failure(Learned(surprises={key: Mark(100, {}, 20, "train.py:9")}))
    recording.course.novelty.at_full_size[key] = 40
    recording.course.novelty.awaited = dict(recording.earlier.marks)
    bounds = bounds_of(recording)
    assert bounds.stretch == 2.5 and "train.py:9" in bounds.gaps[0]


@pytest.mark.parametrize(
    ("widths", "factors"),
    [([30, 40, 100], [2.5]), ([40, 46, 52, 60], [1.5]), ([30, 44], []), ([400, 500], [])],
    ids=["a leap", "a rise", "padding", "following the size"],
)
def test_only_a_width_that_rises_far_past_the_known_one_is_a_surprise(widths, factors):
    novelty = Novelty()
    for width in widths:
        novelty.add(WIDTH, Mark(width, {}, 0, "train.py:9"), is_full=True, proves=True)
    assert list(novelty.surprises({WIDTH: 40}).values()) == factors


@pytest.mark.parametrize(("cost", "stretch"), [(200, 1.0), (300, 1.5)])
def test_a_costly_small_turn_needs_no_more_than_if_all_of_it_followed_the_batch(cost, stretch):
    """A stream's long sample can come in a small batch, and then costs what the worst batch has already."""
    recording = validation_with([1600] * 5)
    mark = Mark(cost, {"train": Position(0, 700, 700, False, 700)}, 700, "train.py:9", ("train", cost - 40, 2))
    recording.course.novelty.awaited[COST + "train"] = mark
    assert bounds_of(recording).stretch == stretch


@pytest.mark.parametrize(
    ("values", "is_random"),
    [
        ([random.Random(n).uniform(100, 200) for n in range(200)], True),
        ([max(130, 100 * random.Random(n).lognormvariate(0, 0.22)) + n % 2 for n in range(300)], True),
        ([max(130, 100 * random.Random(n).lognormvariate(0, 0.2)) + n % 3 / 10 for n in range(500)], True),
        ([100 + n for n in range(200)], False),
        ([100 * stage + left for stage in range(1, 9) for left in (9, 0)], False),
        ([100, 300, 110] * 60 + [140, 420, 150], False),
        ([cost * (1 + epoch / 20) for epoch in range(7) for cost in [100, 180] * 8], False),
        ([260, 520] * 4 + [260, 290, 600, 290, 330, 660, 330], False),
        ([277, 333, 332, 392, 391, 447, 446, 506, 505], False),
        ([300 - abs(step - 120) for step in range(200)], False),
        ([cost * stage for stage in (4, 5, 6, 7, 8, 9, 8, 7, 6, 5, 4) for cost in (100, 270)], False),
        ([cost for draw in (130, 170, 210, 190, 150) for cost in (100, draw)], True),
    ],
    ids=[
        "drawn",
        "drawn above a floor",
        "seldom above it",
        "rising",
        "rising in stages",
        "periodic",
        "periodic and rising",
        "the same, with jumps",
        "rising in few stages",
        "rising and falling",
        "periodic, rising and falling",
        "a few draws above a floor",
    ],
)
def test_only_a_cost_that_is_drawn_has_a_spread(values, is_random):
    assert (costs_of(2, values).spread() is not None) == is_random


@pytest.mark.parametrize(
    ("costs", "has_come_down"),
    [
        ([100 + step % 50 for step in range(60)], True),
        ([(100 + step) * (3 if step % 20 == 19 else 1) for step in range(200)], False),
        ([random.Random(step).uniform(100, 400) for step in range(1000)], False),
    ],
    ids=["cyclic", "periodic and rising", "drawn"],
)
def test_only_a_long_climb_and_a_lasting_fall_make_a_cycle(costs, has_come_down):
    climbs = Climbs()
    for cost in costs:
        climbs.add_turn(cost)
    assert climbs.has_come_down == has_come_down


@pytest.mark.parametrize("count", [8, 12, 16, 24])
def test_a_few_random_draws_seldom_pass_for_a_schedule(count):
    chance = random.Random(count)
    series = [[chance.uniform(100, 400) for _ in range(count)] for _ in range(2000)]
    assert sum(map(rising_costs.follow_a_schedule, series)) < 0.02 * len(series)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("is_made_again", [True, False])
def test_a_random_cost_is_sized_for_its_extreme_in_the_whole_run(seed, is_made_again):
    chance = random.Random(seed)
    small = [200 * chance.lognormvariate(0, 0.2) for _ in range(1000)]
    full = [1600 * chance.lognormvariate(0, 0.2) for _ in range(60)] + [8 * max(small)] * is_made_again
    bounds = bounds_of(validation_with(full, spreads={"train": costs_of(2, small).spread()}))
    extreme = 1600 * 2.51  # exceeded once in 500,000 draws
    assert 0.9 * extreme < bounds.stretch * max(full) < 1.4 * extreme and not bounds.gaps


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("factor_at", [lambda step: 1 + step / 300, lambda step: 3 if step > 330 else 1])
def test_a_random_cost_that_also_rises_is_extrapolated_as_at_the_runs_end(seed, factor_at):
    chance = random.Random(seed)
    spread = costs_of(2, [200 * factor_at(step) * chance.lognormvariate(0, 0.2) for step in range(600)]).spread()
    extreme = 600 * 2.29  # exceeded once in 60,000 draws
    assert 0.85 * extreme < spread.tail.extreme(600) < 1.4 * extreme


def uniform_spread(count, top=300, is_bounded=False):
    costs = costs_of(2, [random.Random(n).uniform(100, top) for n in range(count)])
    if is_bounded:
        costs.bound = costs.bound_cost = top
    return costs.spread()


@pytest.mark.parametrize(("later_top", "is_bounded"), [(280, True), (400, False)])
def test_the_scouts_bound_outweighs_more_draws_unless_they_exceed_it(later_top, is_bounded):
    recording = validation_with([2400], spreads={"train": uniform_spread(100, is_bounded=True)})
    loop = recording.course.loops["train"]
    loop.spread = uniform_spread(200, later_top)
    assert recording.spread_of(loop).tail.is_bounded == is_bounded


@pytest.mark.parametrize(("step_top", "keeps_room"), [(590, False), (900, True)])
def test_a_step_whose_micro_batches_explain_its_cost_is_not_extrapolated_again(step_top, keeps_room):
    spreads = {"train": uniform_spread(200, is_bounded=True), "steps": uniform_spread(100, step_top)}
    recording = validation_with([2400], spreads=spreads)
    parts = recording.course.loops["train"]
    parts.trains = True
    steps = Loop("steps", "train.py:4", is_range=True, works=True, turns=1000, inner={parts})
    steps.costs[True] = costs_of(16, [8 * step_top])
    recording.course.loops["steps"] = steps
    assert (bounds_of(recording).stretch > 1) == keeps_room


@pytest.mark.parametrize(("highest", "is_bounded"), [(420, True), (398, True), (380, False)])
def test_a_bound_that_a_rising_run_outgrows_is_sought_again(highest, is_bounded):
    loop = Loop("train", "", is_range=True)
    costs = loop.costs[False] = costs_of(2, [random.Random(n).uniform(100, 300) for n in range(200)])
    for cost in (costs.top, 100, 310):
        take_forced_turn(loop, Draw({}, cost))
    assert loop.spread.tail.is_bounded and not has_outgrown_bound(loop)
    costs.add(400, 0, has_jumped=False)
    assert has_outgrown_bound(loop)
    for cost in (400, 100, highest):
        take_forced_turn(loop, Draw({}, cost))
    assert (loop.spread.tail.is_bounded, loop.spread.tail.top) == (is_bounded, pytest.approx(max(400, highest)))
    assert not has_outgrown_bound(loop)


def test_a_bound_holds_while_no_fair_draw_costs_more_than_the_forced_one():
    loop = Loop("train", "", is_range=True)
    costs = loop.costs[False] = costs_of(2, [random.Random(n).uniform(100, 300) for n in range(200)])
    costs.add(330, "a longer batch", has_jumped=False)
    for cost in (330, 100, 360):
        take_forced_turn(loop, Draw({}, cost))
    costs.add(355, 0, has_jumped=False)
    tail = costs.spread().tail
    assert (tail.is_bounded, tail.top) == (True, 355)


def test_a_few_draws_validate_nothing():
    small = [200 * random.Random(n).uniform(1, 1.5) for n in range(20)]
    (gap,) = bounds_of(validation_with([8 * max(small)], spreads={"train": costs_of(2, small).spread()})).gaps
    assert "only 20 draws" in gap


def fit(size, validation=False):
    return Trial(size, Outcome.FIT, validation=validation, cap_bytes=1000, phase_bytes={"forward": 150 + size})


def test_a_larger_trial_that_ran_the_step_outweighs_an_earlier_bound():
    bounded, ran = TrialReply(fit(103), stretch=2.0), TrialReply(fit(113))
    assert (stretch_of([bounded, ran], DataFacts()), stretch_of([ran, bounded], DataFacts())) == (1.0, 2.0)


@pytest.mark.parametrize(
    ("reply", "max_size", "ceiling"),
    [
        ({}, 5000, 5000),
        ({"stretch": 2.0}, 5000, 400),
        ({"unseen": ("a gap",)}, 5000, 695),
        ({"stretch": 2.0}, 300, 300),
    ],
)
def test_the_size_keeps_room_only_where_memory_limits_it(reply, max_size, ceiling):
    replies = [TrialReply(fit(2)), TrialReply(fit(200), **reply)]
    stretch = stretch_of(replies, DataFacts())
    space = with_headroom(Space.of(Settings(max_size=max_size)), [one.trial for one in replies], stretch)
    assert (space.ceiling, space.ceiling_reason) == (ceiling, Limit.MEMORY if ceiling < max_size else Limit.MAX_SIZE)


@pytest.mark.parametrize(
    ("evaluated", "later_steps", "stretch"),
    [
        (16, [40, 40, 40], 1.5),  # its 600 become 1500, where the steps take 1000
        (24, [40, 40, 40], 1.0),  # it has a length of its own
        (16, [40, 16, 40], 1.0),  # long steps now and then are no stage
    ],
)
def test_evaluation_with_the_steps_shape_is_computed_for_their_widest_stage(evaluated, later_steps, stretch):
    evaluation = f"{WITHOUT_GRADIENTS} at train.py:9"
    phase = f"{evaluation} in train"
    recording = recording_of(phase_bytes={phase: 700, "backward": 1100}, phase_rises={phase: 600})
    recording.memory = MemoryUse(activations_bytes=1000)
    book = LoopBook(recording)
    calls = [*[("forward", 16)] * 3, (evaluation, evaluated), *(("forward", length) for length in later_steps)]
    for call, length in calls:
        book.note_input(call, "", (16, length))
    assert bounds_of(recording).stretch == pytest.approx(stretch)
