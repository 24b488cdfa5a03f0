"""What batchfit itself costs."""

import contextlib
import json
import math
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import psutil
import torch
from torch.utils.data import TensorDataset

from benchmarks import models
from benchmarks.workload import MIB, classify


def search_large_dataset(count):
    """Anonymous memory is what a copy would add; pages mapped from the shared file are not counted."""
    import batchfit

    data = TensorDataset(torch.ones(count, 32), torch.zeros(count, dtype=torch.long))
    worker_bytes, done = [0], threading.Event()

    def watch():
        while not done.wait(0.05):
            for child in psutil.Process().children():
                try:
                    memory = child.memory_info()
                except psutil.Error:
                    continue
                worker_bytes.append(memory.rss - memory.shared)

    threading.Thread(target=watch).start()
    started = time.monotonic()
    try:
        result = batchfit.find_batch_size(models.mlp(32, 64, 2), data, device="cpu", max_size=4096, progress=False)
    finally:
        done.set()
    return {
        "samples": count,
        "dataset_mib": count * (32 * 4 + 8) // MIB,
        "seconds": time.monotonic() - started,
        "worker_mib": max(worker_bytes) // MIB,
        "trials": len(result.trials),
    }


def search_list_of_dicts(count, are_views):
    import batchfit

    inputs, labels = torch.randn(count, 32), torch.randint(10, (count,))
    own = (lambda tensor: tensor) if are_views else torch.clone
    data = [{"inputs": own(row), "label": own(label)} for row, label in zip(inputs, labels, strict=True)]
    started = time.monotonic()
    result = batchfit.find_batch_size(
        models.mlp(32, 256, 4),
        data,
        step=lambda model, batch: classify(model, (batch["inputs"], batch["label"])),
        device="cpu",
        memory_limit="3GiB",
        progress=False,
    )
    seconds = time.monotonic() - started
    return {"samples": count, "are_views": are_views, "seconds": seconds, "size": result.batch_size}


def time_sample_sweep():
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "batchfit", "preflight", "transformer.yaml", "--factory", "project.py:build"]
        report, started = Path(folder, "report.json"), time.monotonic()
        subprocess.run(
            [*command, "--json", report], cwd=Path(__file__).parents[1] / "examples/sweep", capture_output=True
        )
        seconds, stored = time.monotonic() - started, json.loads(report.read_text())
    return {"seconds": seconds, "safe_size": stored["safe_micro_batch_size"], "checks": len(stored["configs"])}


def time_protection(count, rounds):
    """Searches over small image files, in pairs of random order: with workers as they are, and with bare ones."""
    from PIL import Image
    from torchvision import datasets, transforms
    from torchvision.models import resnet18

    import batchfit
    from batchfit.runners import in_workers

    def bare_process(*arguments, guard, process=in_workers.Process):
        return process(*arguments)

    chance = random.Random(0)
    for number in range(count):
        (folder := Path("images", str(number % 100))).mkdir(parents=True, exist_ok=True)
        Image.frombytes("RGB", (32, 32), chance.randbytes(3 * 32 * 32)).save(folder / f"{number}.png")
    images, model = datasets.ImageFolder("images", transforms.ToTensor()), resnet18(num_classes=100)
    seconds, levels = {True: [], False: []}, {}
    for _ in range(rounds + 1):
        for is_guarded in chance.sample(list(seconds), 2):
            with contextlib.nullcontext() if is_guarded else mock.patch.object(in_workers, "Process", bare_process):
                started = time.monotonic()
                result = batchfit.find_batch_size(model, images, device="cpu", max_size=32, progress=False)
                seconds[is_guarded].append(time.monotonic() - started)
                levels[is_guarded] = result.protection
    overheads = [a / b - 1 for a, b in zip(seconds[True], seconds[False], strict=True)][1:]  # the first pair imports
    return {
        "files": count,
        "level": levels[True],
        "plain_seconds": statistics.median(seconds[False]),
        "overhead": statistics.median(overheads),
        "overhead_range": [min(overheads), max(overheads)],
    }


def time_accumulator(size, rounds, parts=4):
    """In pairs of random order, so that neither a busy moment nor a cycle of the heap favours one loop."""
    import batchfit

    model = models.mlp(512, 1024, 8)
    batch = torch.randn(parts * size, 512), torch.zeros(parts * size, dtype=torch.long)
    accumulator = batchfit.Accumulator(model, size)

    def by_hand():
        for part in zip(*(field.split(size) for field in batch), strict=True):
            (classify(model, part) / parts).backward()

    def ours():
        accumulator.backward(classify, batch)

    chance, seconds = random.Random(0), {by_hand: [], ours: []}
    for _ in range(rounds):
        for loop in chance.sample(list(seconds), 2):
            model.zero_grad()
            started = time.perf_counter()
            loop()
            seconds[loop].append(time.perf_counter() - started)
    overheads = sorted(a / b - 1 for a, b in zip(seconds[ours], seconds[by_hand], strict=True))
    reach = math.ceil(0.98 * math.sqrt(rounds))  # the ranks that bound a median with 95% confidence
    return {
        "size": size,
        "by_hand_seconds": statistics.median(seconds[by_hand]),
        "overhead": statistics.median(overheads),
        "overhead_range": [overheads[rounds // 2 - reach], overheads[rounds // 2 + reach]],
    }
