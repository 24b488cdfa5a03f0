"""What is recorded of one step, against sizes that can be worked out by hand."""

import contextlib
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import batchfit
from batchfit.core.requests import TrialRequest
from batchfit.devices.backends import open_device
from batchfit.devices.base import DeviceSpec
from batchfit.recording.recording import Recording
from batchfit.trial.model_parts import parts_of
from batchfit.trial.recorder import Recorder
from tests.support.small import in_process, in_workers

MIB = 1 << 20


def network():
    """On 256 rows, the first block keeps 4 + 4 + 1 MiB, and the frozen one 1 + 1: its GELU's input, and its output."""
    blocks = [
        nn.Sequential(nn.Linear(1024, width, bias=False), nn.GELU(), nn.Linear(width, 1024, bias=False))
        for width in (4096, 1024)
    ]
    model = nn.Module()
    model.wide, model.narrow = (Wrapper(block) for block in blocks)
    model.rest = nn.ModuleList(nn.Identity() for _ in range(12))
    model.narrow.requires_grad_(False)
    return model


class Wrapper(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, values):
        return self.block(values)


def train(is_watched, passes=1):
    recorder = Recorder(Recording(TrialRequest(1, 1, 3, 0.05, True)))
    recorder.attach(open_device(DeviceSpec("cuda:0")))
    recorder.start_trace()
    with recorder.watching() if is_watched else contextlib.nullcontext():
        model = network().cuda()
        optimizer = torch.optim.Adam(model.parameters())
        for kind in ("ordinary", "worst", "ordinary"):
            if is_watched:
                recorder.start_step(kind, trains=True)
            optimizer.zero_grad()
            for _ in range(passes):
                rows = torch.ones(256, 1024)
                if is_watched:
                    recorder.take_batch([rows], 256, 256)
                model.narrow(model.wide(rows.cuda())).sum().backward()
            optimizer.step()
            if is_watched:
                recorder.end_step()
        recorder.finish()
    return recorder.recording.allocations.events, recorder.recording


def test_a_step_is_split_by_kind_and_by_module_and_no_allocation_changes(gpu):
    events, recording = gpu.run(1024, train, True)
    assert events == gpu.run(1024, train, False)[0]
    step = recording.memory.step
    parts = {
        module.name: [round(count / MIB) for count in vars(module).values() if isinstance(count, int)]
        for module in step.modules
    }
    assert parts == {"wide": [32, 32, 64, 9], "narrow": [8, 0, 0, 2]}
    assert (step.weights_bytes // MIB, step.optimizer_bytes // MIB) == (40, 64)
    assert step.peak_bytes == max(recording.phase_bytes.values())
    phases = list(dict.fromkeys(moment.phase for moment in step.moments))
    assert phases == ["forward", "backward", "loading", "optimizer"]
    assert {moment.gradients_bytes for moment in step.moments if moment.phase == "forward"} == {0}
    assert {moment.gradients_bytes for moment in step.moments if moment.phase == "optimizer"} == {32 * MIB}


def test_of_many_passes_only_the_fullest_are_stored(gpu):
    step = gpu.run(1024, train, True, passes=9)[1].memory.step
    assert step.passes_left_out == 8
    assert step.moments[0].gradients_bytes == 32 * MIB


def test_a_cell_that_is_called_at_every_position_gives_a_short_record():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.Linear(4, 4)

        def forward(self, state):
            for _ in range(1100):
                state = self.cell(state)
            return state

    step = in_process(Recurrent(), target_batch_size=2).memory.step
    assert 100 < len(step.moments) < 200
    assert {"forward", "backward", "optimizer"} <= {moment.phase for moment in step.moments}


class Transformed(Dataset):
    """As with torchvision's transforms, which are modules."""

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return nn.Tanh()(torch.ones(4)), index % 3


def search_with_a_transform_in_a_worker():
    loader = DataLoader(Transformed(), num_workers=1)
    return batchfit.find_batch_size(nn.Linear(4, 3), loader, target_batch_size=4, isolation="none", progress=False)


def test_a_loaders_worker_may_call_modules(gpu):
    assert gpu.run(1024, search_with_a_transform_in_a_worker).memory.step.moments


@pytest.mark.parametrize("isolation", ["process", "none"])
def test_a_model_may_have_its_own_parameters_method(isolation):
    class Own(nn.Sequential):
        def parameters(self):
            return super().parameters()

    step = in_workers(Own(nn.Linear(4, 3)), target_batch_size=2, isolation=isolation).memory.step
    assert [module.weights_bytes for module in step.modules if module.name == "0"] == [60]


def test_a_model_that_cannot_be_read_loses_its_picture_and_not_its_size():
    class Closed(nn.Linear):
        def named_children(self):
            raise NotImplementedError

        def children(self):
            return iter(())

    result = in_process(Closed(4, 3), target_batch_size=2)
    assert (result.batch_size, result.memory.step) == (2, None)


def test_being_watched_keeps_no_model_alive():
    recorder = Recorder(Recording(TrialRequest(1, 1, 3, 0.05, True)))
    recorder.attach(open_device(DeviceSpec("cpu")))
    with recorder.watching():
        model = nn.Sequential(nn.Linear(4, 4)).to("cpu")
        recorder.start_step("worst", trains=True)
        model(torch.ones(4)).sum().backward()
        weight = weakref.ref(model[0].weight)
        del model
        assert weight() is None


@pytest.mark.parametrize("copies", [1, 2])
def test_parts_are_blocks_and_models_of_one_class_are_told_apart(copies):
    layer = nn.TransformerEncoderLayer(8, 2, batch_first=True)
    models = [nn.TransformerEncoder(layer, 4) for _ in range(copies)]
    names = [part.name for part in parts_of([*models, models[0].layers]) if not part.is_split]
    prefixes = [""] if copies == 1 else ["TransformerEncoder#1.", "TransformerEncoder#2."]
    assert names == [f"{prefix}layers.{index}" for prefix in prefixes for index in range(4)]
