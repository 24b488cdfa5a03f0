"""Read from the autograd graph where a loss could make the samples of a batch meet. It reads shapes only."""

import contextlib
import itertools
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Parameter

from batchfit._compat.autograd import result_shapes, saved_axis, saved_shapes
from batchfit.core.coupling import PRODUCT, Meetings, Place

Node = Any  # torch.autograd.graph.Node, whose subclasses each have attributes of their own

_MOST_NODES = 300  # nearest to the loss, which is where samples are compared
_FIRST_PASSES = 16  # that are all read; reading every one would slow a long walk
_THEN_EVERY = 17  # a prime, so that passes which take turns are all seen
_PRODUCTS = ("MmBackward0", "AddmmBackward0")
_ALONG_AN_AXIS = [f"{name}Backward0" for name in ("Softmax", "LogSoftmax", "Logsumexp", "Logcumsumexp", "Roll")]
_LAYERS = ("Mm", "mm", "Convolution", "Embedding")
_MOST_WEIGHT_NODES = 24  # enough for a normalised weight; more is an activation


def roots_of(losses: object) -> list[Node]:
    """``losses`` is what ``torch.autograd.backward`` was given."""
    given = losses if isinstance(losses, (list, tuple)) else [losses]
    return [loss.grad_fn for loss in given if isinstance(loss, torch.Tensor) and loss.grad_fn]


def note_meetings(meetings: Meetings, earlier_passes: int, losses: object = None, *_: object) -> None:
    """Of each axis, the greatest length is kept."""
    if earlier_passes >= _FIRST_PASSES and earlier_passes % _THEN_EVERY:
        return
    roots = roots_of(losses)
    with contextlib.suppress(Exception):  # a freed graph, say: a warning is not worth the trial
        nodes = list(_nearest(roots))
        leaves = [node.variable for node, *_ in nodes if hasattr(node, "variable") and node.variable.dim() > 1]
        # A cached loss runs backward on embeddings that it has cut from the model.
        is_cached = len(nodes) < _MOST_NODES and not any(isinstance(leaf, Parameter) for leaf in leaves)
        counts: Counter[tuple[str, int]] = Counter()
        for node, name, depth in nodes:
            counts[name, depth] += 1
            for kind, lengths in _meetings(node, is_cached):
                place = Place(kind, name, depth, counts[name, depth])
                meetings[place] = tuple(map(max, map(int, lengths), meetings.get(place, lengths)))


def _nearest(roots: list[Node]) -> Iterator[tuple[Node, str, int]]:
    """Each with a name and a depth that are the same at every size.

    Scalars add no depth, as a loss is not always scaled. Others take their reader's name, as kernels go by size.
    """
    pending = deque((root, "", 0) for root in roots)
    seen = set(roots)
    for _ in range(_MOST_NODES):
        if not pending:
            return
        node, reader, depth = pending.popleft()
        is_scalar = not any(result_shapes(node))
        yield node, node.name() if is_scalar else f"read by {reader}", depth
        for operand, _ in node.next_functions:
            if operand is not None and operand not in seen:
                seen.add(operand)
                pending.append((operand, node.name(), depth + (not is_scalar)))


def _meetings(node: Node, is_cached: bool) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Sets of axes. If all the lengths in one follow the batch size, samples meet there."""
    name = node.name()
    shapes = result_shapes(node)
    if name == "CompiledFunctionBackward":  # its graph is hidden
        shapes += saved_shapes(node)
    for index, shape in enumerate(shapes):
        for first, second in itertools.combinations(range(len(shape)), 2):
            yield f"axes {first} and {second} of result {index}", (shape[first], shape[second])
    if name in _ALONG_AN_AXIS and (axis := saved_axis(node)) is not None and (operand := _operand_shape(node, 0)):
        yield "the axis that it runs along", (operand[axis],)
    if name in _PRODUCTS and not any(_is_weight(operand) for operand, _ in node.next_functions[-2:]):
        yield PRODUCT, shapes[0]
        if min(shapes[0]) > 1:
            yield "the axis that a covariance sums over", _operand_shape(node, -1)[:1]
        if is_cached:
            yield "the columns, which a cached loss does not split", shapes[0][1:]


def _operand_shape(node: Node, position: int) -> tuple[int, ...]:
    operand, index = node.next_functions[position]
    return result_shapes(operand)[index]


def _is_weight(node: Node | None) -> bool:
    """A constant or a parameter, perhaps transposed, cast or normalised."""
    pending = [node] if node else []
    for _ in range(_MOST_WEIGHT_NODES):
        if not pending:
            return True
        last = pending.pop()
        is_input = hasattr(last, "variable") and not isinstance(last.variable, Parameter)
        if is_input or any(layer in last.name() for layer in _LAYERS):
            return False
        pending += [operand for operand, _ in last.next_functions if operand]
    return False
