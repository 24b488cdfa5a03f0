"""Trials are the user's real run, and leave no trace on it."""

import json

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from batchfit import WorkloadError
from batchfit.lightning import BatchSizeFinder, Tuner
from tests.lightning.modules import Module, trainer
from tests.support.small import TORCHRUN, classifier, labelled, loss, run_script

pytestmark = pytest.mark.filterwarnings("ignore")


class Saving(Module):
    def on_train_end(self):
        torch.save(0, "final.pt")

    def on_validation_end(self):
        self.trainer.save_checkpoint("manual.ckpt")
        torch.save(0, f"{self.trainer.default_root_dir}/sample.pt")

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.1, total_steps=self.trainer.estimated_stepping_batches
        )
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@pytest.mark.usefixtures("short_trials_only")
def test_the_tuner_leaves_the_trainer_and_the_folder_as_they_were(in_tmp_path):
    tuned = trainer(logger=pl.loggers.CSVLogger("logs"), enable_checkpointing=True, limit_train_batches=5)
    callbacks, tuner = list(tuned.callbacks), Tuner(tuned)
    assert tuner.scale_batch_size(Saving(fits=5, local=False)) == 4
    assert tuner.result.validated
    assert not list(in_tmp_path.iterdir())
    assert (tuned.callbacks, tuned.global_step, tuned.limit_train_batches, tuned.logger.version) == (callbacks, 0, 5, 0)


@pytest.mark.usefixtures("short_trials_only")
def test_a_seeded_fit_ends_with_the_same_weights_as_one_given_the_plan_by_hand():
    def fit(size, *callbacks, **options):
        pl.seed_everything(1, verbose=False)
        model = Saving(size, fits=5, count=64, local=False)
        trainer(*callbacks, max_epochs=2, **options).fit(model)
        return [parameter.tolist() for parameter in model.parameters()]

    finder = BatchSizeFinder(target_batch_size=16)
    assert fit(2, finder) == fit(4, accumulate_grad_batches=4)
    assert finder.result.validated


class Hooks(Module):
    def configure_model(self):
        self.seen.append(("configure_model", 0))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.seen.append(("transfer", len(batch[0])))
        return batch

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.seen.append(("clip", gradient_clip_val))

    def training_step(self, batch):
        self.seen.append(("autocast", torch.is_autocast_enabled("cpu")))
        return super().training_step(batch)


def test_trials_use_the_trainers_settings_and_the_modules_hooks():
    model = Hooks()
    tuner = Tuner(trainer(precision="bf16-mixed", gradient_clip_val=0.5, accumulate_grad_batches=3))
    tuner.scale_batch_size(model, init_val=8, max_val=8)
    assert {("configure_model", 0), ("transfer", 8), ("clip", 0.5), ("autocast", True), ("val0", 8)} <= set(model.seen)
    assert (tuner.result.plan.accumulation_steps, tuner.result.trials[-1].accumulation_steps) == (3, 3)


