"""The report and the messages of ``find_bucket_sizes``."""

import math
from collections.abc import Sequence

from batchfit.core.answers import BucketsFields
from batchfit.report.text import LIMITS, describe_check, describe_peak, framed, printable, protection_rows, table

NEEDS_INDEXED_DATA = (
    "A size for each length needs a batch sampler, so data must be a plain DataLoader over a dataset with an index and "
    "a length. For a stream, pass find_batch_size a function of a token budget."
)
PROBING = "measuring {lengths}"
VALIDATING = "validating {count} range(s) together; a size now counts the padded tokens in a batch of the longest"


def field_name(path: str, axis: int) -> str:
    return f"{path or 'batch'}, axis {axis}"


def describe_lengths(lengths: Sequence[int]) -> str:
    return f"samples of length up to {' and '.join(map(str, lengths))}" if lengths else "samples of one shape"


def headline(buckets: BucketsFields) -> str:
    check = describe_check(buckets.validated, buckets.unseen)
    sizes = [one.batch_size for one in buckets.ranges]
    return f"{len(sizes)} range(s) with {min(sizes)} to {max(sizes)} samples per device on {buckets.device}, {check}."


def describe_buckets(buckets: BucketsFields) -> str:
    steps = [math.ceil(one.samples / one.batch_size) for one in buckets.ranges]
    ranges = [(*(f"up to ({printable(name)})" for name in buckets.fields), "samples", "size", "batches")]
    for one, count in zip(buckets.ranges, steps, strict=True):
        ranges.append(tuple(map(str, (*one.lengths, one.samples, one.batch_size, count))))
    at_one_size = math.ceil(len(buckets.range_of_sample) / buckets.val_batch_size)
    rows = [
        ("Limited by", LIMITS[buckets.limited_by]),
        ("An epoch", f"{sum(steps):,} batches, against {at_one_size:,} at the longest range's size"),
        ("Tokens", f"a budget of {buckets.token_budget:,} a batch, with padding, is within every range's size"),
        ("Evaluation", f"{buckets.val_batch_size} per device"),
        ("Peak", describe_peak(buckets.peak_bytes, buckets.budget_bytes)),
        *(("" if index else "Assumed", text) for index, text in enumerate(buckets.assumptions)),
        *protection_rows(buckets.protection, buckets.held_back_writes),
    ]
    return framed([*table(ranges), "", headline(buckets), *table(rows)], buckets.unseen, buckets.warnings)
