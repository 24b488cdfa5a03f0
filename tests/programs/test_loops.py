"""Loops and data of every make are reached. On the CPU, up to size 16."""

from types import SimpleNamespace

import pytest

from batchfit.programs.inside.counters import Counters
from batchfit.programs.inside.frames import Place
from batchfit.programs.source_lines import Source, never_returns
from batchfit.recording.loops import ORDINARY, SMALL, Loop, Pass
from batchfit.recording.piles import PassLevels


def widths(program, name="train"):
    return {note[2] for note in program.notes(16) if note[:2] == [name, 16]}


def test_a_while_loop_is_jumped_through_by_its_counters_and_tests(script):
    program = script("""
        import types

        def main():
            state, seen, width = types.SimpleNamespace(n=0), 0, 2
            while seen < 16_000_000:
                x = torch.ones(size, width, 4)
                for _ in range(2):
                    model(x if x.device.type == "cpu" else x.to("meta")).sum().backward()
                optimizer.step()
                note("train", size, width)
                state.n = state.n + 1
                seen += size
                if state.n % 200_001 == 0:
                    width += 3
                if (state.n + 5) % 654_321 == 0:
                    note("rare", *model(x).shape[:2])
                if state.n == 1_000_005:
                    model(x.repeat(9, 1, 1))
                if model.training:
                    continue
                model(x)
            note("end", state.n, seen)

        main()
    """)
    result = program.size()
    assert widths(program) == {2, 5, 8, 11, 14} and widths(program, "rare") == {11}
    assert ["end", 1_000_000, 16_000_000] in program.notes(16)
    assert result.validated and not result.warnings
    assert result.coverage.epochs == 1 and result.coverage.steps < 100


def test_counters_move_on_with_the_epochs_that_are_cut(script):
    program = script("""
        import itertools

        loader, step = DataLoader(TensorDataset(torch.ones(160_000, 4)), size), 0
        calls, capped = itertools.count(1), 0
        for epoch in range(3):
            for index, (x,) in enumerate(loader):
                width = 1 + 9 * step // (3 * len(loader) - 1)
                train(x[:, None].expand(-1, width, -1))
                note("train", len(x), width)
                if epoch == 1 and index == 7777:
                    note("rare", len(model(x)), step)
                step += 1
                called = next(calls)
                capped = min(capped + 2, 50_000)
        note("end", step, called, capped)
    """)
    result = program.size()
    assert 10 in widths(program) and widths(program, "rare") == {17_777}
    assert ["end", 30_000, 30_000, 50_000] in program.notes(16)
    assert result.validated and result.coverage.steps < 100


def test_a_rare_draw_is_forced_and_made_again_with_a_full_batch(script):
    program = script("""
        import random

        chance = random.Random()
        for (x,) in DataLoader(TensorDataset(torch.ones(1, 1, 4).expand(1_600_000, -1, -1)), size):
            width = 50 if chance.random() < 1e-5 else 1
            train(x.expand(-1, width, -1))
            note("train", len(x), width)
    """)
    assert program.size().validated and widths(program) == {1, 50}


def test_the_longest_sample_is_found_in_slices_draws_generators_and_loaders_with_their_own_iterators(script):
    program = script("""
        import random

        documents = [torch.ones(70 if n == 4321 else 1 + n % 5, 4) for n in range(9000)]

        def pad(rows):
            return nn.utils.rnn.pad_sequence(rows, batch_first=True)

        def work(name, x):
            train(x)
            note(name, *x.shape[:2])

        class Stateful(DataLoader):
            def _get_iterator(self):
                return super()._get_iterator()

            def __iter__(self):
                return self._get_iterator()

        def read():
            rows = []
            for n in range(9000):
                rows.append(torch.ones(70 if n == 4321 else 2, 4))
                if len(rows) == size:
                    yield pad(rows)
                    rows = []

        for start in range(0, len(documents), size):
            work("slices", pad(documents[start : start + size]))
        for step in range(5000):
            work("draws", pad(random.sample(documents, size)))
        for x in read():
            work("generator", x)
        for x in Stateful(documents, size, shuffle=True, collate_fn=pad):
            work("stateful", x)
        note("left as it was", [len(one) for one in documents[4320:4323]])
    """)
    result = program.size()
    assert all(70 in widths(program, name) for name in ("slices", "draws", "generator", "stateful"))
    assert ["left as it was", [1, 70, 3]] in program.notes(16)
    assert result.validated and result.coverage.full_size_steps < 200


def test_a_loop_that_draws_its_samples_cannot_miss_the_longest_in_a_worst_batch(script):
    program = script("""
        import random

        random.seed(0)
        documents = [torch.ones(70 if n == 4321 else 2, 4) for n in range(9000)]
        for step in range(50):
            rows = random.sample(documents, size)
            train(nn.utils.rnn.pad_sequence(rows, batch_first=True))
            note("long rows", sum(len(row) == 70 for row in rows))
    """)
    program.size()
    assert max(count for _, count in program.notes(16)) >= 5