class Manual(Module):
    def __init__(self):
        super().__init__(fits=40)
        self.critic, self.automatic_optimization = classifier(), False

    def training_step(self, batch):
        self.run("train", batch)
        for network, optimizer in zip((self.net, self.critic), self.optimizers(), strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss(network, batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(network.parameters()) for network in (self.net, self.critic)]


def test_manual_optimization_with_two_optimizers():
    model, tuner = Manual(), Tuner(trainer())
    assert tuner.scale_batch_size(model, target_batch_size=128) == 32
    assert tuner.result.memory.optimizer_bytes >= 2 * tuner.result.memory.weights_bytes
    assert any("step every 4 batches yourself" in warning for warning in tuner.result.warnings)


@pytest.mark.parametrize("include_frozen", [True, False])
def test_frozen_parameters_that_the_optimizer_holds_are_sized_as_trained_unless_opted_out(include_frozen):
    model, tuner = Module(), Tuner(trainer())
    model.net[0].requires_grad_(False)
    tuner.scale_batch_size(model, max_val=2, include_frozen=include_frozen)
    memory = tuner.result.memory
    assert (memory.gradients_bytes == memory.weights_bytes) == include_frozen
    assert any("include_frozen=False" in warning for warning in tuner.result.warnings) == include_frozen
    assert not model.net[0].weight.requires_grad


def test_a_loop_that_lightning_skips_is_never_a_fit():
    with pytest.raises(ValueError, match="limit_train_batches=0"):
        Tuner(trainer(limit_train_batches=0)).scale_batch_size(Module())
    idle = Module()
    idle.training_step = lambda batch: None
    with pytest.raises(WorkloadError, match="returned no loss"):
        Tuner(trainer()).scale_batch_size(idle)
    dropping = Module(count=100)
    dropping.train_dataloader = lambda: DataLoader(dropping.data, dropping.batch_size, drop_last=True)
    assert Tuner(trainer()).scale_batch_size(dropping) == 100


@pytest.mark.parametrize("use_callback", [True, False])
def test_loaders_passed_straight_to_fit_are_rebuilt_and_left_unchanged(use_callback):
    model, train, validation = Module(fits=40), DataLoader(labelled(64), 2), DataLoader(labelled(64), 2)
    fitting = trainer(*[BatchSizeFinder()] * use_callback, num_sanity_val_steps=0)
    if not use_callback:
        Tuner(fitting).scale_batch_size(model, train, [validation, validation])
    fitting.fit(model, train, [validation, validation])
    assert model.seen[-6:] == [("train", 32)] * 2 + [("val0", 32)] * 2 + [("val1", 32)] * 2
    assert train.batch_size == validation.batch_size == 2


class Combined(Module):
    def train_dataloader(self):
        return CombinedLoader(
            {"a": super().train_dataloader(), "b": DataLoader(labelled(64), self.batch_size)}, "min_size"
        )

    def training_step(self, batch):
        return self.run("a", batch["a"]) + self.run("b", batch["b"])


def test_a_combined_loader():
    model = Combined(fits=40)
    trainer(BatchSizeFinder(), limit_val_batches=0).fit(model)
    assert model.seen[-4:] == [("a", 32), ("b", 32)] * 2


@pytest.mark.parametrize(("fits", "size", "single_trial"), [(999, 32, True), (20, 16, False)])
@pytest.mark.usefixtures("short_trials_only")
def test_resuming_reuses_the_stored_plan_where_it_still_fits(fits, size, single_trial):
    first = trainer(BatchSizeFinder(target_batch_size=128))
    first.fit(Module(fits=40))
    first.save_checkpoint("run.ckpt")
    finder = BatchSizeFinder(target_batch_size=128)
    second = trainer(finder, max_epochs=2)
    second.fit(Module(fits=fits), ckpt_path="run.ckpt")
    assert (finder.optimal_batch_size, second.accumulate_grad_batches, second.global_step) == (size, 128 // size, 4)
    assert (len(finder.result.trials) == 1) == single_trial


def test_an_unsupported_strategy_fails_at_once_by_name():
    class Pipelined(pl.strategies.SingleDeviceStrategy):
        pass

    with pytest.raises(ValueError, match="Pipelined"):
        Tuner(trainer(strategy=Pipelined())).scale_batch_size(Module())


TWO_RANKS = """
    import json, os, pathlib, torch
    from batchfit.lightning import BatchSizeFinder, Tuner
    from tests.lightning.modules import Module, trainer

    class Unequal(Module):
        def training_step(self, batch):
            assert isinstance(self.trainer.model, torch.nn.parallel.DistributedDataParallel)
            self.fits = 3 if self.global_rank else 99
            return super().training_step(batch)

    model, use_tuner = Unequal(count=64, local=False), "TORCHELASTIC_RUN_ID" not in os.environ
    fitting = trainer(*[] if use_tuner else [BatchSizeFinder(target_batch_size=16)], devices=2, strategy="ddp")
    if use_tuner:
        Tuner(fitting).scale_batch_size(model, target_batch_size=16)
    fitting.fit(model)
    outcome = [*model.sizes("train"), fitting.accumulate_grad_batches, fitting.global_step]
    pathlib.Path(f"{fitting.global_rank}.json").write_text(json.dumps(outcome))
    fitting.strategy.barrier()
"""


@pytest.mark.parametrize(
    "launcher",
    [(), pytest.param(TORCHRUN, marks=pytest.mark.slow)],
    ids=["tuner under Lightning's launcher", "callback under torchrun"],
)
def test_under_ddp_the_rank_with_least_room_decides_and_the_target_is_global(in_tmp_path, launcher):
    run_script(in_tmp_path, TWO_RANKS, *launcher)
    assert [json.loads((in_tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)] == [[2, 4, 4]] * 2


class Scheduled(Module):
    """Three steps in the real run, and two kinds of schedule that allow no more."""

    def __init__(self, by_table):
        super().__init__(count=64)
        self.rates = [0.1, 0.05, 0.01] if by_table else None

    def training_step(self, batch):
        return self.run("train", batch) * (self.rates[self.global_step] if self.rates else 1)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=3)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


@pytest.mark.parametrize("by_table", [False, True])
def test_a_schedule_that_ends_before_a_trial_does_is_no_error(by_table):
    tuner = Tuner(trainer(max_steps=3, max_epochs=-1))
    assert tuner.scale_batch_size(Scheduled(by_table), mode="auto", steps_per_trial=6) == 64
