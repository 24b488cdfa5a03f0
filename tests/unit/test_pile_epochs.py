"""A pass that piles up, replayed as several epochs."""

import pytest

from batchfit.core.units import MIB
from batchfit.memory.pile_epochs import PileEpochs, PileScale, PileSteps
from batchfit.memory.replay import Replayer

STATE, KEPT, BATCH = 3 * MIB, 12 * MIB, 2 * MIB


def epochs_of(*temporaries, repeats=True, spans_run=False, worst_steps=(), unsteady_steps=(), passes=1, singled_out=()):
    """Each step holds its batch until the next, keeps a block until the epoch ends, and uses one for a moment."""
    events, ends, pile, batch = [], [], [], None

    def take(count):
        events.append((len(events), count))
        return len(events) - 1

    for count in temporaries:
        earlier, batch = batch, take(BATCH)
        take(STATE) if earlier is None else events.append((earlier, 0))
        events.append((take(count), 0))
        pile.append(take(KEPT))
        ends.append(len(events))
    events += [(block, 0) for block in pile]
    following = [(len(events), BATCH), (batch, 0)] if repeats else []
    unsteady, worst, by_count = ({ends[step] for step in steps} for steps in (unsteady_steps, worst_steps, singled_out))
    steps = PileSteps(ends[:-1], unsteady, worst, spans_run, passes=passes, singled_out_ends=by_count)
    return PileEpochs(events, 0, steps, following, PileScale(1))


def levels(events):
    sizes = {}
    for block, count in events:
        assert (block in sizes) != bool(count)
        sizes[block] = count
        if not count:
            del sizes[block]
        yield sum(sizes.values())


def test_each_epoch_builds_the_pile_and_lets_go_of_all_but_the_state():
    for seed in range(8):
        events = list(epochs_of(40 * MIB, 90 * MIB, 40 * MIB, 90 * MIB, 40 * MIB, 30 * MIB).events(seed))
        counts = [count for _, count in events]
        assert (counts.count(STATE), counts.count(KEPT), counts.count(30 * MIB)) == (1, 4 * 6, 4)
        assert list(levels(events))[-1] == STATE + BATCH


def test_the_worst_batch_comes_once_an_epoch_and_anywhere():
    run = epochs_of(*[40 * MIB, 90 * MIB] * 3, 30 * MIB)
    used = [count for seed in (0, 1, 2, 4, 5, 6) for _, count in run.events(seed) if count >= 30 * MIB]
    epochs = [used[start : start + 7] for start in range(0, len(used), 7)]
    assert all(epoch.count(90 * MIB) == 1 for epoch in epochs)
    assert {epoch.index(90 * MIB) for epoch in epochs} == {1, 2, 3, 4, 5}
    assert {epoch.index(90 * MIB) for epoch in epochs[3::4]} == {5}


