"""Seeded random bytes of any length, produced faster than a random generator can.

A generator is slower than fast storage. So each 2 MiB is one fresh random piece of 64 KiB, XORed with 32
random keys in turn. No byte range repeats, so compression and deduplication gain nothing.

Stored data sets and checkpoints are verified against these bytes, so they must never change for a seed.
NumPy keeps the streams of SeedSequence and of its bit generators stable.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

WORD = np.dtype("<u8")

_PIECE_WORDS = 8192
_KEYS = 32


class RandomBytes:
    """A stream of random 64-bit words, of which any range can be generated without those before it."""

    def __init__(self, seed: int | Sequence[int]) -> None:
        self._generator = np.random.PCG64DXSM(seed)
        self._drawn = 0
        self._group = -1
        self._keys = self._piece = np.empty(0, WORD)

    def fill(self, words: Array, first: int) -> None:
        """Fill `words` from the stream, starting at word number `first`."""
        while len(words):
            piece, inside = divmod(first, _PIECE_WORDS)
            group, key = divmod(piece, _KEYS)
            start = group * (_KEYS + _PIECE_WORDS)
            if group != self._group:
                self._group, self._keys, self._piece = group, self._draw(start, _KEYS), self._piece[:0]
            pieces = 0 if inside else min(_KEYS - key, len(words) // _PIECE_WORDS)
            if pieces:
                if not len(self._piece):
                    self._piece = self._draw(start + _KEYS, _PIECE_WORDS)
                count, keys = pieces * _PIECE_WORDS, self._keys[key : key + pieces, None]
                np.bitwise_xor(self._piece, keys, out=words[:count].reshape(pieces, -1))
            else:
                count = min(_PIECE_WORDS - inside, len(words))
                part = self._piece[inside : inside + count]
                if not len(part):
                    part = self._draw(start + _KEYS + inside, count)
                np.bitwise_xor(part, self._keys[key], out=words[:count])
            words, first = words[count:], first + count

    def _draw(self, first: int, count: int) -> Array:
        if first != self._drawn:
            self._generator.advance((first - self._drawn) % 2**128)
        self._drawn = first + count
        return self._generator.random_raw(count)
