import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from batchfit import WorkloadError
from tests.support.small import classifier, in_process, in_workers, labelled


class MustBeCompiled(nn.Linear):
    def forward(self, values):
        if not torch.compiler.is_compiling():
            raise AssertionError("ran in eager mode")
        return super().forward(values)


def test_many_sizes_never_reach_the_recompile_limit_or_the_callers_dynamo():
    frames = dict(torch._dynamo.utils.counters["frames"])
    model = torch.compile(MustBeCompiled(4, 3), backend="aot_eager", fullgraph=True, dynamic=False)
    result = in_workers(model, labelled(2048), mode="power")
    assert len(result.trials) > torch._dynamo.config.recompile_limit
    assert result.batch_size == 2048
    assert dict(torch._dynamo.utils.counters["frames"]) == frames


class Counting(nn.Linear):
    """Dynamo guards on the integer, so it compiles again whenever that changes."""

    phase = 0

    def forward(self, values):
        return super().forward(values) * self.phase


def changing_every(steps):
    def step(model, batch):
        model.calls = getattr(model, "calls", 0) + 1
        model._orig_mod.phase = model.calls // steps
        return model(batch[0]).sum()

    return step


@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_model_that_exhausts_the_limit_itself_stops_in_one_trial_with_the_remedy(fullgraph):
    model = torch.compile(Counting(4, 3), backend="eager", fullgraph=fullgraph, dynamic=False)
    with pytest.raises(WorkloadError, match="dynamic=True") as caught:
        in_process(model, step=changing_every(1))
    assert len(caught.value.trials) == 1


def test_a_longer_validation_warns_of_graphs_that_keep_recompiling():
    model = torch.compile(Counting(4, 3), backend="eager", dynamic=False)
    options = {"step": changing_every(7), "target_batch_size": 4}
    assert not any("recompiling" in warning for warning in in_process(model, **options).warnings)
    longer = in_process(model, validation_steps=30, **options)
    assert longer.trials[-1].steps >= 30
    assert any("keeps recompiling" in warning for warning in longer.warnings)


def test_a_compiled_optimizer_step_is_measured_compiled():
    model, graphs = classifier(), []
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.step = torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph) or graph)
    in_process(model, optimizer=optimizer, target_batch_size=4)
    assert graphs
    assert not optimizer.state


@pytest.mark.parametrize(("drop_last", "last_sizes"), [(False, [16, 5, 16]), (True, [16, 16, 16])])
def test_a_validation_ends_with_the_short_last_batch_and_a_full_one_after_it(drop_last, last_sizes):
    model, sizes = torch.compile(classifier(), backend="eager"), []
    loader = DataLoader(labelled(69), drop_last=drop_last)
    result = in_process(
        model, loader, step=lambda model, batch: sizes.append(len(batch[0])) or model(batch[0]).sum(), max_size=16
    )
    assert sizes[-3:] == last_sizes
    assert not any("recompiling" in warning for warning in result.warnings)
