"""Loaders of a program's own make get the worst batch, and are shortened. On the CPU, up to size 16."""

import inspect

import pytest

from tests.programs.test_loops import widths
from tests.support import one_iterator

TEXTS = """
class Texts:
    def __len__(self):
        return 40_000

    def __getitem__(self, index):
        if isinstance(index, slice):
            return [self[one] for one in range(*index.indices(len(self)))]
        return torch.ones(9 if index == 31_337 else 2, 4)

def pad(samples):
    return nn.utils.rnn.pad_sequence(samples, batch_first=True)

def step(x):
    train(x)
    note("train", *x.shape[:2])

texts = Texts()
"""
ONE_ITERATOR = f"""
{inspect.getsource(one_iterator)}
loader = WithOneIterator(texts, size, shuffle=True, collate_fn=pad)
for epoch in range(3):
    for x in loader:
        step(x)
"""
OWN_CLASS = """
class Loader:
    def __iter__(self):
        self.end = 0
        return self

    def __next__(self):
        if self.end + size > len(texts):
            raise StopIteration
        self.end += size
        return pad(texts[self.end - size : self.end])

loader = Loader()
for epoch in range(3):
    for x in loader:
        step(x)
"""
INDEXED_IN_THE_LOOP = """
for number in range(100_000):
    if number % 30_000 == 0:
        with torch.no_grad():
            for _ in range(3):
                model(torch.ones(size, 4))
    step(pad([texts[index] for index in torch.randint(len(texts), (size,))]))
"""


@pytest.mark.parametrize(
    "loop", [ONE_ITERATOR, OWN_CLASS, INDEXED_IN_THE_LOOP], ids=["one iterator", "own class", "indexed in the loop"]
)
def test_the_longest_sample_is_met_in_few_steps(script, loop):
    program = script(TEXTS + loop)
    result = program.size()
    assert result.validated and result.coverage.steps < 2000 and widths(program) == {2, 9}


def test_a_loop_that_slices_a_dataset_whose_samples_vary_runs_every_turn(script):
    program = script(TEXTS + "for at in range(0, len(texts), size):\n    step(pad(texts[at : at + size]))")
    result = program.size()
    assert result.validated and result.coverage.steps == 2500 and widths(program) == {2, 9}


def test_a_librarys_generator_that_is_given_the_size_is_read_to_its_end(script):
    pytest.importorskip("datasets")
    program = script("""
        import datasets

        rows = datasets.Dataset.from_dict({"ids": [[1] * (9 if row == 31_337 else 2) for row in range(40_000)]})
        for batch in rows.iter(batch_size=size):
            train(x := torch.ones(len(batch["ids"]), max(map(len, batch["ids"])), 4))
            note("train", *x.shape[:2])
    """)
    result = program.size()
    assert result.validated and result.coverage.steps < 2000 and widths(program) == {2, 9}


def test_a_dataset_that_each_epoch_makes_anew_is_let_go_and_goes_on_with_its_loop(script):
    program = script("""
        gc.disable()
        for epoch in range(5):
            for (x,) in DataLoader(TensorDataset(torch.ones(100_000, 4)), size):
                train(x)
    """)
    assert program.size().coverage.epochs == 5
