"""The order of an epoch's samples, by arithmetic: any stretch of it is found without listing the rest."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trainmark.data.random_bytes import Array

Run = tuple[int, Sequence[int]]
"""A file, and the samples that are read from it in a row."""

_LISTED_UP_TO = 1 << 16
_BLOCK = 4096
_ROUNDS = 6


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:16])


def permuted(size: int, seed: int | None, start: int, stop: int) -> Iterator[int]:
    """Places `start` to `stop` of a permutation of range(size); without a seed, of the plain order."""
    if seed is None:
        yield from range(start, stop)
    elif size <= _LISTED_UP_TO:
        yield from np.random.default_rng(seed).permutation(size)[start:stop].tolist()
    else:
        keys = np.random.default_rng(seed).bit_generator.random_raw(_ROUNDS)
        half_bits = ((size - 1).bit_length() + 1) // 2
        for first in range(start, stop, _BLOCK):
            values = _feistel(np.arange(first, min(first + _BLOCK, stop), dtype=np.uint64), keys, half_bits)
            while (outside := values >= size).any():  # walking on until inside keeps it one to one
                values[outside] = _feistel(values[outside], keys, half_bits)
            yield from values.tolist()


def _feistel(values: Array, keys: Array, half_bits: int) -> Array:
    """A one-to-one scramble of numbers of twice `half_bits` bits."""
    half, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    left, right = values >> half, values & mask
    for key in keys:
        mixed = (right ^ key) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0x94D049BB133111EB)
        left, right = right, left ^ (mixed >> np.uint64(32) & mask)
    scrambled: Array = left << half | right
    return scrambled


@dataclass(frozen=True)
class Order:
    """One epoch's order, which is the same on every rank."""

    files: int
    per_file: int
    access: str
    file_seed: int | None
    sample_seed: int | None

    def runs(self, start: int, count: int) -> Iterator[Run]:
        """Shuffled samples leave their file's company only where the format can fetch one on its own."""
        per_file, stop = self.per_file, start + count
        if self.sample_seed is not None and self.access in ("random", "none"):
            for sample in permuted(self.files * per_file, self.sample_seed, start, stop):
                yield sample // per_file, (sample % per_file,)
            return
        seed = self.sample_seed if self.file_seed is None else self.file_seed
        files = permuted(self.files, seed, start // per_file, -(-stop // per_file))
        if per_file == 1:
            for file in files:
                yield file, (0,)
            return
        for place, file in enumerate(files if count else (), start // per_file):
            first, end = max(0, start - place * per_file), min(per_file, stop - place * per_file)
            if self.sample_seed is not None and self.access == "whole":
                yield file, list(permuted(per_file, derive_seed(self.sample_seed, file), first, end))
            else:
                yield file, range(first, end)
