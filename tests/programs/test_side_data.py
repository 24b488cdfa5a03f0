"""A loop with no loader keeps its own data in view, whatever it evaluates on. On the CPU, up to size 16."""

import pytest

from tests.programs.test_cursors import SAMPLES
from tests.programs.test_loops import widths
from tests.programs.test_ready_made_batches import BATCHES

LENGTHS = "(9 if row == 16 * 1137 else 2 for row in range(20_000))"
OWN = {
    "slices": (
        f"rows = [torch.ones(length, 4) for length in {LENGTHS}]",
        "join(rows[number * size : (number + 1) * size])",
    ),
    "an indexed dataset": (
        """
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 20_000

    def __getitem__(self, row):
        return torch.ones(9 if row == 16 * 1137 else 2, 4)

rows = Rows()
""",
        "join([rows[row] for row in range(number * size, (number + 1) * size)])",
    ),
    "a file": ("file = open('lengths.txt')", "pad(file.readline() for _ in range(size))"),
    "a generator of samples": (f"rows = {LENGTHS}", "pad(itertools.islice(rows, size))"),
    "a generator of batches": ("items = (batch(number + 2000) for number in range(20_000))", "next(items)"),
}
HELD_OUT = """
import time

def held_out():
    return [torch.ones(1 + row % 2, 4) for row in range(96)]

def join(rows):
    return nn.utils.rnn.pad_sequence(rows, True)

def loader_of(rows):
    return DataLoader(rows, size, collate_fn=join)

@torch.no_grad()
def evaluate(batches):
    for x in batches:
        model(x)
"""
SIDES = {
    "a loader, from the first step": ("side = loader_of(held_out())", "number % 500 == 0", "evaluate(side)"),
    "a loader, early": ("side = loader_of(held_out())", "number % 50 == 49", "evaluate(side)"),
    "a list, from the first step": (
        "side = held_out()",
        "number % 500 == 0",
        "for start in range(0, len(side), size): evaluate([join(side[start : start + size])])",
    ),
    "a list, at the end": ("side = held_out()", "number == 1249", "evaluate([join(side[:size])])"),
}


@pytest.mark.slow(unless=["slices-a loader, from", "dataset-a list, at", "file-a loader, early", "batches-a list, at"])
@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("own", OWN)
def test_the_lone_long_training_sample_is_met(script, own, side):
    (opening, fetch), (held, is_due, evaluation) = OWN[own], SIDES[side]
    program = script(f"""{BATCHES}{SAMPLES}{HELD_OUT}{opening}
{held}
for number in range(1250):
    step({fetch})
    time.sleep(0.0005)  # or the loop is too quick to be worth cutting
    if {is_due}:
        {evaluation}
""")
    result = program.size()
    assert (result.validated, max(widths(program))) == (True, 9)


READERS = {
    "a generator of indices": """
def indices(count):
    while True:
        yield from torch.randperm(count).tolist()

order = indices(len(rows))
fetch = lambda: join([rows[next(order)] for _ in range(size)])
""",
    "a generator that names the list in a comprehension": """
def stream():
    while True:
        for start in range(0, 16_000, size):
            yield from [rows[row] for row in range(start, start + size)]

samples = stream()
fetch = lambda: join(list(itertools.islice(samples, size)))
""",
    "a generator that halves a loader's batches": """
def halves(loader):
    while True:
        for x in loader:
            yield from (x, x)

items = halves(loader_of(rows))
fetch = items.__next__
""",
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.slow(unless=["indices"])
def test_a_generator_over_data_that_was_read_ahead_leaves_the_loop_to_its_jumps(script, reader):
    program = script(f"""{BATCHES}{HELD_OUT}{OWN["slices"][0]}{READERS[reader]}
for number in range(1_000_000):
    step(fetch())
""")
    result = program.size(time_budget=30)
    assert (result.unseen, max(widths(program))) == ([], 9)
