"""Process-wide settings that change memory use, and that a new process does not inherit."""

from __future__ import annotations

import contextlib
import importlib
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

_CONFIG_MODULES = ("torch._dynamo.config", "torch._inductor.config", "torch._functorch.config")
_ATTRIBUTES = {
    "cudnn": ("enabled", "benchmark", "benchmark_limit", "deterministic", "allow_tf32"),
    "cuda.matmul": ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction"),
    "mkldnn": ("enabled",),
}


def _accessors() -> Iterator[tuple[str, Callable[[], Any], Callable[[Any], Any]]]:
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
    for path, names in _ATTRIBUTES.items():
        owner: Any = torch.backends
        for part in path.split("."):
            owner = getattr(owner, part)
        for name in names:
            yield f"{path}.{name}", partial(getattr, owner, name), partial(setattr, owner, name)


def capture() -> dict[str, Any]:
    state: dict[str, Any] = {}
    for name, read, _ in _accessors():
        # Some raise when the newer TF32 API has been used, or the build lacks the library.
        with contextlib.suppress(RuntimeError, AttributeError):
            state[name] = read()
    for name in _CONFIG_MODULES:
        if module := sys.modules.get(name):
            changed = {key: _config_value(module, key) for key in module._config if not module._is_default(key)}
            state[name] = {key: value for key, value in changed.items() if isinstance(value, (bool, int, float, str))}
    return state


def _config_value(module: Any, key: str) -> Any:
    return module.__getattr__(key)  # keys may hold dots


def apply(state: dict[str, Any]) -> None:
    for name, read, write in _accessors():
        if name in state and read() != state[name]:
            write(state[name])
    for name in _CONFIG_MODULES:
        for key, value in state.get(name, {}).items():
            setattr(importlib.import_module(name), key, value)


@contextlib.contextmanager
def preserving_random_state() -> Iterator[None]:
    python, numpy, host = random.getstate(), np.random.get_state(), torch.get_rng_state()
    devices = [(api, api.get_rng_state_all()) for api in (torch.cuda, torch.xpu) if api.is_initialized()]
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(host)
        for api, states in devices:
            api.set_rng_state_all(states)
