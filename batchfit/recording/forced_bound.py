"""Find how far a random cost can go, by forcing the generators to their lowest and their highest numbers.

A cost that follows uniform draws has its bound at one of those ends, and extrapolation overshoots that up to twofold.
Any other cost comes out no higher than the costliest fair draw, or far higher, and keeps its tail. In a run that rises,
fair draws outgrow the bound, and it is sought again.
"""

from batchfit.recording.learned import Draw
from batchfit.recording.loops import Loop
from batchfit.recording.novelty import COST

WIDEST = "the widest input"  # among a loop's draws
FORCED_TURNS = 3  # the costliest fair draw again, and the two ends, all with the same batch
_FAIR_TURNS = 100  # so a forced draw that is no bound seldom beats them all by chance
_LONGEST_TAIL = 4  # times the top, as extrapolated; a heavier one could ask for any amount once it is forced
_ROOM = 16  # times the top, which must fit
_NEAR = 1.3  # times the costliest fair draw; further out, as a normal draw gets, the extrapolation is the tighter
_REACHED = 0.98  # of the top; a fair draw can round to the bound, and meet more of what the turn before it left
_LONG_RUN = 1000  # draws


def costliest_fair_draw(loop: Loop) -> Draw | None:
    return loop.draws.get(WIDEST) or loop.draws.get(COST)


def has_outgrown_bound(loop: Loop) -> bool:
    costs = loop.costs.get(False)
    return bool(costs and costs.has_outgrown_bound)


def is_worth_seeking(loop: Loop, cap_bytes: int | None) -> bool:
    if not (loop.spread and cap_bytes) or loop.turns < _FAIR_TURNS:
        return False
    tail = loop.spread.tail
    is_light = tail.extreme(_LONG_RUN) <= _LONGEST_TAIL * tail.top
    return not tail.is_bounded and is_light and _ROOM * loop.costs[False].top < cap_bytes


def take_forced_turn(loop: Loop, draw: Draw) -> None:
    """``draw`` has what that turn cost. Once a bound is found, later trials run its draw in place of the widest."""
    loop.forced.append(draw)
    costs = loop.costs[False]
    if len(loop.forced) != FORCED_TURNS:
        return
    fair, *ends = loop.forced
    loop.forced = []
    other_end, end = sorted(ends, key=lambda one: one.cost)
    top = max(fair.cost, costs.top)
    is_costliest = end.cost > top or end.cost >= _REACHED * top > other_end.cost
    costs.bound = None
    if is_costliest and end.cost <= _NEAR * fair.cost and (spread := costs.spread()):
        costs.bound = spread.tail.top * max(1.0, end.cost / fair.cost)
        costs.top = costs.bound_cost = max(top, end.cost)
        loop.draws[WIDEST] = Draw(end.states, end.cost)
    loop.spread = costs.spread()
