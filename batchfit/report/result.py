"""The answer of a search."""

from batchfit.core import schema
from batchfit.core.answers import ResultFields
from batchfit.report.text import describe_result


class Result(ResultFields):
    """What a search found. Sizes are per device; ``print(result)`` gives the report."""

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
