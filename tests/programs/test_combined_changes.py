"""Work that recurs must also be met after the steps have grown for good. On the CPU, up to size 16."""

import pytest

STEP = """
import itertools

def step(x, number):
    length = 2
    if (number + 1) % PERIOD == 0:
        length = 5
    if number > 21_300:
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
    "while": """
number = 0
while number < 30_000:
    step(torch.ones(size, 4), number)
    number += 1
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
    "epochs that a count of steps ends": """
number = 0
while number < 30_000:
    for (x,) in loader(7000):
        step(x, number)
        number += 1
        if number >= 30_000:
            break
""",
    "long epochs": """
number = 0
for epoch in range(3):
    for (x,) in loader(10_000):
        step(x, number)
        number += 1
""",
    "short epochs": """
number = 0
for epoch in range(100):
    for (x,) in loader(300):
        step(x, number)
        number += 1
""",
    "next of a loader": """
batches = itertools.chain.from_iterable(itertools.repeat(loader(300)))
for number in range(30_000):
    step(next(batches)[0], number)
""",
}


@pytest.mark.parametrize("period", [130, 4700])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_periodic_step_meets_a_late_change(script, loop, period):
    program = script(STEP.replace("PERIOD", str(period)) + LOOPS[loop])
    result = program.size()
    assert ["train", 16, 10] in program.notes(16)
    assert result.validated and result.coverage.steps < 3000
