"""In a long run glibc's heap takes more than in a trial, and the size must leave room for that."""

import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from batchfit.core.heap import HeapGrowth, SavedBlocks
from batchfit.core.records import Limit, Outcome, Trial
from batchfit.core.settings import Settings
from batchfit.core.units import MIB
from batchfit.devices import glibc
from batchfit.search import limited_by
from batchfit.search.space import Space
from batchfit.trial.model_sizes import gradient_bytes
from tests.support.small import in_workers, labelled, loss

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")


def growth(mapped=None, in_heap=0, free=0, least_share=1, data_length=None):
    """Of a trial at size 100. All amounts are in MiB."""
    blocks = SavedBlocks({size * MIB: count for size, count in (mapped or {}).items()}, in_heap * MIB)
    return HeapGrowth(blocks, free * MIB, 100, 32 * MIB, {1: least_share}, data_length)


@pytest.mark.parametrize(
    ("found", "size", "mib"),
    [
        (growth({100: 10}), 100, 0),
        (growth(in_heap=100, free=200), 100, 60),
        (growth(in_heap=100, free=200), 200, 120),
        (growth(in_heap=1, free=900), 100, 0.3),  # holes that the data's loading left
        (growth({100: 10}), 20, 60),
        (growth({100: 10}, data_length=1000), 100, 0),
        (growth({100: 10}, data_length=1020), 100, 1.5 * 12 * 20),
        (growth({100: 10}, data_length=1050), 100, 0),
        (growth(in_heap=100, free=200, least_share=0.5), 100, 240),
        (growth({100: 10}, least_share=0.5), 100, 4.4 * 320),
        (growth({100: 10}, least_share=0.8), 100, 0),
    ],
)
def test_only_tensors_that_some_batch_puts_in_the_heap_make_it_grow(found, size, mib):
    assert found.bytes_at(size) / MIB == pytest.approx(mib, abs=0.01)


@pytest.mark.parametrize(("length", "limit"), [(5000, Limit.MEMORY), (55, Limit.DATASET)])
def test_sizes_that_the_heap_rules_out_are_a_limit_of_memory(length, limit):
    space = replace(Space.of(Settings()).below(length, Limit.DATASET), is_wasteful=lambda size: size > 55)
    assert limited_by([Trial(55, Outcome.FIT, 3, validation=True)], space) is limit


def test_neighbouring_mapped_blocks_are_told_apart():
    before = glibc.mapped_blocks()
    tensors = [torch.empty(mib * MIB, dtype=torch.uint8) for mib in (400, 400, 700)]
    added = glibc.mapped_blocks() - before
    assert sorted((end - start) // MIB for start, end in added if end - start > 32 * MIB) == [400, 400, 700]
    tensors.clear()
    assert not any(end - start > 32 * MIB for start, end in glibc.blocks_within(added))


def test_a_sparse_gradient_counts_as_the_rows_that_it_stores():
    table = nn.Embedding(100_000, 16, sparse=True)
    table(torch.arange(10)).sum().backward()
    assert gradient_bytes(list(table.parameters())) == 10 * 16 * 4


def saving_step(model, batch):
    """Saves eight tensors of 4 MiB a sample."""
    value = loss(model, batch)
    saved = value.expand(len(batch[0]), MIB)
    for _ in range(8):
        saved = saved.tanh()
    return value + saved[0, 0]


@pytest.mark.parametrize(
    ("count", "drop_last", "fits"), [(16 + 7, False, False), (16 + 7, True, True), (16 + 9, False, True)]
)
def test_a_size_is_refused_if_its_short_batch_would_fill_the_heap(count, drop_last, fits):
    options = {"step": saving_step, "target_batch_size": 16}
    peak = in_workers(data=DataLoader(labelled(32)), memory_limit="3GiB", **options).peak_bytes
    data = DataLoader(labelled(count), drop_last=drop_last)
    first = in_workers(data=data, memory_limit=peak + 200 * MIB, **options).trials[0]
    assert (first.batch_size, first.fits, "the heap can grow" in first.message) == (16, fits, not fits)


@pytest.mark.parametrize(("count", "warns"), [(160 + 7, True), pytest.param(160, False, marks=pytest.mark.slow)])
def test_a_program_is_told_what_is_left_for_the_heap(script, count, warns):
    program = script(f"""
        for x in DataLoader(torch.ones({count}, 4), size):
            saved = model(x).sum().expand(len(x), {MIB})
            for _ in range(8):
                saved = saved.tanh()
            saved[0, 0].backward()
            optimizer.step()
    """)
    result = program.size(memory_limit="3GiB", target_batch_size=16)
    assert result.batch_size == 16
    assert any("is left free" in warning for warning in result.warnings) == warns


def stack_and_data(size):
    chance = random.Random(0)
    lengths = [min(1024, 1 + int(chance.lognormvariate(4, 0.7))) for _ in range(1500)]
    layers = [layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU())]
    samples = [torch.ones(length, dtype=torch.long) for length in lengths]
    data = DataLoader(samples, size, shuffle=True, collate_fn=nn.utils.rnn.pad_sequence)
    return nn.Sequential(nn.Embedding(2, 64), *layers), data


def real_run(size):
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    model, data = stack_and_data(size)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        for batch in data:
            optimizer.zero_grad()
            model(batch).mean().backward()
            optimizer.step()


@pytest.mark.slow
def test_a_deep_stack_survives_epochs_of_varying_lengths():
    model, data = stack_and_data(2)
    result = in_workers(model, data, step=lambda model, batch: model(batch).mean(), memory_limit="2GiB")
    assert any("MALLOC_MMAP_THRESHOLD_" in warning for warning in result.warnings)
    code = f"from {__name__} import real_run; real_run({result.batch_size})"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)


def test_slivers_between_small_tensors_are_filled_without_growing_the_heap():
    code = """if True:
        import torch
        from batchfit.devices import glibc
        rows = torch.unbind_copy(torch.ones(300_000, 8))
        before = glibc._info()
        glibc.fill_slivers()
        after = glibc._info()
        assert after.ordblks < 50_000 < before.ordblks
        assert after.arena <= before.arena + (1 << 20)
    """
    subprocess.run([sys.executable, "-c", code], check=True)
