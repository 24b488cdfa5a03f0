"""The arguments of ``find_batch_size`` as a workload."""

import copy
import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from batchfit._compat.dynamo import uncompiled
from batchfit.core.errors import InputError
from batchfit.core.settings import Settings, one_of, parse_precision
from batchfit.data import loaders
from batchfit.data.profile import DataProfile, LoadersAt, profile_data
from batchfit.data.source import BatchSource, ShortBatchError
from batchfit.recording.recording import Notes
from batchfit.trial.model_sizes import held_parameters
from batchfit.trial.workload import UNKNOWN_EPOCHS, RealRun, TrialContext, Workload
from batchfit.workloads.lightning.default_trainer import DefaultTrainer, own_optimizer
from batchfit.workloads.plain import Evaluation, OptimizerSource, PlainLoop, StepFunction

_PREPARED = "_batchfit_prepared"


@dataclass
class UserWorkload(Workload):
    model: nn.Module | Callable[[], nn.Module]
    data: object
    step: StepFunction | None = None
    optimizer: OptimizerSource = None
    val_data: object = None
    task: str = "train"
    precision: str | int | None = None
    ddp_options: dict[str, Any] = field(default_factory=dict)
    loop: str | None = None

    def __post_init__(self) -> None:
        one_of(self.task, ("train", "eval"), "task")
        if self.loop is not None:
            one_of(self.loop, ("ordinary", "lean"), "loop")
        self.precision = parse_precision(self.precision)
        if isinstance(self.model, DistributedDataParallel):
            # It belongs to the caller's process group; trials wrap the module again in their own.
            names = ("find_unused_parameters", "gradient_as_bucket_view", "static_graph")
            self.ddp_options = {name: getattr(self.model, name) for name in names}
            self.model = self.model.module
        if not isinstance(self.model, nn.Module):
            _check_function(self.model, 0, "model must be an nn.Module, or a function () -> nn.Module")
        loaders.check_data(self.data, "data")
        for evaluation_data in _several(self.val_data):
            loaders.check_data(evaluation_data, "val_data")
        for argument, value in (("data", self.data), ("val_data", self.val_data)):
            if inspect.isfunction(value):
                _check_function(value, 1, f"{argument} as a function must be (batch_size) -> loader")
        if self.step is not None:
            _check_function(self.step, 2, "step must be a function (model, batch) -> loss")
        self._check_optimizer()

    def accelerator(self) -> str | None:
        """Where the model already is, unless that is the host."""
        parameters = self.model.parameters() if isinstance(self.model, nn.Module) else ()
        return next((str(p.device) for p in parameters if p.device.type not in ("cpu", "meta")), None)

    def profile(self, settings: Settings, device: torch.device) -> DataProfile:
        return profile_data(self._data(), settings)

    def has_plain_loop(self) -> bool:
        """As far as is known before a model function has run."""
        return not isinstance(self.model, nn.Module) or not self._runs_in_trainer(self.model)

    def has_known_end(self) -> bool:
        return False

    def user_code(self) -> list[object]:
        return [self.model, self.step]

    def data_code(self) -> list[object]:
        return [self.data, self.val_data]

    def run(self, trial: TrialContext) -> None:
        model = self._model()
        schedule = trial.schedule
        schedule.signs.include(model)
        data = self._data()
        scans = trial.profile.scans
        source, size = self._source(data["data"], trial)

        def evaluation_sources() -> list[BatchSource]:
            if size is None:
                return []
            found = zip(data["val_data"](size), scans["val_data"], strict=True)
            return [BatchSource(loader, scan, size, must_fill=False) for loader, scan in found]

        def evaluations() -> Iterator[Iterator[object]]:
            return (_alone(schedule.evaluation([other])) for other in evaluation_sources())

        def training() -> Iterator[object]:
            for batch in _alone(schedule.steps([source], trains=True)):
                yield batch
                yield from map(Evaluation, evaluations()) if schedule.evaluation_is_due() else ()

        if self._runs_in_trainer(model):
            module = self._default_trainer(model, trial.notes)
            if self.task == "train":
                module.train(trial, source, evaluation_sources())
            else:
                module.evaluate(trial, [source, *evaluation_sources()])
            return
        loop = self._plain_loop(model, trial.device, trial.world_size, trial.notes)
        if self.task == "train":
            loop.train(training(), trial.request.accumulation_steps)
        else:
            loop.evaluate(itertools.chain([_alone(schedule.steps([source], trains=False))], evaluations()))

    def run_whole(self, run: RealRun) -> None:
        model = self._model()
        data = self._data()
        loader, others = self._real_loaders(data, run)
        if self._runs_in_trainer(model):
            self._default_trainer(model, Notes()).run_whole(run, self.task, loader, others)
            return
        loop = self._plain_loop(model, run.device, run.world_size, Notes())
        if self.task == "train":
            loop.train(_epochs(loader, others, run), run.accumulation_steps)
        else:
            loop.evaluate([loader, *others])

    def _real_loaders(self, data: dict[str, LoadersAt], run: RealRun) -> tuple[loaders.Loader, list[loaders.Loader]]:
        """Evaluation is not shared out, since many runs leave all of it to one rank."""
        return _own_share(data["data"](run.size)[0], run.world_size), list(data["val_data"](run.size))

    def _source(self, loaders_at: LoadersAt, trial: TrialContext) -> tuple[BatchSource, int | None]:
        """And the size at which ``val_data`` runs, if it does."""
        size = trial.request.size
        source = BatchSource(loaders_at(size)[0], trial.profile.scans["data"][0], size)
        if source.size < size:
            raise ShortBatchError(source.size)
        return source, size

    def _model(self) -> nn.Module:
        model = self.model if isinstance(self.model, nn.Module) else self.model()
        if not isinstance(model, nn.Module):
            raise InputError(f"The model function must return an nn.Module, not a {type(model).__name__}.")
        return model

    def _runs_in_trainer(self, model: nn.Module) -> bool:
        return self.step is None and loaders.lightning_instance(uncompiled(model), "LightningModule") is not None

    def _default_trainer(self, model: nn.Module, notes: Notes) -> DefaultTrainer:
        is_datamodule = self.val_data is None and loaders.lightning_instance(self.data, "LightningDataModule")
        return DefaultTrainer(model, self.optimizer, str(self.precision), self.data if is_datamodule else None, notes)

    def _plain_loop(self, model: nn.Module, device: torch.device, world_size: int, notes: Notes) -> PlainLoop:
        optimizer = self.optimizer
        is_lean = self.loop == "lean"
        if loaders.lightning_instance(uncompiled(model), "LightningModule"):
            optimizer = optimizer or own_optimizer(model)
        precision = str(self.precision)
        return PlainLoop(model, self.step, optimizer, precision, self.ddp_options, is_lean, device, world_size, notes)

    def _data(self) -> dict[str, LoadersAt]:
        data = self.data
        val_data = _several(self.val_data)
        if loaders.lightning_instance(data, "LightningDataModule"):
            hooks = ["train_dataloader", "val_dataloader"]
            if self.task == "eval":
                hooks = [next(filter(partial(loaders.defines, data), _EVALUATION_HOOKS), "train_dataloader")]
            main = partial(_datamodule_loaders, data, hooks[0])
            if not val_data and hooks[1:] and loaders.defines(data, hooks[1]):
                return {"data": main, "val_data": partial(_datamodule_loaders, data, hooks[1])}
        else:
            main = partial(_loaders_at, [data], "data")
        return {"data": main, "val_data": partial(_loaders_at, val_data, "val_data")}

    def _check_optimizer(self) -> None:
        if self.optimizer is None:
            return
        if not isinstance(self.optimizer, Optimizer):
            _check_function(
                self.optimizer, 1, "optimizer must be an Optimizer, or a function (parameters) -> Optimizer"
            )
        elif not isinstance(self.model, nn.Module) or set(self.model.parameters()).isdisjoint(
            held_parameters([self.optimizer])
        ):
            raise InputError(
                "optimizer holds none of the model's parameters. Build it from this model, or pass a function: "
                "optimizer=lambda parameters: torch.optim.AdamW(parameters)."
            )


