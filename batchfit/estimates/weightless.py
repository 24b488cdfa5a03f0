"""Build a model without its weights."""

import contextlib
import copy

import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary


def parameters_without_values() -> contextlib.AbstractContextManager[object]:
    """Each becomes a meta tensor as its module takes it, which is before it is initialised. Buffers stay real."""
    emptied = WeakTensorKeyDictionary()  # so that a parameter which two modules take stays one

    def empty(_: nn.Module, __: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if type(parameter) is not nn.Parameter or not parameter.is_cpu:
            return None
        if parameter not in emptied:
            emptied[parameter] = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
            vars(emptied[parameter]).update(copy.copy(vars(parameter)))
        return emptied[parameter]

    return nn.modules.module.register_module_parameter_registration_hook(empty)
