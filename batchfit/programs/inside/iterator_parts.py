"""What Python's own iterators take from, as the generator in ``cycle(batches())``. A jump would not move them on."""

import csv
import gc
import inspect
import io
import itertools
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from batchfit.core.users_code import is_users_file
from batchfit.programs.source_lines import never_returns

_MODULES = ("builtins", "itertools", type(csv.reader(())).__module__)
_MOST_PARTS = 16  # of a tuple; a longer one holds batches, not what is zipped or chained


def is_builtin_iterator(value: object) -> bool:
    kind = type(value)
    return (
        kind.__module__ in _MODULES and issubclass(kind, Iterator) and not issubclass(kind, (GeneratorType, io.IOBase))
    )


def parts_of(value: object) -> Iterator[object]:
    """Through all that are wrapped in each other. Nothing, unless ``value`` is such an iterator."""
    held = gc.get_referents(value) if is_builtin_iterator(value) else ()
    for part in itertools.chain.from_iterable(one[:_MOST_PARTS] if type(one) is tuple else [one] for one in held):
        yield part
        yield from parts_of(part)


def generator_in(value: object) -> "GeneratorType[Any, Any, Any] | None":
    """The program's own."""
    generators = (part for part in parts_of(value) if inspect.isgenerator(part))
    return next((one for one in generators if is_users_file(one.gi_code.co_filename)), None)


def is_endless(source: object) -> bool:
    generator = source if inspect.isgenerator(source) else generator_in(source)
    return type(source) is itertools.cycle or bool(generator and never_returns(generator.gi_code))
