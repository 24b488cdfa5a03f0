"""The longer runs that are put together from a trial's allocations."""

import random
import statistics
from dataclasses import replace

import pytest
from torch.utils.data import DataLoader

from batchfit.core.settings import Settings
from batchfit.core.units import MIB
from batchfit.data.profile import profile_data
from batchfit.memory.batch_shapes import BatchShapes, FieldLengths
from batchfit.memory.longer_run import LongerRun
from batchfit.memory.longer_runs import LongerRuns
from batchfit.memory.pile_run import PileRun, PileShape
from batchfit.memory.replay import Replayer
from batchfit.memory.sizes import descending
from batchfit.memory.thinning import thinned
from batchfit.memory.trace import Trace
from benchmarks.data import Sequences, pad

SIZE, WEIGHTS = 7, 1000
FIXED = BatchShapes()


def recorded(*steps):
    """Each step is its kind, then each micro-batch's byte counts. All are freed at the micro-batch's end."""
    events, starts = [(0, WEIGHTS)], {}
    for kind, *parts in steps:
        for index, counts in enumerate(parts):
            starts[len(events)] = "micro-batch" if index else kind
            blocks = range(len(events), len(events) + len(counts))
            events += [*zip(blocks, counts, strict=True), *((block, 0) for block in blocks)]
    return Trace(events, starts, SIZE)


def padded(*lengths):
    return [SIZE * length for length in lengths]


def varying(*fields):
    return BatchShapes(shapes_vary=True, fields=tuple(FieldLengths.of(field) for field in fields))


def allocated(recording, training, validation=FIXED):
    histories = (LongerRun(recording, training, validation, SIZE, seed, seed % 2 == 1).events() for seed in range(24))
    return [count for events in histories for _, count in list(events)[1:] if count]


def lengths_in(counts):
    return {round(count / SIZE) for count in counts}


ONE_FIELD = recorded(("ordinary", padded(40)), ("worst", padded(100)), ("ordinary", padded(40)))


def test_batches_take_the_lengths_that_the_data_has_and_no_others():
    assert lengths_in(allocated(ONE_FIELD, varying({40: 50, 70: 3, 100: 1}))) == {40, 70, 100}
    assert lengths_in(allocated(ONE_FIELD, varying({40: 50, 100: 1}))) == {40, 100}


def test_two_fields_are_long_apart_from_each_other():
    recording = recorded(("ordinary", padded(40, 36)), ("worst", padded(100, 90)), ("ordinary", padded(40, 36)))
    counts = allocated(recording, varying({40: 50, 100: 1}, {36: 50, 90: 1}))
    batches = {(round(a / SIZE), round(b / SIZE)) for a, b in zip(counts[::2], counts[1::2], strict=True)}
    assert batches == {(40, 36), (100, 36), (40, 90), (100, 90)}


def test_every_micro_batch_of_a_step_is_drawn_on_its_own():
    light = ("ordinary", padded(40), padded(40))
    counts = allocated(recorded(light, ("worst", padded(40), padded(100)), light), varying({40: 50, 70: 3, 100: 1}))
    assert lengths_in(counts[::2]) == lengths_in(counts[1::2]) == {40, 70, 100}


def test_validation_has_its_own_lengths_and_its_own_last_batch():
    steps = [("ordinary", padded(10)), ("worst", padded(10)), ("ordinary", padded(10))]
    recording = recorded(*steps, ("evaluation", padded(200)), ("evaluation", padded(400)))
    assert lengths_in(allocated(recording, FIXED, varying({200: 50, 300: 3, 400: 1}))) == {10, 200, 300, 400}
    assert 3 * 400 in allocated(recording, FIXED, BatchShapes(length=SIZE + 3))


@pytest.mark.parametrize(("fixed_order", "first_lengths"), [(True, {40}), (False, {40, 100})])
def test_a_run_opens_with_the_longest_sample_only_if_the_order_can_put_it_first(fixed_order, first_lengths):
    stage = replace(varying({40: 10, 100: 1}), fixed_order=fixed_order)
    firsts = [list(LongerRun(ONE_FIELD, stage, FIXED, SIZE, seed).events())[1][1] for seed in range(24)]
    assert lengths_in(firsts) == first_lengths


