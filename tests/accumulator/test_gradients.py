import copy
import dataclasses
import logging

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from batchfit import Accumulator, DoesNotFitError
from batchfit.data.splitting import count_samples, take
from tests.support.small import TORCHRUN, classifier, labelled, loss, run_script


def setup(count=10):
    torch.manual_seed(0)
    features, labels = labelled(count).tensors
    return classifier().double(), (features.double(), labels)


def unsplit(model, batch, step=loss):
    reference = copy.deepcopy(model)
    value = step(reference, batch)
    value.backward()
    return value.detach(), [parameter.grad for parameter in reference.parameters()]


def assert_same(model, value, expected):
    actual = value, [parameter.grad for parameter in model.parameters()]
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-14)


def out_of_memory_in_backward(when, sizes):
    """The allocator fails after the last layer's gradients have been added, and before the first layer's."""

    def step(model, batch):
        layers = getattr(model, "module", model)
        sizes.append(len(batch[0]))
        handle = layers[1].register_forward_hook(lambda *arguments: fail_later(arguments[-1]) if when(sizes) else None)
        try:
            return loss(model, batch)
        finally:
            handle.remove()

    def fail_later(hidden):
        hidden.register_hook(lambda _: torch.empty(1 << 40))

    return step


@pytest.mark.parametrize("size", [1, 2, 3, 4, 10, 64])
def test_gradients_equal_the_unsplit_batchs(size):
    model, batch = setup()
    expected = unsplit(model, batch)
    assert_same(model, Accumulator(model, size).backward(loss, batch), expected)


def test_weights_make_a_mean_over_tokens_exact_even_when_a_part_has_none():
    model, _ = setup()
    batch = {"x": torch.randn(7, 5, 4).double(), "y": torch.randint(3, (7, 5))}
    batch["y"][:2], batch["y"][3, 1:] = -100, -100

    def step(model, part):
        return cross_entropy(model(part["x"]).flatten(0, 1), part["y"].flatten())

    expected = unsplit(model, batch, step)
    assert_same(
        model, Accumulator(model, 2).backward(step, batch, weight=lambda part: (part["y"] != -100).sum()), expected
    )


@pytest.mark.parametrize("earlier", [None, 0.0, 0.5])
def test_running_out_in_the_middle_of_backward_redoes_the_batch_and_keeps_earlier_gradients(earlier, caplog):
    model, batch = setup()
    value, gradients = unsplit(model, batch)
    for parameter in model.parameters() if earlier is not None else ():
        parameter.grad = torch.full_like(parameter, earlier)
    sizes = []
    with caplog.at_level(logging.WARNING, "batchfit"):
        result = Accumulator(model, 4).backward(out_of_memory_in_backward(lambda sizes: len(sizes) == 2, sizes), batch)
    assert sizes == [4, 4, 2, 2, 2, 2, 2]
    assert_same(model, result, (value, [gradient + (earlier or 0) for gradient in gradients]))
    assert "parts of 2" in caplog.text


def test_a_redone_batch_counts_once_in_batch_norm_and_no_part_is_a_lone_sample():
    model, batch = setup(9)
    model.insert(2, nn.BatchNorm1d(8).double())
    sizes = []
    Accumulator(model, 8).backward(out_of_memory_in_backward(lambda sizes: len(sizes) == 2, sizes), batch)
    assert sizes == [7, 2, 4, 3, 2]
    assert model[2].num_batches_tracked == 3


def test_the_planned_size_is_tried_again_at_once_and_then_ever_more_seldom():
    model, batch = setup(4)
    accumulator, sizes, short = Accumulator(model, 4), [], True
    step = out_of_memory_in_backward(lambda sizes: short and sizes[-1] > 2, sizes)

    def tried_planned():
        sizes.clear()
        accumulator.backward(step, batch)
        return sizes[0] == 4

    assert [number for number in range(12) if tried_planned()] == [0, 1, 3, 6, 11]
    short = False
    assert [tried_planned() for _ in range(11)] == [False] * 8 + [True] * 3


def test_a_single_sample_that_cannot_fit_is_described_and_leaves_no_gradients():
    model, batch = setup()
    with pytest.raises(DoesNotFitError, match=r"Sample 0 .*\[1, 4\]"):
        Accumulator(model, 4).backward(out_of_memory_in_backward(bool, []), batch)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_other_errors_pass_through():
    model, batch = setup()
    with pytest.raises(ZeroDivisionError):
        Accumulator(model, 4).backward(lambda model, part: 1 / 0, batch)


def test_autocast_and_the_scaler():
    model, batch = classifier(), labelled(10)[:]
    _, expected = unsplit(model, batch)
    scaler, optimizer = torch.amp.GradScaler("cpu", init_scale=1024), torch.optim.SGD(model.parameters())
    with torch.autocast("cpu", torch.float16):
        value = Accumulator(model, 4, scaler=scaler).backward(loss, batch)
    scaler.unscale_(optimizer)
    assert value < 10
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], expected, rtol=0.02, atol=2e-3)


@dataclasses.dataclass
class Record:
    values: torch.Tensor
    names: list


ROWS = torch.arange(2)


@pytest.mark.parametrize(
    ("batch", "second_sample"),
    [
        (ROWS, ROWS[1:]),
        ([ROWS, ROWS], [ROWS[1:], ROWS[1:]]),
        (([ROWS, ROWS], ROWS), ([ROWS[1:], ROWS[1:]], ROWS[1:])),
        (
            {"mask": torch.ones(1, 3), "x": ROWS, "id": ["a", "b"]},
            {"mask": torch.ones(1, 3), "x": ROWS[1:], "id": ["b"]},
        ),
        (Record(ROWS, ["a", "b"]), Record(ROWS[1:], ["b"])),
        (([torch.ones(3, 1), torch.ones(3, 2)], [{"n": 0}, {"n": 1}]), ([torch.ones(3, 2)], [{"n": 1}])),
    ],
)
def test_every_form_of_batch_splits_by_sample(batch, second_sample):
    assert count_samples(batch) == 2
    assert repr(take(batch, 1, 2, 2)) == repr(second_sample)


TWO_RANKS = """
    import pytest, torch, torch.distributed as dist
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
    from batchfit import Accumulator, BatchFitError, DoesNotFitError
    from tests.accumulator.test_gradients import *

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    for options in ({}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}):
        model, batch = setup(20)
        model.register_buffer("marker", torch.zeros(1))
        _, expected = unsplit(model, batch)
        wrapped, reductions = torch.nn.parallel.DistributedDataParallel(model, **options), []
        wrapped.register_comm_hook(None, lambda _, bucket: reductions.append(1) or allreduce_hook(None, bucket))
        accumulator, mine = Accumulator(wrapped, 4), [field[rank::2] for field in batch]
        for failing_part in (None, 1, 3, None):
            wrapped.zero_grad()
            step = out_of_memory_in_backward(lambda sizes: rank == 1 and len(sizes) == failing_part, [])
            accumulator.backward(step, mine)
            torch.testing.assert_close([p.grad for p in model.parameters()], expected, rtol=1e-12, atol=1e-14)
        assert len(reductions) == 4
        with pytest.raises(DoesNotFitError if rank else BatchFitError):
            accumulator.backward(out_of_memory_in_backward(lambda sizes: rank == 1, []), mine)
    print("equal")
    dist.destroy_process_group()
"""


def test_two_ranks_synchronise_once_and_one_recovers_alone(tmp_path):
    assert run_script(tmp_path, TWO_RANKS, *TORCHRUN).count("equal") == 2
