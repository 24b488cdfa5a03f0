"""What survives the trip to a worker."""

import contextlib
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from batchfit._compat.dynamo import Compiled
from batchfit.core.errors import CannotSendError
from batchfit.runners.pickling.workload_file import WorkloadFile, WorkloadReader
from tests.support.small import in_workers


@pytest.fixture
def send():
    with contextlib.closing(WorkloadFile()) as file:
        yield lambda value: WorkloadReader(file.handle, file.write(value, {"value": value}), torch.device("cpu"))


def test_ties_views_and_the_optimizers_hold_on_the_model_are_kept(send):
    model = nn.Sequential(nn.Linear(200, 200), nn.Linear(200, 200))
    model[1].weight = model[0].weight
    base = torch.arange(10.0)
    copy, optimizer, whole, view = send((model, torch.optim.Adam(model.parameters()), base, base[2:4])).load()
    assert copy[0].weight is copy[1].weight is optimizer.param_groups[0]["params"][0]
    assert torch.equal(copy[0].weight, model[0].weight)
    whole[2] = -1
    assert view.tolist() == [-1, 3]


def test_each_load_has_an_untouched_model_and_the_same_dataset(send):
    opened = send((nn.Linear(200, 200), TensorDataset(torch.ones(10**6))))
    first, data = opened.load()
    original = first.weight.clone()
    first.weight.data.zero_()
    second, same_data = opened.load()
    assert torch.equal(second.weight, original)
    assert same_data is data


def test_a_memmap_is_reopened_and_never_written(send, tmp_path):
    array = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.int32, (5000, 40))
    array[:] = np.arange(40)
    opened = send(array[100:, 3::2])
    received = opened.load()
    assert opened._layout.main.buffer_bytes == 0
    assert np.array_equal(received, array[100:, 3::2])
    received[:] = -1
    assert array.min() == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "wrap",
    [nn.utils.parametrizations.weight_norm, nn.utils.weight_norm, torch.jit.script, lambda module: module.bfloat16()],
)
def test_modules_that_plain_pickle_refuses(send, wrap):
    model = wrap(nn.Linear(4, 4))
    values = torch.ones(4, dtype=model.bias.dtype)
    assert torch.equal(send(model).load()(values), model(values))


def test_parameter_hooks_travel(send):
    model = nn.Linear(1, 1)
    model.bias.register_hook(lambda gradient: gradient * 7)
    copy = send(model).load()
    copy(torch.ones(1)).backward()
    assert copy.bias.grad.item() == 7


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ({"backend": "aot_eager", "fullgraph": True, "dynamic": False}, {}),
        ({"mode": "reduce-overhead"}, {"options": {"triton.cudagraphs": True}, "fullgraph": False, "dynamic": None}),
    ],
)
def test_everything_compiled_arrives_compiled_with_its_options(send, given, kept):
    in_place, optimizer = nn.Linear(2, 2), torch.optim.SGD(nn.Linear(2, 2).parameters())
    in_place.compile(**given)
    optimizer.step = torch.compile(optimizer.step, **given)
    sent = torch.compile(nn.Linear(2, 2), **given), in_place, torch.compile(lambda x: x + 1, **given), optimizer
    wrapped, in_place, function, optimizer = send(sent).load()
    for received in (wrapped, in_place._compiled_call_impl, function, optimizer.step):
        assert Compiled.of(received).options == (kept or given)


SKIP = object()


def test_a_modules_sentinel_keeps_its_identity(send):
    assert send(lambda: SKIP).load()() is SKIP


def test_the_culprit_is_found_through_closures_and_cycles(send):
    holder = nn.Module()
    holder.cycle, holder.state = [holder], {"lock": threading.Lock()}
    with pytest.raises(CannotSendError, match=r"value -> holder\.state\['lock'\] cannot"):
        send(lambda: holder)


@pytest.fixture
def with_table(monkeypatch):
    monkeypatch.setattr("batchfit.runners.pickling.workload_file._MANY_TENSORS", 0)


def test_many_small_tensors_arrive_with_their_values_and_what_they_share(send, with_table):
    large, small, twice = torch.arange(60_000.0).view(2000, 30), torch.arange(6), torch.ones(2)
    samples = [
        {"own": torch.full((1 + row % 3,), row), "view": large[row, ::2], "flag": torch.tensor(row % 2 == 0)}
        for row in range(2000)
    ]
    samples += [large, small, small[2:4], twice, twice, torch.ones(3, 2).t().clone(), torch.ones(0)]
    samples += [large[row] for row in (5, 1, 9)]
    opened = send({"data": samples})
    received = opened.load()["data"]
    assert opened._layout.residents.table_bytes
    torch.testing.assert_close(received, samples, check_stride=True, rtol=0, atol=0)
    large, small, part, first, second, *_ = received[2000:]
    large[7, 2], small[2] = -1, -1
    assert received[7]["view"][1] == part[0] == -1
    assert first is second
    assert received[0]["own"].untyped_storage().nbytes() == 8


def test_workers_forked_from_a_table_get_the_samples(with_table):
    def step(model, batch):
        assert torch.equal(batch["x"][:, 0], batch["y"].float())
        return model(batch["x"]).sum()

    samples = [{"x": torch.full((4,), float(number)), "y": torch.tensor(number)} for number in range(2000)]
    result = in_workers(data=samples, step=step, max_size=32)
    assert result.validated and result.batch_size == 32
