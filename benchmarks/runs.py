"""The real runs: whole epochs with validation, written as a user would. Nothing here knows batchfit."""

import contextlib
import resource

import torch

from benchmarks.workload import MIB


class Counter:
    samples = 0


def limit_process(workload):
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

    def loss_of(batch):
        Counter.samples += len(batch[0])
        with torch.autocast(device, dtype) if dtype else contextlib.nullcontext():
            return workload.step(model, batch)

    for _ in range(workload.epochs):
        model.train()
        for batch in workload.loader(size):
            batch = [tensor.to(device) for tensor in batch]
            optimizer.zero_grad()
            loss = loss_of(batch)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        model.eval()
        with torch.no_grad():
            for batch in workload.val_loader(size) or ():
                loss = loss_of([tensor.to(device) for tensor in batch])


def trainer_for(workload, *callbacks):
    import lightning

    options = workload.trainer_options() if workload.trainer_options else {}
    return lightning.Trainer(
        accelerator=workload.device,
        devices=1,
        max_epochs=workload.epochs,
        precision=workload.precision,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        limit_val_batches=0 if workload.val_dataset is None else None,
        callbacks=[*options.pop("callbacks", []), *callbacks],
        **options,
    )


def lightning_module(workload, size):
    from benchmarks.lightning_module import Module

    return Module(workload, size)
