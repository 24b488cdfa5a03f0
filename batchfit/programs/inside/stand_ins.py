"""Put batchfit between a program and all that its loops go through."""

from collections.abc import Callable
from types import FrameType

from batchfit.programs.inside.batch_streams import BatchStreams
from batchfit.programs.inside.for_loops import ForLoops
from batchfit.programs.inside.line_tracer import LineTracer
from batchfit.programs.inside.listed_data import ListedData
from batchfit.programs.inside.loaders import Loaders
from batchfit.programs.inside.next_calls import NextCalls
from batchfit.programs.inside.steering import Steering
from batchfit.programs.inside.while_loops import WhileLoops
from batchfit.programs.records import Order
from batchfit.programs.source_lines import Source


def stand_in_for_loops(order: Order, steering: Steering, tracer: LineTracer, say_busy: Callable[[], None]) -> Loaders:
    loaders = Loaders(order, steering, tracer, say_busy)
    loaders.install()
    listed = steering.own_data = ListedData(loaders)
    streams = BatchStreams(loaders)
    for_loops = ForLoops(steering, streams)
    next_calls = NextCalls(steering, streams, listed, for_loops.put_back)
    while_loops = WhileLoops(steering)

    def on_line(frame: FrameType, source: Source, line: int) -> None:
        if steering.recorder.is_paused:
            return
        steering.foresight.see_line(frame, source, line)
        if line in source.while_loops or frame in while_loops.frames:
            while_loops.see_line(frame, source, line)
        if line in source.iterated:
            for_loops.see_line(frame, source, line)
        if line in source.next_calls:
            next_calls.see_line(frame, source, line)

    def on_return(frame: FrameType) -> None:
        steering.foresight.counters.forget(frame)
        if frame in while_loops.frames:
            while_loops.leave(frame)

    tracer.watch_loops(on_line, on_return, while_loops.frames, for_loops.put_back)
    return loaders
