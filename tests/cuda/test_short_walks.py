"""The scout walks a range within epochs only as far as the real run seems to go."""

from tests.cuda.test_programs import run
from tests.cuda.test_survival import size

PROGRAM = """
import sys, time, torch
from torch import nn
size = int(sys.argv[2])
model = nn.Sequential(nn.Linear(64, 4096), nn.GELU(), nn.Linear(4096, 1)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
lengths = iter([8] * {heavy_step} + [24] + [8] * 99999)  # no count that a jump could move
for epoch in range(2):
    for step in range({steps}):
        model(torch.zeros(size, next(lengths), 64, device="cuda")).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep({step_seconds})  # what takes under half a second is never left out
"""
MEMORY_MIB = 2048


def sized(gpu, folder, **values):
    script = folder / "train.py"
    script.write_text(PROGRAM.format(**values))
    result = gpu.run(MEMORY_MIB, size, str(script))
    assert result.validated
    assert gpu.survives(MEMORY_MIB, run, str(script), result.batch_size)
    assert not gpu.survives(MEMORY_MIB, run, str(script), int(1.5 * result.batch_size))
    return result


def test_a_range_that_gets_shorter_with_the_size_is_not_walked_far(emulated_gpu, tmp_path):
    result = sized(emulated_gpu, tmp_path, steps="9000 // size", heavy_step=5, step_seconds=0.01)
    assert result.trials[0].steps < 300


def test_a_validation_walks_on_where_the_range_is_no_shorter_after_all(emulated_gpu, tmp_path):
    sized(emulated_gpu, tmp_path, steps="1700 // 2", heavy_step=640, step_seconds=0)


LATE_LONG_SAMPLE = """
import itertools, sys, torch
from torch import nn
size = int(sys.argv[2])
model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 4096), nn.GELU(), nn.Linear(4096, 8)).cuda()
optimizer = torch.optim.SGD(model.parameters())
def stream():
    for number in itertools.count():
        yield from torch.utils.data.DataLoader(torch.zeros(3000, 160 if number == 2 else 40, dtype=torch.long), size)
batches = stream()
for step in range(50):
    loss = model(next(batches).cuda()).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def test_a_wide_input_that_ends_a_validation_binds_the_next_size(emulated_gpu, tmp_path):
    """Neither the scout nor a probe takes enough samples to get there."""
    script = tmp_path / "train.py"
    script.write_text(LATE_LONG_SAMPLE)
    result = emulated_gpu.run(2048, size, str(script))
    assert result.validated and sum(not trial.fits for trial in result.trials) == 1
    assert emulated_gpu.survives(2048, run, str(script), result.batch_size)
    assert not emulated_gpu.survives(2048, run, str(script), int(result.batch_size / 0.75))
