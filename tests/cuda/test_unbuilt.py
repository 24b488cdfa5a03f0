"""Memory that the real run comes to hold and no trial builds: reference cycles, and caches by shape."""

import gc
from pathlib import Path

import pytest
import torch

import batchfit
from tests.cuda.test_programs import run, size

SCRIPT = """
import gc, sys, torch

class Record:
    def __init__(self, features):
        self.features = features
        self.on_flush = self.flush

    def flush(self):
        return self.features.mean().item()

model = torch.nn.Sequential(torch.nn.Linear(8, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 128)).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
rows = torch.zeros(1, 16, 8).expand(400_000, -1, -1)
gc.freeze()
for epoch in range(3):
    for x in rows.split(int(sys.argv[2])):
        output = model(x.cuda())
        optimizer.zero_grad()
        output.square().mean().backward()
        optimizer.step()
        {logging}
"""


def written(folder, logging):
    Path(script := str(folder / "train.py")).write_text(SCRIPT.format(logging=logging))
    return script


@pytest.mark.parametrize("logging", ["Record(output.detach())", "record = Record(output.detach())"])
@pytest.mark.slow(unless=["record = "])
def test_a_cycle_is_named_and_the_size_leaves_room_for_it(gpu, tmp_path, logging):
    script = written(tmp_path, logging)
    result = gpu.run(2048, size, script)
    assert not result.validated and "reference cycle" in result.unseen[0] and len(result.trials) <= 5
    assert gpu.survives(2048, run, script, result.batch_size)
    assert not gpu.survives(2048, run, script, 4 * result.batch_size)


@pytest.mark.parametrize("logging", ["Record(output.detach().mean())", "Record(output.detach()); gc.collect()"])
@pytest.mark.slow(unless=["gc.collect"])
def test_a_tiny_cycle_or_one_that_the_program_collects_costs_nothing(gpu, tmp_path, logging):
    script = written(tmp_path, logging)
    result = gpu.run(2048, size, script)
    assert result.validated and gpu.survives(2048, run, script, result.batch_size)
    assert not gpu.survives(2048, run, script, int(result.batch_size / 0.8))


def step_with_a_cycle(model, batch):
    notes = {"hidden": model[0](batch[0])}
    notes["all"] = notes
    return model[1](notes["hidden"]).mean()


def search_here():
    model = torch.nn.Sequential(torch.nn.Linear(8, 4096), torch.nn.Linear(4096, 1))
    rows = torch.utils.data.TensorDataset(torch.zeros(1, 8, 8).expand(20_000, -1, -1))
    gc.set_threshold(900)
    result = batchfit.find_batch_size(model, rows, step_with_a_cycle, isolation="none", progress=False)
    return result.unseen, gc.get_threshold()[0]


def test_a_steps_cycle_is_found_in_short_trials_and_the_collector_is_left_as_it_was(gpu):
    unseen, threshold = gpu.run(2048, search_here)
    assert any("reference cycle" in sentence for sentence in unseen) and threshold == 900


CACHING = """
import functools, random, sys, torch

chance = random.Random(0)
lengths = [min(900, 5 + int(chance.lognormvariate(4.6, 0.6))) for _ in range(20_000)]
mask = functools.lru_cache({most})(lambda length: torch.zeros(4, length, length, device="cuda"))
model = torch.nn.Sequential(torch.nn.Linear(1, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 1)).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
loader = torch.utils.data.DataLoader([torch.zeros(n, 1) for n in lengths], int(sys.argv[2]), True, collate_fn=pad)
for epoch in range(6):
    for x in loader:
        optimizer.zero_grad()
        (model(x.cuda()).mean() + mask(x.shape[1]).mean()).backward()
        optimizer.step()
"""


@pytest.mark.parametrize("most", [None, 1])
def test_a_cache_with_a_tensor_for_each_length_is_named_unless_it_is_bounded(gpu, tmp_path, most):
    Path(script := str(tmp_path / "train.py")).write_text(CACHING.format(most=most))
    result = gpu.run(3072, size, script)
    assert any("Each new shape" in sentence for sentence in result.unseen) == (most is None)
    assert gpu.survives(3072, run, script, result.batch_size)
