"""What a program turns to late, with no test of a count that says when. On the CPU, up to size 16."""

from tests.programs.test_loops import widths


def test_the_top_of_a_schedule_that_falls_again_gets_a_full_batch(script):
    program = script("""
        loader, step = DataLoader(TensorDataset(torch.ones(1, 1, 4).expand(160_000, -1, -1)), size), 0
        for epoch in range(5):
            for (x,) in loader:
                width = max(1, round(9 - 160 * abs(step / (5 * len(loader)) - 0.5)))
                train(x.expand(-1, width, -1))
                note("train", len(x), width)
                step += 1
    """)
    assert program.size().validated and max(widths(program)) == 9


def test_an_interval_that_the_program_works_out_is_met(script):
    program = script("""
        every, step = 40 * 67, 0
        for (x,) in DataLoader(TensorDataset(torch.ones(1, 1, 4).expand(160_000, -1, -1)), size):
            step += 1
            width = {0: 9}.get(step % every, 1)
            train(x.expand(-1, width, -1))
            note("train", len(x), width)
    """)
    assert program.size().validated and widths(program) == {1, 9}


def test_a_branch_behind_a_flag_is_open_if_what_sets_the_flag_is(script):
    program = script("""
        def evaluate(x):
            model(x + 1)

        def work(x, is_hard):
            train(x)
            if is_hard:
                model(x + 2)

        stage, is_enabled = 1, False
        for step, (x,) in enumerate(DataLoader(TensorDataset(torch.ones(800, 4)), size)):
            work(x, x.sum().item() < 0)
            if x.sum() < 0:
                stage = 2
            if stage == 2:
                model(x + 3)
            if x.mean() < 0: evaluate(x)
            if x.max() < 0: model(x + 4)
            if x.min() > 0: model(x + 5)
            is_due = is_enabled and step % 10 == 0
            if is_due:
                model(x + 6)
    """)
    result = program.size()
    lines = ("model(x + 2)", "model(x + 3)", "if x.mean() < 0: evaluate(x)", "if x.max() < 0: model(x + 4)")
    assert not result.validated and set(result.coverage.unreached) == set(map(program.place, lines))
