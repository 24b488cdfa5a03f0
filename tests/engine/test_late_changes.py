"""What comes after a trial's first steps holds for the longer runs too, and the trial gets there with full batches."""

import argparse
import itertools
import re

import pytest

from batchfit.core.units import MIB
from batchfit.memory.batch_shapes import BatchShapes
from batchfit.memory.events import STREAM_SHIFT
from batchfit.memory.longer_runs import LongerRuns
from batchfit.memory.replay import Replayer
from batchfit.pacing import fast_forward, stops
from batchfit.pacing.time_spent import TimeSpent
from batchfit.programs.inside.counters import Counters
from batchfit.programs.inside.frames import Place
from batchfit.recording.allocations import Allocations
from batchfit.recording.costs import ANY_BATCH, Costs
from batchfit.recording.forced_bound import WIDEST
from batchfit.recording.learned import Draw, Learned, Mark, Pile, Position
from batchfit.recording.loop_book import LoopBook, Reading
from batchfit.recording.loops import ORDINARY, SMALL, Count, Loop, Target
from batchfit.recording.novelty import WIDTH
from batchfit.recording.piles import PassLevels, missing_bytes
from batchfit.recording.recording import WITHOUT_GRADIENTS
from batchfit.verdict import judge
from batchfit.verdict.trace_parts import opening_of
from tests.engine.runs import recording_of


def traced(steps):
    """Each step takes one block for a moment, and may keep another. The first three are the opening."""
    events, ends = [(0, MIB)], [1]
    for passing_mib, kept_mib in steps:
        block = len(events)
        events += [(block, passing_mib * MIB), (block, 0)]
        events += [(len(events), kept_mib * MIB + 1)] if kept_mib else []
        ends.append(len(events))
    return Allocations(events=events, opening_bounds=ends[:4], step_ends=ends[1:])


@pytest.mark.parametrize(("room_mib", "survives"), [(450, True), (350, False)])
def test_memory_that_comes_to_stay_is_in_the_longer_runs(room_mib, survives):
    events, starts, change = opening_of(traced([(100, 0)] * 3 + [(100, 300), (100, 0)]))
    assert (change.lasting, change.growth) == ((300 * MIB + 1,), 1.0)
    runs = LongerRuns(events, starts, 16, (BatchShapes(), BatchShapes()), {}, change).runs
    assert bool(Replayer().survive(runs, 16, room_mib * MIB)) == survives


@pytest.mark.parametrize(("room_mib", "survives"), [(600, True), (450, False)])
def test_a_rare_step_meets_the_memory_that_came_to_stay_after_the_trial_ran_it(room_mib, survives):
    events, starts, change = opening_of(traced([(100, 0)] * 3 + [(200, 0), (100, 0), (100, 300), (100, 0)]))
    runs = LongerRuns(events, starts, 16, (BatchShapes(), BatchShapes()), {}, change).runs
    assert bool(Replayer().survive(runs, 16, room_mib * MIB)) == survives


@pytest.mark.parametrize(("steps_after", "growth"), [(1, 1.5), (20, 1.0)])
def test_a_heavier_step_is_growth_if_it_is_among_the_last(steps_after, growth):
    *_, change = opening_of(traced([(100, 0)] * 5 + [(150, 0)] + [(100, 0)] * steps_after))
    assert change.growth == growth


def test_an_evaluation_among_the_last_steps_is_no_growth():
    allocations = traced([(100, 0)] * 6)
    for block in range(100, 108, 2):
        allocations.events += [(block, 250 * MIB), (block, 0)]
    allocations.step_ends.append(len(allocations.events))
    _, starts, change = opening_of(allocations)
    assert "rare" in starts.values() and change.growth == 1.0


def test_a_final_evaluation_ends_each_longer_run_and_hides_no_growth():
    allocations = traced([(100, 0)] * 5 + [(150, 0)])
    allocations.events += [(100, 250 * MIB), (100, 0), (0, 0)]
    events, starts, change = opening_of(allocations)
    runs = LongerRuns(events, starts, 16, (BatchShapes(), BatchShapes()), {}, change).runs
    counts = [count for _, count in runs.events(16, 0)]
    assert counts.count(250 * MIB) == 1 and counts[-1] == 250 * MIB
    assert change.growth == 1.5 and (0, 0) not in events


