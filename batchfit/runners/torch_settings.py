"""Process-wide settings that change memory use, and that a new process does not inherit."""

import contextlib
import importlib
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import cloudpickle
import torch

from batchfit._compat import dynamo
from batchfit.data.random_state import same_random_state
from batchfit.devices.cuda_settings import CudaSettings
from batchfit.report import messages

_ATTRIBUTES = {
    "cudnn": ("enabled", "benchmark", "benchmark_limit", "deterministic", "allow_tf32"),
    "cuda.matmul": ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction"),
    "mkldnn": ("enabled",),
}
# Since torch 2.9. Parents come first, as setting one sets its children.
_PRECISION_OWNERS = ("", "cudnn", "cudnn.conv", "cudnn.rnn", "cuda.matmul", "mkldnn", "mkldnn.matmul", "mkldnn.conv")
_REPLACED_BY_PRECISION = ("matmul precision", "cudnn.allow_tf32")  # these raise once that has been used


def _accessors() -> Iterator[tuple[str, Callable[[], object], Callable[..., object]]]:
    yield "default dtype", torch.get_default_dtype, torch.set_default_dtype
    yield "threads", torch.get_num_threads, torch.set_num_threads
    yield "matmul precision", torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    yield "attention fast path", torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled
    yield "anomaly detection", torch.is_anomaly_enabled, torch.set_anomaly_enabled
    yield "sharing", torch.multiprocessing.get_sharing_strategy, torch.multiprocessing.set_sharing_strategy
    yield "default device", lambda: str(torch.get_default_device()), torch.set_default_device
    yield (
        "deterministic",
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda value: torch.use_deterministic_algorithms(value[0], warn_only=value[1]),
    )
    cuda = torch.backends.cuda
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        yield f"{kernel} attention", getattr(cuda, f"{kernel}_sdp_enabled"), getattr(cuda, f"enable_{kernel}_sdp")
    precisions = [(path, ("fp32_precision",)) for path in _PRECISION_OWNERS if _has_precision_settings()]
    for path, names in (*_ATTRIBUTES.items(), *precisions):
        owner = attrgetter(path)(torch.backends) if path else torch.backends
        for name in names:
            yield f"{path}.{name}", partial(getattr, owner, name), partial(setattr, owner, name)


def _has_precision_settings() -> bool:
    return hasattr(torch.backends, "fp32_precision")


@dataclass(frozen=True)
class TorchSettings:
    values: dict[str, object]
    compiler: dict[tuple[str, str], bytes]  # pickled, by module and key
    warnings: list[str]
    cuda: CudaSettings

    @classmethod
    def capture(cls, stands_in: bool = True) -> "TorchSettings":
        """Unless the other process ``stands_in`` for this one, the environment decides how it starts CUDA."""
        values = {}
        compiler = {}
        lost = []
        for name, read, _ in _accessors():
            try:
                values[name] = read()
            except (RuntimeError, AttributeError):
                if name not in _REPLACED_BY_PRECISION or not _has_precision_settings():
                    lost.append(name)
        for key, value in dynamo.changed_settings().items():
            try:
                compiler[key] = cloudpickle.dumps(value)
            except Exception:
                lost.append(".".join(key))
        warnings = [messages.SETTINGS_NOT_SENT.format(names=", ".join(lost))] if lost else []
        return cls(values, compiler, warnings, CudaSettings.capture() if stands_in else CudaSettings())

    def apply(self) -> None:
        self.cuda.apply()
        for name, read, write in _accessors():
            if name in self.values and read() != self.values[name]:
                write(self.values[name])
        for (module, key), pickled in self.compiler.items():
            setattr(importlib.import_module(module), key, pickle.loads(pickled))


@contextlib.contextmanager
def preserving_random_state() -> Iterator[None]:
    devices = [(api, api.get_rng_state_all()) for api in (torch.cuda, torch.xpu) if api.is_initialized()]
    try:
        with same_random_state():
            yield
    finally:
        for api, states in devices:
            api.set_rng_state_all(states)
