"""``objective="throughput"`` through each entry point."""

import pytest
import torch
from torch.utils.data import DataLoader

import batchfit
from batchfit.lightning import Tuner
from tests.lightning.modules import Module, trainer
from tests.support.gpu import ROOT
from tests.support.small import classifier, in_process, in_workers, labelled, loss
from tests.throughput.clock import spend, step_seconds, work_on


def step(model, batch):
    work_on(len(batch[0]))
    return loss(model, batch)


def fastest(search=in_process, data=None, **options):
    options = {"step": step, "max_size": 64, "objective": "throughput"} | options
    return search(data=labelled(256) if data is None else data, **options)


def assert_exact(result):
    speeds = {timing.batch_size: timing.samples_per_second for timing in result.throughput}
    assert speeds == pytest.approx({size: size / step_seconds(size) for size in speeds}, rel=0.02)
    assert (result.batch_size, result.limited_by) == (16, "throughput")


def test_the_fastest_size_is_validated_reported_and_stored():
    result = fastest(in_workers, multiple_of=16)
    assert_exact(result)
    last = result.trials[-1]
    assert result.validated and last.validation and last.batch_size == 16
    assert last.pid not in {trial.pid for trial in result.trials[:-1]}
    assert batchfit.Result.from_json(result.to_json()) == result
    assert "samples/s" in str(result) and "Speed against batch size" in result.to_html()
    assert not result.warnings


@pytest.mark.parametrize("options", [{"task": "eval"}, {"mode": "power"}, {"val_data": labelled(500)}])
def test_the_speeds_are_those_of_the_searched_loop_alone(options):
    assert_exact(fastest(**options))


def test_the_plan_still_reaches_the_target():
    result = fastest(target_batch_size=128)
    assert_exact(result)
    assert (result.plan.accumulation_steps, result.plan.effective_batch_size) == (8, 128)


def test_the_largest_size_needs_no_second_validation():
    result = fastest(max_size=16)
    assert (result.batch_size, result.limited_by) == (16, "max_size")
    assert sum(trial.validation for trial in result.trials) == 1


def test_the_default_objective_times_nothing():
    result = fastest(objective="largest")
    assert (result.batch_size, result.throughput) == (64, [])


def test_it_says_when_the_loader_sets_the_pace():
    def collate(samples):
        spend(0.1 * len(samples))
        return torch.utils.data.default_collate(samples)

    result = fastest(data=DataLoader(labelled(256), collate_fn=collate))
    (warning,) = [warning for warning in result.warnings if "The loader sets the pace" in warning]
    assert "at size 12, 81%" in warning


def test_a_size_that_cannot_be_timed_is_named_and_never_chosen():
    def failing(model, batch):
        if len(batch[0]) == 16:
            raise RuntimeError("not at 16")
        return step(model, batch)

    result = fastest(step=failing)
    assert result.batch_size != 16
    assert any("Size 16 could not be timed" in warning and "not at 16" in warning for warning in result.warnings)


def test_ranks_stop_after_the_same_step_though_their_speeds_differ():
    def uneven(model, batch):
        spend(step_seconds(len(batch[0])) / (1 + 9 * torch.distributed.get_rank()))
        return loss(model, batch)

    assert fastest(in_workers, step=uneven, world_size=2, max_size=32, multiple_of=16).batch_size == 16


class Paced(Module):
    def run(self, stage, batch):
        work_on(len(batch[0]))
        return loss(self.net, batch)


@pytest.mark.filterwarnings("ignore")
def test_the_tuner_sets_the_fastest_size():
    module, tuner = Paced(), Tuner(trainer())
    assert tuner.scale_batch_size(module, max_val=64, objective="throughput") == module.batch_size == 16
    assert_exact(tuner.result)


LOOPS = {
    "loader": """
        for epoch in range(100):
            for (x,) in DataLoader(TensorDataset(torch.ones(96, 4)), size):
                work_on(len(x))
                train(x)
            with torch.no_grad():
                for (x,) in DataLoader(TensorDataset(torch.ones(32, 4)), size):
                    work_on(1000)
                    model(x)
        """,
    "no loader": """
        for step in range(200):
            work_on(size)
            train(torch.ones(size, 4))
        """,
}


@pytest.mark.parametrize("loop", ["loader", pytest.param("no loader", marks=pytest.mark.slow)])
def test_a_program_is_timed_without_its_evaluation(script, loop):
    program = script(
        f"""
        sys.path.append({str(ROOT)!r})
        from tests.throughput.clock import spend, work_on
        spend(0)
        {LOOPS[loop]}"""
    )
    result = program.size(max_size=32, multiple_of=16, objective="throughput")
    assert_exact(result)
    assert result.validated and result.coverage


@pytest.mark.parametrize("search", [batchfit.estimate_batch_size, batchfit.advise])
def test_what_times_nothing_refuses_the_objective(search):
    with pytest.raises(ValueError, match='objective="throughput"'):
        search(classifier(), labelled(), gpu="24GiB", objective="throughput")


def test_an_unknown_objective_is_refused():
    with pytest.raises(ValueError, match=r"objective.*'fast'"):
        fastest(objective="fast")


def on_the_gpu():
    return fastest(lambda **options: in_process(device="cuda", **options))


def test_on_cuda(gpu):
    assert_exact(gpu.run(2048, on_the_gpu))
