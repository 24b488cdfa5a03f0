"""Memory that a loop keeps from each turn: its shape from a long scouting run, and what it comes to in the real one."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from batchfit.recording.learned import Pile

_LONG_PASS = 32  # turns; enough to tell a pile that stops growing from one that does not
_RISES_OF_A_PILE = 6  # in a row
_MOST_UNEVEN = 0.05  # of the turns of a flat stretch
_LEAST_FLAT = 16  # turns, for a pile to count as one that begins after them
_LEAST_RISES = 2  # as many as a pass that is cut short has
_MOST_JOIN_FACTOR = 8  # sorting a pile of scores takes about six times the pile


@dataclass
class PassLevels:
    """The bytes alive between the turns of one pass."""

    number: int
    length: int | None  # the turns that it has in the real run
    before: int  # as it began
    small_rises: list[int] = field(default_factory=list)  # from each small batch to the next
    full_rises: list[int] = field(default_factory=list)
    settled: int | None = None  # after its first turns, which make what is made once
    streak: int = 0  # the latest turns in a row that kept something
    flat_until: int = 0  # the index of the latest turn that kept nothing
    first_turn: int = 0  # the rises are counted from there, if a pile began in the middle of the pass
    turns: int = 0
    is_whole: bool = False  # every batch was the real one
    join_bytes: int = 0  # the most that was taken at once, between steps, after its last batch
    join_peak_bytes: int = 0
    held_in: set[str] = field(default_factory=set)  # the loops that began while what it had kept was alive
    fell_to: int | None = None  # as another loop began, if that was too low to hold what it had kept

    def see_beginning(self, loop: str, level: int) -> None:
        if self.fell_to is not None or not self.held_bytes:
            return
        if level < self.before + self.held_bytes / 2:
            self.fell_to = level
        else:
            self.held_in.add(loop)

    def add_rise(self, index: int, rise: int, is_small: bool, noise_bytes: int) -> None:
        (self.small_rises if is_small else self.full_rises).append(rise)
        self.streak = self.streak + 1 if rise > noise_bytes else 0
        if not self.streak:
            self.flat_until = index

    def forget_flat_start(self, noise_bytes: int) -> bool:
        """True if a pile has just begun in the middle of the pass. The turns before it would dilute its rate."""
        if self.first_turn or self.flat_until < _LEAST_FLAT or self.streak != _RISES_OF_A_PILE:
            return False
        both = self.small_rises, self.full_rises
        earlier = [rise for rises in both for rise in rises[: -self.streak]]
        if sum(abs(rise) > noise_bytes for rise in earlier) > _MOST_UNEVEN * len(earlier):
            return False  # batches that vary, or a pile that grows now and then
        for rises in both:
            rises[:] = [rise for rise in rises[-self.streak :] if rise > noise_bytes]
        self.first_turn = self.flat_until
        return True

    @property
    def rises(self) -> list[int]:
        return max(self.small_rises, self.full_rises, key=len)

    @property
    def held_bytes(self) -> int:
        return max(0, sum(self.small_rises) + sum(self.full_rises))


def find_pile(passes: Sequence[PassLevels], noise_bytes: int) -> Pile | None:
    """From a scout, whose batches are all small. Less growth in a turn than ``noise_bytes`` is none."""
    for index, levels in enumerate(passes):
        rises = levels.rises
        # A few rises in a row can be chance, unless the next pass has them too.
        witnesses = passes[index : index + (1 if len(rises) >= _LONG_PASS else 2)]
        if not all(_grows(one.rises, noise_bytes) for one in witnesses):
            continue
        heights = list(itertools.accumulate(rises))
        top = max(heights)
        span = None
        if len(rises) >= _LONG_PASS and max(heights[: 2 * len(heights) // 3]) > 0.9 * top:
            span = next(turn for turn, height in enumerate(heights) if height >= 0.98 * top) + 3
        return with_lifetime(Pile(levels.number, span, True, span is None), passes)
    return None


def may_begin(passes: Sequence[PassLevels], noise_bytes: int) -> bool:
    """Whether the latest turns have each kept memory, and are too few to show a shape that no pass has shown yet."""
    if not _LEAST_RISES <= passes[-1].streak <= 2 * _LONG_PASS:  # its small and full turns are counted apart
        return False
    return not any(len(one.rises) >= _LONG_PASS and _grows(one.rises, noise_bytes) for one in passes[:-1])


def has_late_streak(levels: PassLevels) -> bool:
    return levels.flat_until >= _LEAST_FLAT and _LEAST_RISES <= levels.streak < _RISES_OF_A_PILE


def pile_so_far(levels: PassLevels) -> Pile | None:
    """In a pass that is under way, taken to last as long as any can."""
    latest = (rises[-_RISES_OF_A_PILE:] for rises in (levels.small_rises, levels.full_rises))
    is_rising = any(len(rises) == _RISES_OF_A_PILE and min(rises) > 0 for rises in latest)
    return Pile(levels.number, None, True, True) if is_rising else None


def with_lifetime(pile: Pile, passes: Sequence[PassLevels]) -> Pile:
    """Less lasting, if these passes show that. One that begins above the one before it has kept that one's pile."""
    if any(_was_let_go(one, passes) for one in passes[max(1, pile.first_pass) :] or passes):
        return replace(pile, outlives_pass=False, grows_over_run=False)
    pairs = [(a, b) for a, b in itertools.pairwise(passes[pile.first_pass :]) if a.held_bytes]
    kept = [b.before - (a.before if a.number else a.settled or a.before) >= a.held_bytes / 2 for a, b in pairs]
    grows = pile.grows_over_run and all(kept[:1]) and 2 * sum(kept[1:]) >= len(kept[1:])
    grows = grows and not _is_replaced(passes[pile.first_pass :])
    return replace(pile, outlives_pass=pile.outlives_pass and all(kept[:1]), grows_over_run=grows)


