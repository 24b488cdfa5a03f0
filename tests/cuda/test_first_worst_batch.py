"""What the steps before the first long batch leave in the cache decides whether it fits."""

import pytest

from benchmarks.drawn.script import draw_script
from tests.cuda.test_programs import run
from tests.cuda.test_survival import size

PROGRAM = """
import sys, torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader
size = int(sys.argv[2])
torch.manual_seed(622)
lengths = torch.randint(8, 32, (75300,))
lengths[:20] = 69
samples = [torch.zeros(length, dtype=torch.long) for length in lengths.tolist()]
{order}
loader = DataLoader(samples, collate_fn=lambda rows: nn.utils.rnn.pad_sequence(rows, batch_first=True), **order)
model = nn.Sequential(nn.Embedding(32, 32), nn.Linear(32, 4096), nn.SiLU(), nn.Linear(4096, 32)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
for epoch in range(3):
    for batch in loader:
        prediction = model(batch.cuda())
        loss = prediction.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""
MEMORY_MIB = 2250


@pytest.mark.parametrize(
    "order",
    [
        "order = dict(batch_sampler=list(BatchSampler(lengths.argsort(descending=True).tolist(), size, False))[::-1])",
        "samples.sort(key=len); order = dict(batch_size=size)",
    ],
    ids=["sampler", "dataset"],
)
def test_the_size_survives_data_that_goes_from_short_to_long(emulated_gpu, tmp_path, order):
    script = tmp_path / "train.py"
    script.write_text(PROGRAM.format(order=order))
    result = emulated_gpu.run(MEMORY_MIB, size, str(script))
    assert result.validated
    assert emulated_gpu.survives(MEMORY_MIB, run, str(script), result.batch_size)
    assert result.peak_bytes > 0.7 * result.budget_bytes


def test_the_size_survives_a_generators_long_batches_that_grow_slowly(emulated_gpu, tmp_path):
    drawn = draw_script(1919)
    assert (drawn.traits["data"], drawn.traits["surprises"]) == ("generator", ["rising: curriculum"])
    script = tmp_path / "train.py"
    script.write_text(drawn.text.replace("time.sleep(", "float("))
    result = emulated_gpu.run(drawn.memory_mib, size, str(script))
    assert result.validated and result.batch_size > 50
    assert emulated_gpu.survives(drawn.memory_mib, run, str(script), result.batch_size)


@pytest.mark.parametrize(
    ("seed", "surprise", "least"),
    [
        (4416, "periodic: evaluation", 150),  # the last micro-batch's output pins a segment that the evaluation needs
        (4492, "random: rare long step", 55),  # it comes while sorted data is still short
    ],
)
@pytest.mark.slow(unless=["4416"])
def test_the_size_survives_rare_work_in_the_cache_that_other_batches_leave(
    emulated_gpu, tmp_path, seed, surprise, least
):
    drawn = draw_script(seed)
    assert drawn.traits["surprises"] == [surprise]
    script = tmp_path / "train.py"
    script.write_text(drawn.text)
    result = emulated_gpu.run(drawn.memory_mib, size, str(script))
    assert result.validated and result.batch_size >= least
    assert emulated_gpu.survives(drawn.memory_mib, run, str(script), result.batch_size)
