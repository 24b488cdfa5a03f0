"""The answer of ``find_bucket_sizes``."""

from batchfit.core import schema
from batchfit.core.answers import BucketsFields
from batchfit.core.bucket_sampler import BucketSampler
from batchfit.report.buckets_text import describe_buckets


class Buckets(BucketsFields):
    """A per-device size for each range of lengths. ``print(buckets)`` gives the report."""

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
