"""The order of an epoch's samples. Any part of it is computed without listing the rest."""

import bisect
import functools
import hashlib
import itertools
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
    counts: Sequence[int] = ()
    """The samples in each file, if the files differ."""

    @property
    def is_scattered(self) -> bool:
        return self.sample_seed is not None and self.access in ("random", "none")

    def runs(self, start: int, count: int) -> Iterator[Run]:
        """Yield `count` samples from position `start`. Only random-access formats shuffle across files."""
        per_file, stop = self.per_file, start + count
        if self.is_scattered:
            return self._scattered(start, stop)
        if per_file == 1 and not self.counts:
            return zip(permuted(self.files, self._seed_of_files, start, stop), itertools.repeat((0,)))
        return self._by_file(start, stop) if count else iter(())

    @property
    def _seed_of_files(self) -> int | None:
        return self.sample_seed if self.file_seed is None else self.file_seed

    def _scattered(self, start: int, stop: int) -> Iterator[Run]:
        if not self.counts:
            per_file = self.per_file
            for sample in permuted(self.files * per_file, self.sample_seed, start, stop):
                yield sample // per_file, (sample % per_file,)
            return
        starts = self._starts_as_listed
        for sample in permuted(starts[-1], self.sample_seed, start, stop):
            file = bisect.bisect_right(starts, sample) - 1
            yield file, (sample - starts[file],)

    def _by_file(self, start: int, stop: int) -> Iterator[Run]:
        for file, position, held in self._files_between(start, stop):
            first, end = max(0, start - position), min(held, stop - position)
            if self.sample_seed is not None and self.access == "whole":
                yield file, list(permuted(held, derive_seed(self.sample_seed, file), first, end))
            else:
                yield file, range(first, end)

    def _files_between(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Yield the files that hold these positions, each with its first position and its samples."""
        if not self.counts:
            per_file, first = self.per_file, start // self.per_file
            files = permuted(self.files, self._seed_of_files, first, ceil_div(stop, per_file))
            yield from ((file, place * per_file, per_file) for place, file in enumerate(files, first))
            return
        order, starts = self._shuffled_files
        for place in range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop)):
            yield order[place], starts[place], self.counts[order[place]]

    @functools.cached_property
    def _starts_as_listed(self) -> list[int]:
        return list(itertools.accumulate(self.counts, initial=0))

    @functools.cached_property
    def _shuffled_files(self) -> tuple[list[int], list[int]]:
        order = list(permuted(self.files, self._seed_of_files, 0, self.files))
        return order, list(itertools.accumulate(map(self.counts.__getitem__, order), initial=0))