@pytest.mark.parametrize("dropped", [True, False])
def test_gradients_are_alive_in_validation_only_if_they_were_in_the_trial(dropped):
    gradients, events, starts = WEIGHTS // 2, [(0, WEIGHTS)], {}
    for step, (kind, length) in enumerate([("ordinary", 40), ("worst", 100), ("ordinary", 40)], 1):
        starts[len(events)] = kind
        events += [(10 + step, SIZE * length), *[(step - 1, 0)] * (step > 1), (step, gradients), (10 + step, 0)]
    events += [(3, 0)] * dropped
    starts[len(events)] = "evaluation"
    events += [(20, SIZE * 400), (20, 0)]

    live, alive_in_validation = {}, set()
    run = LongerRun(Trace(events, starts, SIZE), varying({40: 50, 100: 1}), FIXED, SIZE, 0)
    for block, count in run.events():
        live[block] = count
        if count == SIZE * 400:
            alive_in_validation.add(gradients in live.values())
    assert alive_in_validation == {not dropped}


def test_packed_batches_vary_only_a_little_below_those_that_ran():
    recording = recorded(("ordinary", [901]), ("worst", [999]), ("ordinary", [901]))
    counts = allocated(recording, varying({1: 50, 100: 1}))
    assert 0.7 * 901 < min(counts) < 901
    assert max(counts) <= 999


def test_fixed_shapes_vary_only_in_the_last_batch():
    recording = recorded(*((kind, padded(10)) for kind in ("ordinary", "worst", "ordinary")))
    assert set(allocated(recording, BatchShapes(length=10 * SIZE + 2))) == {SIZE * 10, 2 * 10}


def test_a_long_evaluation_holds_no_more_batches_than_a_short_one():
    batch, events, starts = SIZE * 400, [*ONE_FIELD.events], dict(ONE_FIELD.starts)
    first = len(events)
    starts |= {first: "evaluation", first + 1: "evaluation"}
    events += [(first, batch), (first + 1, batch), (first, 0), (first + 1, 0)]
    starts[first + 3] = "setup"

    for seed in range(12):
        live, held = {}, []
        for block, count in LongerRun(Trace(events, starts, SIZE), FIXED, FIXED, SIZE, seed).events():
            live[block] = count
            held += [list(live.values()).count(batch)] * (count == batch)
        assert len(held) > 12
        assert max(held) <= 3  # the latest two, and the last of the pass before


def test_a_short_last_batch_opens_its_step_in_one_run_and_closes_it_in_another():
    recording = recorded(*((kind, padded(10), padded(10)) for kind in ("ordinary", "worst", "ordinary")))
    runs = [
        list(LongerRun(recording, BatchShapes(length=10 * SIZE + 2), FIXED, SIZE, 0, False, opens).events())
        for opens in (True, False)
    ]
    assert [[count for _, count in events if count][-2:] for events in runs] == [[20, 20], [SIZE * 10, 20]]


def test_thinning_keeps_the_first_and_last_two_micro_batches_and_what_outlives_the_rest():
    # Each micro-batch allocates a block, and frees the one before.
    events = [(0, 10)] + [event for block in range(1, 6) for event in ((block, 10 + block), (block - 1, 0))]
    starts = {0: "worst"} | dict.fromkeys(range(1, 11, 2), "micro-batch")
    assert thinned(events, starts) == (
        [(0, 10), (0, 0), (3, 13), (4, 14), (3, 0), (5, 15), (4, 0)],
        {0: "worst", 3: "micro-batch", 5: "micro-batch"},
    )


def test_the_longest_of_a_batch_follows_the_data():
    field, chance = FieldLengths.of({1: 990, 2: 10}), random.Random(0)
    share_long = statistics.mean(field.longest_among(50, chance) == 1 for _ in range(4000))
    assert share_long == pytest.approx(1 - 0.99**50, abs=0.03)


def test_the_profile_counts_each_varying_field_once():
    data = Sequences([5, 10, 10, 20], [8] * 4, [3, 3, 3, 12])
    profile = profile_data({"data": lambda size: [DataLoader(data, size, collate_fn=pad)]}, Settings())
    assert [field.shares for field in profile.training.fields] == [(0.25, 0.5, 1), (0.25, 1)]
    assert not profile.evaluation.shapes_vary


@pytest.mark.parametrize("shuffle", [True, False])
def test_the_profile_knows_whether_the_order_is_fixed(shuffle):
    source = {"data": lambda size: [DataLoader(Sequences([5, 10, 10, 20]), size, shuffle, collate_fn=pad)]}
    assert profile_data(source, Settings()).training.fixed_order is not shuffle


def test_a_size_that_fits_above_sizes_that_do_not_is_found():
    def fits(size):
        return size <= 400 or 470 <= size <= 506

    assert 500 <= next(filter(fits, descending(530))) <= 506