_EVALUATION_HOOKS = ("val_dataloader", "test_dataloader", "predict_dataloader")
_STAGES = {"test_dataloader": "test", "predict_dataloader": "predict"}


def _alone(served: Iterator[list[object]]) -> Iterator[object]:
    return (batch for (batch,) in served)


def _own_share(loader: loaders.Loader, world_size: int) -> loaders.Loader:
    """A loader that reads every sample alike is shared out among the ranks, as the real run's would be."""
    if world_size == 1 or not loaders.is_resizable(loader):
        return loader
    sampler = loaders.sampler_of(loader)
    if type(sampler) not in (RandomSampler, SequentialSampler):
        return loader
    shared: DistributedSampler[int] = DistributedSampler(
        loader.dataset, world_size, torch.distributed.get_rank(), shuffle=type(sampler) is RandomSampler
    )
    batches = copy.copy(loaders.batch_sampler_of(loader))
    assert batches is not None
    batches.sampler = shared
    return loaders.altered(loader, sampler=shared, batch_sampler=batches)


def _epochs(loader: loaders.Loader, others: list[loaders.Loader], run: RealRun) -> Iterator[object]:
    """How long the real run is, nobody has said. One epoch shows a pile; late work gets its steps, and some epochs."""
    count = 0
    wanted = run.least_steps * run.accumulation_steps
    for epoch in range(max(1, wanted)):
        for owner in (getattr(loader, name, loader) for name in ("sampler", "batch_sampler", "dataset", "")):
            getattr(owner, "set_epoch", lambda _: None)(epoch)
        for batch in loader:
            count += 1
            yield batch
        is_last = count >= wanted and epoch + 1 >= UNKNOWN_EPOCHS
        yield from map(Evaluation, others) if epoch < UNKNOWN_EPOCHS or is_last else ()
        if is_last:
            return


