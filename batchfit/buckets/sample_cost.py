"""The share of the memory that one sample takes, as a quadratic in its lengths."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from batchfit.core.mixture import Lengths

_NEAR = 0.3  # in the logarithm of a length


@dataclass(frozen=True, eq=False)
class SampleCost:
    factors: np.ndarray

    @classmethod
    def fit(cls, largest_sizes: Mapping[Lengths, float]) -> "SampleCost":
        """Least squares in the relative error. No factor is negative, so a longer sample never costs less."""
        rows = _terms(np.array(list(largest_sizes))) * np.array(list(largest_sizes.values()))[:, None]
        scales = rows.max(axis=0).clip(1e-30)
        is_used = np.ones(rows.shape[1], dtype=bool)
        while True:
            factors = np.zeros(len(is_used))
            factors[is_used] = np.linalg.lstsq((rows / scales)[:, is_used], np.ones(len(rows)), rcond=1e-3)[0]
            if factors.min() >= 0:
                return cls(factors / scales)
            is_used[factors.argmin()] = False

    def largest_sizes(self, lengths: np.ndarray) -> np.ndarray:
        return np.asarray(1 / (_terms(lengths) @ self.factors).clip(1e-12))


def telling_shapes(bounds: Sequence[Lengths]) -> list[Lengths]:
    """Enough to fit by, as far apart as they can be. The longest comes first, since it may not fit at all."""
    points = np.log1p(np.array(bounds))
    chosen = [max(range(len(bounds)), key=lambda number: sum(bounds[number]))]
    while len(chosen) <= _terms(points).shape[1]:
        distances = np.linalg.norm(points[:, None] - points[chosen], axis=2).min(axis=1)
        if distances.max() < _NEAR:
            break
        chosen.append(int(distances.argmax()))
    return [bounds[number] for number in chosen]


def _terms(lengths: np.ndarray) -> np.ndarray:
    columns = [np.ones(len(lengths)), *lengths.T.astype(np.float64)]
    return np.column_stack([first * second for first, second in itertools.combinations_with_replacement(columns, 2)])
