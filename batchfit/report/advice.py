"""What would make a larger batch fit."""

from batchfit.core import schema
from batchfit.core.answers import AdviceFields
from batchfit.report.advice_text import describe_advice


class Advice(AdviceFields):
    """What ``advise`` found. Sizes are per device; ``print(advice)`` gives the report."""

    def __str__(self) -> str:
        return describe_advice(self)

    def to_json(self) -> str:
        return schema.to_json(schema.ADVICE, self)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Advice":
        return schema.from_json(schema.ADVICE, cls, text, "piece of advice")
