"""torch.compile: carry it to a worker with its options, and give every size a clean Dynamo."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Compiled:
    """The arguments of the ``torch.compile`` call behind a function or module. Dynamo's own pickling loses some."""

    original: Any
    options: dict[str, Any] | None  # None stands for torch.compiler.disable

    @classmethod
    def of(cls, value: Any) -> Compiled | None:
        if isinstance(value, torch.nn.Module):
            context = vars(value).get("dynamo_ctx")
            return cls(value._orig_mod, _options(context)) if context is not None else None
        # functools.wraps copies these attributes to outer wrappers, which the id tells apart.
        if not inspect.isfunction(value) or not hasattr(value, "_torchdynamo_orig_callable"):
            return None
        closure = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        if getattr(value, "_torchdynamo_wrapper_id", id(value)) != id(value) or "self" not in closure:
            return None
        return cls(value._torchdynamo_orig_callable, _options(closure["self"].cell_contents))

    def apply(self, target: Any) -> Any:
        return recompile(target, self.options)


def recompile(target: Any, options: dict[str, Any] | None) -> Any:
    return torch.compiler.disable(target) if options is None else torch.compile(target, **options)


def _options(context: Any) -> dict[str, Any] | None:
    layers = [context.callback]
    if not layers[0]:
        return None
    while inner := getattr(
        layers[-1], "_torchdynamo_orig_backend", getattr(layers[-1], "_torchdynamo_orig_callable", None)
    ):
        layers.append(inner)
    backend = layers[-1]
    options = {
        "dynamic": context._dynamic,
        "fullgraph": getattr(context, "fullgraph", False)
        or any(getattr(layer, "_one_graph", False) for layer in layers),
    }
    if limit := next((layer._recompile_limit for layer in layers if getattr(layer, "_recompile_limit", None)), None):
        options["recompile_limit"] = limit
    if getattr(context, "_dynamic_shapes", None) is not None:
        options["dynamic_shapes"] = context._dynamic_shapes
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        return options | {"options": dict(backend.config)}
    if isinstance(backend, torch._TorchCompileWrapper):
        is_registered = backend.compiler_name in torch.compiler.list_backends(exclude_tags=())
        return options | {"backend": backend.compiler_name if is_registered else backend.compiler_fn, **backend.kwargs}
    return options | {"backend": backend}


@contextlib.contextmanager
def watching_compilation(on_compile: Callable[[], None]) -> Iterator[None]:
    """Make the recompile limit an error, not a silent change to eager mode, and forget the graphs afterwards."""
    import torch._dynamo as dynamo

    compiled = False

    def started(*_: Any) -> None:
        nonlocal compiled
        compiled = True
        on_compile()

    flag = next(
        name for name in ("fail_on_recompile_limit_hit", "fail_on_cache_limit_hit") if hasattr(dynamo.config, name)
    )
    dynamo.callback_handler.register_start_callback(started)
    try:
        with dynamo.config.patch({flag: True, "suppress_errors": False}):
            yield
    finally:
        with contextlib.suppress(ValueError):  # the workload may have reset Dynamo itself
            dynamo.callback_handler.remove_start_callback(started)
        if compiled:
            dynamo.reset()