def test_a_pile_is_replayed_with_fewer_turns_than_were_traced():
    events, ends = [], []
    for _ in range(20):  # each turn keeps 7 MiB, a MiB a sample, and uses 70 MiB for a moment
        events += [(len(events), 7 * MIB), (len(events) + 1, 70 * MIB), (len(events) + 1, 0)]
        ends.append(len(events))
    pile = PileRun.of(events, ends, 1, SIZE, set(), PileShape(20, 20, True, 7 * MIB, 0))
    # Five turns of 28 samples keep 140 MiB; the twenty that were traced would keep 560.
    assert Replayer().serve(pile.events(28), 750 * MIB)
    assert not Replayer().serve(pile.events(28), 300 * MIB)


def test_sizes_beside_a_pile_are_tried_from_where_its_tensors_fill_the_memory():
    events, ends = [], []
    for _ in range(20):
        events += [(len(events), 7 * MIB), (len(events) + 1, 7 * MIB), (len(events) + 1, 0)]
        ends.append(len(events))
    pile = PileRun.of(events, ends, 1, SIZE, set(), PileShape(1000, 20, True, 7 * MIB, 0))
    # The pile is 7,000 MiB at any size, and a step takes a MiB a sample beside it.
    assert pile.tensor_limit(7100 * MIB, most=700) == 100
    assert pile.tensor_limit(8000 * MIB, most=700) == 700


@pytest.mark.parametrize(("short_size", "fits"), [(30, True), (40, False), (65, True)])
def test_a_compiled_short_batch_is_tuned_on_a_copy_that_the_cache_must_hold(short_size, fits):
    """Two blocks of 30 MiB share a segment of 70, but two of 40 do not. At 65 a copy would outdo the peak."""
    step = padded(MIB, MIB, MIB)
    trace = recorded(("ordinary", step), ("worst", step), ("ordinary", step))
    assert bool(Replayer().serve(trace.with_tuning_step(70, short_size), 220 * MIB)) == fits


@pytest.mark.parametrize(("lasting", "fits"), [((), True), ((200 * MIB,), False)])
def test_a_computed_pile_meets_what_came_to_stay_after_its_traced_pass(lasting, fits):
    """Each kept block wastes a third of its share of a small segment, which no sum of tensors shows."""
    events, ends = [], []
    for _ in range(20):
        events += [(len(events), 700 << 10), (len(events) + 1, 70 * MIB), (len(events) + 1, 0)]
        ends.append(len(events))
    pile = PileRun.of(events, ends, 1, SIZE, set(), PileShape(300, 20, True, 700 << 10, 0, True, lasting=lasting))
    assert bool(Replayer().serve(pile.events(SIZE), 520 * MIB)) == fits


@pytest.mark.parametrize("turns_per_step", [1, 4])
@pytest.mark.parametrize(("samples", "short_turns"), [(None, 0), (70, 0), (73, 9)])
def test_a_computed_pile_meets_each_epochs_short_batch(samples, short_turns, turns_per_step):
    events, ends = [], []
    for _ in range(16):
        events += [(len(events), 7 * MIB), (len(events) + 1, 70 * MIB), (len(events) + 1, 0)]
        ends.append(len(events))
    shape = PileShape(105, 16, False, 7 * MIB, 0, True, (), samples)
    pile = PileRun.of(events, ends, turns_per_step, SIZE, set(), shape)
    assert [count for _, count in pile.events(SIZE)].count(30 * MIB) == short_turns


def test_below_the_lowest_drawn_cost_a_batch_is_as_light_as_its_samples():
    shapes = varying({40: 5000, 100: 1}).with_drawn_costs((0.5, 0.5, 0.8))
    chance = random.Random(0)
    shares = {shapes.draw(SIZE, 0, chance)[0] for _ in range(100)}
    assert (min(shares), max(shares)) == (0.2, 0.8)


@pytest.mark.parametrize(("room_mib", "runs"), [(2000, 1), (1150, 3)])
def test_a_size_with_much_room_needs_one_longer_run(monkeypatch, room_mib, runs):
    steps = (("ordinary", padded(40 * MIB)), ("worst", padded(100 * MIB)), ("ordinary", padded(40 * MIB)))
    trace, seeds, events = recorded(*steps), [], LongerRun.events
    monkeypatch.setattr(LongerRun, "events", lambda run: seeds.append(run.seed) or events(run))
    longer = LongerRuns(trace.events, trace.starts, SIZE, (varying({40: 50, 100: 1}), FIXED), {})
    assert (Replayer().survive(longer.runs, SIZE, room_mib * MIB), len(seeds)) == (24, runs)
