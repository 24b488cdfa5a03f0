"""Programs whose size is a budget of tokens, so that all small sizes make batches of one sample."""

import pytest

from tests.cuda.test_programs import run
from tests.cuda.test_survival import size

PROGRAM = """
import random, sys, torch
from torch import nn
budget = int(sys.argv[2])
random.seed(0)
lengths = sorted(min(600, 3 + int(random.lognormvariate(4, 0.7))) for _ in range(3000))
rows = [torch.zeros(length, dtype=torch.long) for length in lengths]
groups = [[]]
for number, length in enumerate(lengths):
    if groups[-1] and (len(groups[-1]) + 1) * length > budget:
        groups.append([])
    groups[-1].append(number)

def pad(rows):
    return nn.utils.rnn.pad_sequence(rows, True)

def batches():
    for group in groups:
        yield pad([rows[number] for number in group])

model = nn.Embedding(8, 64).cuda()
optimizer = torch.optim.SGD(model.parameters())
for epoch in range(3):
    random.shuffle(groups)
    for tokens in {batches}:
        heads = model(tokens.cuda()).unflatten(2, (8, 8)).transpose(1, 2)
        loss = ((heads @ heads.mT).softmax(-1) @ heads).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    "batches",
    [
        "torch.utils.data.DataLoader(rows, batch_sampler=groups, collate_fn=pad)",
        pytest.param("batches()", marks=pytest.mark.slow),
    ],
)
def test_a_budget_is_found_that_attention_over_the_longest_samples_survives(emulated_gpu, tmp_path, batches):
    script = tmp_path / "train.py"
    script.write_text(PROGRAM.format(batches=batches))
    result = emulated_gpu.run(2048, size, str(script))
    assert result.validated and emulated_gpu.survives(2048, run, str(script), result.batch_size)
    assert not emulated_gpu.survives(2048, run, str(script), 4 * result.batch_size)
