"""What a pre-flight check found."""

from dataclasses import dataclass, field

from batchfit.core import schema
from batchfit.core.sweep_records import Checked, Effect, SafeSizeCoverage, Verdict
from batchfit.report.preflight_page import render_page
from batchfit.report.preflight_text import describe_preflight


@dataclass(frozen=True)
class Preflight:
    """What ``preflight`` found. ``print(report)`` gives the table."""

    verdict: Verdict | None  # None while incomplete
    safe_micro_batch_size: int | None
    configs: list[Checked]
    failing_share: float | None = None  # of the valid configurations, as written
    failing_share_range: list[float] | None = None  # 90% confidence
    effects: list[Effect] = field(default_factory=list)
    batch_key: str | None = None
    space_size: int | None = None  # None if it is continuous
    complete: bool = True
    warnings: list[str] = field(default_factory=list)
    fingerprint: str = ""  # of the space, the factory and the options, for resuming
    safe_size_coverage: SafeSizeCoverage | None = None
    sources: dict[str, str] = field(default_factory=dict)  # while incomplete, a digest of each file of the user's code
    estimated_for: str | None = None  # the GPU, if no trial ran on it

    def __str__(self) -> str:
        return describe_preflight(self)

    def to_html(self) -> str:
        return render_page(self)

    def to_json(self) -> str:
        return schema.to_json(schema.PREFLIGHT, self)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Preflight":
        return schema.from_json(schema.PREFLIGHT, cls, text, "pre-flight report")
