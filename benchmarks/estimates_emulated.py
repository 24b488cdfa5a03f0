"""Estimates against the emulated GPU: does the size survive a full run, and is the traced peak the real one?"""

from dataclasses import replace

import torch

import batchfit
from benchmarks.generated import generate
from benchmarks.judge import Judge
from benchmarks.named import named_workloads
from benchmarks.processes import Processes

_SEARCH = ("batchfit.finder.workload",)


def named(arguments):
    processes = Processes(*_SEARCH, "torchvision", "transformers.models.gpt2.modeling_gpt2")
    for workload in named_workloads().values():
        if workload.device == "cuda" and (not arguments.only or workload.name in arguments.only):
            yield _judged(processes, workload)


def generated(arguments):
    processes = Processes(*_SEARCH, "benchmarks.changes")
    for seed in range(*arguments.seeds):
        yield _judged(processes, generate(seed, processes))


def _judged(processes, workload):
    # An estimate takes no Trainer, so both sides run these models in a plain loop.
    workload = replace(workload, trainer_options=None, one_cycle_steps=None)
    try:
        size = batchfit.estimate_batch_size(**_arguments(workload), gpu=f"{workload.memory_mib}MiB").batch_size
    except batchfit.BatchFitError as error:
        return {"name": workload.name, "size": 0, "maximum": 1, "survived": False, "error": str(error)[:300]}
    with processes.device_left_with(workload):
        judge = Judge(processes, workload)
        survived, maximum = judge.survives(size), judge.true_maximum(size, precision=0.02)
    # With memory to spare, since near the limit any two peaks are close.
    traced = _first_peak(batchfit.estimate_batch_size, workload, size, {"gpu": "A100-80GB"})
    real = processes.value(_first_peak, batchfit.find_batch_size, workload, size, {"isolation": "none"})
    row = {"name": workload.name, "size": size, "maximum": maximum, "survived": survived}
    return row | {"traced_bytes": traced, "real_bytes": real, "peak_error": traced / real - 1}


def _first_peak(find, workload, size, options):
    return find(**_arguments(workload), min_size=size, max_size=size, **options).trials[0].peak_bytes


def _arguments(workload):
    torch.manual_seed(0)
    return {
        "model": workload.model,
        "data": workload.loader(2),
        "step": workload.step,
        "optimizer": workload.optimizer,
        "val_data": workload.val_loader(2),
        "precision": workload.precision,
        "loop": workload.loop,
        "progress": False,
    }