def rate_of(levels: PassLevels) -> float:
    """The bytes that one full batch adds."""
    return max(0.0, sum(levels.full_rises or levels.small_rises) / (len(levels.full_rises or levels.small_rises) or 1))


def missing_bytes(pile: Pile, passes: Sequence[PassLevels], real_turns: int | None) -> int:
    """How much larger the pile gets in the real run, of ``real_turns`` in all, than it did in these passes."""
    measured = max((one for one in passes if one.number >= pile.first_pass), key=_full_turns, default=None)
    if measured is None:
        return 0
    rate = rate_of(measured)
    if pile.grows_over_run and real_turns:
        if (
            all(one.is_whole and not one.small_rises for one in passes)
            and sum(one.turns for one in passes) >= real_turns
        ):
            return 0
        return max(0, int(rate * (real_turns - measured.first_turn)) - sum(one.held_bytes for one in passes))
    turns = min(filter(None, (pile.span, measured.length and measured.length - measured.first_turn)), default=0)
    return 0 if measured.is_whole else max(0, int(rate * turns) - max(one.held_bytes for one in passes))


def join_factor(pile: Pile, passes: Sequence[PassLevels]) -> float:
    """How many times the pile it takes to join it."""
    if pile.grows_over_run:
        held = sum(one.held_bytes for one in passes)
        taken = passes[-1].join_bytes
    else:
        most, least = (choose(passes, key=lambda one: one.held_bytes) for choose in (max, min))
        held = most.held_bytes
        taken = most.join_bytes
        if 0 < least.held_bytes < held / 2:  # what both took has nothing to do with the pile
            held = held - least.held_bytes
            taken = taken - least.join_bytes
    return min(_MOST_JOIN_FACTOR, max(0, taken) / held) if held else 0.0


def _is_replaced(passes: Sequence[PassLevels]) -> bool:
    """As a dict by the batch's index is: the turns that began the pile keep nothing more in later passes."""
    starts = [one.rises[:_LEAST_RISES] for one in passes if one.rises]
    if len(starts) < 3 or passes[0].first_turn:
        return False
    return min(starts[0]) > 0 and all(sum(rises) <= 0 for rises in starts[1:])


def _was_let_go(levels: PassLevels, passes: Sequence[PassLevels]) -> bool:
    """A pass that was cut short can keep less than the gradients take, so the earlier ones' pile must go too."""
    if levels.fell_to is None:
        return False
    piling = [one for one in passes if one.number <= levels.number and one.held_bytes]
    if not piling:
        return True
    base = piling[0].settled or piling[0].before
    return levels.fell_to < base + sum(one.held_bytes for one in piling) / 2


def _grows(rises: Sequence[int], noise_bytes: int) -> bool:
    if len(rises) < _LONG_PASS:
        usual = statistics.median(rises) if len(rises) >= 3 else 0
        return usual > noise_bytes and sum(rise < usual / 2 for rise in rises) <= len(rises) // 4
    # Without the largest few, which are things made once.
    steady = sorted(rises)[:-3]
    gains = sum(rise for rise in steady if rise > 0)
    is_cleared_at_times = gains > 0 and sum(rise > 0 for rise in rises) > 4 * sum(rise < 0 for rise in rises)
    return (gains if is_cleared_at_times else sum(steady)) > noise_bytes * len(rises)


def _full_turns(levels: PassLevels) -> int:
    return len(levels.full_rises)
