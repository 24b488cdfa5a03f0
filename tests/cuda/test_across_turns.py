"""Work that reaches across a loop's turns, which a jump or a small batch would hide."""

import pytest

from tests.cuda.test_programs import run, size

MEMORY_MIB = 2048
slow = pytest.mark.slow
HEAD = """
import collections, copy, sys, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

size = int(sys.argv[2])
model = nn.Sequential(nn.Linear(64, 2048), nn.GELU(), nn.Linear(2048, 2048), nn.GELU(), nn.Linear(2048, 64)).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)

def loader(length):
    return DataLoader(TensorDataset(torch.zeros(1, 16, 64).expand(length, -1, -1)), size, shuffle=True)

def update(loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
UNROLLED_FURTHER = """
for epoch in range(4):
    for (x,) in loader(2000):
        state = x.cuda()
        for t in range(4 + 8 * epoch):
            state = model(state)
        update(state.mean())
"""
UNROLLED_OVER_PARTS = """
for (x,) in loader(4000):
    loss = 0
    for part in model(x.cuda().repeat(1, 5, 1)).split(1, dim=1):
        loss = loss + model(part).mean()
    update(loss)
"""
SUMMED_OVER_MORE = """
losses = []
for epoch in range(12):
    for (x,) in loader(10_000):
        losses.append(model(x.cuda()).mean())
        if len(losses) > epoch // 3:
            update(sum(losses))
            losses.clear()
"""
SUM_LEFT_TO_NEXT_EPOCH = """
total = 0
for epoch in range(3):
    for number, (x,) in enumerate(loader(100 * size + 5 * size), 1):
        total = total + model(x.cuda()).mean()
        if number % 10 == 0:
            update(total)
            total = 0
"""
SNAPSHOTS = """
snapshots = collections.deque(maxlen=40)
for step in range(3000):
    update(model(torch.zeros(size, 16, 64, device="cuda")).mean())
    if step % 60 == 0 and step > 500:
        snapshots.append(copy.deepcopy(model.state_dict()))
"""
SNAPSHOTS_BY_STEPS_OF_EPOCHS = """
snapshots, step = [], 0
for epoch in range(20):
    for (x,) in loader(100_000):
        update(model(x.cuda()).mean())
        if step % 90 == 0:
            snapshots.append(copy.deepcopy(model.state_dict()))
        step += 1
"""
SLIGHT_GROWTH = """
points = nn.Parameter(torch.zeros(8000, 64, device="cuda"))
optimizer = torch.optim.SGD([points], 0.1)
for step in range(1, 4000):
    update((torch.zeros(size, 64, device="cuda") @ points.T).softmax(-1).mean())
    if step % 50 == 0:
        points = nn.Parameter(torch.cat([points.detach(), points.detach()[: len(points) // 100]]))
        optimizer = torch.optim.SGD([points], 0.1)
"""
REFILLED_LATE = """
outputs = {}
for epoch in range(10):
    for index, (x,) in enumerate(loader(30_000)):
        output = model(x.cuda())
        update(output.mean())
        if epoch > 4:
            outputs[index] = output.detach().repeat(1, 1, 6)
"""
PILE_IN_LAST_STEPS = """
outputs = []
for step in range(4000):
    output = model(torch.zeros(size, 16, 64, device="cuda"))
    update(output.mean())
    if step >= 3800:
        outputs.append(output.detach())
"""
HISTORY_FROM_LATE_ON = """
history = collections.deque(maxlen=60)
for step in range(4000):
    update(model(torch.zeros(size, 16, 64, device="cuda")).mean())
    if step >= 3000:
        history.append(model[2].weight.grad.clone())
"""
GENERATED_FURTHER = """
for step in range(600):
    update(model(torch.zeros(size, 4, 64, device="cuda")).mean())
    if step % 300 == 299:
        with torch.no_grad():
            text = torch.zeros(size, 1, 64, device="cuda")
            for _ in range(step // 6):
                text = torch.cat([text, model(text[:, -80:])[:, -1:]], 1)
        del text
"""
WITHOUT_MODULES = """
weights = [torch.zeros(shape, device="cuda", requires_grad=True) for shape in [(64, 4096), (4096, 64)]]
for step in range(2000):
    x = torch.zeros(size * (1 + (step > 1500)), 16, 64, device="cuda")
    torch.autograd.grad(((x @ weights[0]).tanh() @ weights[1]).mean(), weights)
"""


def written(folder, text):
    (script := folder / "train.py").write_text(text)
    return str(script)


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(UNROLLED_FURTHER, id="unrolled further"),
        pytest.param(UNROLLED_OVER_PARTS, id="unrolled over parts", marks=slow),
        pytest.param(SUMMED_OVER_MORE, id="summed over more"),
        pytest.param(SUM_LEFT_TO_NEXT_EPOCH, id="sum left to the next epoch"),
        pytest.param(SNAPSHOTS, id="snapshots"),
        pytest.param(SNAPSHOTS_BY_STEPS_OF_EPOCHS, id="snapshots by steps of epochs", marks=slow),
        pytest.param(SLIGHT_GROWTH, id="slight growth"),
        pytest.param(REFILLED_LATE, id="refilled late", marks=slow),
        pytest.param(PILE_IN_LAST_STEPS, id="pile in the last steps"),
    ],
)
@pytest.mark.slow(unless=["snapshots", "pile in the last", "sum left"])
def test_the_size_is_validated_survives_and_is_near_the_largest(gpu, tmp_path, body):
    script = written(tmp_path, HEAD + body)
    result = gpu.run(MEMORY_MIB, size, script)
    assert result.validated and len(result.trials) <= 8
    assert gpu.survives(MEMORY_MIB, run, script, result.batch_size)
    assert not gpu.survives(MEMORY_MIB, run, script, int(result.batch_size / 0.75))


@pytest.mark.parametrize("body", [HISTORY_FROM_LATE_ON, GENERATED_FURTHER], ids=["history", "generated"])
@pytest.mark.slow(unless=["history"])
def test_where_fragmentation_sets_the_limit_the_size_survives_and_fills_the_memory(gpu, tmp_path, body):
    """It leaps from size to size, so a much larger one can survive too."""
    script = written(tmp_path, HEAD + body)
    result = gpu.run(MEMORY_MIB, size, script)
    assert result.validated and gpu.survives(MEMORY_MIB, run, script, result.batch_size)
    assert result.peak_bytes > 0.75 * result.budget_bytes


def test_a_program_with_neither_modules_nor_an_optimizer_is_sized(gpu, tmp_path):
    script = written(tmp_path, "import sys, torch\nsize = int(sys.argv[2])" + WITHOUT_MODULES)
    result = gpu.run(MEMORY_MIB, size, script)
    assert result.validated and gpu.survives(MEMORY_MIB, run, script, result.batch_size)
    assert not gpu.survives(MEMORY_MIB, run, script, 2 * result.batch_size)


def test_more_snapshots_than_a_trial_follows_are_said_and_given_room(gpu, tmp_path):
    body = SNAPSHOTS.replace("maxlen=40", "").replace("copy.deepcopy(model.state_dict())", "model[0].weight * 1")
    script = written(tmp_path, HEAD + body.replace("3000", "12_000").replace("% 60", "% 20"))
    result = gpu.run(MEMORY_MIB, size, script)
    assert not result.validated and "keeps memory every so many steps" in result.unseen[0]
    assert gpu.survives(MEMORY_MIB, run, script, result.batch_size)
