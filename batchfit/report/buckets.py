"""The answer of ``find_bucket_sizes``."""

from collections import Counter
from dataclasses import dataclass, field

from batchfit.core import schema
from batchfit.core.bucket_sampler import BucketSampler
from batchfit.core.mixture import LengthRange
from batchfit.core.records import Limit, Protection, Trial
from batchfit.report.buckets_text import describe_buckets


@dataclass(frozen=True)
class Buckets:
    """A per-device size for each range of lengths. ``print(buckets)`` gives the report."""

    fields: list[str]  # whose lengths vary
    ranges: list[LengthRange]
    range_of_sample: list[int] = field(repr=False)
    token_budget: int  # samples times padded length, summed over the fields, that is within every range's size
    val_batch_size: int
    limited_by: Limit
    validated: bool
    trials: list[Trial] = field(repr=False)
    warnings: list[str]
    assumptions: list[str] = field(repr=False)
    device: str
    peak_bytes: int | None
    budget_bytes: int | None
    held_back_writes: list[str] = field(repr=False)
    protection: Protection | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if Counter(self.range_of_sample) != {number: one.samples for number, one in enumerate(self.ranges)}:
            raise ValueError("range_of_sample does not agree with the ranges' samples")
        if not all(type(one.batch_size) is int and one.batch_size > 0 for one in self.ranges):
            raise ValueError("a batch_size is not a positive whole number")

    def batch_sampler(
        self, shuffle: bool = True, seed: int = 0, *, rank: int | None = None, world_size: int | None = None
    ) -> BucketSampler:
        """For ``DataLoader(dataset, batch_sampler=...)``, over the dataset that was sized.

        It yields every sample once an epoch, and reshuffles each epoch. Ranks share the batches, and get equal numbers
        of them. ``rank`` and ``world_size`` are the process group's unless they are given.
        """
        sizes = [one.batch_size for one in self.ranges]
        return BucketSampler(self.range_of_sample, sizes, seed if shuffle else None, rank, world_size)

    def __str__(self) -> str:
        return describe_buckets(self)

    def to_json(self) -> str:
        return schema.to_json(schema.BUCKETS, self)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Buckets":
        return schema.from_json(schema.BUCKETS, cls, text, "set of buckets")