def test_growth_that_the_scouts_size_rounds_away_meets_the_worst_batch(script):
    program = script("""
        documents = [torch.ones(70 if n == 321 else 2, 4) for n in range(900)]
        for step in range(100):
            x = nn.utils.rnn.pad_sequence(documents[:size], batch_first=True)
            train(torch.cat([x, x[: int(size * step / 300)]]))
            note("train", size + int(size * step / 300), x.shape[1])
    """)
    program.size()
    assert ["train", 21, 70] in program.notes(16)


def test_a_program_that_fails_when_its_counter_moves_gets_every_turn(script):
    program = script("""
        losses, step = [], 0
        for x in DataLoader(torch.ones(600, 4), size):
            train(x)
            losses.append(0)
            losses[step]
            step += 1
        note("steps", len(losses), step)
    """)
    assert program.size().validated and program.notes(16)[-1] == ["steps", 38, 38]


@pytest.mark.parametrize(
    ("text", "counters"),
    [
        ("n += 1", ["n"]),
        ("self.state.n = 4 + self.state.n", ["self.state.n"]),
        ("counts['n'] -= k", ["counts['n']"]),
        ("n = min(n + 1, 100)", ["n"]),
        ("n = advanced(n)\ndef advanced(n): return n + 1", ["n"]),
        ("n = advanced(n)\ndef advanced(n): return min(n + 1, 100)", []),
        ("state = replace(state, n=state.n + 1, length=min(state.length + 1, 100))", ["state.n"]),
        ("n, m = n + 1, k + 1", ["n"]),
        ("log['n'] = log.get('n', 0) + 1", ["log['n']"]),
        ("bar.update(); print(bar.n)", ["bar.n"]),
        ("losses.append(1); steps.append(1); len(losses) // 9", ["len(losses)", "len(steps)"]),
        ("losses.append(1); sum(losses) / len(losses)", []),
        ("pointer = (pointer + keys.size(0)) % 4096", []),
        ("rows[i] += 1", []),
    ],
)
def test_only_updates_of_a_variable_from_itself_may_be_counters(tmp_path, text, counters):
    (file := tmp_path / "train.py").write_text(text)
    assert [update.text for update in Source(str(file)).updates.get(1, ())] == counters


@pytest.mark.parametrize(
    ("text", "operands"),
    [
        ("if step % args.every == 0: pass", {("step", "args.every")}),
        ("if mask is not None and random() < p: pass", {("mask is not None",)}),
        ("due = len(buffer) > max(n, 9)", {("len(buffer)", "n")}),
        ("if queue.pop() > 1: pass", set()),
    ],
)
def test_only_tests_without_effects_are_evaluated(tmp_path, text, operands):
    (file := tmp_path / "train.py").write_text(text)
    assert {condition.operands for condition in Source(str(file)).conditions.values()} == operands


def test_an_endless_generator_is_told_from_one_that_ends():
    def endless():
        while True:
            yield 1

    def ending(rows):
        while True:
            if not rows:
                return
            yield rows.pop()

    assert never_returns(endless.__code__) and not never_returns(ending.__code__)


def test_a_count_of_samples_keeps_its_rate_through_small_and_short_batches():
    counters, state = Counters(), SimpleNamespace(seen=0)
    counters.add("seen", Place(vars(state), "seen", is_item=True))
    loader = Loop("loader", "loader", is_range=False)
    loop = Loop("steps", "steps", is_range=True, inner={loader})
    run = Pass(loop, PassLevels(0, None, 0), None)
    for samples in (16, 16, 16, 5, 16, 2, 2, 2, 2):
        run.index += 1
        run.kinds.append(SMALL if samples == 2 else ORDINARY)
        loader.was_lightened |= samples == 2
        state.seen += samples
        counters.read(run, {})
    assert loop.counts["seen"] == (8 * 16 + 5, 16)
    counters.advance(loop, 1000)
    assert state.seen == 1008 * 16 + 5


def test_a_loop_over_a_tensors_parts_is_shortened_in_a_comprehension_too(script):
    program = script("""
        rows = torch.ones(400_000, 4)
        for part in rows[torch.randperm(len(rows))].split(size):
            train(part)
        with torch.no_grad():
            scores = [model(part).sum().item() for part in rows.split(size)]
        note("scored", len(scores))
    """)
    result = program.size()
    assert result.validated and result.coverage.steps < 5000
    assert all(count < 5000 for _, count in program.notes(16))


def test_a_batch_size_that_the_program_raises_is_run_at_its_highest(script):
    program = script("""
        data = TensorDataset(torch.ones(100_000, 4))
        for epoch in range(12):
            for (x,) in DataLoader(data, size * (1 + epoch // 4)):
                train(x)
                note("train", len(x))
    """)
    assert program.size().validated
    assert max(count for _, count in program.notes(16)) == 48


