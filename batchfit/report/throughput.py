"""What a search says about speed."""

from collections.abc import Iterator, Mapping, Sequence

from batchfit.core.records import Timing
from batchfit.search.fastest import CLOSE_TO_BEST, best_of

TOO_FEW_STEPS = "the run ended before its second step"
HEADER = ("size", "samples/s", "noise", "of the best", "in the loader", "")
_LOADER_BOUND = (
    "The loader sets the pace, not the device: at size {size}, {share:.0%} of the time goes on waiting for batches. "
    "More num_workers, or less work for each sample, would gain more than any batch size."
)
_NOISY = (
    "The timings are uncertain by {noise:.0%}, so another size may be faster than {size}. Other work on this machine, "
    "or batches that differ much, can cause that."
)


def rows(curve: Sequence[Timing], size: int) -> list[tuple[str, ...]]:
    best = best_of(curve).samples_per_second
    return [
        (
            str(timing.batch_size),
            _speed(timing),
            "unknown" if timing.noise is None else f"{timing.noise:.1%}",
            f"{timing.samples_per_second / best:.0%}",
            f"{timing.loader_share:.0%}",
            "chosen" if timing.batch_size == size else "",
        )
        for timing in curve
    ]


def describe_run(timing: Timing) -> str:
    return f"timing at {timing.batch_size}: {_speed(timing)} samples/s"


def about_curve(curve: Sequence[Timing], size: int) -> Iterator[str]:
    own = min(curve, key=lambda timing: abs(timing.batch_size - size))
    if own.is_loader_bound:
        yield _LOADER_BOUND.format(size=own.batch_size, share=own.loader_share)
    noise = max(own.noise or 0, best_of(curve).noise or 0)
    if len(curve) > 1 and noise > 1 - CLOSE_TO_BEST:
        yield _NOISY.format(noise=noise, size=size)


def not_timed(reasons: Mapping[int, str]) -> Iterator[str]:
    for reason in dict.fromkeys(reasons.values()):
        sizes = ", ".join(str(size) for size in sorted(reasons) if reasons[size] == reason)
        yield f"Size {sizes} could not be timed ({reason}), and was left out of the choice."


def nothing_timed(largest: int, reasons: Mapping[int, str]) -> str:
    return f"No size could be timed: at size {largest}, {reasons[largest]}. That size is validated, and is the largest."


def _speed(timing: Timing) -> str:
    speed = timing.samples_per_second
    return f"{speed:,.0f}" if speed >= 100 else f"{speed:.3g}"
