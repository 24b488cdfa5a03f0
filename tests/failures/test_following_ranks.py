"""Runs that change as they go, on several gloo ranks on the CPU."""

import itertools
import json

import pytest
import torch
import torch.distributed as dist

from batchfit.workloads.user import _own_share
from tests.support.small import TORCHRUN, in_workers, labelled, loss, run_script


def running_out_late():
    calls = itertools.count(1)

    def step(model, batch):
        if next(calls) >= 10 and dist.get_rank() == 1:
            torch.empty(len(batch[0]) // 3 << 40)
        return loss(model, batch)

    return step


def test_one_ranks_late_work_bounds_all(monkeypatch):
    monkeypatch.setattr("batchfit.trial.user_code._USUAL_STEPS", 0)
    result = in_workers(data=labelled(16), step=running_out_late(), world_size=2, mode="power", max_size=4)
    assert (result.batch_size, result.plan.world_size, result.validated) == (2, 2, True)
    assert result.coverage.reached_end
    assert len(result.trials[-1].rank_peak_bytes) == 2


def test_each_rank_gets_its_share_of_a_plain_loader(monkeypatch):
    shares = []
    for rank in (0, 1):
        monkeypatch.setattr(dist, "get_rank", lambda rank=rank: rank)
        shares.append([batch.tolist() for batch in _own_share(torch.utils.data.DataLoader(range(8), 2), 2)])
    assert shares == [[[0, 2], [4, 6]], [[1, 3], [5, 7]]]


LIGHTNING = """
    import json, os, pathlib, lightning, torch
    from batchfit.lightning import Tuner
    from tests.support.small import classifier, labelled, loss

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.batch_size = classifier(), 2

        def training_step(self, batch):
            if self.current_epoch == 2 and self.global_rank == 1:
                torch.empty(len(batch[0]) // 3 << 40)
            return loss(self.net, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def train_dataloader(self):
            return torch.utils.data.DataLoader(labelled(32), self.batch_size)

    tuner = Tuner(lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, logger=False))
    size = tuner.scale_batch_size(Module(), max_val=4)
    found = size, tuner.result.validated, tuner.result.coverage.epochs
    pathlib.Path(os.environ["RANK"] + ".json").write_text(json.dumps(found))
"""


@pytest.mark.slow
def test_every_rank_of_a_launched_job_gets_the_whole_runs_size(tmp_path):
    run_script(tmp_path, LIGHTNING, *TORCHRUN)
    found = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    assert found == [[2, True, 3]] * 2
