"""What an operator's rule may use of the tracer that calls it."""

from typing import Any, Protocol

from batchfit._compat.dispatch import Operator
from batchfit.estimates.gpus import Gpu
from batchfit.estimates.tracing.memory import Memory
from batchfit.estimates.tracing.reads import Reads


class Tracing(Protocol):
    gpu: Gpu
    memory: Memory
    reads: Reads
    warnings: dict[str, None]

    def dispatch(self, operator: Operator, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any: ...

    def run(self, operator: Operator, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any: ...

    def placed(self, results: Any) -> Any: ...

    def __enter__(self) -> Any: ...

    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> Any: ...
