"""Run trials in the caller's process."""

from __future__ import annotations

import contextlib
import copy
import gc
import importlib
from collections.abc import Iterator
from dataclasses import replace

import torch

from batchfit.devices import BACKENDS, open_device
from batchfit.devices.base import Caller, DeviceSpec
from batchfit.errors import InputError
from batchfit.failures import classify
from batchfit.isolation import torch_state
from batchfit.isolation.parking import parked, training_tensors
from batchfit.isolation.snapshot import borrowed
from batchfit.job import DataFacts, Job, Report
from batchfit.report.errors import error_for
from batchfit.settings import Settings
from batchfit.trial import Bench
from batchfit.workloads.base import Workload


class InProcessRunner:
    isolated = False

    def __init__(self, workload: Workload, settings: Settings, device_name: str, exits: contextlib.ExitStack) -> None:
        if settings.world_size > 1:
            raise InputError(f'world_size={settings.world_size} needs worker processes, so isolation cannot be "none".')
        self.device_name, self._workload, self._settings = device_name, workload, settings
        self.warnings: list[str] = []
        self._exits = exits
        exits.enter_context(torch.inference_mode(False))  # Lightning calls its evaluation hooks inside it
        self._host_copies = exits.enter_context(parked(training_tensors(workload.owned())))

    def survey(self) -> DataFacts:
        importlib.import_module("torch._dynamo")  # optimizers import it, and that belongs to the baseline
        spec = DeviceSpec(self.device_name, self._settings.memory_limit)
        try:
            caller = BACKENDS[spec.kind].caller_view(spec.name)
            device = open_device(replace(spec, caller=Caller(memory_fraction=caller.memory_fraction)))
            with self._borrow() as workload:
                survey = workload.survey(self._settings, device.torch_device)
        except Exception as error:
            raise error_for(classify(error, spec.kind == "cpu"), []) from error
        if gc.get_freeze_count() == 0:
            # The collection after each trial then walks only what the trial made.
            gc.collect()
            gc.freeze()
            self._exits.callback(gc.unfreeze)
        device.set_baseline()
        self._bench = Bench(device, survey, self._borrow)
        return survey.facts

    def run(self, job: Job) -> Report:
        report = self._bench.run_trial(job)
        if not report.trial.baseline_restored:
            # There is no worker to replace; at least report each leak once.
            self._bench.device.set_baseline()
        return report

    @contextlib.contextmanager
    def _borrow(self) -> Iterator[Workload]:
        with torch_state.preserving_random_state(), borrowed(self._workload.owned(), self._host_copies):
            yield copy.copy(self._workload)
