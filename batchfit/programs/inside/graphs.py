"""Which forward passes a backward pass goes through. Their activations are all alive as it begins."""

import torch

from batchfit.data import batches
from batchfit.recording.recording import Recording


class Graphs:
    """A forward pass is named by the run's count of work as it ended."""

    def __init__(self, recording: Recording) -> None:
        self.reached: list[int] = []  # by the backward pass in hand
        self._recording = recording

    def see_output(self, output: object) -> None:
        work = self._recording.work
        nodes = (leaf.grad_fn for _, leaf in batches.leaves(output) if isinstance(leaf, torch.Tensor))
        if node := next(filter(None, nodes), None):
            node.register_prehook(lambda _: self.reached.append(work))
