"""The heaviest of a custom batch sampler's batches. It decides how many samples meet, so only its own are real."""

import heapq
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader

from batchfit.data import loaders
from batchfit.data.scan import Scan

_MOST_INDEX_BATCHES = 1_000_000  # a sampler may be endless
_SAMPLER_DRAWS, _SAMPLER_SECONDS = 20_000, 1.0  # about a run's worth of batches, unless that holds up the trial


def heaviest_index_batches(loader: DataLoader, scan: Scan, size: int) -> list[list[object]]:
    """Under a budget of tokens all weigh about the same, and those of long samples still cost more in attention."""
    assert scan.heaviest is not None
    weights = scan.weights
    if not len(weights):
        return _fullest_index_batch(loader)
    champions = {saved.key for saved in scan.heaviest.distinct_champions()}
    by_index = scan.complete and len(weights) >= (scan.length or 0) > 0
    best: dict[object, tuple[float, list[Any]]] = {}
    longest: dict[float, list[int]] = {}  # by its longest sample, the fullest batch

    def consider(keys: list[Any]) -> None:
        scores: dict[object, float] = dict.fromkeys(champions.intersection(keys), float(len(keys)))
        if by_index and isinstance(keys[0], int):
            own = [weights[key] for key in keys]
            top = max(own)
            scores |= {"packed": sum(own), "padded": top * len(keys), "padded pairs": top * top * len(keys)}
            longest[top] = max(longest.get(top, keys), keys, key=len)
        best.update({name: (score, keys) for name, score in scores.items() if score > best.get(name, (-1.0,))[0]})

    for keys in _over_epochs(loader, size):
        consider(keys)
    if len(longest) > 1:
        first, second = (longest[top] for top in heapq.nlargest(2, longest))
        consider(_filled_like(first, second, weights, best["packed"][0]))
    return list({id(keys): keys for _, keys in best.values()}.values())


def _filled_like(keys: list[int], other: list[int], weights: Sequence[float], most_weight: float) -> list[int]:
    """Sorted data leaves its longest samples in what is left over, and another epoch or size leaves more over."""
    top, others_top = (max(weights[key] for key in batch) for batch in (keys, other))
    room = max(0, int(len(other) * others_top / top) - len(keys))
    totals = itertools.accumulate((weights[key] for key in other[:room]), initial=sum(weights[key] for key in keys))
    added = sum(total <= most_weight for total in totals) - 1
    return keys + other[:added] if added > 0 else keys


def _over_epochs(loader: DataLoader, size: int) -> Iterator[list[Any]]:
    """A sampler's batches: a whole epoch, and further ones if it draws them anew."""
    deadline = time.monotonic() + _SAMPLER_SECONDS
    drawn = 0
    first_digest = None
    while True:
        digest = 0
        for keys in _with_short_one_filled(loader, size):
            yield keys
            drawn += 1
            digest = hash((digest, repr(keys)))
            if first_digest is not None and time.monotonic() > deadline:
                return
        if not digest or digest == first_digest or drawn >= _SAMPLER_DRAWS:
            return
        first_digest = first_digest or digest


def _with_short_one_filled(loader: DataLoader, size: int) -> Iterator[list[Any]]:
    """A sampler's batches. If all but one are full, that one holds what was left over, and comes again filled up.

    Where several are short, the sampler makes them so by a rule of its own, such as a budget of tokens.
    """
    full = list[object]()
    short = list[object]()
    short_count = 0
    for keys in map(list, itertools.islice(loaders.index_batches(loader), _MOST_INDEX_BATCHES)):
        yield keys
        if len(keys) == size:
            full = keys
        else:
            short = keys
            short_count = short_count + 1
    if full and short_count == 1:
        yield short + full[len(short) :]


def _fullest_index_batch(loader: DataLoader) -> list[list[object]]:
    """Of samples that are all alike, under a sampler whose batches vary in size, as Poisson sampling's do."""
    deadline = time.monotonic() + _SAMPLER_SECONDS
    fullest = list[object]()
    counts = list[int]()
    while True:
        drawn = len(counts)
        for keys in itertools.islice(loaders.index_batches(loader), _SAMPLER_DRAWS):
            counts.append(len(keys := list(keys)))
            fullest = max(fullest, keys, key=len)
            if time.monotonic() > deadline:
                break
        varies = len(set(counts[:-1])) > 1  # a short last batch is no variation
        if not varies or not drawn < len(counts) < _SAMPLER_DRAWS or time.monotonic() > deadline:
            return [fullest] if varies else []
