"""An epoch's short last batch leaves glibc's heap in pieces, and the full batches after it need more memory."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.support.small import in_workers, labelled, loss

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
HEAVY = 120_000_000  # float32 values: over a quarter of the room in 2 GiB


@pytest.mark.parametrize(
    ("values", "drop_last", "sizes"),
    [(HEAVY, False, ["16", "5", "16", "16"]), (HEAVY, True, ["16"] * 4), (1, False, ["16"] * 4)],
)
def test_a_validation_near_the_limit_runs_full_batches_after_the_short_one(in_tmp_path, values, drop_last, sizes):
    def step(model, batch):
        with open("sizes", "a") as file:
            print(len(batch[0]), file=file)
        torch.ones(values)
        return loss(model, batch)

    data = DataLoader(labelled(69), drop_last=drop_last)
    options = {"target_batch_size": 16, "validation_steps": 4, "allow_writes": ["sizes"]}
    result = in_workers(data=data, step=step, memory_limit="2GiB", **options)
    assert Path("sizes").read_text().split()[:4] == sizes
    assert result.batch_size == 16


def test_a_program_near_the_limit_is_proved_again_after_its_short_batch(script):
    program = script(f"""
        for epoch in range(3):
            for x in DataLoader(torch.ones(165, 4), size):
                torch.ones((len(x) > 2) * {HEAVY})
                model(x).sum().backward()
                optimizer.step()
                note("train", len(x))
    """)
    program.size(memory_limit="2GiB", target_batch_size=16)
    sizes = [size for _, size in program.notes(16)]
    assert sizes[sizes.index(5) + 1 :][:2] == [16, 16]


@pytest.mark.slow
def test_the_peak_includes_what_the_short_batch_leaves_in_the_heap():
    def peak(drop_last):
        # Each layer's output takes 100 MiB in a full batch, and 22 MiB in the short one.
        layers = [layer for _ in range(4) for layer in (nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU())]
        model = nn.Sequential(nn.Conv2d(1, 64, 1), *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        images = TensorDataset(torch.ones(890, 1, 32, 32), torch.zeros(890, dtype=torch.long))
        data = DataLoader(images, drop_last=drop_last)
        return in_workers(model, data, memory_limit="3GiB", target_batch_size=400).peak_bytes

    assert peak(drop_last=False) > peak(drop_last=True) + (40 << 20)


@pytest.mark.parametrize(("count", "warns"), [(16 + 15, True), (16 + 2, False)])
def test_a_short_batch_that_could_outgrow_the_margin_gets_a_warning(count, warns):
    def step(model, batch):
        torch.ones(HEAVY * len(batch[0]) // 16)
        return loss(model, batch)

    def search(limit):
        return in_workers(data=DataLoader(labelled(count)), step=step, memory_limit=limit, target_batch_size=16)

    result = search(search("2GiB").peak_bytes + (200 << 20))
    assert result.batch_size == 16
    assert any("short last batch" in warning for warning in result.warnings) == warns