def test_a_final_evaluation_follows_a_short_batch_in_some_runs_and_a_full_one_in_others():
    allocations = traced([(96, 0)] * 6)
    allocations.events += [(100, 250 * MIB), (100, 0), (0, 0)]
    events, starts, change = opening_of(allocations)
    runs = LongerRuns(events, starts, 16, (BatchShapes(length=168), BatchShapes()), {}, change).runs
    last_steps = {[count for _, count in runs.events(16, seed) if count > MIB][-2] for seed in runs.seeds}
    assert last_steps == {48 * MIB, 96 * MIB}


def test_the_join_of_a_pile_is_no_step_of_the_longer_runs():
    allocations = traced([(100, 10)] * 30)
    pile = [block for block, count in allocations.events if count == 10 * MIB + 1]
    allocations.piling_turn_ends = list(allocations.step_ends)
    allocations.events += [(1000, 300 * MIB), (1000, 0), *((block, 0) for block in pile)]
    allocations.step_ends.append(len(allocations.events))
    events, _, change = opening_of(allocations)
    assert (1000, 300 * MIB) not in events and change.growth == 1.0


@pytest.mark.parametrize(("backward_passes_at_end", "starts"), [(2, [10]), (3, [10, 20])])
def test_an_update_after_the_loop_over_micro_batches_is_no_micro_batch(backward_passes_at_end, starts):
    recording = recording_of()
    recording.allocations.is_open = True
    book = LoopBook(recording)
    book.begin(Loop("steps", "", is_range=True), 400, Reading())
    for recording.backward_passes, position in ((1, 10), (2, 20)):
        book.end_micro_batch(position)
    recording.backward_passes = backward_passes_at_end
    book.end_step(30)
    assert list(recording.allocations.step_starts) == starts


@pytest.mark.parametrize(("between_mib", "growth"), [(2, 1.5), (100, 1.0)])
def test_a_heavier_step_that_recurs_at_the_end_is_growth_unless_early_ones_recur_too(between_mib, growth):
    *_, change = opening_of(traced([(100, 0)] * 5 + [(150, 0)] + [(between_mib, 0)] * 20 + [(150, 0)]))
    assert change.growth == growth


@pytest.mark.parametrize("shapes_vary", [True, False])
def test_growth_is_replayed_both_as_a_leap_and_as_a_slow_rise(shapes_vary):
    events, starts, change = opening_of(traced([(100, 0)] * 5 + [(170, 0), (100, 0)]))
    runs = LongerRuns(events, starts, 16, (BatchShapes(shapes_vary), BatchShapes()), {}, change).runs
    leaps = []
    for seed in runs.seeds:
        records = itertools.accumulate((count / MIB for _, count in runs.events(16, seed)), max)
        heavy = [record for record in records if record >= 100]
        assert heavy[-1] == pytest.approx(170, rel=0.01)
        leaps.append(max((after - before for before, after in itertools.pairwise(heavy)), default=70))
    assert min(leaps) < 11 and max(leaps) > 69


@pytest.mark.parametrize("shapes_vary", [True, False])
def test_the_grown_heavy_step_recurs_with_only_usual_steps_between(shapes_vary):
    """Where a usual step has left its output, the second heavy one can pin a segment that the first has made."""
    allocations = traced([(100, 0), (100, 0), (60, 0), (100, 0), (170, 0), (100, 0)])
    events, starts, change = opening_of(allocations)
    shapes = BatchShapes(shapes_vary, length=17)  # its last batch has one sample
    runs = LongerRuns(events, starts, 16, (shapes, BatchShapes()), {}, change).runs
    orders = ([count / MIB for _, count in runs.events(16, seed) if count] for seed in runs.seeds)
    letters = ("".join("H" if mib > 169 else "u" if mib > 30 else "s" for mib in order) for order in orders)
    assert sum(bool(re.search("Hu+H", order)) for order in letters) > len(runs.seeds) / 8


