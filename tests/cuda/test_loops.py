"""The loop that is sized, and the true order of data. Each function without ``test_`` runs on the GPU."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import batchfit
from benchmarks import models
from benchmarks.data import Sequences, pad
from benchmarks.runs import full_run
from benchmarks.workload import Workload
from tests.cuda.test_memory import search

TOKENS = TensorDataset(*torch.ones(2, 300, 128, dtype=torch.long))


def language_model():
    return nn.Sequential(nn.Embedding(16000, 128), nn.Linear(128, 128), nn.Linear(128, 16000))


def criterion(logits, tokens):
    return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def whole_model(model, batch):
    return criterion(model(batch[0]), batch[1])


def layer_by_layer(model, batch):
    return criterion(model[2](model[1](model[0](batch[0]))), batch[1])


def size(step, **options):
    return batchfit.find_batch_size(language_model(), TOKENS, step, isolation="none", progress=False, **options)


def usual_loop(batch_size, is_mixed):
    model = language_model().cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for inputs, targets in [*DataLoader(TOKENS, batch_size)] * 2:
        with torch.autocast("cuda", torch.bfloat16, enabled=is_mixed):
            outputs = model(inputs.cuda()).float()
        loss = criterion(outputs, targets.cuda())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("step", "precision"), [(None, None), (whole_model, None), (layer_by_layer, None), (whole_model, "bf16-mixed")]
)
def test_the_size_survives_a_loop_that_keeps_its_output(gpu, step, precision):
    found = gpu.run(2048, size, step, precision=precision).batch_size
    assert gpu.survives(2048, usual_loop, found, bool(precision))
    assert not gpu.survives(2048, usual_loop, int(found / 0.8), bool(precision))


def test_the_lean_loop_fits_more_and_the_report_says_how_much(gpu):
    ordinary, lean = gpu.run(2048, size, whole_model), gpu.run(2048, size, whole_model, loop="lean")
    assert not gpu.survives(2048, usual_loop, lean.batch_size, False)
    (hint,) = [line for line in ordinary.assumptions if "lean loop could fit" in line]
    assert int(hint.split("about ")[1].split(":")[0]) == pytest.approx(lean.batch_size, rel=0.1)
    assert "could fit" not in str(lean)


def test_where_only_the_lean_loop_fits_its_size_comes_with_a_warning(gpu):
    least = gpu.run(2048, size, whole_model, loop="lean").batch_size - 2
    result = gpu.run(2048, size, whole_model, min_size=least)
    assert result.batch_size >= least
    assert any("No size fits in an ordinary loop" in warning for warning in result.warnings)
    with pytest.raises(batchfit.DoesNotFitError):
        gpu.run(2048, size, whole_model, min_size=least, loop="ordinary")


def needs_half(model, batch):
    logits = model(batch[0])
    return criterion(logits.lerp(torch.zeros(1, dtype=torch.bfloat16, device="cuda").expand_as(logits), 0.5), batch[1])


def test_a_step_that_cannot_take_float32_outputs_is_sized_without_them(gpu):
    assert gpu.run(2048, size, needs_half, precision="bf16-mixed", max_size=8).batch_size == 8


def with_one(count, usual, longest, position):
    return [longest if index == position else usual for index in range(count)]


APART = Workload(
    "longest source and target, far apart",
    2048,
    partial(models.Translator, 256, 2, 100),
    Sequences(with_one(1000, 16, 256, 10), with_one(1000, 16, 192, 500)),
    collate=pad,
    shuffle=False,
)


def test_two_fields_longest_samples_are_joined_only_where_they_can_meet(gpu):
    ordered = gpu.run(2048, search, APART, isolation="none")
    assert gpu.survives(2048, full_run, APART, ordered.batch_size)
    assert not gpu.survives(2048, full_run, APART, int(ordered.batch_size / 0.85))
    assert "not shuffled" in str(ordered)
    assert gpu.run(2048, search, replace(APART, shuffle=True), isolation="none").batch_size < 0.8 * ordered.batch_size


def in_batches(data, size):
    return [list(range(start, min(start + size, len(data)))) for start in range(0, len(data), size)]


def by_own_sampler(data, size):
    return DataLoader(data, batch_sampler=in_batches(data, size), collate_fn=pad)


def by_generator(data, size):
    return (pad([data[key] for key in keys]) for keys in in_batches(data, size))


def by_loader(data, size):
    return DataLoader(data, size, collate_fn=pad)


def size_for(workload, make_loader):
    data = partial(make_loader, workload.dataset)
    return batchfit.find_batch_size(workload.model(), data, workload.step, isolation="none", progress=False).batch_size


LONG_FIRST = Workload(
    "", 2048, partial(models.Tagger, 128, 2, 2000), Sequences(with_one(2000, 32, 128, 0)), collate=pad, shuffle=False
)
LONG_LAST = replace(LONG_FIRST, dataset=Sequences(with_one(2000, 32, 128, 1999)))


LONG_IN_FULL_BATCH = replace(LONG_FIRST, dataset=Sequences(with_one(2500, 32, 128, 1999)))
EACH_LOADER = pytest.mark.parametrize("make_loader", [by_loader, by_own_sampler, by_generator])


@EACH_LOADER
def test_a_long_sample_in_the_short_last_batch_is_sized_in_a_full_one(gpu, make_loader):
    size = gpu.run(2048, size_for, LONG_LAST, make_loader)
    assert gpu.survives(2048, full_run, LONG_LAST, size)
    assert gpu.survives(2048, full_run, LONG_IN_FULL_BATCH, size)
    assert not gpu.survives(2048, full_run, LONG_IN_FULL_BATCH, int(size / 0.7))


@EACH_LOADER
def test_a_long_first_sample_is_sized_as_later_epochs_meet_it(gpu, make_loader):
    assert gpu.survives(2048, full_run, LONG_FIRST, gpu.run(2048, size_for, LONG_FIRST, make_loader))


def test_an_estimate_sizes_a_long_last_sample_in_a_full_batch(gpu):
    estimate = batchfit.estimate_batch_size(LONG_LAST.model(), LONG_LAST.loader(2), LONG_LAST.step, gpu="2GiB")
    assert gpu.survives(2048, full_run, LONG_IN_FULL_BATCH, estimate.batch_size)


def size_compiled_in_place():
    model = language_model()
    model.compile(backend="eager")
    return batchfit.find_batch_size(model, TOKENS, whole_model, steps=12, isolation="none", progress=False)


def test_a_model_that_is_compiled_in_place_keeps_its_output_too(gpu):
    assert gpu.survives(2048, usual_loop, gpu.run(2048, size_compiled_in_place).batch_size, False)