def test_a_loader_that_steps_seldom_draw_gets_a_full_batch(script):
    program = script("""
        import random

        random.seed(3)

        def endless(width):
            data = TensorDataset(torch.ones(1, width, 4).expand(50_000, -1, -1))
            while True:
                yield from DataLoader(data, size)

        tasks = [endless(width) for width in (1, 2, 9)]
        for step in range(100_000):
            (x,) = next(random.choices(tasks, [0.5, 0.4999, 0.0001])[0])
            train(x)
            note("train", *x.shape[:2])
    """)
    result = program.size()
    assert result.validated and 9 in widths(program) and result.trials[0].steps < 2000


@pytest.mark.parametrize(
    "parts", ["torch.randperm(len(rows)).split(size)", "numpy.array_split(numpy.arange(len(rows)), len(rows) // size)"]
)
def test_a_loop_over_lists_of_indices_is_shortened_and_gets_the_worst_batch(script, parts):
    program = script(f"""
        import numpy

        rows = [torch.ones(2, 4)] * 160_000
        rows[123_456] = torch.ones(9, 4)
        for indices in {parts}:
            train(x := nn.utils.rnn.pad_sequence([rows[index] for index in indices.tolist()], batch_first=True))
            note("train", *x.shape[:2])
    """)
    result = program.size()
    assert result.validated and result.coverage.steps < 2000 and widths(program) == {2, 9}


def test_stages_that_islice_counts_are_each_reached(script):
    program = script("""
        import itertools

        def forever(loader):
            while True:
                yield from loader

        batches = forever(DataLoader(TensorDataset(torch.ones(1600, 1, 4)), size))
        for width in (2, 3, 5):
            for (x,) in itertools.islice(batches, 300_000):
                train(x.repeat(1, width, 1))
                note("train", len(x), width)
    """)
    assert program.size().validated and widths(program) == {2, 3, 5}


def test_a_loader_is_cut_beside_one_that_is_cycled_and_that_one_gets_no_small_batches(script):
    program = script("""
        import itertools

        few, many = (DataLoader(TensorDataset(torch.ones(length, 4)), size) for length in (1600, 8_000_000))
        for epoch in range(2):
            for (x,), (y,) in zip(itertools.cycle(few), many):
                train(torch.cat([x, y]))
                note("sizes", len(x))
    """)
    assert program.size().validated and {note[1] for note in program.notes(16)} == {16}


def test_loaders_whose_batches_the_program_counts_itself_are_all_left_whole(script):
    program = script("""
        import random

        loaders = [DataLoader(TensorDataset(torch.ones(length, 4)), size) for length in (400, 432)]
        for epoch in range(2):
            tasks = [*map(iter, loaders)]
            order = [task for task, loader in zip(tasks, loaders) for _ in range(len(loader))]
            for task in random.sample(order, len(order)):
                train(next(task)[0])
    """)
    assert program.size().validated


def test_a_schedulers_count_moves_with_a_jump(script):
    program = script("""
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=500_000)
        for _ in range(500_000):
            train(x := torch.ones(size, 2 + scheduler.last_epoch // 400_000, 4))
            note("train", *x.shape[:2])
            scheduler.step()
    """)
    result = program.size()
    assert result.validated and result.coverage.steps < 2000 and widths(program) == {2, 3}


@pytest.mark.parametrize(("cap", "is_cut"), [(10, True), (99, False)])
def test_a_loop_runs_whole_if_its_cost_rises_with_what_no_jump_moves(script, cap, is_cut):
    program = script(f"""
        import queue

        lengths = queue.SimpleQueue()
        for step in range(3000):
            lengths.put(min({cap}, 2 + step // 120))
        for _ in range(3000):
            train(x := torch.ones(size, lengths.get(), 4))
            note("train", *x.shape[:2])
    """)
    result = program.size()
    assert (result.coverage.steps < 3000) == is_cut
    assert is_cut or (result.validated and max(widths(program)) == 26)


def test_a_test_that_changes_nothing_is_not_visited_again_because_batches_vary(script):
    program = script("""
        rows = [torch.ones(2 + index % 7, 4) for index in range(200_000)]
        loader = DataLoader(rows, size, shuffle=True, collate_fn=lambda batch: nn.utils.rnn.pad_sequence(batch, True))
        for step, x in enumerate(loader, 1):
            train(x)
            if step % 130 == 0:
                note("log")
    """)
    assert program.size().validated and len(program.notes()) < 100


def test_a_loop_that_is_not_shortened_has_each_step_counted(script):
    program = script("""
        for length in [2.0] * 50:
            train(torch.ones(size, int(length), 4))
    """)
    assert program.size().coverage.steps in (49, 50)  # only the next step shows where one has ended


@pytest.mark.parametrize("items", ["rows", "DataLoader(rows)"])
def test_a_long_loop_that_runs_no_model_gets_every_item_in_order(script, items):
    program = script(f"""
        rows = [torch.full((1,), number) for number in range(3000)]
        seen = []
        for row in {items}:
            seen.append(row.item())
        note("in order", seen == list(range(3000)))
        for _ in range(5):
            train(torch.ones(size, 4))
    """)
    assert program.size().validated and program.notes(16) == [["in order", True]]
