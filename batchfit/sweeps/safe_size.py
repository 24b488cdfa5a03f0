"""One micro-batch size for the whole sweep."""

from functools import partial

from batchfit.core.errors import BatchFitError, DoesNotFitError
from batchfit.core.records import Limit
from batchfit.core.sweep_records import Checked, Verdict
from batchfit.report.preflight_text import is_gap, marked_warnings
from batchfit.report.result import Result
from batchfit.sweeps.analysis import reference_size, weight
from batchfit.sweeps.check import in_one_line
from batchfit.sweeps.check_log import CheckLog

# Fragmentation can put a slightly lighter configuration over the limit, so those near the heaviest are validated too.
_NEAR_SHARE = 0.9
_MOST_VALIDATED = 3  # of the heaviest configurations; each costs a search


def safe_size(log: CheckLog) -> tuple[int | None, int, list[str]]:
    """The size, on how many of the heaviest configurations it ran, and warnings of what those runs did not see."""
    size = reference_size(log.measured)
    planned = sorted((checked for _, checked in log.measured if checked.plan), key=lambda c: -weight(c, size))
    if not planned:
        return None, 0, []
    largest = max(c.plan.micro_batch_size * c.plan.accumulation_steps for c in planned if c.plan)
    # Parameters that do not move memory give copies of the heaviest, which would prove nothing more.
    distinct = list({round(weight(c, size) / weight(planned[0], size), 3): c for c in reversed(planned)}.values())[::-1]
    near = [checked for checked in distinct if weight(checked, size) >= _NEAR_SHARE * weight(planned[0], size)]
    # A kernel's or the host's limit does not show in the memory lines.
    tightest = min(
        planned, key=lambda c: c.plan.micro_batch_size if c.plan and c.verdict is Verdict.NEEDS_PLAN else largest
    )
    chosen = near[:_MOST_VALIDATED]
    if tightest.verdict is Verdict.NEEDS_PLAN and tightest not in chosen:
        chosen.append(tightest)

    gaps: list[str] = []

    def search(checked: Checked, most: int, expect_fit: bool) -> int:
        try:
            result: Result = log.executor.call(log.checker.largest_micro_batch, checked.config, most, expect_fit)
        except DoesNotFitError:
            return 0
        except BatchFitError as error:
            log.mark_failed(checked, in_one_line(error))
            raise
        gaps.extend(filter(is_gap, marked_warnings(result)))
        return most if result.limited_by is Limit.DATASET else result.batch_size

    safe = search(chosen[0], largest, expect_fit=chosen[0].verdict is Verdict.FITS)
    passed = chosen[:1]
    # A lower size is run again on those that passed a higher one, since fit is not always monotonic.
    while safe and (others := [checked for checked in chosen if checked not in passed]):
        sizes = log.side_by_side([partial(search, checked, safe, True) for checked in others], lambda _: None)
        passed = (passed if min(sizes) == safe else []) + [
            c for c, s in zip(others, sizes, strict=True) if s == min(sizes)
        ]
        safe = min(sizes)
    return safe or None, len(passed), gaps
