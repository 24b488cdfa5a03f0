"""The host's random generators. A turn's draws can be made again, with a full batch, or be made extreme."""

import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from batchfit._compat.random_state import with_next_words
from batchfit.data.numpy_if_present import numpy
from batchfit.recording.learned import States

_FORCED_WORDS = 64  # more than a step draws to decide on its branches
# The words of a Mersenne Twister that come out as 0x100 and as its complement. Zero itself would be divided by.
LOWEST, HIGHEST = 0x00801102, 0x125D8AB1


@dataclass(frozen=True)
class _Generator:
    get: Callable[[], Any]  # plain data, which compares with ``==``
    set: Callable[[Any], object]
    forced: Callable[[Any, int], Any]


class Chance:
    def __init__(self) -> None:
        self._generators = {"random": _of_python(random), "torch": _of_torch(torch.default_generator)}
        if numpy:
            self._generators["numpy"] = _of_twister(numpy.random)

    def include(self, held: Mapping[str, Any]) -> None:
        """The program's own generators."""
        for name, value in held.items():
            if type(value) is random.Random:
                self._generators[f"own {name}"] = _of_python(value)
            elif type(value) is torch.Generator and value.device.type == "cpu":
                self._generators[f"own {name}"] = _of_torch(value)
            elif numpy and type(value) is numpy.random.RandomState:
                self._generators[f"own {name}"] = _of_twister(value)
            elif numpy and type(value) is numpy.random.Generator and type(value.bit_generator) is numpy.random.PCG64:
                self._generators[f"own {name}"] = _of_congruential(value.bit_generator)

    def states(self) -> States:
        return {name: generator.get() for name, generator in self._generators.items()}

    def restore(self, states: States) -> None:
        for name in states.keys() & self._generators.keys():
            self._generators[name].set(states[name])

    def forced(self, names: Iterable[str], word: int) -> States:
        """States from which those generators draw their lowest or their highest numbers."""
        generators = {name: self._generators[name] for name in names}
        return {name: generator.forced(generator.get(), word) for name, generator in generators.items()}


def _of_python(generator: Any) -> _Generator:
    def forced(state: Any, word: int) -> Any:
        return state[0], (*[word] * _FORCED_WORDS, *state[1][_FORCED_WORDS:-1], 0), None

    return _Generator(generator.getstate, generator.setstate, forced)


def _of_torch(generator: torch.Generator) -> _Generator:
    def get() -> bytes:
        state = bytearray(len(tensor := generator.get_state()))
        torch.frombuffer(state, dtype=torch.uint8).copy_(tensor)
        return bytes(state)

    return _Generator(
        get,
        lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        lambda state, word: with_next_words(state, [word] * _FORCED_WORDS),
    )


def _of_twister(generator: Any) -> _Generator:
    def get() -> Any:
        kind, words, *rest = generator.get_state()
        return kind, words.tobytes(), *rest

    def put(state: Any) -> None:
        generator.set_state((state[0], numpy.frombuffer(state[1], numpy.uint32), *state[2:]))

    def forced(state: Any, word: int) -> Any:
        words = numpy.frombuffer(state[1], numpy.uint32).copy()
        words[:_FORCED_WORDS] = word
        return state[0], words.tobytes(), 0, 0, 0.0

    return _Generator(get, put, forced)


def _of_congruential(bits: Any) -> _Generator:
    def forced(state: Any, word: int) -> Any:
        """Only for one draw, which is the two halves of the state, one XOR the other."""
        copy = numpy.random.PCG64()
        output = 1 << 40 if word == LOWEST else (1 << 64) - (1 << 40)
        copy.state = state | {"state": state["state"] | {"state": output}}
        return copy.advance(-1).state

    return _Generator(lambda: bits.state, lambda state: setattr(bits, "state", state), forced)
