"""Work that recurs must also be met in a stage whose steps are heavier. On the CPU, up to size 16."""

import pytest

STEP = """
import itertools, random

def step(x, number):
    length = 2
    if {recurs}:
        length = 5
    if {stage}:
        length = 2 * length
    train(x[:, None].expand(-1, length, -1))
    note("train", len(x), length)

def is_due(number, period):
    return period > 0 and (number + 1) % period == 0

def loader(steps):
    return DataLoader(TensorDataset(torch.ones(16 * steps, 4)), size)
"""
LOOPS = {
    "range": """
for number in range(30_000):
    step(torch.ones(size, 4), number)
""",
    "a loader that is left early": """
for number, (x,) in enumerate(loader(100_000)):
    step(x, number)
    if number >= 30_000:
        break
""",
    "an endless stream": """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield torch.ones(4)

for number, x in enumerate(DataLoader(Stream(), size)):
    if number == 30_000:
        break
    step(x, number)
""",
    "short epochs": """
number = 0
for epoch in range(100):
    for (x,) in loader(300):
        step(x, number)
        number += 1
""",
}
PERIODIC, RARE = "(number + 1) % 4700 == 0", "random.random() < 0.0005"
IN_A_HOOK = "[is_due(number, period) for period in (50, 0, 4700)][-1]"
LATE, MIDDLE = "number > 21_300", "12_000 <= number < 18_000"


@pytest.mark.parametrize(
    ("loop", "recurs", "stage"),
    [
        ("a loader that is left early", PERIODIC, LATE),
        pytest.param("an endless stream", PERIODIC, LATE, marks=pytest.mark.slow),
        ("range", PERIODIC, MIDDLE),
        ("range", IN_A_HOOK, LATE),
        ("short epochs", RARE, MIDDLE),
    ],
)
def test_work_that_recurs_meets_a_later_stage(script, loop, recurs, stage):
    program = script(STEP.format(recurs=recurs, stage=stage) + LOOPS[loop])
    result = program.size()
    assert ["train", 16, 10] in program.notes(16)
    assert result.validated and result.coverage.steps < 1000


def test_evaluation_with_more_rows_than_a_batch_meets_the_longest_stage(script):
    program = script("""
        data = DataLoader(TensorDataset(torch.ones(16, 4)), size)
        batches = iter(DataLoader(TensorDataset(torch.ones(480_000, 4)), size))
        for number in range(30_000):
            length = 2 if number < 10_000 else 4 if number < 24_000 else 3
            train(next(batches)[0][:, None].expand(-1, length, -1))
            if number % 7000 == 6999:
                with torch.no_grad():
                    for (x,) in data:
                        model(x[:, None].repeat(3, length, 1))
                note("evaluation", length)
    """)
    assert program.size().validated and ["evaluation", 4] in program.notes(16)


def test_a_trainers_own_interval_comes_round_after_a_late_change(script):
    program = script("""
        import lightning

        class Task(lightning.LightningModule):
            def training_step(self, batch, index):
                self.length = 2 if self.global_step < 6300 else 5
                return model(batch[0][:, None].expand(-1, self.length, -1)).sum()

            def validation_step(self, batch, index):
                note("evaluation", len(model(batch[0])), self.length)

            def configure_optimizers(self):
                return optimizer

        lightning.Trainer(
            accelerator="cpu", max_steps=9000, val_check_interval=2600, num_sanity_val_steps=0, logger=False,
            enable_checkpointing=False, enable_progress_bar=False,
        ).fit(Task(), *(DataLoader(TensorDataset(torch.ones(count, 4)), size) for count in (200_000, 32)))
    """)
    result = program.size()
    assert result.validated and result.coverage.steps < 100 and ["evaluation", 16, 5] in program.notes(16)


def test_no_jump_passes_the_end_that_islice_gives_a_loader(script):
    program = script("""
        import itertools

        for number, (x,) in enumerate(itertools.islice(DataLoader(TensorDataset(torch.ones(10**6, 4)), size), 9000)):
            train(x)
            note("train", number)
    """)
    result = program.size()
    assert result.validated and result.coverage.steps < 100 and max(note[2] for note in program.notes()) == 8999


TICKS = """
samples = tick = tick_start = 0
while samples < 5_000_000:
    train(torch.ones(size, 4))
    samples += size
    if samples < tick_start + 20_000:
        continue
    tick += 1
    tick_start = samples
    if tick % {every} == 0:
        with torch.no_grad():
            note("snapshot", len(model(torch.ones(size, 4))))
"""


def test_work_that_a_count_of_events_brings_is_reached(script):
    program = script(TICKS.format(every=50))
    assert program.size().validated and ["snapshot", 16] in program.notes(16)


def test_such_work_is_said_to_be_unseen_if_it_is_too_many_events_away(script):
    program = script(TICKS.format(every=230))
    result = program.size(time_budget=8)
    assert not result.validated and any("train.py" in line for line in result.unseen)


GROWING = """
data = DataLoader(TensorDataset(torch.ones(16_000, 4)), size)

def step(x, progress):
    x = torch.cat([x, x[: int(len(x) * 0.32 * progress**2)]])
    train(x)
    note("train", len(x))
"""
GROWING_LOOPS = {
    "epochs": """
for epoch in range(1, 21):
    for (x,) in data:
        step(x, epoch / 20)
""",
    "micro-batches": """
batches = iter(data)
for number in range(1, 141):
    for _ in range(4):
        step(next(batches)[0], number / 140)
""",
}


@pytest.mark.parametrize("loop", GROWING_LOOPS)
def test_rows_that_a_tiny_batch_never_gains_are_met_in_the_last_steps(script, loop):
    program = script(GROWING + GROWING_LOOPS[loop])
    assert program.size().validated and max(note[1] for note in program.notes(16)) == 21


def test_a_cyclic_schedule_is_met_near_its_highest_top(script):
    program = script("""
        for number in range(9000):
            length = int(40 + 100 * (number % 2600) / 2600 * (1 + number / 9000))
            train(torch.ones(size, length, 4))
            note("train", length)
    """)
    assert program.size().validated
    assert max(length for _, length in program.notes(16)) >= 220  # of 226, at step 7,799


@pytest.mark.parametrize(
    ("loop", "one", "other"),
    [
        ("range", "number % 700 == 699", "number % 1100 == 1099"),
        ("short epochs", "is_due(number, 1300)", "is_due(number, 900)"),
        ("range", PERIODIC, RARE),
        ("a loader that is left early", RARE, PERIODIC),
        pytest.param("range", RARE, RARE, marks=pytest.mark.slow),
    ],
)
def test_two_kinds_of_rare_step_coincide(script, loop, one, other):
    program = script(STEP.format(recurs=one, stage=other) + LOOPS[loop])
    assert program.size().validated and ["train", 16, 10] in program.notes(16)


def test_steps_that_never_fall_together_are_not_made_to(script):
    program = script(STEP.format(recurs="number % 700 == 699", stage="number % 1100 == 0") + LOOPS["range"])
    assert program.size().validated and max(note[-1] for note in program.notes()) == 5


def test_a_periodic_step_meets_the_widest_of_a_drawn_length(script):
    program = script("""
        import random

        random.seed(3)
        for number in range(5_000):
            length = random.randint(20, 60)
            if number % 4700 == 4699:
                length = 4 * length
            train(torch.ones(size, length, 4))
            note("train", length)
    """)
    assert program.size().validated and ["train", 240] in program.notes(16)
