"""The models and optimizers that a run has shown, and the memory that they take at any batch size."""

import heapq
import weakref
from collections.abc import Iterable, Mapping

import torch
from torch import nn
from torch.optim import Optimizer

from batchfit._compat.tensors import stored_values
from batchfit._compat.training import BatchNorm
from batchfit.core.records import MemoryUse, ModuleMemory
from batchfit.data import batches
from batchfit.trial.model_parts import parts_of

_MOST_PARTS = 200  # that a result stores


class ModelSizes:
    def __init__(self) -> None:
        # Weak, so that being watched keeps nothing alive.
        self.models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()

    def trained_parameters(self) -> list[torch.Tensor]:
        """In the order of the forward pass, as far as that is known."""
        own = (parameter for model in self.models.values() for parameter in model.parameters())
        every = dict.fromkeys([*own, *held_parameters(self.optimizers.values())])
        return [parameter for parameter in every if parameter.requires_grad and not nn.parameter.is_lazy(parameter)]

    def batch_norms(self) -> list[nn.Module]:
        return [part for model in self.models.values() for part in model.modules() if isinstance(part, BatchNorm)]

    def measure(self, trains: bool, has_stepped: bool) -> MemoryUse:
        optimizers = list(self.optimizers.values())
        weights = {id(t): t for model in self.models.values() for t in (*model.parameters(), *model.buffers())}
        # A teacher or an average of the weights is in no optimizer, and gets no gradients.
        trained = set(held_parameters(optimizers)) or weights.values()
        gradients = batches.bytes_of(tensor for tensor in trained if tensor.requires_grad and trains)
        state = None
        if optimizers and has_stepped:
            found = batches.tensors([list(optimizer.state.values()) for optimizer in optimizers])
            state = batches.bytes_of({id(tensor): tensor for tensor in found}.values())
        elif optimizers and all(isinstance(one, (torch.optim.Adam, torch.optim.AdamW)) for one in optimizers):
            state = 2 * gradients
        return MemoryUse(batches.bytes_of(weights.values()), gradients, state)

    def measure_parts(self, activations: Mapping[int, int], trains: bool) -> list[ModuleMemory]:
        """The parts that hold anything, the largest first. ``activations`` is by the ids of their modules."""
        optimizers = list(self.optimizers.values())
        held = set(map(id, held_parameters(optimizers)))
        states = {id(tensor): state for optimizer in optimizers for tensor, state in optimizer.state.items()}
        found: list[ModuleMemory] = []
        counted: set[int] = set()  # tied weights belong to the first part that has them
        for part in parts_of(self.models.values()):
            own = [tensor for tensor in part.tensors() if id(tensor) not in counted]
            counted.update(map(id, own))
            trained = [tensor for tensor in own if trains and tensor.requires_grad and (id(tensor) in held or not held)]
            state = batches.tensors([states.get(id(tensor)) for tensor in own])
            sizes = batches.bytes_of(own), batches.bytes_of(trained), batches.bytes_of(state)
            found.append(ModuleMemory(part.name, type(part.module).__name__, *sizes, activations.get(id(part.module))))
        return heapq.nlargest(_MOST_PARTS, (part for part in found if part.total_bytes), lambda part: part.total_bytes)


def held_parameters(optimizers: Iterable[Optimizer]) -> list[torch.Tensor]:
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]


def gradient_bytes(parameters: list[torch.Tensor]) -> int:
    gradients = (parameter.grad for parameter in parameters if parameter.is_leaf)
    return batches.bytes_of(stored_values(gradient) for gradient in gradients if gradient is not None)
