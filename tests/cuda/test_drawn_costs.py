"""Steps whose length the loop itself draws."""

import pytest

from tests.cuda.test_programs import run
from tests.cuda.test_survival import size

PROGRAM = """
import random, sys, torch
from torch import nn
size = int(sys.argv[2])
random.seed(5)
torch.manual_seed(5)
samples = [torch.zeros(length, dtype=torch.long) for length in torch.randint(30, 60, (4000,)).tolist()]
model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 2048), nn.GELU(), nn.Linear(2048, 8))
optimizer = torch.optim.AdamW(model.cuda().parameters())
for step in range({steps}):
    first = step * size % (len(samples) - size)
    ids = torch.nn.utils.rnn.pad_sequence(samples[first : first + size], batch_first=True).cuda()
    ids = torch.nn.functional.pad(ids, (0, max(0, int(200 * {scale}) - ids.shape[1])))
    loss = model(ids).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
MEMORY_MIB = 2048


@pytest.mark.parametrize(
    ("scale", "extreme", "least_share"),
    [
        ("random.uniform(0.4, 1) * random.uniform(0.4, 1)", 1, 0.75),
        # What 300 draws exceed in one run of a hundred.
        ("random.lognormvariate(0, 0.2)", 2.22, 0.5),
    ],
)
def test_the_size_holds_for_the_extreme_draw_and_is_near_the_largest_that_does(
    emulated_gpu, tmp_path, scale, extreme, least_share
):
    drawing, at_extreme = tmp_path / "drawing.py", tmp_path / "at_extreme.py"
    drawing.write_text(PROGRAM.format(steps=300, scale=scale))
    at_extreme.write_text(PROGRAM.format(steps=3, scale=extreme))
    result = emulated_gpu.run(MEMORY_MIB, size, str(drawing))
    assert result.validated
    for script in (drawing, at_extreme):
        assert emulated_gpu.survives(MEMORY_MIB, run, str(script), result.batch_size)
    assert not emulated_gpu.survives(MEMORY_MIB, run, str(at_extreme), int(result.batch_size / least_share))


RISING_FROM_A_GENERATOR = """
import random, sys, torch
from torch import nn
size = int(sys.argv[2])
random.seed(5)
samples = torch.zeros(40_000, 30, dtype=torch.long)
model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 2048), nn.GELU(), nn.Linear(2048, 8))
optimizer = torch.optim.AdamW(model.cuda().parameters())
def make_batches():
    while True:
        for first in range(0, len(samples) - size, size):
            yield samples[first : first + size]
batches = make_batches()
step = 0
while step < 300:
    ids = next(batches).cuda()
    if {is_long}:
        ids = ids.repeat(1, 2)
    ids = torch.cat([ids, ids[: int(size * 0.8 * step / 300)]])
    loss = model(ids).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    step += 1
"""


def test_a_rare_draw_meets_the_end_of_a_rising_run_whose_batches_come_from_a_generator(emulated_gpu, tmp_path):
    drawing, unlucky = tmp_path / "drawing.py", tmp_path / "unlucky.py"
    drawing.write_text(RISING_FROM_A_GENERATOR.format(is_long="random.random() < 0.001"))
    unlucky.write_text(RISING_FROM_A_GENERATOR.format(is_long="step == 299"))
    result = emulated_gpu.run(MEMORY_MIB, size, str(drawing))
    assert result.validated
    assert emulated_gpu.survives(MEMORY_MIB, run, str(unlucky), result.batch_size)
    assert not emulated_gpu.survives(MEMORY_MIB, run, str(unlucky), int(result.batch_size / 0.7))


def test_a_draw_that_is_costly_only_for_being_late_does_not_replace_the_widest(emulated_gpu, tmp_path):
    drawing, at_extreme = tmp_path / "drawing.py", tmp_path / "at_extreme.py"
    scale = "random.uniform(0.4, 1) * random.uniform(0.4, 1) * (1 + step / 100_000)"
    drawing.write_text(PROGRAM.format(steps=100_000, scale=scale))
    at_extreme.write_text(PROGRAM.format(steps=3, scale=2))
    result = emulated_gpu.run(MEMORY_MIB, size, str(drawing))
    assert emulated_gpu.survives(MEMORY_MIB, run, str(at_extreme), result.batch_size)
    assert not emulated_gpu.survives(MEMORY_MIB, run, str(at_extreme), int(result.batch_size / 0.6))


GROWING_BY_EPOCH = """
import random, sys, torch
from torch import nn
size = int(sys.argv[2])
random.seed(5)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.zeros(17_900, 24, dtype=torch.long)), size)
model = nn.Sequential(nn.Embedding(32, 32), nn.Linear(32, 6144), nn.GELU(), nn.Linear(6144, 32)).cuda()
optimizer = torch.optim.Adam(model.parameters(), fused=True)
for epoch in range(7):
    for (ids,) in loader:
        ids = ids.cuda()
        if random.random() < 0.15:
            ids = nn.functional.pad(ids, (0, 8))
        ids = torch.cat([ids, ids[: int(len(ids) * 0.74 * ((epoch + 1) / 7) ** 2)]])
        logits = model(ids)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


def test_a_long_step_may_come_first_and_recur_in_the_last_epoch_of_a_growing_run(emulated_gpu, tmp_path):
    """A long first step moves cuBLAS's workspace. From 488 up, a later one then pins a large segment."""
    script, unlucky = tmp_path / "growing.py", tmp_path / "unlucky.py"
    script.write_text(GROWING_BY_EPOCH)
    unlucky.write_text(GROWING_BY_EPOCH.replace("random.seed(5)", "random.seed(1)"))
    result = emulated_gpu.run(2387, size, str(script))
    assert result.validated and result.batch_size >= 0.75 * 488
    assert emulated_gpu.survives(2387, run, str(unlucky), result.batch_size)
    assert not emulated_gpu.survives(2387, run, str(unlucky), 492)


def test_a_streams_own_lengths_do_not_hide_the_loops_draws(emulated_gpu, tmp_path):
    streaming = PROGRAM.replace(
        "for step in range({steps}):\n",
        "class Stream(torch.utils.data.IterableDataset):\n"
        "    def __iter__(self):\n"
        "        return iter(samples * 40)\n"
        "pad = lambda rows: torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)\n"
        "for step, batch in zip(range({steps}), torch.utils.data.DataLoader(Stream(), size, collate_fn=pad)):\n",
    ).replace("torch.nn.utils.rnn.pad_sequence(samples[first : first + size], batch_first=True)", "batch")
    drawing, at_extreme = tmp_path / "drawing.py", tmp_path / "at_extreme.py"
    drawing.write_text(streaming.format(steps=300, scale="random.lognormvariate(0, 0.2)"))
    at_extreme.write_text(streaming.format(steps=3, scale=2.22))
    result = emulated_gpu.run(MEMORY_MIB, size, str(drawing))
    assert result.validated
    assert emulated_gpu.survives(MEMORY_MIB, run, str(at_extreme), result.batch_size)
    assert not emulated_gpu.survives(MEMORY_MIB, run, str(at_extreme), 2 * result.batch_size)
