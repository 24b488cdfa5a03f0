"""What a failed attempt at a batch must not leave behind."""

from collections.abc import Sequence

import torch


class Undo:
    """Sets aside the gradients that exist already, and remembers running statistics."""

    def __init__(self, parameters: Sequence[torch.Tensor], statistics: Sequence[torch.Tensor]) -> None:
        self._parameters = parameters
        self._statistics = statistics
        self._statistics_before = [buffer.clone() for buffer in statistics]
        earlier = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]
        # After zero_grad(set_to_none=False) there is nothing to keep, and a second set would double their memory.
        self._zeroed = (
            {id(parameter) for parameter, _ in earlier} if _all_zero([grad for _, grad in earlier]) else set()
        )
        self._earlier = [] if self._zeroed else earlier
        for parameter, _ in self._earlier:
            parameter.grad = None

    def discard_attempt(self) -> None:
        for parameter in self._parameters:
            if id(parameter) in self._zeroed and parameter.grad is not None:
                parameter.grad.zero_()
            else:
                parameter.grad = None
        for buffer, before in zip(self._statistics, self._statistics_before, strict=True):
            buffer.copy_(before)

    def add_back_earlier_gradients(self) -> None:
        for parameter, earlier in self._earlier:
            parameter.grad = earlier if parameter.grad is None else earlier.add_(parameter.grad)


def _all_zero(gradients: Sequence[torch.Tensor]) -> bool:
    if not gradients or any(gradient.is_sparse for gradient in gradients):
        return False
    device = gradients[0].device
    return not torch.stack([gradient.any().to(device) for gradient in gradients]).any().item()
