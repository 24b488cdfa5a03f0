"""What a pre-flight check found."""

from batchfit.core import schema
from batchfit.core.answers import PreflightFields
from batchfit.report.preflight_page import render_page
from batchfit.report.preflight_text import describe_preflight


class Preflight(PreflightFields):
    """What ``preflight`` found. ``print(report)`` gives the table."""

    def __str__(self) -> str:
        return describe_preflight(self)

    def to_html(self) -> str:
        return render_page(self)

    def to_json(self) -> str:
        return schema.to_json(schema.PREFLIGHT, self)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Preflight":
        return schema.from_json(schema.PREFLIGHT, cls, text, "pre-flight report")
