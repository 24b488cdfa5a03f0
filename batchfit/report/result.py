"""The answer of a search."""

from dataclasses import dataclass, field

from batchfit.core import schema
from batchfit.core.records import Coverage, Limit, MemoryUse, Plan, Protection, Timing, Trial
from batchfit.report.text import describe_result


@dataclass(frozen=True)
class Result:
    """What a search found. Sizes are per device; ``print(result)`` gives the report."""

    batch_size: int
    max_batch_size: int
    limited_by: Limit
    validated: bool
    plan: Plan
    trials: list[Trial] = field(repr=False)
    warnings: list[str]
    assumptions: list[str] = field(default_factory=list, repr=False)
    device: str = ""
    peak_bytes: int | None = None
    budget_bytes: int | None = None
    memory: MemoryUse = field(default_factory=MemoryUse, repr=False)
    held_back_writes: list[str] = field(default_factory=list, repr=False)
    coverage: Coverage | None = field(default=None, repr=False)  # of a whole program
    estimated_for: str | None = field(default=None, repr=False)  # the GPU, if no trial ran on it
    throughput: list[Timing] = field(default_factory=list, repr=False)  # by rising size, if speed was the objective
    protection: Protection | None = field(default=None, repr=False)  # the weakest that any trial ran under

    def __str__(self) -> str:
        return describe_result(self)

    def to_html(self) -> str:
        """One self-contained page: memory against batch size, through one step, and by module."""
        from batchfit.report.result_page import render_page  # jinja2 would slow ``import batchfit``

        return render_page(self)

    def _repr_html_(self) -> str:
        from batchfit.report.result_page import render_page

        return render_page(self, is_whole=False)

    def to_json(self) -> str:
        return schema.to_json(schema.RESULT, self)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Result":
        return schema.from_json(schema.RESULT, cls, text, "result")
