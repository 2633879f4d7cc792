"""A rehearsal's checkpoints: the trainer's state, filled up to the size of the workload's model."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from trainmark.cluster import folders
from trainmark.cluster.worker.rank import Rank
from trainmark.core.errors import DataError
from trainmark.data import pagecache
from trainmark.data.checkpoints.backend import SLOWEST_SYNC_BYTES_PER_S
from trainmark.data.random_bytes import WORD, RandomBytes
from trainmark.data.stores.local import sync_path
from trainmark.training import state
from trainmark.training.benchmark_trainer import BenchmarkTrainer

SLOTS = 2
"""One is written while the other stays whole."""

_CHUNK_BYTES = 8 << 20


class Stock:
    def __init__(
        self, rank: Rank, trainer: BenchmarkTrainer, places: Sequence[Path], least_bytes: int
    ) -> None:
        self._rank, self._trainer, self._least_bytes = rank, trainer, least_bytes
        self._folder, self._number = folders.shelf(rank, places)
        self._buffer = np.zeros(_CHUNK_BYTES // WORD.itemsize * bool(least_bytes), WORD)

    def save(self, count: int, steps_done: int) -> int:
        """Write the run's checkpoint number `count` through to the storage. Returns this rank's bytes."""
        folder = self._slot(count)
        try:
            folder.mkdir(exist_ok=True)
            files = list(filter(None, [state.save(self._trainer, folder, self._number, steps_done)]))
            if (left_bytes := self._least_bytes - sum(each.stat().st_size for each in files)) > 0:
                files.append(self._filler(count))
                with files[-1].open("wb") as file:
                    file.writelines(self._noise(left_bytes, steps_done))
            size_bytes = sum(each.stat().st_size for each in files)
            with self._rank.extend_timeout(size_bytes / SLOWEST_SYNC_BYTES_PER_S):
                for path in (*files, *[folder] * bool(files)):
                    sync_path(path)
        except (OSError, RuntimeError) as error:  # torch.save raises the second
            raise DataError(f"cannot write a checkpoint to {folder}: {error}") from None
        return size_bytes

    def load(self, count: int) -> int:
        """From the storage, as a new host would. Returns the steps that were done by then."""
        folder, filler = self._slot(count), self._filler(count)
        for path in (
            (state.file_of(self._trainer, folder, self._number), filler) if pagecache.CAN_EVICT else ()
        ):
            pagecache.evict(path, sync=False)
        if filler.exists():
            with filler.open("rb", buffering=0) as file:
                while file.readinto(self._buffer.data):
                    self._rank.tick()
        return state.restore(self._trainer, folder, self._number)

    def _slot(self, count: int) -> Path:
        return self._folder / f"slot-{count % SLOTS}"

    def _filler(self, count: int) -> Path:
        return self._slot(count) / f"filler-{self._rank.index}"

    def _noise(self, size_bytes: int, step: int) -> Iterator[memoryview]:
        noise = RandomBytes((self._rank.index, step))
        for start in range(0, size_bytes, _CHUNK_BYTES):
            self._rank.tick()
            noise.fill(self._buffer, start // WORD.itemsize)
            yield self._buffer.data.cast("B")[: size_bytes - start]
