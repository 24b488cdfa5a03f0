"""Put batchfit between a program and all that its loops go through."""

from collections.abc import Callable

from batchfit.programs.inside.line_tracer import LineTracer
from batchfit.programs.inside.loaders import Loaders
from batchfit.programs.inside.ranges import Ranges
from batchfit.programs.inside.steering import Steering
from batchfit.programs.records import Order


def stand_in_for_loops(order: Order, steering: Steering, tracer: LineTracer, say_busy: Callable[[], None]) -> Loaders:
    tracer.range_makers = Ranges(steering, tracer).makers
    loaders = Loaders(order, steering, tracer, say_busy)
    loaders.install()
    return loaders
