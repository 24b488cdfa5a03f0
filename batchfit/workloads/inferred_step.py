"""Infer ``(model, batch) -> loss`` for the usual batch and output forms."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from batchfit._compat.dynamo import uncompiled
from batchfit.data import batches
from batchfit.recording.recording import Notes
from batchfit.report import messages
from batchfit.trial.failures import classify

_TARGET_NAMES = ("labels", "label", "targets", "target", "y")


@dataclass(frozen=True)
class _Call:
    text: str
    arguments: Callable[[Any], tuple[tuple[object, ...], dict[str, object]]]
    target: Callable[[Any], object] = lambda batch: None


class InferredStep:
    """Settles on the first way of calling the model that works, most likely first."""

    def __init__(self, notes: Notes, training: bool) -> None:
        self._notes = notes
        self._training = training
        notes.inferred_step = True
        self._call: _Call | None = None

    def __call__(self, model: nn.Module, batch: object) -> torch.Tensor | None:
        if self._call is None:
            self._call, output = self._settle(model, batch)
        else:
            output = _invoke(self._call, model, batch)
        target = self._call.target(batch)
        if not self._training and target is None:
            self._notes.assumptions.append(messages.INFERRED_STEP_WITHOUT_LOSS.format(call=self._call.text))
            return None
        loss, description = _loss(output, target, batch)
        if model.training or not self._training:
            self._notes.assumptions.append(messages.INFERRED_STEP.format(call=self._call.text, loss=description))
        return loss

    def _settle(self, model: nn.Module, batch: object) -> tuple[_Call, object]:
        first_error: Exception | None = None
        calls = _calls(_unwrapped(model), batch, self._training)
        for call in calls:
            try:
                return call, _invoke(call, model, batch)
            except (TypeError, KeyError, AttributeError, IndexError) as error:
                if not classify(error).is_fatal:
                    raise
                first_error = first_error or error
        assert first_error is not None
        self._notes.remedy = messages.PASS_A_STEP.format(call=calls[0].text)
        raise first_error


def _invoke(call: _Call, model: nn.Module, batch: object) -> object:
    positional, named = call.arguments(batch)
    return model(*positional, **named)


def _unwrapped(model: nn.Module) -> nn.Module:
    inner = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else uncompiled(model)
    return model if inner is model else _unwrapped(inner)


def _calls(model: nn.Module, batch: object, training: bool) -> list[_Call]:
    parameters = inspect.signature(model.forward).parameters
    names = [name for name, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    kinds = {p.kind for p in parameters.values()}
    whole = _Call("model(batch)", lambda batch: ((batch,), {}), _named_target)
    is_language_model = training and "labels" in names and bool(re.search("LM|Generation", type(model).__name__))

    if isinstance(batch, torch.Tensor):
        own_labels = _Call("model(batch, labels=batch)", lambda batch: ((batch,), {"labels": batch}))
        return [own_labels] if is_language_model else [whole]
    if isinstance(batch, (list, tuple)) and not hasattr(batch, "_fields"):
        required = sum(parameters[name].default is inspect.Parameter.empty for name in names)
        return [*_sequence_calls(len(batch), names, required, is_language_model), whole]
    fields = _fields(batch)
    by_name = _field_calls(fields, names, inspect.Parameter.VAR_KEYWORD in kinds, is_language_model)
    names_match = any(name in fields for name in names) and (isinstance(batch, Mapping) or names[0] in fields)
    return [*by_name, whole] if names_match or not names else [whole, *by_name]


def _sequence_calls(count: int, names: list[str], required: int, is_language_model: bool) -> list[_Call]:
    def leading(inputs: int) -> _Call:
        text = f"model({', '.join(f'batch[{index}]' for index in range(inputs))})"
        return _Call(
            text, lambda batch: (tuple(batch[:inputs]), {}), lambda batch: batch[-1] if inputs < count else None
        )

    calls = []
    target_name = next((name for name in _TARGET_NAMES if name in names[required:]), None)
    if target_name and (count > max(required, 1) or is_language_model):
        inputs = max(1, count - 1)
        calls.append(
            _Call(
                f"model(*batch[:{inputs}], {target_name}=batch[-1])",
                lambda batch: (tuple(batch[:inputs]), {target_name: batch[-1]}),
                lambda batch: batch[-1],
            )
        )
    likely = max(required, min(count - 1, len(names) or count), 1)
    return calls + [leading(inputs) for inputs in dict.fromkeys([likely, max(required, 1), count]) if inputs <= count]


def _field_calls(
    fields: Mapping[str, object], names: list[str], takes_any: bool, is_language_model: bool
) -> list[_Call]:
    def named(sources: dict[str, str]) -> _Call:
        text = f"model({', '.join(f'{name}=batch[{key!r}]' for name, key in sources.items())})"
        return _Call(
            text, lambda batch: ((), {name: _fields(batch)[key] for name, key in sources.items()}), _named_target
        )

    calls = []
    sources = {key: key for key in fields if key in names or (takes_any and not names)}
    if "labels" in names and "labels" not in sources and sources:
        stand_ins = ["label", "input_ids"] if is_language_model else ["label"]
        if stand_in := next((key for key in stand_ins if key in fields), None):
            sources["labels"] = stand_in
    if sources:
        calls.append(named(sources))
    inputs = [key for key, value in fields.items() if key not in _TARGET_NAMES and batches.tensors(value)]
    for count in dict.fromkeys([min(len(inputs), len(names) or 1), 1] if inputs else []):
        calls.append(
            _Call(
                f"model({', '.join(f'batch[{key!r}]' for key in inputs[:count])})",
                lambda batch, keys=inputs[:count]: (tuple(_fields(batch)[key] for key in keys), {}),  # type: ignore[misc]
                _named_target,
            )
        )
    return calls


def _fields(batch: object) -> Mapping[str, object]:
    if isinstance(batch, Mapping):
        return batch
    return batch._asdict() if hasattr(batch, "_asdict") else batches.attributes(batch)


def _named_target(batch: object) -> object:
    if isinstance(batch, torch.Tensor):
        return None
    found = (batch.get(name) if isinstance(batch, Mapping) else getattr(batch, name, None) for name in _TARGET_NAMES)
    return next((target for target in found if target is not None), None)


def own_loss(output: object) -> torch.Tensor | None:
    """The loss that a model or a step returned, in any of the usual forms."""
    if isinstance(output, torch.Tensor):
        return output if output.ndim == 0 else None
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(named, torch.Tensor):
        return named.mean() if named.ndim else named
    if isinstance(output, (Mapping, list, tuple)) or dataclasses.is_dataclass(output):
        scalars = [tensor for tensor in batches.tensors(output) if tensor.ndim == 0 and tensor.is_floating_point()]
        if scalars:
            return sum(scalars[1:], scalars[0])
    return None


def _loss(output: object, target: object, batch: object) -> tuple[torch.Tensor | None, str]:
    if (loss := own_loss(output)) is not None:
        return loss, "the model's own"
    floats = [tensor for tensor in batches.tensors(output) if tensor.is_floating_point() or tensor.is_complex()]
    if not floats:
        return None, "none"
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    main = logits if isinstance(logits, torch.Tensor) else floats[0]
    if target is None and isinstance(batch, torch.Tensor) and batch.is_floating_point() and batch.shape == main.shape:
        target = batch
    if isinstance(target, torch.Tensor):
        if target.numel() == main.numel():
            return functional.mse_loss(main, target.reshape(main.shape).to(main.dtype)), "mean squared error"
        if not target.is_floating_point() and target.shape == main.shape[:-1]:
            return functional.cross_entropy(main.flatten(0, -2), target.flatten().long()), "cross-entropy"
        if not target.is_floating_point() and main.ndim > 1 and target.shape == main.shape[:1] + main.shape[2:]:
            return functional.cross_entropy(main, target.long()), "cross-entropy"
    token_shapes = [tensor.shape for tensor in batches.tensors(batch) if not tensor.is_floating_point()]
    if main.ndim == 3 and main.shape[:-1] in token_shapes:
        classes = torch.zeros(main.shape[:-1].numel(), dtype=torch.long, device=main.device)
        return functional.cross_entropy(main.flatten(0, -2), classes), "cross-entropy at each position"
    squares = [functional.mse_loss(tensor, torch.zeros_like(tensor)) for tensor in floats if tensor.is_floating_point()]
    return sum(
        squares[1:], squares[0]
    ) if squares else main.abs().mean(), "mean square of the outputs (no target matched)"
