"""The same calls as Lightning's, and the same answers."""

import inspect

import lightning.pytorch as pl
import pytest
import pytorch_lightning
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.utils.data import DataLoader

from batchfit.lightning import BatchSizeFinder, Tuner
from tests.lightning.modules import Module, make_module_class, trainer
from tests.support.small import labelled

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("short_trials_only")]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(Tuner.scale_batch_size, pl.tuner.Tuner.scale_batch_size), (BatchSizeFinder, pl.callbacks.BatchSizeFinder)],
)
def test_the_signatures_begin_as_lightnings(ours, theirs):
    ours, theirs = ([(p.name, p.default) for p in inspect.signature(f).parameters.values()] for f in (ours, theirs))
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("mode", ["power", "binsearch"])
@pytest.mark.parametrize(
    ("fits", "options"),
    [(100, {}), (100, {"init_val": 3, "margin": 0.2}), (999, {"max_val": 32}), (999, {"max_trials": 3}), (999, {})],
)
def test_it_returns_what_lightning_returns(mode, fits, options):
    theirs = Module(fits=fits)
    theirs.unsendable = None
    expected = pl.tuner.Tuner(trainer()).scale_batch_size(theirs, mode=mode, **options)
    ours = Module(fits=fits)
    assert Tuner(trainer()).scale_batch_size(ours, mode=mode, **options) == ours.batch_size == expected


@pytest.mark.parametrize("mode", ["power", "binsearch"])
@pytest.mark.parametrize(
    ("module", "options"),
    [
        ({"count": 20}, {}),
        ({"count": 20, "batch_size": 25}, {}),
        ({"count": 20}, {"init_val": 50}),
        ({}, {"max_trials": 0, "init_val": 6}),
    ],
)
def test_it_returns_what_lightning_returns_past_the_data_and_with_no_trials(mode, module, options):
    theirs = Module(**module, local=False)
    expected = pl.tuner.Tuner(trainer()).scale_batch_size(theirs, mode=mode, **options)
    tuner = Tuner(trainer())
    assert tuner.scale_batch_size(Module(**module), mode=mode, **options) == expected
    assert any(trial.validation and trial.fits and trial.batch_size == expected for trial in tuner.result.trials)


def test_bisection_from_above_goes_through_lightnings_sizes():
    options = {"mode": "binsearch", "init_val": 45, "max_trials": 1, "margin": 0}
    expected = pl.tuner.Tuner(trainer()).scale_batch_size(Module(45, fits=30, local=False), **options)
    assert Tuner(trainer()).scale_batch_size(Module(fits=30), **options) == expected == 23


class DropsLast(Module):
    def train_dataloader(self):
        return DataLoader(self.data, self.batch_size, drop_last=True)


class MoreToValidate(Module):
    def val_dataloader(self):
        return DataLoader(labelled(64), self.batch_size)


def test_it_stays_below_what_lightning_would_return_where_that_is_unsafe():
    assert Tuner(trainer()).scale_batch_size(DropsLast(count=20)) == 20  # 32 would make no batch
    assert Tuner(trainer()).scale_batch_size(MoreToValidate(count=20, fits=24)) == 16
    assert Tuner(trainer()).scale_batch_size(Module(fits=5), init_val=8, max_trials=0) == 4
    assert Tuner(trainer()).scale_batch_size(Module(), mode="auto", max_trials=0) == 2


class IgnoresTheSize(Module):
    def run(self, stage, batch):
        return super().run(stage, [field[:1].expand(self.batch_size, *field.shape[1:]) for field in batch])

    def train_dataloader(self):
        return DataLoader(self.data, 100)


def test_a_loader_that_ignores_the_size_is_searched_with_a_warning():
    with pytest.warns(UserWarning, match="does not follow the batch size attribute"):
        assert Tuner(trainer()).scale_batch_size(IgnoresTheSize(fits=20, count=64)) == 16
    with pytest.raises(ValueError, match="does not follow the batch size"):  # no plan could reach it
        Tuner(trainer()).scale_batch_size(IgnoresTheSize(), target_batch_size=64)


class BuildsInSetup(pl.LightningDataModule):
    batch_size = 2

    def setup(self, stage):
        self.loader = DataLoader(labelled(256), self.batch_size)

    def train_dataloader(self):
        return self.loader


def test_a_size_that_is_read_in_setup_survives():
    model, data, fitting = Module(fits=20, local=False), BuildsInSetup(), trainer(limit_val_batches=0)
    assert Tuner(fitting).scale_batch_size(model, datamodule=data) == 16
    fitting.fit(model, datamodule=data)
    assert model.sizes("train") == {16}


def test_the_trainer_has_its_loaders_afterwards():
    model, tuned = Module(fits=20), trainer()
    Tuner(tuned).scale_batch_size(model)
    assert (tuned.train_dataloader.batch_size, tuned.val_dataloaders.batch_size) == (16, 16)
    Tuner(tuned).scale_batch_size(model, method="test", max_val=8)
    assert (tuned.train_dataloader, tuned.test_dataloaders.batch_size) == (None, 8)
    given = DataLoader(model.data, 2)
    Tuner(tuned).scale_batch_size(model, given, max_val=4)
    assert (tuned.train_dataloader.batch_size, given.batch_size) == (4, 2)


@pytest.mark.parametrize(("mode", "size"), [("power", 16), ("binsearch", 19)])
def test_a_first_size_that_does_not_fit_is_halved(mode, size):
    assert Tuner(trainer()).scale_batch_size(Module(fits=20), mode=mode, init_val=64) == size


