"""Which batch comes next, and when to stop. "o" is an ordinary batch, "W" a worst one and "." a small one."""

import re

import pytest

from batchfit.core.requests import Stretch
from batchfit.core.units import MIB
from batchfit.pacing import ending, short, timed
from batchfit.pacing.time_spent import TimeSpent
from batchfit.recording.allocations import Allocations
from batchfit.recording.learned import Learned, Pile
from batchfit.recording.loop_book import Reading
from batchfit.recording.loops import Loop
from batchfit.recording.recording import StepEnd
from batchfit.recording.stretches import Lap, Stretches
from batchfit.verdict.lessons import lessons_of
from tests.engine.runs import Pretence, recording_of


@pytest.mark.parametrize(
    ("trial", "options", "served", "why"),
    [
        ("probe", {}, "oWoo", "proof is done"),
        ("probe", {"worst_count": 2}, "oWWoo", "proof is done"),
        ("probe", {"accumulation": 3}, r"oWo" "ooW" "ooo" r"\.\.o", "proof is done"),
        ("validation", {}, r"oWo\.{1027}o", "proof is done"),
        ("validation", {"can_lighten": False}, "oWoo", "proof is done"),
        ("validation", {"event_at": 500}, r"oWo\.{498}oWo\.{526}o", "proof is done"),
        ("scout", {}, r"oWo\.{1027}o", "proof is done"),
    ],
)
def test_a_loader_gets_a_proof_then_small_batches_and_a_full_last_one(trial, options, served, why):
    run = Pretence(recording_of(trial))
    assert re.fullmatch(served, run.loader(100_000, **options))
    assert why in run.reasons[-1]


@pytest.mark.parametrize(("accumulation", "lag"), [(2, 1), (4, 1), (2, 3)])
def test_a_loader_that_is_read_ahead_under_accumulation_is_cut_after_full_batches(accumulation, lag):
    served = Pretence(recording_of(), seconds=200).loader(10_000, accumulation, lag=lag)
    assert len(served) < 100 and len(served) % accumulation == 0
    assert "." in served and served.endswith("o" * (lag + 1))


def test_a_walk_ends_when_its_share_of_the_time_is_spent():
    run = Pretence(recording_of(), seconds=100)
    assert run.loader(100_000) == "oWo" + "." * 37 + "o"
    assert "time is running out" in run.reasons[-1]


@pytest.mark.parametrize(
    ("signs", "turns"),
    [({}, 1031), ({"has_waiting_branch": True}, 10_031)],
)
def test_a_sign_in_the_programs_text_keeps_a_validation_walking(signs, turns):
    recording = recording_of()
    vars(recording.course).update(signs)
    assert len(Pretence(recording).loader(100_000)) == turns


def test_a_loop_that_the_program_needs_whole_is_lightened_and_not_cut():
    assert Pretence(recording_of("probe", Learned(never_cut={"train"}))).loader(10) == "oWo......o"


def test_a_later_trial_brings_the_worst_batch_to_where_the_scout_met_something():
    scout = recording_of("scout")
    Pretence(scout).loader(100_000, event_at=200)
    served = Pretence(recording_of("probe", lessons_of(scout))).loader(100_000, event_at=200)
    assert served[200] == "W" and set(served[3:198]) == {"."} and len(served) < 210


@pytest.mark.parametrize(
    ("trial", "kept_bytes", "seconds", "full_turns"),
    [
        ("validation", MIB, 1e9, range(200, 201)),
        ("validation", MIB, 100, range(17, 40)),
        ("probe", MIB, 1e9, range(17, 40)),
    ],
)
def test_only_a_validation_with_time_for_it_builds_a_whole_pile(trial, kept_bytes, seconds, full_turns):
    recording = recording_of(trial, Learned(piles={"train": Pile(0, None, False, False)}))
    assert len(Pretence(recording, seconds, kept_bytes).loader(200).replace(".", "")) in full_turns


@pytest.mark.parametrize(
    ("trial", "indices"), [("probe", [0, 1, 2, 9998, 9999]), ("validation", [0, 1, 2, 9998, 9999])]
)
def test_a_range_is_jumped_through_to_its_last_turns(trial, indices):
    assert Pretence(recording_of(trial)).range(10_000) == indices


def test_the_scout_visits_round_and_named_steps_of_a_range():
    recording = recording_of("scout")
    recording.course.named_numbers = frozenset([77_777])
    indices = Pretence(recording).range(1_000_000)
    assert {1029, 77_776, 77_777, 500_000, 999_999} <= set(indices) and len(indices) < 1200