def test_the_worst_batch_meets_the_whole_pile_of_a_pass_that_comes_once():
    run = epochs_of(*[40 * MIB, 90 * MIB] * 3, 30 * MIB, repeats=False)
    for seed in (0, 1, 2, 4, 5, 6):
        assert [count // MIB for _, count in run.events(seed) if count >= 30 * MIB] == [40] * 5 + [90, 30]


def test_room_for_an_early_worst_batch_is_not_room_for_a_late_one():
    run = epochs_of(40 * MIB, 300 * MIB, *[40 * MIB] * 20)
    assert not Replayer().survive(run.runs(), 1, 450 * MIB)  # the trace itself never holds more than 330
    assert Replayer().survive(run.runs(), 1, 1000 * MIB)


def test_a_whole_run_is_redrawn_from_the_datas_own_batches_and_keeps_its_rise():
    temporaries = [(40 + step) * MIB for step in range(100)]
    temporaries[1] = temporaries[2] = temporaries[98] = 300 * MIB
    run = epochs_of(*temporaries, repeats=False, spans_run=True, worst_steps=(1, 2, 98))
    for seed in (0, 1, 2):
        used = [count // MIB for _, count in run.events(seed) if count >= 40 * MIB]
        assert used.count(300) <= 2 and used[-2] == 300
        assert all(abs(count - 40 - step) <= 8 for step, count in enumerate(used) if count != 300)


def test_a_sudden_change_stays_sudden_and_comes_without_the_trials_worst_batch():
    temporaries = [40 * MIB] * 200 + [300 * MIB] * 2 + [80 * MIB] * 200
    run = epochs_of(*temporaries, repeats=False, spans_run=True, worst_steps=(200, 201), unsteady_steps=(200,))
    for seed in (0, 1, 2):
        used = [count // MIB for _, count in run.events(seed) if count >= 40 * MIB]
        # The first step's block is left out, as the trial's own opening.
        assert 80 not in used[:199] and 40 not in used[199:]
        assert used[199:201] == [80, 80]


def steps_of(sizes_by_step, scale, draws_at_random=False):
    """A whole run, whose every step uses those blocks for a moment and keeps one."""
    events, ends = [], []
    for counts in sizes_by_step:
        for count in counts:
            events += [(len(events), count), (len(events), 0)]
        events.append((len(events), KEPT))
        ends.append(len(events))
    return PileEpochs(events, 0, PileSteps(ends, spans_run=True, draws_at_random=draws_at_random), [], scale)


def places_of_evaluations(draws_at_random, seed):
    sizes = [[40 * MIB + step] + [70 * MIB] * (step % 25 == 24) for step in range(210)]
    sizes[1] = [300 * MIB]
    events = steps_of(sizes, PileScale(1), draws_at_random).events(seed)
    counts = [count for _, count in events if count in (KEPT, 70 * MIB)]
    return {counts[:at].count(KEPT) for at, count in enumerate(counts) if count != KEPT}


def test_work_that_comes_by_the_count_of_steps_keeps_its_place_unless_the_loop_draws():
    assert all(places_of_evaluations(False, seed) <= set(range(24, 200, 25)) for seed in range(8))
    assert len(places_of_evaluations(False, 3)) == 8
    assert any(places_of_evaluations(True, seed) - set(range(24, 200, 25)) for seed in range(8))


@pytest.mark.parametrize(("has_fixed_total", "kept"), [(False, KEPT // 2), (True, KEPT)])
def test_at_another_size_the_steps_shrink_and_so_does_a_pile_that_is_counted_in_steps(has_fixed_total, kept):
    weight, scratch, usual, uneven = 6 * MIB, 8 * MIB + 1, 48 * MIB, 50 * MIB + 2
    sizes = [[weight, scratch, uneven if step % 2 else usual] for step in range(20)]
    run = steps_of(sizes, PileScale(6 * 1024, {weight}, has_fixed_total))
    for events in (run.as_traced(3 * 1024), run.runs().events(3 * 1024, 3)):
        assert {count for _, count in events} == {0, weight, scratch, usual // 2, uneven // 2, kept}


def test_some_runs_keep_the_order_of_sorted_data_without_the_trials_own_worst_batch():
    ascent = [(40 + step) * MIB for step in range(40)]
    run = epochs_of(40 * MIB, 200 * MIB, *ascent, repeats=False, spans_run=True, worst_steps=[1])
    runs = run.runs()
    orders = [[count for _, count in runs.events(1, seed) if count >= 40 * MIB] for seed in runs.seeds]
    assert any(order[-40:] == ascent and 200 * MIB not in order for order in orders)


def test_steps_that_never_get_lighter_are_replayed_only_in_their_own_order():
    ascent = [(40 + step // 4) * MIB for step in range(100)]
    runs = epochs_of(*ascent, repeats=False, spans_run=True).runs()
    orders = [[count for _, count in runs.events(1, seed) if count >= 30 * MIB] for seed in runs.seeds]
    assert orders[:3] == [ascent[1:]] * 3  # the first step's block is left out, as the trial's own opening
    # The others are each a little lighter, so that no size lasts by one lucky packing.
    tops = [order[-1] for order in orders[2:]]
    assert all(order == sorted(order) for order in orders) and tops == sorted(set(tops), reverse=True)
    assert len(tops) == 10 and tops[-1] > 0.85 * tops[0]


def test_the_datas_own_heaviest_batch_keeps_its_place_at_an_epochs_end():
    epoch = [*((40 + step) * MIB for step in range(20)), 200 * MIB]
    run = epochs_of(
        40 * MIB, 200 * MIB, *epoch, *epoch, repeats=False, spans_run=True, worst_steps=[1], unsteady_steps=[22]
    )
    counts = [count for _, count in run.events(0, is_in_order=True) if count >= 40 * MIB]
    assert counts[1:] == epoch * 2


ASCENT = [(40 + step) * MIB for step in range(30)]


@pytest.mark.parametrize(
    ("totals", "runs"),
    [
        pytest.param(ASCENT * 3, 12, id="ascending"),
        pytest.param(ASCENT[::-1] * 3, 12, id="descending"),
        pytest.param(ASCENT[::-1] * 9, 27, id="grouped by length"),
        pytest.param([*ASCENT[:20], 150 * MIB, *ASCENT[20:]], 27, id="an outlier in a rising run"),
        pytest.param(([50 * MIB] * 9 + [45 * MIB]) * 9, 27, id="shuffled, and nearly all alike"),
    ],
)
def test_sorted_data_is_replayed_only_in_its_order(totals, runs):
    run = epochs_of(40 * MIB, 200 * MIB, *totals, 40 * MIB, repeats=False, spans_run=True, worst_steps=[1], passes=3)
    assert len(run.runs().seeds) == runs


def test_a_worst_batch_with_no_step_of_its_stage_nearby_gives_way_to_its_neighbour():
    steep = [int(40 * MIB * 1.3**step) for step in range(9)]
    run = epochs_of(40 * MIB, 900 * MIB, *steep * 8, repeats=False, spans_run=True, worst_steps=[1])
    assert all(900 * MIB not in {count for _, count in run.events(seed, is_in_order=True)} for seed in range(8))


def test_a_worst_batch_gives_way_even_if_its_step_leaves_other_blocks():
    """As at a pass's start, where a loader that reads ahead moves two batches."""
    events, ends = [], []
    for step in range(40):
        events += [(len(events), (300 if step == 20 else 40 + step % 2) * MIB), (len(events), 0)]
        events += [(len(events) + extra, KEPT) for extra in range(2 if step == 20 else 1)]
        ends.append(len(events))
    run = PileEpochs(events, 0, PileSteps(ends, worst_ends={ends[20]}, spans_run=True), [], PileScale(1))
    replayed = list(run.events(0, is_in_order=True))
    assert 300 * MIB not in {count for _, count in replayed}
    assert list(levels(replayed))[-1] == 41 * KEPT


def test_redrawn_steps_of_a_rising_run_are_about_as_even_as_its_own():
    totals = [(400 + step + step % 2 * 2) * MIB for step in range(400)]
    run = epochs_of(*totals, repeats=False, spans_run=True)
    redrawn = [count for _, count in run.events(3) if count >= 400 * MIB]
    assert redrawn != totals
    assert max(abs(new - own) for new, own in zip(redrawn, totals, strict=True)) <= 8 * MIB


@pytest.mark.parametrize(("singled_out_mib", "heavy_steps"), [(500, [500]), (200, [])], ids=["more work", "a log"])
def test_work_that_comes_by_the_count_stays_though_the_trial_gave_it_the_worst_batch(singled_out_mib, heavy_steps):
    temporaries = [40 * MIB] * 100
    temporaries[19:22] = 200 * MIB, singled_out_mib * MIB, 200 * MIB
    run = epochs_of(*temporaries, repeats=False, spans_run=True, worst_steps=(19, 20, 21), singled_out=[20])
    assert [count // MIB for _, count in run.events(0, is_in_order=True) if count > 40 * MIB] == heavy_steps
