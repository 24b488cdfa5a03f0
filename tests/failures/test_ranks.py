"""Several gloo ranks on the CPU."""

import json

import pytest
import torch
import torch.distributed as dist
from torch import nn

from batchfit import WorkloadError
from tests.support.small import TORCHRUN, classifier, in_workers, loss, run_script


def rank_one_runs_out(model, batch):
    assert isinstance(model, nn.parallel.DistributedDataParallel)
    if dist.get_rank() == 1 and len(batch[0]) > 3:
        torch.empty(1 << 40)
    return loss(model, batch)


def test_one_ranks_lack_of_memory_bounds_all():
    result = in_workers(step=rank_one_runs_out, world_size=2, mode="power", target_batch_size=16)
    assert (result.plan.micro_batch_size, result.plan.accumulation_steps, result.plan.world_size) == (2, 4, 2)
    assert result.limited_by == "memory"
    assert result.trials[1].message.startswith("Rank 1:")
    assert len(result.trials[-1].rank_peak_bytes) == 2
    assert "rank 1" in str(result)


def test_one_ranks_bug_is_reported_rather_than_the_others_wait():
    with pytest.raises(WorkloadError, match="Rank 1: ZeroDivisionError"):
        in_workers(
            step=lambda model, batch: loss(model, batch) * (1 // (1 - dist.get_rank())),
            world_size=2,
            target_batch_size=8,
        )


def sharded():
    from torch.distributed.fsdp import fully_shard

    model = nn.Sequential(nn.Linear(4, 1024), nn.Linear(1024, 1024, bias=False), nn.Linear(1024, 4))
    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))


def test_a_model_function_may_shard_with_fsdp2():
    result = in_workers(sharded, world_size=2, target_batch_size=8)
    assert any("FSDP2" in text for text in result.assumptions)
    assert result.memory.weights_bytes == pytest.approx(2 << 20, rel=0.02)


LAUNCHED = """
    import json, os, pathlib, torch, batchfit
    from tests.failures.test_ranks import rank_one_runs_out
    from tests.support.small import classifier, labelled

    options = {"device": "cpu", "mode": "power", "target_batch_size": 16}
    result = batchfit.find_batch_size(classifier(), labelled(), rank_one_runs_out, **options)
    pathlib.Path(os.environ["RANK"] + ".json").write_text(result.to_json())
"""


def test_under_torchrun_every_rank_gets_the_same_plan(tmp_path):
    run_script(tmp_path, LAUNCHED, *TORCHRUN)
    plans = [json.loads((tmp_path / f"{rank}.json").read_text())["plan"] for rank in (0, 1)]
    assert plans == [{"micro_batch_size": 2, "accumulation_steps": 4, "world_size": 2, "effective_batch_size": 16}] * 2


TRAINER = """
    import json, os, pathlib, torch, transformers, batchfit
    from tests.failures.test_ranks import rank_one_runs_out
    from tests.support.small import classifier, labelled

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return rank_one_runs_out(model, (inputs["values"], inputs["labels"]))

    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=8, use_cpu=True, save_strategy="no", remove_unused_columns=False
    )
    data = [{"values": values, "labels": label} for values, label in labelled()]
    trainer = Trainer(classifier(), arguments, train_dataset=data)
    batchfit.huggingface.tune(trainer, mode="power")
    sizes = arguments.per_device_train_batch_size, arguments.gradient_accumulation_steps, trainer.train().global_step
    pathlib.Path(os.environ["RANK"] + ".json").write_text(json.dumps(sizes))
"""


def test_a_hugging_face_trainer_on_two_ranks_keeps_its_effective_batch(tmp_path):
    pytest.importorskip("transformers")
    run_script(tmp_path, TRAINER, *TORCHRUN)
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)] == [[2, 4, 3 * 64 // 16]] * 2


def test_several_ranks_cannot_run_in_process():
    with pytest.raises(ValueError, match="world_size"):
        in_workers(classifier(), world_size=2, isolation="none")
