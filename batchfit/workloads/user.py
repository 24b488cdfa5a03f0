"""The arguments of ``find_batch_size`` as a workload."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from batchfit.errors import InputError
from batchfit.job import Job
from batchfit.meter import Meter
from batchfit.settings import Settings, one_of, parse_precision
from batchfit.workloads import loaders
from batchfit.workloads.base import Survey, Workload
from batchfit.workloads.feed import Feed, ShortBatchError
from batchfit.workloads.optimizers import held_parameters
from batchfit.workloads.plain import PlainLoop
from batchfit.workloads.survey import Source, survey_sources

_PREPARED = "_batchfit_prepared"


@dataclass
class UserWorkload(Workload):
    model: Any
    data: Any
    step: Any = None
    optimizer: Any = None
    val_data: Any = None
    task: str = "train"
    precision: Any = None
    ddp_options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        one_of(self.task, ("train", "eval"), "task")
        self.precision = parse_precision(self.precision)
        if isinstance(self.model, DistributedDataParallel):
            # It belongs to the caller's process group; trials wrap the module again in their own.
            names = ("find_unused_parameters", "gradient_as_bucket_view", "static_graph")
            self.ddp_options = {name: getattr(self.model, name) for name in names}
            self.model = self.model.module
        if not isinstance(self.model, nn.Module):
            _check_function(self.model, 0, "model must be an nn.Module, or a function () -> nn.Module")
        loaders.check_data(self.data, "data")
        for validation_data in _several(self.val_data):
            loaders.check_data(validation_data, "val_data")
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

    def survey(self, settings: Settings, device: torch.device) -> Survey:
        return survey_sources(self._sources(), settings)

    def run(self, job: Job, survey: Survey, meter: Meter) -> None:
        model = self.model if isinstance(self.model, nn.Module) else self.model()
        if not isinstance(model, nn.Module):
            raise InputError(f"The model function must return an nn.Module, not a {type(model).__name__}.")
        sources, scans = self._sources(), survey.scans
        feed = Feed(sources["data"](job.size)[0], scans["data"][0], job.size, meter)
        if feed.size < job.size:
            raise ShortBatchError(feed.size)

        def validation_feeds() -> list[Feed]:
            found = zip(sources["val_data"](job.size), scans["val_data"], strict=True)
            return [Feed(loader, scan, job.size, meter, must_fill=False) for loader, scan in found]

        if loaders.lightning_instance(getattr(model, "_orig_mod", model), "LightningModule"):
            from batchfit.workloads.lightning.module import own_optimizer, run_module

            if self.step is None:
                run_module(model, [feed, *validation_feeds()], self, job, meter)
                return
            self.optimizer = self.optimizer or own_optimizer(model)
        loop = PlainLoop(model, self.step, self.optimizer, self.precision, meter, self.ddp_options)
        if self.task == "train":
            loop.train(job, feed, validation_feeds)
        else:
            loop.evaluate(job, [feed, *validation_feeds()])

    def _sources(self) -> dict[str, Source]:
        data, val_data = self.data, _several(self.val_data)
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


def _several(data: Any) -> list[Any]:
    if isinstance(data, (list, tuple)) and data and all(isinstance(item, DataLoader) for item in data):
        return list(data)
    return [] if data is None else [data]


def _loaders_at(sources: list[Any], argument: str, size: int) -> list[Any]:
    found = []
    for data in sources:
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


def _check_function(value: Any, argument_count: int, requirement: str) -> None:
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
