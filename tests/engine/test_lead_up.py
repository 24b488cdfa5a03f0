"""How longer runs get to their first worst batch."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader

from batchfit.core.units import MIB
from batchfit.data.ascent import record_shares
from batchfit.memory.batch_shapes import BatchShapes, FieldLengths
from batchfit.memory.longer_runs import LongerRuns
from batchfit.memory.replay import Replayer, Runs
from batchfit.memory.trace import LateChange, Trace

SIZE = 7
RARELY_LONG = (FieldLengths.of({25: 100_000, 100: 1}),)


def steps_before_the_worst(shapes):
    """For each run, in MiB by the sample."""
    events = [(0, MIB), (1, 25 * SIZE * MIB), (1, 0), (3, 100 * SIZE * MIB), (3, 0), (5, 25 * SIZE * MIB), (5, 0)]
    runs = LongerRuns(events, {1: "ordinary", 3: "worst", 5: "ordinary"}, SIZE, (shapes, BatchShapes()), {}).runs
    for seed in runs.seeds:
        taken = [round(count / SIZE / MIB) for _, count in runs.events(SIZE, seed) if count > MIB]
        yield taken[: taken.index(100)]


def test_a_rare_batch_comes_early_in_some_runs_and_late_in_others():
    waits = [len(steps) for steps in steps_before_the_worst(BatchShapes(True, RARELY_LONG))]
    assert min(waits) <= 5 and max(waits) >= 20


@pytest.mark.parametrize(("usual_samples", "comes_first"), [(50 * SIZE, True), (10**9, False)])
def test_a_run_begins_with_the_worst_batch_unless_that_is_all_but_impossible(usual_samples, comes_first):
    shapes = BatchShapes(True, (FieldLengths.of({25: usual_samples, 100: 1}),))
    assert (sum(not steps for steps in steps_before_the_worst(shapes)) >= 3) == comes_first


def test_rare_work_also_meets_light_batches_and_keeps_its_own_size():
    sizes = [25, 100, 25, 100, 333]  # the last two in one step
    events = [
        (0, MIB),
        *(event for n, one in enumerate(sizes) for event in ((2 * n + 1, one * SIZE * MIB), (2 * n + 1, 0))),
    ]
    starts = {1: "ordinary", 3: "worst", 5: "ordinary", 7: "rare"}
    runs = LongerRuns(events, starts, SIZE, (BatchShapes(True, RARELY_LONG), BatchShapes()), {}).runs
    taken = [round(count / SIZE / MIB) for _, count in runs.events(SIZE, 0) if count > MIB]
    assert {before for before, one in itertools.pairwise(taken) if one == 333} == {25, 100}
    assert {*taken} == {25, 100, 333}


@pytest.mark.parametrize("odd_step", [0, 3], ids=["the first", "one that is left out"])
def test_a_step_after_a_small_batch_still_frees_the_output_of_the_one_before_it(odd_step):
    events, starts = [(0, 3 * MIB)], {}
    output = None
    for number, kind in enumerate(["ordinary", "worst", "ordinary", "left out", "rare"]):
        starts[len(events)] = kind
        before, output = output, len(events)
        events.append((output, 1000 if number == odd_step else SIZE * MIB))
        events += [(before, 0)] if before else []
    runs = LongerRuns(events, starts, SIZE, (BatchShapes(), BatchShapes()), {}).runs
    changes = ([1 if count else -1 for _, count in runs.events(SIZE, seed)] for seed in runs.seeds)
    assert max(max(itertools.accumulate(one)) for one in changes) == 3  # the weights, and two outputs


@pytest.mark.parametrize(("requests", "is_replayed"), [(10, True), (150_000, False)])
def test_only_a_short_trace_gets_spare_runs(requests, is_replayed):
    def events(_, seed):
        return [(0, 100 * MIB)] if seed == 9 else [(0, 1), (0, 0)] * requests

    assert Replayer().survive(Runs(events, list(range(10)), spare=8), SIZE, 10 * MIB) == (None if is_replayed else 2)


def test_some_runs_rise_as_the_data_does():
    shapes = BatchShapes(True, RARELY_LONG, shuffled=False, record_shares=(0.3, 0.6, 1.0))
    assert [25, 30, 30, 60, 60] in steps_before_the_worst(shapes)


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, (0.5, 1.0)),
        ({"batch_sampler": iter([[1, 3], [0, 2]])}, ()),
        ({"batch_sampler": [[1, 3], [0, 2]]}, (0.25, 0.5, 1.0)),
        ({"shuffle": True}, ()),
    ],
    ids=["in order", "used up by a look", "batch sampler", "shuffled"],
)
def test_the_rise_is_read_from_an_order_that_the_real_run_has_too(options, shares):
    assert record_shares(DataLoader(torch.arange(4), **options), [2, 1, 4, 1]) == shares


@pytest.mark.parametrize("first_bytes", [10 * SIZE * MIB, 20 * MIB + 1], ids=["full", "short"])
def test_sorted_data_ascends_to_its_worst_batch_though_the_trials_first_step_had_one(first_bytes):
    counts = [first_bytes, *(length * SIZE * MIB for length in (100, 10, 100, 10, 10))]
    events = [(0, MIB), *(event for n, count in enumerate(counts) for event in ((2 * n + 1, count), (2 * n + 1, 0)))]
    starts = {1: "ordinary", 3: "micro-batch", 5: "worst", 7: "micro-batch", 9: "ordinary", 11: "micro-batch"}
    shapes = BatchShapes(True, RARELY_LONG, shuffled=False, record_shares=(0.1, 0.5, 1.0))
    runs = LongerRuns(events, starts, SIZE, (shapes, BatchShapes()), {}).runs
    taken = [round(count / SIZE / MIB) for _, count in runs.events(SIZE, 6) if count > MIB]
    assert taken[1 : taken.index(100)] == [*[10] * 5, *[50] * 4]


@pytest.mark.parametrize(("size", "buffers_mib"), [(1, {10, 108}), (14, {108})])
def test_a_reductions_buffer_follows_the_batch_only_until_it_is_full(size, buffers_mib):
    counts = [SIZE * MIB, 70 * MIB, 1000 * SIZE * MIB, 108 * MIB, SIZE * MIB, 70 * MIB]
    events = [(0, MIB), *(event for n, count in enumerate(counts) for event in ((2 * n + 1, count), (2 * n + 1, 0)))]
    change = LateChange(fixed_counts=frozenset({108 * MIB}), buffer_counts=frozenset({70 * MIB, 108 * MIB}))
    trace = Trace(events, {1: "ordinary", 5: "worst", 9: "ordinary"}, SIZE, change)
    assert {count // MIB for _, count in trace.at_size(size) if count} - {1, size, 1000 * size} == buffers_mib


@pytest.mark.parametrize(("usual_mib", "is_replayed"), [(90, True), (50, False)])
def test_calm_runs_of_a_fixed_order_speak_for_the_others_only_with_much_room(usual_mib, is_replayed):
    def events(_, seed):
        return [(0, (120 if seed == 5 else usual_mib) * MIB)]

    runs = Runs(events, list(range(10)), may_stop_if_calm=True, are_unlike=True)
    assert (Replayer().survive(runs, SIZE, 100 * MIB) is None) == is_replayed


def test_sorted_data_comes_to_its_top_after_different_numbers_of_records():
    shapes = BatchShapes(True, RARELY_LONG, shuffled=False, record_shares=(*(n / 100 for n in range(10, 26)), 1.0))
    ascents = [steps for steps in steps_before_the_worst(shapes) if steps[:1] == [10] and steps == sorted(steps)]
    assert len({len(set(steps)) for steps in ascents}) >= 5 and {steps[-1] for steps in ascents} == {25}


def test_rare_work_comes_before_the_first_worst_batch_in_some_runs():
    counts = [length * SIZE * MIB for length in (25, 100, 25, 333)]
    events = [(0, MIB), *(event for n, count in enumerate(counts) for event in ((2 * n + 1, count), (2 * n + 1, 0)))]
    starts = {1: "ordinary", 3: "worst", 5: "ordinary", 7: "rare"}
    shapes = BatchShapes(True, RARELY_LONG, shuffled=False, record_shares=(0.3, 0.6, 1.0))
    runs = LongerRuns(events, starts, SIZE, (shapes, BatchShapes()), {}).runs
    taken = ([round(count / SIZE / MIB) for _, count in runs.events(SIZE, seed)] for seed in runs.seeds)
    assert {run.index(333) < run.index(60) for run in taken if 60 in run} == {True, False}


def test_each_micro_batch_of_a_rare_step_has_a_batch_of_its_own():
    counts = [length * SIZE * MIB for length in (25, 100, 25, 100, 100, 100, 100, 333)]
    events = [(0, MIB), *(event for n, count in enumerate(counts) for event in ((2 * n + 1, count), (2 * n + 1, 0)))]
    starts = {1: "ordinary", 3: "worst", 5: "ordinary", 7: "rare"} | dict.fromkeys((9, 11, 13), "micro-batch")
    runs = LongerRuns(events, starts, SIZE, (BatchShapes(True, RARELY_LONG), BatchShapes()), {}).runs
    taken = [round(count / SIZE / MIB) for seed in runs.seeds for _, count in runs.events(SIZE, seed) if count]
    assert len({tuple(taken[at - 4 : at]) for at, one in enumerate(taken) if one == 333}) == 2**4


def test_an_evaluation_in_the_very_first_step_is_no_measure_of_the_batches():
    counts = [length * SIZE * MIB for length in (25, 333, 100, 25)]
    events = [(0, MIB), *(event for n, count in enumerate(counts) for event in ((2 * n + 1, count), (2 * n + 1, 0)))]
    starts = {1: "ordinary", 5: "worst", 7: "ordinary"}
    runs = LongerRuns(events, starts, SIZE, (BatchShapes(True, RARELY_LONG), BatchShapes()), {}).runs
    first, evaluation, *later = [round(count / SIZE / MIB) for _, count in runs.events(SIZE, 0) if count > MIB]
    assert (first, evaluation, {*later}) == (25, 333, {25, 100})
