"""The recorder, on a loop that knows nothing of it."""

import contextlib

import pytest
import torch
from torch import nn

from batchfit.core.requests import TrialRequest
from batchfit.devices.backends import open_device
from batchfit.devices.base import DeviceSpec
from batchfit.recording.recording import Recording
from batchfit.trial.run import TrialRun
from benchmarks import models


def two_networks(is_watched, is_compiled):
    """Every allocation in order, and the recording."""
    trial = TrialRun(Recording(TrialRequest(6, 1, 3, 0.05, validation=True)), lambda beat: None)
    trial.attach(open_device(DeviceSpec("cuda:0")))
    recorder = trial.recorder
    with trial.watching() if is_watched else contextlib.nullcontext():
        maker = models.Tagger(32, 1, 50).cuda()
        critic = nn.Sequential(nn.Flatten(), nn.Linear(400, 8), nn.BatchNorm1d(8)).to("cuda")
        optimizers = [torch.optim.Adam(network.parameters()) for network in (maker, critic)]

        def score(tokens):
            return critic(maker(tokens)).sum()

        score = torch.compile(score, backend="aot_eager", fullgraph=True) if is_compiled else score
        for _ in range(3):
            tokens = torch.ones(6, 8, dtype=torch.long)
            if is_watched:
                recorder.start_step("ordinary", trains=True)
                recorder.take_batch([tokens], 6, 6)
            for optimizer in optimizers:
                optimizer.zero_grad()
                score(tokens.cuda()).backward()
                optimizer.step()
            if is_watched:
                recorder.end_step()
        recorder.finish()
    weights = sum(4 * parameter.numel() for network in (maker, critic) for parameter in network.parameters())
    return recorder.recording.allocations.events, recorder.recording, weights


@pytest.mark.parametrize("is_compiled", [False, True])
def test_it_sees_every_phase_model_and_optimizer_and_changes_no_allocation(gpu, is_compiled):
    events, recording, weights = gpu.run(2048, two_networks, True, is_compiled)
    assert events == gpu.run(2048, two_networks, False, is_compiled)[0]
    assert {"setup", "resident", "forward", "backward", "backward 0", "optimizer"} <= recording.phase_bytes.keys()
    assert (len(recording.steps), recording.samples, recording.backward_passes) == (3, 18, 6)
    assert recording.memory.gradients_bytes == weights
    assert recording.memory.optimizer_bytes == pytest.approx(2 * weights, rel=0.01)
    assert recording.needs_two_samples
    assert bool(recording.steps[0].compilations) == is_compiled
    assert recording.steps[-1].compilations == recording.steps[0].compilations
