"""Data that a loop over steps opens only when ``next`` has used up the earlier. On the CPU, up to size 16."""

import pytest

from tests.programs.test_loops import widths
from tests.programs.test_ready_made_batches import BATCHES

SHARDS = """
def shard(number):
    lengths = [9 if (number, row) == (3, 2777) else 2 + row % (2 + number % 2) for row in range(3000)]
    rows = [torch.ones(length, 4) for length in lengths]
    return DataLoader(rows, size, collate_fn=lambda rows: nn.utils.rnn.pad_sequence(rows, True))
"""
STREAM = """
class Stream(IterableDataset):
    number = 0

    def __iter__(self):
        return iter(shard(self.number).dataset)

loader = DataLoader(Stream(), size, collate_fn=shard(0).collate_fn)
"""
LOOPS = {
    "a loader that is replaced": """
number = 0
items = iter(shard(number))
for _ in range(15_000 // size):
    try:
        x = next(items)
    except StopIteration:
        number += 1
        items = iter(shard(number))
        x = next(items)
    step(x)
""",
    "a generator over loaders, under accumulation, for more shards than the scout's steps take": """
def stream():
    for number in itertools.count():
        yield from shard(number)

items = stream()
for _ in range(450):
    for _ in range(2):
        x = next(items)
        model(x).sum().backward()
        note("train", *x.shape[:2])
    optimizer.step()
""",
    "a stream that is told its shard": STREAM
    + """
items = iter(loader)
for _ in range(15_000 // size):
    if (x := next(items, None)) is None:
        loader.dataset.number += 1
        items = iter(loader)
        x = next(items)
    step(x)
""",
    "the same, in epochs": STREAM
    + """
for number in range(5):
    loader.dataset.number = number
    for x in loader:
        step(x)
""",
    "a generator that is replaced": """
def read(number):
    yield from map(batch, range(900 * number, 900 * number + 900))

number = done = 0
items = read(number)
while done < 4000:
    if (x := next(items, None)) is None:
        number += 1
        items = read(number)
        continue
    step(x)
    done += 1
""",
}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.slow(unless=["replaced", "told its"])
def test_a_later_shard_is_met_with_a_full_batch(script, loop):
    program = script(BATCHES + SHARDS + LOOPS[loop])
    result = program.size()
    assert result.validated and max(widths(program)) == 9


def test_shards_beyond_the_end_of_the_run_are_not_opened(script):
    program = script(BATCHES + SHARDS + LOOPS["a loader that is replaced"].replace("15_000", "8_000"))
    assert program.size().validated and max(widths(program)) == 4


def test_shards_that_there_was_no_time_to_open_are_said(script):
    loop = LOOPS["a loader that is replaced"].replace("15_000", "15_000_000")
    result = script(BATCHES + SHARDS + loop).size(time_budget=8)
    assert any("not all were scanned in time" in line for line in result.unseen)


def test_a_loader_that_starts_over_is_not_gone_through_again_and_again(script):
    program = script(f"""{BATCHES}{SHARDS}
def forever(loader):
    while True:
        yield from loader

items = forever(shard(0))
for _ in range(100_000):
    step(next(items))
""")
    result = program.size()
    assert result.validated and result.coverage.epochs <= 3
