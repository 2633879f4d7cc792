"""The order of an epoch's samples. Any part of it is computed without listing the rest."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trainmark.core.units import ceil_div
from trainmark.data.random_bytes import Array

Run = tuple[int, Sequence[int]]
"""A file's index, and the indexes of the samples that are read from it consecutively."""

_MAX_MATERIALIZED = 1 << 16
_BLOCK = 4096
_ROUNDS = 6


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:16])


def permuted(size: int, seed: int | None, start: int, stop: int) -> Iterator[int]:
    """Yield positions `start` to `stop` of a permutation of range(size). Without a seed, do not shuffle."""
    if seed is None:
        yield from range(start, stop)
    elif size <= _MAX_MATERIALIZED:
        yield from np.random.default_rng(seed).permutation(size)[start:stop].tolist()
    else:
        keys = np.random.default_rng(seed).bit_generator.random_raw(_ROUNDS)
        half_bits = ((size - 1).bit_length() + 1) // 2
        for first in range(start, stop, _BLOCK):
            values = _feistel(np.arange(first, min(first + _BLOCK, stop), dtype=np.uint64), keys, half_bits)
            while (outside := values >= size).any():  # cycle walking keeps the mapping one to one
                values[outside] = _feistel(values[outside], keys, half_bits)
            yield from values.tolist()


def _feistel(values: Array, keys: Array, half_bits: int) -> Array:
    """Permute integers of 2 * `half_bits` bits with a Feistel network."""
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
        """Yield `count` samples from position `start`. Only random-access formats shuffle across files."""
        per_file, stop = self.per_file, start + count
        if self.sample_seed is not None and self.access in ("random", "none"):
            for sample in permuted(self.files * per_file, self.sample_seed, start, stop):
                yield sample // per_file, (sample % per_file,)
            return
        seed = self.sample_seed if self.file_seed is None else self.file_seed
        files = permuted(self.files, seed, start // per_file, ceil_div(stop, per_file))
        if per_file == 1:
            for file in files:
                yield file, (0,)
            return
        for position, file in enumerate(files if count else (), start // per_file):
            first, end = max(0, start - position * per_file), min(per_file, stop - position * per_file)
            if self.sample_seed is not None and self.access == "whole":
                yield file, list(permuted(per_file, derive_seed(self.sample_seed, file), first, end))
            else:
                yield file, range(first, end)