@pytest.mark.parametrize(
    ("trial", "earlier", "work", "seconds", "reason"),
    [
        ("validation", Learned(), 100, 9, ""),
        ("validation", Learned(), 100, 10, "its 10 s are spent"),
        ("validation", Learned(), 3, 1000, ""),  # it has yet to prove its steps
        ("probe", Learned(), 100, 1, "a probe only measures, and it has met all that the scout did"),
        ("probe", Learned(reached_end=True), 100, 1, ""),
        ("scout", Learned(), 100, 1, ""),
    ],
)
def test_when_a_program_is_stopped(trial, earlier, work, seconds, reason):
    assert ending.reason_to_stop(recording_of(trial, earlier, work=work), TimeSpent(seconds, 10)) == reason


@pytest.mark.parametrize(
    ("lead", "worst_count", "is_traced", "order"),
    [
        (0, 0, False, [None, 0, None]),
        (0, 2, False, [None, 0, 1, None]),
        (1, 0, False, [None, None, 0]),
        (1, 0, True, [None, None, 0, None]),
    ],
)
def test_a_short_trial_has_its_worst_batches_between_ordinary_steps(lead, worst_count, is_traced, order):
    plan = short.plan(recording_of(allocations=Allocations(is_open=is_traced)), lead, worst_count)
    assert [plan.worst_at(step) for step in range(plan.steps)] == order


@pytest.mark.parametrize(
    ("trial", "steps", "doubt"),
    [
        ("validation", [StepEnd(MIB)] * 3, ""),
        ("probe", [StepEnd(MIB, compilations=n) for n in range(3)], "the last step compiled a new graph"),
        ("probe", [StepEnd(MIB, compilations=n) for n in range(13)], ""),
        ("probe", [StepEnd(n * MIB) for n in range(3)], ""),
        ("validation", [StepEnd(n * MIB) for n in range(3)], "memory grew in the last step"),
        ("validation", [StepEnd(n * MIB) for n in range(6)], ""),  # which proves the trend
        ("validation", [StepEnd(MIB, retries=n) for n in range(3)], "the allocator had to retry in the last step"),
        ("validation", [StepEnd(MIB, peak_bytes=n * 10 * MIB) for n in range(3)], "the peak rose in the last step"),
    ],
)
def test_it_goes_on_while_the_last_step_leaves_a_doubt(trial, steps, doubt):
    assert short.doubt(recording_of(trial, steps=steps), short.ShortPlan(0, 1, 3)) == doubt


@pytest.mark.parametrize(
    ("step_seconds", "workers", "runs_ahead", "steps"),
    [
        (0.1, 0, False, {"warm-up": [1, 2, 4], "measured": [4] * 5}),
        (2.0, 0, True, {"warm-up": [1], "measured": [1] * 3, "device alone": [1]}),
        (0.2, 3, False, {"warm-up": [3, 3], "measured": [3] * 5}),
    ],
)
def test_a_timing_warms_up_until_stretches_are_long_and_queues_are_used(step_seconds, workers, runs_ahead, steps):
    so_far = Stretches(loader_workers=workers, queued_batches=2 * workers)
    while wanted := timed.next_stretch(so_far, runs_ahead):
        so_far.laps.append(Lap(*wanted, Stretch(1, wanted.steps * step_seconds, 0)))
    expected = [(purpose, count) for purpose, counts in steps.items() for count in counts]
    assert [lap[:2] for lap in so_far.laps] == [("first step", 1), *expected]


def test_a_probe_is_not_stopped_as_the_last_awaited_work_begins():
    pretence = Pretence(recording_of("probe"))
    pretence.loader(100)
    recording = pretence.recording
    assert ending.reason_to_stop(recording, TimeSpent(1, 10))
    pretence.book.note_call("forward at train.py:9", "train.py:9")
    assert not ending.reason_to_stop(recording, TimeSpent(1, 10))


def test_a_run_that_never_finishes_a_proof_is_stopped_all_the_same():
    recording = recording_of(work=101)
    Pretence(recording).book.begin(loop := Loop("train", "train.py:5", is_range=False), 100, Reading())
    recording.course.loops["train"] = loop
    loop.prove()
    assert ending.reason_to_stop(recording, TimeSpent(20, 10)) == "its 10 s are spent"
    recording.work = 99
    assert not ending.reason_to_stop(recording, TimeSpent(20, 10))
