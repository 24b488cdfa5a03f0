"""Batches that come ready-made are read for the worst, however the loop takes them. On the CPU, up to size 16."""

import pytest

from tests.programs.test_loops import widths

BATCHES = """
import itertools, random
from torch.utils.data import IterableDataset

def batch(number):
    return torch.ones(size, 9 if number == 3137 else 2, 4)

def batches():
    for number in itertools.count():
        yield batch(number)

def step(x):
    train(x)
    note("train", *x.shape[:2])
"""
LOOPS = {
    "stream": """
class Stream(IterableDataset):
    def __iter__(self):
        return map(batch, range(4000))

for epoch in range(2):
    for x in DataLoader(Stream(), batch_size=None):
        step(x)
""",
    "next of a cycle": """
def some():
    yield from map(batch, range(4000))

items = itertools.cycle(some())
for _ in range(9000):
    step(next(items))
""",
    "zipped with a range": """
for _, x in zip(range(6000), batches()):
    step(x)
""",
    "mapped, and zipped with a count and with labels": """
for number, x, _ in zip(itertools.count(), map(torch.Tensor.contiguous, batches()), itertools.repeat(0)):
    step(x)
    if number == 6000:
        break
""",
    "endless stream": """
class Stream(IterableDataset):
    def __iter__(self):
        while True:
            yield from map(batch, range(4000))

for number, x in enumerate(DataLoader(Stream(), batch_size=None)):
    step(x)
    if number == 9000:
        break
""",
    "dataset of batches": """
class Batches:
    def __len__(self):
        return 4000

    def __getitem__(self, number):
        return batch(number)

for x in DataLoader(Batches(), batch_size=None, shuffle=True):
    step(x)
""",
    "one at a time": """
class Stream(IterableDataset):
    def __iter__(self):
        return map(batch, range(2500, 3500))

for x in DataLoader(Stream(), batch_size=1):
    step(x[0])
""",
    "a generator for each shard": """
def read(shard):
    yield from map(batch, range(200 * shard, 200 * shard + 200))

for shard in range(20):
    for x in read(shard):
        step(x)
""",
    "a stream for each shard": """
class Shard(IterableDataset):
    def __init__(self, number):
        self.start = 200 * number

    def __iter__(self):
        return map(batch, range(self.start, self.start + 200))

for shard in range(20):
    for x in DataLoader(Shard(shard), batch_size=None):
        step(x)
""",
    "next": """
items = batches()
for _ in range(6000): step(next(items).to(next(model.parameters()).device))
""",
    "next, of two generators on one line": """
splits = {"train": batches(), "validation": batches()}

def take(split):
    return next(splits[split])

steps = 0
while steps < 2000:
    for _ in range(3):
        model(x := take("train")).sum().backward()
        note("train", *x.shape[:2])
    optimizer.step()
    steps += 1
    if steps % 500 == 0:
        with torch.no_grad():
            for _ in range(5):
                model(take("validation"))
""",
    "next, of a generator for each epoch": """
def epoch():
    yield from map(batch, range(3000, 4000))

items = epoch()
for _ in range(6000):
    if (x := next(items, None)) is None:
        items = epoch()
        x = next(items)
    step(x)
""",
    "next, of an own class": """
class Batches:
    numbers = iter(range(10**9))

    def __iter__(self):
        return self

    def __next__(self):
        return batch(next(self.numbers))

items = iter(Batches())
for _ in range(6000):
    step(next(items))
""",
}
SHARDS = """
def shard(number):
    return [torch.ones(9 if (number, row) == (21, 77) else 2 + row % (2 + number % 2), 4) for row in range(200)]

for number in range(SHARDS):
    for x in DataLoader(shard(number), size, collate_fn=lambda rows: nn.utils.rnn.pad_sequence(rows, True)):
        step(x)
"""


@pytest.mark.parametrize("loop", LOOPS)
def test_the_longest_batch_is_met_in_few_steps(script, loop):
    program = script(BATCHES + LOOPS[loop])
    result = program.size()
    assert result.validated and result.coverage.steps < 1500 and widths(program) == {2, 9}


def test_a_stream_that_cannot_be_read_in_time_is_not_validated(script):
    program = script(
        BATCHES
        + """
import time

class Stream(IterableDataset):
    def __len__(self):
        return 100_000

    def __iter__(self):
        for number in range(100_000):
            time.sleep(0.001)
            yield torch.ones(size, 2 + number % 2, 4)

for x in DataLoader(Stream(), batch_size=None):
    step(x)
"""
    )
    result = program.size(scan_seconds=0.5)
    assert not result.validated and "were not read to their end in 0.5 s" in result.unseen[0]


@pytest.mark.parametrize(
    "fetch", ["torch.ones(size, int(file.readline()), 4)", "pad([next(rows) for _ in range(size)])"]
)
@pytest.mark.slow(unless=["readline"])
def test_a_loop_whose_inputs_vary_with_data_that_cannot_be_chosen_runs_every_turn(script, fetch):
    program = script(f"""{BATCHES}
import io

def pad(samples):
    return nn.utils.rnn.pad_sequence(samples, True)

chance = random.Random(0)
file = io.StringIO("".join(f"{{90 if row == 1237 else chance.randint(2, 40)}}\\n" for row in range(30_000)))
rows = (torch.ones(int(line), 4) for line in file)
for _ in range(1500):
    step({fetch})
""")
    result = program.size()
    assert result.validated and result.coverage.steps == 1500 and max(widths(program)) == 90


def test_every_shard_is_scanned(script):
    program = script(BATCHES + SHARDS.replace("SHARDS", "30"))
    assert program.size().validated and max(widths(program)) == 9


def test_shards_that_were_passed_over_are_said(script):
    program = script(
        BATCHES + SHARDS.replace("SHARDS", "400").replace("step(x)", "step(x); __import__('time').sleep(0.01)")
    )
    result = program.size(time_budget=8)
    assert any("not all were scanned in time" in line for line in result.unseen)
