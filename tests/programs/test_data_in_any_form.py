"""A lone long sample is served wherever the loop gets its data, and whenever. On the CPU, up to size 16."""

import pytest

from tests.programs.test_loops import widths
from tests.programs.test_ready_made_batches import BATCHES
from tests.programs.test_side_data import HELD_OUT

DATA = """
from torch.utils.data import BatchSampler, RandomSampler, SubsetRandomSampler

def samples():
    chance = random.Random(0)
    return [torch.ones(90 if row == 16 * 1137 else chance.randint(2, 40), 4) for row in range(20_000)]

def slices(rows):
    for start in range(0, len(rows), size):
        yield join(rows[start : start + size])

def slow_step(x):
    step(x)
    time.sleep(0.0005)  # or the loop is too quick to be worth cutting
"""
FORMS = {
    "a loader of indices": """
rows = samples()
for indices in DataLoader(range(len(rows)), size, shuffle=True):
    slow_step(join([rows[index] for index in indices]))
""",
    "a function that slices two lists in turn": """
def run(rows):
    for start in range(0, len(rows), size):
        slow_step(join(rows[start : start + size]))

short, long = held_out() * 30, samples()
for epoch in range(3):
    run(short)
    run(long)
""",
    "folds that a sampler picks": """
rows = samples()
for fold in range(5):
    sampler = SubsetRandomSampler(range(4000 * fold, 4000 * fold + 4000))
    for x in DataLoader(rows, size, sampler=sampler, collate_fn=join):
        step(x)
""",
    "a sampler's split, which differs in each run": """
sampler = SubsetRandomSampler(range(4000) if size == 2 else range(16_000, 20_000))
for x in DataLoader(samples(), size, sampler=sampler, collate_fn=join):
    step(x)
""",
    "a generator that is zipped with a loader": """
for _, x in zip(DataLoader(TensorDataset(torch.ones(20_000, 3)), size), slices(samples())):
    step(x)
""",
    "a dict, beside a list that is held out": """
rows, side = dict(enumerate(samples())), held_out()
for start in range(0, len(rows), size):
    slow_step(join([rows[row] for row in range(start, start + size)]))
evaluate([join(side[:size])])
""",
    "a batch sampler": """
rows = samples()
for indices in BatchSampler(RandomSampler(rows), size, False):
    slow_step(join([rows[index] for index in indices]))
""",
    "a list for each epoch": """
whole = tuple(samples())
for shard in range(5):
    rows = list(whole[4000 * shard : 4000 * shard + 4000])
    for start in range(0, len(rows), size):
        slow_step(join(rows[start : start + size]))
""",
    "a function that draws from two lists in turn": """
def run(rows):
    for _ in range(3000):
        slow_step(join(random.sample(rows, size)))

run(held_out() * 30)
run(samples())
""",
    "a function that indexes two datasets in turn": """
class Rows(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.read, self.count = rows.__getitem__, len(rows)

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return self.read(row)

def run(rows):
    for start in range(0, len(rows), size):
        slow_step(join([rows[row] for row in range(start, start + size)]))

run(Rows(held_out() * 30))
run(Rows(samples()))
""",
    "a stream that reads the epoch from a global": """
class Stream(IterableDataset):
    def __iter__(self):
        return iter(whole[4000 * epoch : 4000 * epoch + 4000])

whole, loader = tuple(samples()), loader_of(Stream())
for epoch in range(5):
    for x in loader:
        step(x)
""",
    "a generator beside a loader": """
items = slices(samples())
for x in loader_of(held_out() * 208):
    step(x)
    step(next(items))
""",
    "a tuple, beside a loader that is evaluated on": """
rows, side = tuple(samples()), loader_of(held_out())
for number in range(1250):
    slow_step(join(list(rows[number * size : (number + 1) * size])))
    if number % 500 == 0:
        evaluate(side)
""",
}


@pytest.mark.slow(unless=["loader of indices", "slices two lists", "folds", "sampler's split", "a dict"])
@pytest.mark.parametrize("form", FORMS)
def test_the_long_sample_is_served_at_full_size(script, form):
    program = script(BATCHES + HELD_OUT + DATA + FORMS[form])
    assert (program.size().unseen, max(widths(program))) == ([], 90)


def test_lists_of_later_epochs_that_were_passed_over_are_said(script):
    program = script(f"""{BATCHES}{HELD_OUT}
for shard in range(400):
    rows = [torch.ones(2 + row % (9 - shard % 3), 4) for row in range(2000 + shard)]
    time.sleep(0.1)
    for start in range(0, len(rows), size):
        step(join(rows[start : start + size]))
""")
    assert any("not all were scanned in time" in line for line in program.size(time_budget=8).unseen)


@pytest.mark.slow
def test_neither_a_shuffle_nor_a_log_nor_evaluation_passes_for_later_data(script):
    program = script(f"""{BATCHES}{HELD_OUT}{DATA}
def run(rows):
    for start in range(0, len(rows), size):
        step(join(rows[start : start + size]))
        losses.append(random.random())

rows, side, losses = samples(), held_out(), []
for epoch in range(400):
    rows = random.sample(rows, len(rows))
    time.sleep(0.1)
    run(rows)
    run(side)
""")
    assert (program.size(time_budget=15).unseen, max(widths(program))) == ([], 90)
