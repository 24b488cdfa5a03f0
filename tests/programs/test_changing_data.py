"""Data that each run of a program orders or splits in another way. On the CPU, up to size 16."""

import pytest

from tests.programs.test_loops import widths

# The size stands in for the lack of a seed, so that the scout and the validation are sure to differ.
SAMPLES = """
import random

def pad(rows):
    return nn.utils.rnn.pad_sequence(rows, True)

def step(x):
    train(x)
    note("train", *x.shape[:2])

rows = [torch.ones(2 + number % 7, 4) for number in range(12_000)]
random.Random(size).shuffle(rows)
"""
LOADER = "for x in DataLoader(rows, size, shuffle=True, collate_fn=pad):\n    step(x)\n"
LOOPS = {
    "a loader": LOADER,
    "a batch sampler": """
groups = [list(range(start, start + size)) for start in range(0, len(rows), size)]
for x in DataLoader(rows, batch_sampler=groups, collate_fn=pad):
    step(x)
""",
    "a dataset that the loop indexes": """
class Rows(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.read = rows.__getitem__

    def __len__(self):
        return 12_000

    def __getitem__(self, number):
        return self.read(number)

data, rows = Rows(rows), None
for start in range(0, len(data), size):
    step(pad([data[number] for number in range(start, start + size)]))
""",
}


@pytest.mark.parametrize("loop", [pytest.param("a loader", marks=pytest.mark.slow), *list(LOOPS)[1:]])
def test_a_long_sample_that_the_scout_had_held_out_is_found(script, loop):
    program = script(f"{SAMPLES}\nrows[8_765 + size] = torch.ones(3 if size == 2 else 30, 4)\n{LOOPS[loop]}")
    assert program.size().validated and max(widths(program)) == 30


def test_a_long_sample_that_only_the_scout_had_is_served_at_full_size(script):
    program = script(f"{SAMPLES}\nrows[8_765] = torch.ones(30 if size == 2 else 3, 4)\n{LOADER}")
    assert program.size().validated and max(widths(program)) == 30
