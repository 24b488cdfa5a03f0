"""How large a random value gets in many more draws than were seen.

The largest draws are fitted twice, in log space: as the tail of a log-normal distribution, and as a generalised Pareto
tail of the heaviest shape that they allow. The lower extreme counts, so only draws that show a lighter tail get one.
"""

import bisect
import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

RISK = 0.01  # that the extreme is exceeded at all, in the whole run

_RECURRENCES = 5  # of the top, to be a bound; any fewer may be outliers
_SAME = 0.99  # of the top, to count as the top again
_LEAST_DISTINCT = 5
_LEAST_PEAKS, _MOST_PEAKS = 20, 400
_SHAPES = [-step / 20 for step in range(21)]  # from an exponential tail to a uniform one
_PLAUSIBLE = 6.0  # how far a shape's log-likelihood may lie below the best
_normal_score = NormalDist().inv_cdf


@dataclass(frozen=True)
class Tail:
    top: float
    count: int
    is_bounded: bool
    peaks: tuple[float, ...] = ()  # the logarithms of the largest draws, largest first

    @classmethod
    def of(cls, values: Sequence[float]) -> "Tail":
        """From independent positive draws."""
        count = len(values)
        wanted = min(_MOST_PEAKS, max(_LEAST_PEAKS, count // 4))
        peaks = [value for value in heapq.nlargest(wanted, values) if value > 0]
        top = peaks[0] if peaks else 0.0
        recurs = sum(value >= _SAME * top for value in peaks) >= _RECURRENCES
        if recurs or len(peaks) < _LEAST_DISTINCT or len(set(values)) < _LEAST_DISTINCT:
            return cls(top, count, True)
        return cls(top, count, False, tuple(map(math.log, peaks)))

    def extreme(self, draws: float) -> float:
        """The value that so many draws exceed with a chance of at most 1%. It is never below the top."""
        if self.is_bounded or draws <= 0:
            return self.top
        chance = RISK / max(1.0, draws)
        # The very largest are left out of the fits, so that a few outliers do not set the slope.
        first = 1 + bisect.bisect([25, 50, 100, 200], self.count)
        return max(self.top, math.exp(min(self._log_normal(first, chance), self._pareto(first, chance))))

    def _log_normal(self, first: int, chance: float) -> float:
        ranks = range(first, len(self.peaks) + 1)
        scores = [-_normal_score(rank / (self.count + 1)) for rank in ranks]
        peaks = self.peaks[first - 1 :]
        slope = (sum(peaks) - len(peaks) * peaks[-1]) / (sum(scores) - len(scores) * scores[-1])
        return peaks[-1] + slope * _allowance(len(peaks)) * (-_normal_score(chance) - scores[-1])

    def _pareto(self, first: int, chance: float) -> float:
        # A gap between neighbours, times its rank, is exponential with a mean of scale * rank ** -shape.
        gaps = {rank: rank * (self.peaks[rank - 1] - self.peaks[rank]) for rank in range(first, len(self.peaks))}
        if not any(gaps.values()):
            return self.peaks[0]
        log_ranks = sum(map(math.log, gaps))
        scales = {shape: sum(gap * rank**shape for rank, gap in gaps.items()) / len(gaps) for shape in _SHAPES}
        likelihoods = {shape: shape * log_ranks - len(gaps) * math.log(scale) for shape, scale in scales.items()}
        best = max(likelihoods.values())
        shape = max(shape for shape, likelihood in likelihoods.items() if likelihood >= best - _PLAUSIBLE)
        rank = chance * self.count  # where the extreme would stand among the draws
        reach = (rank**-shape - first**-shape) / shape if shape else math.log(first / rank)
        return self.peaks[first - 1] + scales[shape] * _allowance(len(gaps)) * reach


def _allowance(peaks: int) -> float:
    """For the error of a slope that was fitted to so few."""
    return 1 + 1.5 / math.sqrt(peaks)
