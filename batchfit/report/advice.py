"""What would make a larger batch fit."""

from dataclasses import dataclass, field

from batchfit.core import schema
from batchfit.core.records import Limit, Option
from batchfit.report.advice_text import describe_advice


@dataclass(frozen=True)
class Advice:
    """What ``advise`` found. Sizes are per device; ``print(advice)`` gives the report."""

    batch_size: int | None  # today; None if nothing fits
    options: list[Option]  # the largest size first, and those with none last
    device: str = ""
    limited_by: Limit | None = None
    validated: bool = False
    seconds_per_sample: float | None = field(default=None, repr=False)
    note: str = field(default="", repr=False)  # why nothing fits today
    warnings: list[str] = field(default_factory=list)
    estimated_for: str | None = field(default=None, repr=False)  # the GPU, if no trial ran on it

    def __str__(self) -> str:
        return describe_advice(self)

    def to_json(self) -> str:
        return schema.to_json(schema.ADVICE, self)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Advice":
        return schema.from_json(schema.ADVICE, cls, text, "piece of advice")
