"""Python's own iterators around a generator, as in ``cycle(batches())``. A jump would not move them on."""

import gc
import inspect
import itertools
from types import GeneratorType
from typing import Any

from batchfit.core.users_code import is_users_file
from batchfit.programs.source_lines import never_returns

_WRAPPERS = (map, filter, zip, enumerate, itertools.cycle, itertools.chain, itertools.islice)
_TUPLE_ITERATOR = type(iter(()))
_MOST_PARTS = 16  # of a tuple; a longer one holds batches, not what is zipped or chained


def generator_in(value: object) -> "GeneratorType[Any, Any, Any] | None":
    """The program's own, if ``value`` is such an iterator."""
    if type(value) not in (*_WRAPPERS, _TUPLE_ITERATOR):
        return None
    held = gc.get_referents(value)
    for part in itertools.chain.from_iterable(one[:_MOST_PARTS] if type(one) is tuple else [one] for one in held):
        if inspect.isgenerator(part) and is_users_file(part.gi_code.co_filename):
            return part
        if found := generator_in(part):
            return found
    return None


def is_endless(source: object) -> bool:
    generator = source if inspect.isgenerator(source) else generator_in(source)
    return type(source) is itertools.cycle or bool(generator and never_returns(generator.gi_code))
