"""The layout of the state of torch's generator for the CPU."""

import struct

_POSITION = struct.Struct("=iiQ")  # after the seed: the words that are left, whether it is seeded, and the next one
_POSITION_AT, _WORDS_AT = 8, 24
_WORDS = 624


def with_next_words(state: bytes, words: list[int]) -> bytes:
    changed = bytearray(state)
    _POSITION.pack_into(changed, _POSITION_AT, _WORDS, 1, 0)
    struct.pack_into(f"={len(words)}Q", changed, _WORDS_AT, *words)
    return bytes(changed)
