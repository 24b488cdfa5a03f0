"""What the recorder tells whoever has to find a run's structure as it goes."""

import torch
from torch import nn
from torch.optim import Optimizer


class Listener:
    """This one does nothing, which is all that a short trial needs: it makes its own steps."""

    def on_device(self, device: torch.device, runs: bool) -> None:
        """A model is about to move there, or to run there."""

    def locate(self, kind: str, module: nn.Module | None) -> str:
        """Work is about to begin. Returns the words that tell its phase from others of its kind."""
        return ""

    def on_work(self) -> None:
        """What was located has begun."""

    def on_input(self, shape: torch.Size) -> None:
        """Of the model that was located last."""

    def on_output(self, output: object) -> None:
        """Of that model, if it ran with gradients."""

    def on_backward_end(self) -> None:
        pass

    def on_optimizer_step(self, optimizer: Optimizer) -> None:
        pass

    def on_copy(self) -> None:
        """A module has been copied, as for an average of the weights."""

    def on_phase(self, kind: str, start_bytes: int, peak_bytes: int) -> None:
        """A phase is over."""
