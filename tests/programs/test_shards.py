"""Epochs that read other data than the first, however the program changes it. On the CPU, up to size 16."""

import pytest

from tests.programs.test_loops import widths
from tests.programs.test_ready_made_batches import BATCHES

DATA = """
import time

def pad(rows):
    return nn.utils.rnn.pad_sequence(rows, True)

def shard(number, variety=3):
    chance = random.Random(number)
    lengths = (9 if (number, row) == (3, 2777) else 2 + chance.randrange(variety) for row in range(3000))
    return [torch.ones(length, 4) for length in lengths]

class Rows(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        return self.rows[row]

class Stream(IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        for number in self.numbers:
            note("read")
            yield from shard(number)
"""
EPOCHS = {
    "a dataset that loads the next in place": ("data = Rows([])", "data.rows = shard(number)"),
    "a list that is refilled": ("data = []", "data[:] = shard(number)"),
    "the first has one shape": ("", "data = Rows(shard(number, variety=1))"),
    "the same, in place": ("data = Rows([])", "data.rows = shard(number, variety=1)"),
    "a new stream over other files": ("", "data = Stream([number])"),
    "a stream that is given other files": ("data = Stream([])", "data.numbers = [number]"),
}
SLOW_SCANS = "import batchfit.programs.inside.feed as feed; feed._RESCAN_SECONDS = 0.0\n"


def epochs(before, change, count=5):
    return f"""{BATCHES}{DATA}{before}
for number in range({count}):
    {change}
    for x in DataLoader(data, size, collate_fn=pad):
        step(x)
"""


@pytest.mark.slow(unless=["loads the next in place", "first has one shape", "given other files"])
@pytest.mark.parametrize("kind", EPOCHS)
def test_the_lone_long_sample_of_a_later_shard_is_served(script, kind):
    program = script(epochs(*EPOCHS[kind]))
    assert (program.size().validated, max(widths(program))) == (True, 9)


def test_a_stream_that_is_slow_to_scan_has_its_later_shards_scanned(script):
    program = script(epochs(SLOW_SCANS + "data = Stream([0])", "data.number = data.numbers[0] = number"))
    assert (program.size().validated, max(widths(program))) == (True, 9)


def test_a_slow_stream_that_only_gets_a_new_seed_is_scanned_twice_and_no_more(script):
    program = script(epochs(SLOW_SCANS + "data = Stream([0])", "data.seed = number; note('epoch')", count=8))
    assert program.size().validated
    scouts = [note[0] for note in program.notes(2) if note[0] != "train"]
    reads = [part.count("read") for part in " ".join(scouts).split("epoch")[1:]]
    assert min(reads[:2]) > max(reads[2:])


@pytest.mark.parametrize("length", ["3000", "3000 + number"])
@pytest.mark.slow(unless=["+ number"])
def test_shards_of_one_shape_each_that_were_passed_over_are_said(script, length):
    change = f"data = TensorDataset(torch.ones({length}, 9 if number == 137 else 4 - number % 3, 4)); time.sleep(0.1)"
    text = epochs("", change, count=400).replace(", collate_fn=pad", "").replace("for x in D", "for (x,) in D")
    assert any("not all were scanned in time" in line for line in script(text).size(time_budget=8).unseen)