@pytest.mark.parametrize(("fixed_mib", "at_half_the_size"), [((), {50, 150}), ((100, 300), {50, 300})])
def test_a_late_block_that_another_size_made_too_does_not_follow_the_size(fixed_mib, at_half_the_size):
    events, starts, change = opening_of(traced([(100, 0)] * 4 + [(300, 0)] + [(100, 0)] * 20))
    change = change._replace(fixed_counts=frozenset(mib * MIB for mib in fixed_mib))
    longer = LongerRuns(events, starts, 16, (BatchShapes(), BatchShapes()), {}, change)
    assert {count // MIB for _, count in longer.as_validated(8) if count > MIB} == at_half_the_size


@pytest.mark.parametrize(("steps_left", "kind"), [(50, SMALL), (1, ORDINARY)])
def test_a_run_that_a_count_ends_within_a_pass_ends_on_full_batches(steps_left, kind):
    recording = recording_of()
    loop = Loop("train", "", is_range=False, can_lighten=True, works=True, trains=True, turns=20)
    recording.course.loops["train"] = loop
    recording.earlier.walked_briefly.add("train")
    run = LoopBook(recording).begin(loop, 400, Reading())
    run.index, run.works, run.has_full_turn = 19, True, True
    loop.counts = {"step": Count(20, 1)}
    loop.targets = [Target("step", 20 + steps_left, ends_loop=True)]
    assert fast_forward.next_batch(recording, run, TimeSpent(0, 100)).kind == kind


def test_steps_whose_micro_batches_come_from_a_loader_are_no_epochs():
    recording = recording_of(optimizer_steps=3)
    steps, parts = Loop("steps", "", is_range=True, turns=3), Loop("parts", "", is_range=True)
    loader = Loop("loader", "", is_range=False, driver=parts)
    steps.inner = {parts, loader}
    run = LoopBook(recording).begin(steps, 400, Reading())
    assert not fast_forward.has_epochs_in(recording, run)
    loader.driver = None
    assert fast_forward.has_epochs_in(recording, run)


@pytest.mark.parametrize(("at_end", "is_near"), [(True, False), (False, True)])
def test_what_follows_the_whole_run_calls_for_no_worst_batch_in_every_step(at_end, is_near):
    mark = Mark(1, {"parts": Position(129, 3, 520, at_end)}, 130, "train.py:9")
    recording = recording_of(earlier=Learned(marks={"train.py:9": mark}))
    run = LoopBook(recording).begin(Loop("parts", "", is_range=True), 4, Reading())
    run.index = 2
    assert stops.is_near(recording, run) == is_near


def test_a_generators_loop_does_not_enclose_the_loop_that_takes_from_it():
    """Each would keep the other at its mark, so that every step made the same draw."""
    book = LoopBook(recording_of())
    parts = Loop("parts", "", is_range=True, works=True)
    generator = Loop("generator", "", is_range=True, driver=parts)
    book.begin(generator, 400, Reading())
    book.begin(parts, 2, Reading())
    assert not generator.inner


@pytest.mark.parametrize(("heavier", "is_drawn"), [(range(100, 160, 3), True), (range(300, 360, 3), False)])
def test_beside_data_that_varies_a_drawn_cost_is_told_from_a_rare_kind_of_step(heavier, is_drawn):
    costs = Costs(2, least_of_worst_batch=100)
    for index in range(400):
        costs.add(heavier[index * 7 % 400 // 20] if index % 9 == 0 else 30 + index * 37 % 60, ANY_BATCH, False)
    assert (costs.spread() is not None) == is_drawn


def taking_from_a_loader():
    book = LoopBook(recording_of())
    steps = Loop("steps", "", is_range=True)
    loader = Loop("loader", "", is_range=False, driver=steps, worst_count=1, was_lightened=True)
    steps.inner = {loader}
    book.begin(loader, None, Reading())
    return book, book.begin(steps, 400, Reading()), loader


def test_the_last_steps_make_the_widest_draw_again_also_where_a_loader_has_it():
    book, run, loader = taking_from_a_loader()
    turns = stops.closing_turns(run.loop)
    loader.draws = {"a branch": Draw({}, 1), WIDEST: Draw({}, 2)}
    book.close_run(run)
    assert loader.draws_left == [Draw({}, 2), Draw({}, 1)]
    assert stops.closing_turns(run.loop) == turns + 3  # the two draws, and the ordinary step between them


def test_a_count_of_samples_keeps_its_rate_when_the_loader_turns_to_small_batches():
    _, run, loader = taking_from_a_loader()
    counters, program = Counters(), argparse.Namespace(done=0)
    counters.add("done", Place(program, "done"))
    before = ORDINARY
    for run.index, kind in enumerate([ORDINARY] * 4 + [SMALL] * 4 + [ORDINARY] * 4 + [SMALL] * 4):
        run.kinds.append(before)
        loader.current.kinds.append(before := kind)
        program.done += 2 if kind == SMALL else 16
        counters.read(run, {"the test's operand": program.done})
        assert program.done == 16 * (run.index + 1)
        assert run.index < 2 or [count.rate for count in run.loop.counts.values()] == [16, 16]


@pytest.mark.parametrize(("tiny_blocks", "are_replayed"), [(10, False), (300, True)])
def test_tiny_blocks_of_a_fixed_size_are_left_out_of_replays_unless_they_add_up(tiny_blocks, are_replayed):
    events, starts = [], {}
    for kind in ("ordinary", "worst", "ordinary"):
        starts[first := len(events)] = kind
        counts = [100 * MIB, 4096, *[10_001] * tiny_blocks]  # the size divides the second
        events += enumerate(counts, first)
        events += [(block, 0) for block in range(first, first + len(counts))]
    runs = LongerRuns(events, starts, 16, (BatchShapes(), BatchShapes()), {}).runs
    assert {count for _, count in runs.events(16, 0)} == {0, 100 * MIB, 4096, *[10_001] * are_replayed}


@pytest.mark.parametrize(("piles_up", "kind"), [(True, ORDINARY), (False, SMALL)])
def test_a_loader_serves_full_batches_to_the_pile_of_the_loop_around_its_micro_batches(piles_up, kind):
    piles = {"steps": Pile(0, None, True, True)} if piles_up else {}
    recording = recording_of(earlier=Learned(never_cut={"loader"}, piles=piles))
    steps, parts = Loop("steps", "", is_range=True), Loop("parts", "", is_range=True)
    loader = Loop("loader", "", is_range=False, driver=parts, can_lighten=True, works=True, trains=True, turns=20)
    steps.inner = {parts, loader}
    recording.course.loops |= {"steps": steps, "parts": parts, "loader": loader}
    book = LoopBook(recording)
    book.begin(steps, 640, Reading())
    run = book.begin(loader, 400, Reading())
    run.index, run.works = 19, True
    assert fast_forward.next_batch(recording, run, TimeSpent(0, 100)).kind == kind


def test_a_pile_whose_turns_had_small_batches_is_not_taken_for_built():
    levels = PassLevels(0, 100, 0, small_rises=[10] * 90, full_rises=[1000] * 10, turns=100, is_whole=True)
    assert missing_bytes(Pile(0, None, True, True), [levels], 100) == 90 * 990


@pytest.mark.parametrize(("size", "largest"), [(16, 16), (33, 34), (400, 404)])
def test_some_runs_are_a_sample_larger_where_the_margin_holds_that(size, largest):
    events, starts, change = opening_of(traced([(16, 0)] * 3))
    runs = LongerRuns(events, starts, 16, (BatchShapes(shapes_vary=True), BatchShapes()), {}, change).runs
    assert max(count for seed in runs.seeds for _, count in runs.events(size, seed)) == largest * MIB


@pytest.mark.parametrize(("fixed", "mib_at_half"), [((), 100), ((100 * MIB + 1,), 100), ((7 * MIB + 1,), 50)])
def test_a_block_that_the_size_does_not_divide_follows_it_if_another_size_lacks_it(fixed, mib_at_half):
    allocations = traced([(100, 0)] * 4)
    allocations.events = [(block, count + (count > MIB)) for block, count in allocations.events]
    events, starts, change = opening_of(allocations)
    change = change._replace(fixed_counts=frozenset(fixed))
    longer = LongerRuns(events, starts, 16, (BatchShapes(), BatchShapes()), {}, change)
    assert {count // MIB for _, count in longer.as_validated(8) if count > MIB} == {mib_at_half}


@pytest.mark.parametrize("is_captured", [True, False])
def test_the_steps_that_lead_up_to_a_captured_graph_are_not_repeated(is_captured):
    """They ran on a side stream, whose cache would be in the way of the graph's."""
    events, ends = [(0, MIB)], [1]
    for stream in (1, 1, 1, 2):
        events += [(events[-1][0], 0)] if len(events) > 1 else []  # the last step's gradient
        block = stream << STREAM_SHIFT | len(events)
        events += [(block, 800 * MIB), (block, 0), (block + 2, 3 * MIB + 1)]
        ends.append(len(events))
    allocations = Allocations(events=events, opening_bounds=ends, step_ends=ends[1:], is_captured=is_captured)
    assert judge(recording_of(allocations=allocations)).trial.fits == is_captured


@pytest.mark.parametrize(("steps", "has_short_batch"), [(1, False), (4, True)], ids=["a rare one", "the new usual one"])
def test_a_late_step_with_more_work_gets_the_short_batch_once_it_is_the_usual_one(steps, has_short_batch):
    allocations = traced([(100, 0)] * 5)
    events = allocations.events
    for counts in [(100, 160)] * steps + [(100,)] * (4 - steps):
        blocks = range(len(events), len(events) + len(counts))
        events += [*zip(blocks, (count * MIB for count in counts), strict=True), *((block, 0) for block in blocks)]
        allocations.step_ends.append(len(events))
    events, starts, change = opening_of(allocations)
    runs = LongerRuns(events, starts, 16, (BatchShapes(length=16 * 50 + 12), BatchShapes()), {}, change).runs
    assert (120 * MIB in {count for _, count in runs.events(16, 0)}) == has_short_batch


def test_what_comes_to_stay_with_a_new_step_may_follow_each_short_batch():
    allocations = traced([(100, 0)] * 3 + [(100, 3)] * 5)
    events = allocations.events
    for _ in range(4):
        block = len(events)
        events += [(block, 100 * MIB), (block + 1, 160 * MIB), (block, 0), (block + 1, 0)]
        allocations.step_ends.append(len(events))
    events, starts, change = opening_of(allocations)
    runs = LongerRuns(events, starts, 16, (BatchShapes(length=16 * 50 + 12), BatchShapes()), {}, change).runs
    taken = [count // MIB for _, count in runs.events(16, 2) if count]
    assert [before for before, one in itertools.pairwise(taken) if one == 3] == [120] * 5


def test_of_late_steps_that_are_as_full_the_one_that_keeps_nothing_is_repeated():
    allocations = traced([(100, 0)] * 4)
    events = allocations.events
    for keeps in (True, False, False):
        events += [(len(events), 6 * MIB + 1)] * keeps
        events += [(len(events), 200 * MIB), (len(events), 0)]
        allocations.step_ends.append(len(events))
    *_, change = opening_of(allocations)
    assert change.lasting == (6 * MIB + 1,)


@pytest.mark.parametrize(("length", "is_met"), [(9, True), (2, False)])
def test_a_full_batch_with_added_rows_meets_a_width_that_a_tiny_one_had(length, is_met):
    recording = recording_of(earlier=Learned(marks={WIDTH + "call": Mark(9, {}, 0, "train.py:1")}))
    LoopBook(recording).note_input("call", "train.py:1", (recording.request.size + 1, length))
    assert (not recording.course.novelty.awaited) == is_met


@pytest.mark.parametrize(("rows", "is_its_cost"), [(2, True), (16, False)])
def test_an_evaluation_at_full_size_is_no_cost_of_the_small_batch_before_it(rows, is_its_cost):
    recording = recording_of()
    book = LoopBook(recording)
    loop = recording.course.loops["loader"] = Loop("loader", "", is_range=False, batch_size=16)
    run = book.begin(loop, 400, Reading())
    book.serve_batch(run, SMALL, cuts_pass=False, seconds=0)
    book.note_input(WITHOUT_GRADIENTS, "train.py:9", (rows, 233))
    assert run.has_other_batches != is_its_cost


def test_the_worst_step_is_counted_in_steps_where_a_loop_goes_over_micro_batches():
    recording = recording_of()
    recording.allocations.is_open = True
    book = LoopBook(recording)
    loop = Loop("micro-batches", "", is_range=True, worst_count=1)
    for step in range(3):
        run = book.begin(loop, 4, Reading())
        recording.steps.append(None)
        for index in range(4):
            if (step, index) == (1, 2):
                loop.prove()
            book.serve_index(run, index, 0.0)
        book.end_step(10 * step + 10)
    assert recording.allocations.worst_steps == {1}


@pytest.mark.parametrize(
    ("steps", "singled_out", "kinds"),
    [
        ([30, 100, 100, 400, 30], [3], ["ordinary", "worst", "worst", "rare", "ordinary"]),
        ([30, 100, 100, 100, 400], [4], ["ordinary", "worst", "worst", "ordinary", "rare"]),
        ([30, 100, 100, 100, 30], [3], ["ordinary", "worst", "worst", "worst", "ordinary"]),
        ([30, 100, 100, 400, 30], [], ["ordinary", "worst", "worst", "worst", "ordinary"]),
    ],
    ids=["an evaluation", "in the last step", "a line in a log", "a heavier batch"],
)
def test_work_that_comes_by_the_count_is_rare_among_the_first_steps_too(steps, singled_out, kinds):
    allocations = traced([(mib, 0) for mib in steps])
    allocations.opening_bounds = [1, *allocations.step_ends]
    allocations.worst_steps = {1, 2, 3}
    allocations.singled_out_ends = [allocations.step_ends[number] for number in singled_out]
    assert list(opening_of(allocations)[1].values()) == kinds


def test_a_late_step_keeps_its_micro_batches_apart():
    allocations = traced([(100, 0)] * 5 + [(100, 0), (400, 0)] + [(100, 0)] * 20)
    allocations.step_starts[allocations.step_ends.pop(5)] = "micro-batch"
    _, starts, _ = opening_of(allocations)
    assert [starts[at] for at in sorted(starts)][-2:] == ["rare", "micro-batch"]
