"""The real runs: whole epochs with validation, written as a user would. Nothing here knows batchfit."""

import contextlib
import resource

import torch

from benchmarks.workload import MIB


class Counter:
    """For the other finders. While it is on, a run looks like one that changes as it goes."""

    is_on, samples = False, 0

    @classmethod
    def add(cls, batch):
        cls.samples += len(batch[0]) * cls.is_on


def set_up_process(workload):
    torch.backends.cudnn.benchmark = workload.cudnn_benchmark
    if workload.device == "cpu":
        resource.setrlimit(resource.RLIMIT_DATA, (workload.memory_mib * MIB, resource.RLIM_INFINITY))


def full_run(workload, size, seed=0):
    torch.manual_seed(seed)
    if workload.trainer_options:
        trainer_for(workload).fit(lightning_module(workload, size))
    else:
        plain_run(workload, size)


def plain_run(workload, size):
    device = workload.device
    model = workload.model().to(device)
    optimizer = workload.optimizer(model.parameters())
    dtype = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}.get(workload.precision)
    scaler = torch.amp.GradScaler(device, enabled=dtype is torch.float16)

    is_lean, outputs, calls = workload.loop == "lean", {}, []

    def keep(module, inputs, output):
        """As ``outputs = model(inputs)`` would, under a wrapper that makes mixed precision's outputs float32."""
        calls.append(None)
        outputs[model.training, len(calls)] = output = output.float() if dtype else output
        return output

    if not is_lean:
        model.register_forward_hook(keep)

    def loss_of(batch):
        Counter.add(batch)
        calls.clear()
        with torch.autocast(device, dtype) if dtype else contextlib.nullcontext():
            return workload.step(model, batch)

    for _ in range(workload.epochs):
        model.train()
        for on_host in workload.loader(size):
            if is_lean:
                batch = None
            batch = [tensor.to(device) for tensor in on_host]
            if is_lean:
                optimizer.zero_grad()
            loss = loss_of(batch)
            if not is_lean:
                optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        model.eval()
        with torch.no_grad():
            for on_host in workload.val_loader(size) or ():
                if is_lean:
                    batch = None
                    loss = loss_of([tensor.to(device) for tensor in on_host])
                else:
                    held_out = [tensor.to(device) for tensor in on_host]
                    loss = loss_of(held_out)
        held_out = None
        for key in [key for key in outputs if not key[0]]:
            del outputs[key]


def trainer_for(workload, *callbacks):
    import lightning

    options = workload.trainer_options() if workload.trainer_options else {}
    return lightning.Trainer(
        accelerator=workload.device,
        devices=1,
        max_epochs=options.pop("max_epochs", workload.epochs),
        max_steps=workload.one_cycle_steps or -1,
        precision=workload.precision,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        limit_val_batches=options.pop("limit_val_batches", 0 if workload.val_dataset is None else None),
        callbacks=[*options.pop("callbacks", []), *callbacks],
        **options,
    )


def lightning_module(workload, size):
    from benchmarks.lightning_module import Module

    return Module(workload, size)
