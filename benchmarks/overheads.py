"""What batchfit itself costs, on the CPU."""

import statistics
import threading
import time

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


def time_accumulator(rounds=120, parts=4, size=64):
    """Alternating, so that both loops meet the same noise."""
    import batchfit

    model = models.mlp(512, 1024, 8)
    batch = torch.randn(parts * size, 512), torch.zeros(parts * size, dtype=torch.long)
    accumulator = batchfit.Accumulator(model, size)

    def by_hand():
        for part in zip(*(field.split(size) for field in batch), strict=True):
            (classify(model, part) / parts).backward()

    loops = {"by_hand_seconds": by_hand, "accumulator_seconds": lambda: accumulator.backward(classify, batch)}
    seconds = {name: [] for name in loops}
    for turn in range(rounds):
        for name in sorted(loops, reverse=turn % 2):
            model.zero_grad()
            started = time.perf_counter()
            loops[name]()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(values) for name, values in seconds.items()}