def _several(data: object) -> list[object]:
    if isinstance(data, (list, tuple)) and data and all(isinstance(item, DataLoader) for item in data):
        return list(data)
    return [] if data is None else [data]


def _loaders_at(several: list[object], argument: str, size: int) -> list[loaders.Loader]:
    found = []
    for data in several:
        if loaders.lightning_instance(data, "LightningDataModule"):
            found += _datamodule_loaders(data, "val_dataloader", size)
        else:
            found.append(loaders.loader_at(data, size, argument))
    return found


def _datamodule_loaders(datamodule: Any, hook: str, size: int) -> list[Any]:
    stage = _STAGES.get(hook, "fit")
    # A datamodule outlives trials, so that its data is loaded once in each worker.
    if vars(datamodule).get(_PREPARED) != stage:
        datamodule.prepare_data()
        datamodule.setup(stage)
        vars(datamodule)[_PREPARED] = stage
    if hasattr(datamodule, "batch_size"):
        datamodule.batch_size = size
    if "batch_size" in datamodule.hparams:
        datamodule.hparams["batch_size"] = size
    made = getattr(datamodule, hook)()
    several = list(made.values()) if isinstance(made, dict) else _several(made)
    if hook == "train_dataloader" and len(several) > 1:
        raise InputError("data has several training loaders. Use batchfit.lightning.Tuner, which combines them.")
    return [loaders.resized(loader, size) if loaders.is_resizable(loader) else loader for loader in several]


def _check_function(value: object, argument_count: int, requirement: str) -> None:
    if not callable(value):
        raise InputError(f"{requirement}, not a {type(value).__name__}.")
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):  # built-ins may have none
        return
    try:
        signature.bind(*[None] * argument_count)
    except TypeError:
        raise InputError(f"{requirement}, but it takes {signature}.") from None
