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
LATE, MIDDLE = "number > 21_300", "12_000 <= number < 18_000"


@pytest.mark.parametrize(
    ("loop", "recurs", "stage"),
    [
        ("a loader that is left early", PERIODIC, LATE),
        ("an endless stream", PERIODIC, LATE),
        ("range", PERIODIC, MIDDLE),
        ("short epochs", RARE, MIDDLE),
    ],
)
def test_work_that_recurs_meets_a_later_stage(script, loop, recurs, stage):
    program = script(STEP.format(recurs=recurs, stage=stage) + LOOPS[loop])
    result = program.size()
    assert ["train", 16, 10] in program.notes(16)
    assert result.validated and result.coverage.steps < 1000
