"""Fresh optimizers like the user's."""

import copy
import inspect
from collections import defaultdict

from torch.optim import Optimizer

from batchfit._compat.dynamo import Compiled, recompile
from batchfit._compat.training import copy_step_hooks, install_step_hooks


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
        install_step_hooks(blank)
    copy_step_hooks(optimizer, blank)
    if compiled := Compiled.of(vars(optimizer).get("step")):
        vars(blank)["step"] = recompile(blank.step, compiled.options)
    return blank


def stateless_attributes(optimizer: Optimizer) -> dict[str, object]:
    attributes = {**vars(optimizer), "state": defaultdict(dict)}
    # A learning-rate scheduler wraps ``step`` with a weak reference to the original optimizer.
    if not Compiled.of(attributes.get("step")):
        attributes.pop("step", None)
    return attributes
