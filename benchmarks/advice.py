"""Whether each option that ``advise`` gives a size survives at it, with its code applied as printed."""

import time
from functools import partial

import torch

from benchmarks.advice_judge import run_as_printed
from benchmarks.data import Fixed, Sequences, lengths, log_normal_lengths, pad
from benchmarks.named import language_model_loss
from benchmarks.processes import Processes
from benchmarks.workload import MIB, Workload

_LIBRARIES = ("torchvision", "transformers.models.llama.modeling_llama", "batchfit.advice.searches")


def from_torchvision(name):
    import torchvision

    return torchvision.models.get_model(name, num_classes=100)


def llama(width, depth, vocabulary):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": depth, "vocab_size": vocabulary}
    with torch.device("meta"):  # values do not change memory, and drawing them takes seconds
        model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=width // 64, use_cache=False))
    return model.to_empty(device="cpu")


def advice_workloads():
    text = {"step": language_model_loss, "collate": pad}
    workloads = [
        Workload("regnet", 2048, partial(from_torchvision, "regnet_x_400mf"), Fixed(1200, 3, 160, 160)),
        Workload(
            "vgg",
            4096,
            partial(from_torchvision, "vgg11_bn"),
            Fixed(500, 3, 160, 160),
            val_dataset=Fixed(300, 3, 192, 192),
            optimizer=partial(torch.optim.Adam, lr=1e-4),
        ),
        Workload("llama", 2048, partial(llama, 256, 3, 4000), Sequences(log_normal_lengths(1500, 384)), **text),
        # Its weights, gradients and optimizer state leave no room for AdamW's temporaries, so nothing fits as it is.
        Workload("llama-too-large", 2048, partial(llama, 1024, 5, 16000), Sequences(lengths(200, 256, 256)), **text),
    ]
    return {workload.name: workload for workload in workloads}


def advice(arguments):
    """Each workload is advised on twice: by trials on the device, and by traces for a GPU with as much memory."""
    processes = Processes(*_LIBRARIES)
    for workload in advice_workloads().values():
        if not arguments.only or workload.name in arguments.only:
            for how in arguments.finders or ("tried", "traced"):
                yield from _judged(processes, workload, how)


def _judged(processes, workload, how):
    with processes.device_left_with(workload):
        status, found = processes.call(_advise, workload, how)
        if status != "ok":
            raise RuntimeError(found)
        today, options, seconds = found
        for changes, size, code, note in options:
            row = {"workload": workload.name, "how": how, "today": today, "changes": " + ".join(changes), "size": size}
            if size is None:
                yield row | {"note": note}
                continue
            status, detail = processes.call(run_as_printed, workload, code, size)
            if status != "ok" and "out of memory" not in detail:
                raise RuntimeError(detail)
            peak = detail // MIB if status == "ok" else None
            yield row | {"survived": status == "ok", "peak_mib": peak, "advice_seconds": round(seconds)}


def _advise(workload, how):
    import batchfit

    started = time.monotonic()
    found = batchfit.advise(
        workload.model,
        workload.loader(1),
        gpu=f"{workload.memory_mib}MiB" if how == "traced" else None,
        step=workload.step,
        optimizer=workload.optimizer,
        val_data=workload.val_loader(1),
        progress=False,
    )
    options = [(option.changes, option.batch_size, option.code, option.note) for option in found.options]
    return found.batch_size, options, time.monotonic() - started
