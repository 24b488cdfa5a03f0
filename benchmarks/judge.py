"""The judge: a full run in a new process. It shares no code with batchfit."""

import re
from pathlib import Path

import torch

from benchmarks.runs import full_run, set_up_process

_SIZE_FAILURES = (
    "out of memory",
    "can't allocate memory",
    "MemoryError",
    "65535",
    "invalid configuration",
    "process died",
    "ALLOC_FAILED",
    "ALLOCATION_FAILED",
    "unable to find an engine",
    "32-bit",
    "without overflow",
)


def is_about_size(error_text):
    return any(text in error_text for text in _SIZE_FAILURES)


class Judge:
    def __init__(self, processes, workload):
        self._processes, self._workload = processes, workload
        self._verdicts, self.failures, self.peaks = {}, {}, {}

    def survives(self, size):
        if size not in self._verdicts:
            self._verdicts[size] = all(self.survives_once(size, seed) for seed in range(self._workload.shuffles))
        return self._verdicts[size]

    def survives_once(self, size, seed):
        status, detail = self._processes.call(_run, self._workload, size, seed)
        if status != "ok" and not is_about_size(detail):
            raise RuntimeError(f"{self._workload.name} failed at size {size} for another reason:\n{detail}")
        (self.peaks if status == "ok" else self.failures)[size] = detail
        return status == "ok"

    def true_maximum(self, start, precision=0.0):
        """Bisected to neighbours, or to within ``precision``, in which case the upper end is returned."""
        most, growth = len(self._workload.dataset), 1.08
        low, high = (start, None) if self.survives(start) else (0, start)
        if high and self.survives(near := int(start / growth) or 1):
            low = near
        while high is None and low < most:
            size = min(most, int(low * growth) + 1)
            low, high = (size, None) if self.survives(size) else (low, size)
            growth *= growth
        while high and high - low > max(1, precision * low):
            middle = (low + high) // 2
            low, high = (middle, high) if self.survives(middle) else (low, middle)
        return high - 1 if high else low

    def peak_bytes(self, size):
        return self._processes.value(_run, self._workload, size)


def _run(workload, size, seed=0):
    set_up_process(workload)
    full_run(workload, size, seed)
    return torch.cuda.max_memory_allocated() if workload.device == "cuda" else _cpu_peak_bytes()


def _cpu_peak_bytes():
    """As ``ulimit -d`` counts it. Only resident memory has a high-water mark."""
    kib = dict(re.findall(r"(Vm\w+):\s+(\d+)", Path("/proc/self/status").read_text()))
    return (int(kib["VmData"]) + int(kib["VmHWM"]) - int(kib["VmRSS"])) << 10