@pytest.mark.parametrize(("method", "stage"), [("validate", "val0"), ("test", "test"), ("predict", "predict")])
def test_the_other_loops_are_sized_and_then_run_at_that_size(method, stage):
    assert Tuner(trainer()).scale_batch_size(Module(fits=40), method=method) == 32
    model, finder = Module(fits=40), BatchSizeFinder()
    getattr(trainer(finder), method)(model)
    assert finder.optimal_batch_size == 32
    assert model.seen[-8:] == [(stage, 32)] * 8


class Data(pl.LightningDataModule):
    def __init__(self, per_device=2):
        super().__init__()
        self.save_hyperparameters()
        self.setups = []

    def setup(self, stage):
        self.dataset = labelled(256)
        self.setups.append(stage)

    def train_dataloader(self):
        return DataLoader(self.dataset, self.hparams.per_device)


def test_the_size_is_found_on_a_datamodules_hparams():
    data = Data()
    assert Tuner(trainer()).scale_batch_size(Module(fits=40), datamodule=data, batch_arg_name="per_device") == 32
    assert data.hparams.per_device == 32


def test_a_datamodule_is_set_up_only_when_its_loader_is_read():
    data, tuned = Data(), trainer(limit_val_batches=0)
    Tuner(tuned).scale_batch_size(Module(local=False), datamodule=data, batch_arg_name="per_device", max_val=4)
    assert (tuned.datamodule, data.setups, tuned.val_dataloaders) == (data, [], None)
    assert (tuned.train_dataloader.batch_size, len(tuned.train_dataloader), data.setups) == (4, 64, ["fit"])


def test_the_exceptions_are_lightnings():
    tune = Tuner(trainer()).scale_batch_size
    for error, text, options in [
        (MisconfigurationException, "Field size not found", {"batch_arg_name": "size"}),
        (MisconfigurationException, "`dataloaders` argument should be None", {"dataloaders": []}),
        (ValueError, "`mode` should be either of", {"mode": "linear"}),
        (ValueError, "method 'train' is invalid", {"method": "train"}),
        (AssertionError, "`margin` should be between", {"margin": 1.5}),
        (ValueError, "max_trials must be a whole number of at least 0", {"max_trials": -1}),
        (ValueError, "memory_limit", {"memory_limit": "lots"}),
    ]:
        with pytest.raises(error, match=text):
            tune(Module(), **options)
    with pytest.raises(ValueError, match="already configured with a `BatchSizeFinder`"):
        Tuner(trainer(BatchSizeFinder())).scale_batch_size(Module())


def test_fast_dev_run_skips_the_search():
    model, finder = Module(), BatchSizeFinder()
    with pytest.warns(UserWarning, match="fast_dev_run"):
        assert Tuner(trainer(fast_dev_run=True)).scale_batch_size(model) is None
    trainer(finder, fast_dev_run=True).fit(model)
    assert (finder.optimal_batch_size, model.batch_size) == (None, 2)


class EveryEpoch(BatchSizeFinder):
    def on_fit_start(self, *_):
        pass

    def on_train_epoch_start(self, trainer, pl_module):
        pl_module.fits = 70 if trainer.current_epoch == 0 else 20
        self.scale_batch_size(trainer, pl_module)
        pl_module.seen.clear()

    def on_train_epoch_end(self, trainer, pl_module):
        pl_module.epochs = [*getattr(pl_module, "epochs", []), (pl_module.sizes("train"), pl_module.sizes("val0"))]


class OnTestStart(BatchSizeFinder):
    def on_test_start(self, trainer, pl_module):
        self.scale_batch_size(trainer, pl_module)
        pl_module.seen.clear()


def test_subclasses_may_search_from_later_hooks():
    model, fitting = Module(), trainer(EveryEpoch(), max_epochs=2)
    fitting.fit(model)
    assert model.epochs == [({64}, {64}), ({16}, {16})]
    assert fitting.global_step == 4 + 16
    model = Module(fits=40)
    trainer(OnTestStart()).test(model)
    assert model.seen == [("test", 32)] * 8


def test_lr_find_works_before_and_after():
    model, tuner = Module(fits=40), Tuner(trainer(max_epochs=9))
    for _ in range(2):
        assert len(tuner.lr_find(model, num_training=20, early_stop_threshold=None).results["lr"]) == 20
        assert tuner.scale_batch_size(model) == 32


def test_the_pytorch_lightning_package_works_too():
    model = make_module_class(pytorch_lightning)(fits=40)
    assert Tuner(trainer(package=pytorch_lightning)).scale_batch_size(model, max_val=8) == 8
    trainer(BatchSizeFinder(), package=pytorch_lightning).fit(model)
    assert model.seen[-16:] == [("train", 32)] * 8 + [("val0", 32)] * 8


class Configured(Module):
    def __init__(self, batch_size: int = 2):
        super().__init__(batch_size, fits=40)


def test_it_can_be_named_in_a_lightning_cli_config(in_tmp_path, monkeypatch):
    (in_tmp_path / "config.yaml").write_text(
        "trainer:\n  accelerator: cpu\n  max_epochs: 1\n  callbacks:\n"
        "    - class_path: batchfit.lightning.BatchSizeFinder\n"
        "      init_args: {mode: binsearch, target_batch_size: 64, memory_limit: 16GiB}\n"
    )
    monkeypatch.setattr("sys.argv", ["train.py"])
    cli = LightningCLI(Configured, args=["fit", "--config", "config.yaml"])
    assert (cli.model.batch_size, cli.trainer.accumulate_grad_batches, cli.trainer.global_step) == (32, 2, 4)
