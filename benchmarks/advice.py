"""python -m benchmarks advice: whether each option survives at its size, with its code applied as printed."""

import argparse
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import torch

from benchmarks.advice_judge import run_as_printed
from benchmarks.command import OUT, move_to_emulated_gpu, record
from benchmarks.data import Fixed, Sequences, lengths, log_normal_lengths, pad
from benchmarks.processes import Processes
from benchmarks.workload import MIB, Workload

WAYS = ("tried", "traced")  # on the device, or for a GPU with as much memory
_LIBRARIES = ("timm", "transformers.models.distilbert.modeling_distilbert", "batchfit.advice.searches")


def from_timm(name):
    import timm

    return timm.create_model(name, num_classes=100)


def distilbert(width, depth, vocabulary):
    from transformers import DistilBertConfig, DistilBertForMaskedLM

    sizes = {"dim": width, "hidden_dim": 4 * width, "n_layers": depth, "n_heads": width // 64, "vocab_size": vocabulary}
    return DistilBertForMaskedLM(DistilBertConfig(**sizes))


def opt(width, depth, vocabulary):
    from transformers import OPTConfig, OPTForCausalLM

    sizes = {"hidden_size": width, "ffn_dim": 4 * width, "num_hidden_layers": depth, "vocab_size": vocabulary}
    with torch.device("meta"):  # values do not change memory, and drawing them takes seconds
        model = OPTForCausalLM(OPTConfig(**sizes, num_attention_heads=width // 64, use_cache=False))
    model.to_empty(device="cpu").tie_weights()
    return model


def own_loss(model, batch):
    return model(input_ids=batch[0], labels=batch[1]).loss


def advice_workloads():
    workloads = [
        Workload(
            "resnet10t",
            2048,
            partial(from_timm, "resnet10t"),
            Fixed(600, 3, 224, 224),
            val_dataset=Fixed(200, 3, 256, 256),
            optimizer=partial(torch.optim.SGD, momentum=0.9),
        ),
        Workload(
            "distilbert",
            2048,
            partial(distilbert, 384, 2, 3000),
            Sequences(log_normal_lengths(800, 512, seed=3)),
            step=own_loss,
            collate=pad,
        ),
        # Its weights, gradients and optimizer state leave no room for AdamW's temporaries, so nothing fits as it is.
        Workload("opt", 2048, partial(opt, 1280, 4, 4000), Sequences(lengths(150, 256, 256)), own_loss, pad),
    ]
    return {workload.name: workload for workload in workloads}


def main(words):
    workloads = advice_workloads()
    parser = argparse.ArgumentParser(prog="python -m benchmarks advice", description=__doc__)
    parser.add_argument("--out", type=Path, default=OUT, help="folder for the results")
    parser.add_argument("--only", nargs="+", choices=workloads, default=list(workloads))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    arguments = parser.parse_args(words)
    move_to_emulated_gpu(24_000)

    arguments.out.mkdir(parents=True, exist_ok=True)
    processes, survived = Processes(*_LIBRARIES), Counter()
    for name in arguments.only:
        for way in arguments.ways:
            for row in _judged(processes, workloads[name], way):
                survived[row.get("survived")] += 1
                record(row, arguments.out / "advice.jsonl")
    print(f"Emulated GPU: {survived[True]} options survived, {survived[False]} did not, {survived[None]} had no size.")
    sys.exit(survived[False] > 0)


def _judged(processes, workload, way):
    with processes.device_left_with(workload):
        today, options = processes.value(_advise, workload, way)
        for changes, size, code, note in options:
            row = {"workload": workload.name, "way": way, "today": today, "changes": " + ".join(changes), "size": size}
            if size is None:
                yield row | {"note": note}
                continue
            status, detail = processes.call(run_as_printed, workload, code, size)
            if status != "ok" and "out of memory" not in detail:
                raise RuntimeError(detail)
            yield row | {"survived": status == "ok", "peak_mib": detail // MIB if status == "ok" else None}


def _advise(workload, way):
    import batchfit

    found = batchfit.advise(
        workload.model,
        workload.loader(1),
        gpu=f"{workload.memory_mib}MiB" if way == "traced" else None,
        step=workload.step,
        optimizer=workload.optimizer,
        val_data=workload.val_loader(1),
    )
    options = [(option.changes, option.batch_size, option.code, option.note) for option in found.options]
    return found.batch_size, [(["none"], found.batch_size, "", None)] * bool(found.batch_size) + options
