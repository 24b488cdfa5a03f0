"""Fresh optimizers like the user's, and steps that are never skipped."""

from __future__ import annotations

import copy
import inspect
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from batchfit.isolation.compiled import Compiled


def blank_like(optimizer: Optimizer) -> Optimizer:
    """The same class, groups and options over the same parameters, with no state."""
    kind = type(optimizer)
    groups = [{**group, "params": list(group["params"])} for group in optimizer.param_groups]
    options = list(inspect.signature(kind.__init__).parameters.values())[2:]
    named = [option.name for option in options if option.kind not in (option.VAR_KEYWORD, option.VAR_POSITIONAL)]
    if options and len(named) == len(options) and all(name in optimizer.defaults for name in named):
        # Some, such as Adagrad, allocate their state in the constructor.
        blank = kind(groups, **{name: optimizer.defaults[name] for name in named})
    else:
        blank = kind.__new__(kind)
        for name, value in stateless_attributes(optimizer).items():
            is_container = isinstance(value, (dict, list, set))
            vars(blank)[name] = (
                blank_like(value) if isinstance(value, Optimizer) else copy.copy(value) if is_container else value
            )
        blank.param_groups = groups
        blank._patch_step_function()
    for name in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
        setattr(blank, name, copy.copy(getattr(optimizer, name)))
    if compiled := Compiled.of(vars(optimizer).get("step")):
        vars(blank)["step"] = compiled.apply(blank.step)
    return blank


def stateless_attributes(optimizer: Optimizer) -> dict[str, Any]:
    attributes = {**vars(optimizer), "state": defaultdict(dict)}
    # A learning-rate scheduler wraps ``step`` with a weak reference to the original optimizer.
    if not Compiled.of(attributes.get("step")):
        attributes.pop("step", None)
    return attributes


def held_parameters(optimizers: Iterable[Optimizer]) -> list[torch.Tensor]:
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]


def keep_gradients_finite(parameters: Iterable[torch.Tensor]) -> list[Any]:
    """GradScaler skips steps that overflow, and a skipped step allocates no state. Returns the hooks' handles."""
    return [p.register_post_accumulate_grad_hook(_zero_overflow) for p in parameters if p.requires_grad]


def _zero_overflow(parameter: torch.Tensor) -> None:
    if (gradient := parameter.grad) is not None:
        (gradient._values() if gradient.is_sparse else gradient).nan_to_num_(0.0, 0.0, 0.0)
