"""``estimate_batch_size``, in a process that has no GPU."""

import copy
import itertools
import os
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import batchfit
from batchfit.core.errors import InputError
from tests.estimates.support import MIB, at_eight, estimate, mean, tensor_peak, tokens, wide


def test_the_result_says_that_it_is_an_estimate_and_the_model_is_as_it_was():
    model = wide()
    optimizer, before = torch.optim.Adam(model.parameters()), copy.deepcopy(model.state_dict())
    result = estimate(model=model, data=tokens(1000), optimizer=optimizer, gpu="2GiB", target_batch_size=600)
    assert (result.validated, result.estimated_for, result.limited_by) == (False, "2GiB", "memory")
    assert result.plan.accumulation_steps > 1
    assert result.plan.effective_batch_size == 600
    # The absolute part of the margin, and then the share.
    assert result.budget_bytes == (2048 - 320 - 108) * MIB
    assert 0.7 * result.budget_bytes < result.peak_bytes <= 0.95 * result.budget_bytes
    assert "This is an estimate, NOT validated" in str(result)
    assert "emulated GPU" in str(result)
    assert batchfit.Result.from_json(result.to_json()).estimated_for == "2GiB"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state
    assert not torch.ones(1).is_cuda


def test_memory_limit_applies_and_an_error_says_when_nothing_fits():
    result = estimate(data=tokens(1000), memory_limit="1GiB")
    assert result.peak_bytes < result.budget_bytes <= 1024 * MIB
    with pytest.raises(batchfit.DoesNotFitError, match="T4"):
        estimate(model=partial(nn.Linear, 4, 10**9), gpu="T4")


def test_the_longest_sample_sizes_the_batch():
    def sized(longest):
        samples = [torch.ones(8, 4)] * 300 + [torch.ones(longest, 4)]
        loader = DataLoader(samples, shuffle=True, collate_fn=lambda rows: [nn.utils.rnn.pad_sequence(rows)])
        return tensor_peak(at_eight(data=loader))

    assert sized(1024) - sized(8) > 2 * 8 * 1000 * 4096 * 4


def test_a_model_far_larger_than_this_host_is_built_with_no_weights():
    def build():
        layers = nn.Sequential(nn.Linear(4, 1 << 18), nn.Linear(1 << 18, 1 << 18), nn.Linear(1 << 18, 4)).cuda()
        layers.scale = nn.Parameter(torch.randn(1 << 18, 1 << 16))
        return layers

    result = at_eight(model=build, gpu="4TiB")
    assert result.memory.weights_bytes == pytest.approx(320 << 30, rel=0.001)


def test_a_library_that_loads_weights_finds_them_on_the_host():
    def build():
        model = wide()
        assert (model[0].weight.device.type, model[0].weight.is_meta) == ("cpu", False)
        return model

    def step(model, batch):
        assert (type(model[0].weight), model[0].weight.device.type) == (nn.Parameter, "cuda")
        return mean(model, batch)

    assert at_eight(step, build).batch_size == 8


def test_ranks_count_their_buckets_and_sharding_divides_the_weights():
    def build():
        return nn.Sequential(nn.Linear(4, 4096), *(nn.Linear(4096, 4096) for _ in range(16)))

    run = partial(at_eight, model=build, optimizer=partial(torch.optim.AdamW, fused=True))
    alone, replicated, sharded = run(), run(world_size=8), run(world_size=8, sharding="fsdp")
    weights = alone.memory.weights_bytes
    assert tensor_peak(replicated) - tensor_peak(alone) == pytest.approx(weights, rel=0.1)
    assert sharded.memory.weights_bytes == pytest.approx(weights / 8, rel=0.01)
    assert tensor_peak(sharded) < tensor_peak(alone) - 2 * weights
    assert replicated.budget_bytes < alone.budget_bytes  # NCCL's
    assert sharded.plan.effective_batch_size == 64


def test_a_card_without_flash_attention_or_bfloat16_needs_more_and_says_so():
    def step(model, batch):
        query = model(batch[0]).view(-1, 1024, 16, 64).transpose(1, 2)
        return nn.functional.scaled_dot_product_attention(query, query, query).mean()

    old, new = (at_eight(step, partial(nn.Linear, 4, 4096), gpu=gpu, precision="bf16-mixed") for gpu in ("T4", "L4"))
    assert tensor_peak(old) - tensor_peak(new) > 8 * 16 * 1024 * 1024 * 4  # the scores
    assert any("no bfloat16" in warning for warning in old.warnings)
    assert not new.warnings


def test_work_that_comes_late_is_traced():
    counter = itertools.count()

    def step(model, batch):
        return mean(model, batch) + (mean(model, batch) + mean(model, batch) if next(counter) == 12 else 0)

    late, plain = (estimate(one, data=tokens(1000), gpu="2GiB") for one in (step, mean))
    assert late.batch_size < 0.7 * plain.batch_size
    assert any("may change as it goes" in warning for warning in late.warnings)


def test_this_hosts_room_for_a_loaders_queues_does_not_limit_the_size():
    result = at_eight(data=DataLoader(tokens(), num_workers=1, prefetch_factor=10**8))
    assert any(text.startswith("host:") and "not checked" in text for text in result.assumptions)


def test_a_large_batch_has_its_values_when_the_host_reads_them():
    def collate(samples):
        batch = torch.stack(samples)
        assert batch.numpy()[-1, 0, 0] == torch.stack(samples)[-1, 0, 0] == 3
        return [batch[:, :256]]

    assert at_eight(data=DataLoader([torch.full((1 << 18, 4), 3.0)] * 8, collate_fn=collate)).batch_size == 8


def test_what_the_step_writes_is_held_back(in_tmp_path):
    def step(model, batch):
        torch.save(model.state_dict(), "checkpoint.pt")
        return mean(model, batch)

    assert [os.path.basename(path) for path in at_eight(step).held_back_writes] == ["checkpoint.pt"]
    assert not list(in_tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sharding": "zero"}, "sharding"),
        ({"sharding": "fsdp"}, "needs several ranks"),
        ({"gpu": "A100"}, "ambiguous"),
        ({"margin": 2}, "margin"),
        ({"data": TensorDataset(torch.ones(0))}, "empty"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(InputError, match=message):
        estimate(**options)


def test_an_error_in_the_users_code_is_reported_as_theirs():
    with pytest.raises(batchfit.WorkloadError, match=r"same reduction dim|shapes cannot be multiplied"):
        at_eight(model=partial(nn.Linear, 5, 5))
