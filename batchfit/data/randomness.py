"""Data that is drawn at random: augmented samples, and samplers with replacement."""

import heapq
import itertools
import math
import numbers
from array import array
from collections import Counter, defaultdict
from typing import Any

from torch.utils import data as torch_data

from batchfit.core.extremes import Tail
from batchfit.data import loaders
from batchfit.data.reader import BLOCK, Reader, Reading
from batchfit.data.totals import Replacement

_REREAD_SECONDS = 1.0
_DRAWS, _DRAWS_SECONDS = 20_000, 10.0  # of all the samples, in whole passes
_HEAVY_SAMPLES = 32
_HEAVY_DRAWS, _HEAVY_SECONDS = 10_000, 10.0
_LEAST_HEAVY_DRAWS = 1000  # fewer leave the tail so uncertain that it costs more than the wait
_MOST_SAMPLER_DRAWS = 1_000_000
_WITHOUT_REPLACEMENT = (torch_data.SequentialSampler, torch_data.DistributedSampler)


def differs_when_reread(reader: Reader, first: Reading) -> bool:
    """``first`` is whole and in order. The heaviest come first, as they may be what a rare augmentation made."""
    until = reader.clock.after(_REREAD_SECONDS)
    heaviest = [saved.position for saved in reader.heaviest.distinct_champions()]
    positions = [*heaviest, *itertools.islice(itertools.cycle(range(len(first))), BLOCK)]
    for _ in range(math.ceil(BLOCK / len(first)) if reader.is_stream else 1):
        again = reader.read(lambda read: reader.clock.seconds > until or len(read) >= len(positions), positions)
        pairs = zip(again.positions, again.weights, strict=False)
        if any(position >= len(first) or first.weights[position] != weight for position, weight in pairs):
            return True
        if reader.clock.seconds > until:
            break
    return False


def draw_again(reader: Reader, reading: Reading, run_samples: float) -> float:
    """Adds further passes to the reading, and returns the weight of the real run's heaviest draw."""
    clock = reader.clock
    first_top = max(reading.weights)
    count = len(reading)
    # A stream may only be shuffled, which it takes a second whole pass to show.
    until = clock.after(max(_DRAWS_SECONDS, 2 * clock.seconds if reader.is_stream else 0))
    tops = []
    while clock.seconds < until and (len(reading) < _DRAWS or (reader.is_stream and len(reading) == count)):
        more = reader.read(lambda _: clock.seconds > until)
        if not more:
            break
        reading.extend(more)
        tops += [max(more.weights)] if more.is_whole else []
    if reader.is_stream:
        return first_top if set(tops) == {first_top} else Tail.of(reading.weights).extreme(run_samples)
    # The spread among samples has been seen in full. Only that among a heavy sample's draws is extrapolated.
    by_weight = heapq.nlargest(_HEAVY_SAMPLES, range(len(reading)), key=reading.weights.__getitem__)
    heavy = itertools.cycle(reading.positions[index] for index in by_weight)
    until = clock.after(_HEAVY_SECONDS)
    draws = reader.read(
        lambda read: clock.seconds > until and len(read) >= _LEAST_HEAVY_DRAWS,
        list(itertools.islice(heavy, _HEAVY_DRAWS)),
    )
    return Tail.of(draws.weights if len(draws) >= _LEAST_HEAVY_DRAWS else reading.weights).extreme(run_samples)


def replacement_of(reader: Reader, reading: Reading, run_samples: float) -> Replacement | None:
    """None unless the loader's sampler draws with replacement."""
    sampler: Any = loaders.sampler_of(reader.loader)
    if reader.is_stream or sampler is None or type(sampler) in _WITHOUT_REPLACEMENT:
        return None
    if type(sampler) is torch_data.RandomSampler:
        is_real = sampler.replacement and not loaders.stands_for_shuffling(sampler)
        return Replacement(Counter(reading.weights), run_samples) if is_real else None
    if type(sampler) is torch_data.WeightedRandomSampler:
        chances = sampler.weights.tolist() if sampler.replacement else []
        odds: dict[float, float] = defaultdict(float)
        for position, weight in zip(reading.positions, reading.weights, strict=False):
            if position < len(chances) and chances[position] > 0:
                odds[weight] += chances[position]
        return Replacement(dict(odds), run_samples) if odds else None
    # Any other sampler shows what it does in an epoch's draws.
    keys = list(itertools.islice(sampler, min(loaders.length_of(sampler) or len(reader.keys), _MOST_SAMPLER_DRAWS)))
    if not all(isinstance(key, numbers.Integral) for key in keys[:BLOCK]) or len(set(keys)) == len(keys):
        return None
    weights = dict(zip(map(reader.keys.__getitem__, reading.positions), reading.weights, strict=False))
    drawn = array("f", (weights[key] for key in keys if key in weights))
    return Replacement(Counter(drawn), run_samples, drawn) if drawn else None
