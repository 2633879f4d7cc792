"""Save and load real tensors, held in a rank's memory, through torch.distributed.checkpoint."""

import contextlib
import io
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem

from trainmark.core.errors import DataError, first_line
from trainmark.core.fields import LONGEST_TIME_S
from trainmark.core.units import TORCH_NAMES, WIDTHS
from trainmark.data.checkpoints.backend import CheckpointBackend, ProgressReporter
from trainmark.data.checkpoints.contents import TensorFiller
from trainmark.data.checkpoints.dcp_metadata import parse_metadata
from trainmark.data.files import File, FileObject, Reader, reading_from
from trainmark.data.random_bytes import Array
from trainmark.data.stores.base import Store
from trainmark.workload.schema import Workload
from trainmark.workload.shards import DCP_METADATA, CheckpointLayout, Tensor

_DTYPES = {name: getattr(torch, torch_name) for name, torch_name in TORCH_NAMES.items()}
_MAX_READ_BYTES = 64 << 20


class Dcp(CheckpointBackend):
    """A tensor's key is its file's stem and its path. Each rank also saves the seed of its contents."""

    def __init__(
        self, workload: Workload, layout: CheckpointLayout, store: Store, worker: ProgressReporter
    ) -> None:
        super().__init__(workload, layout, store, worker)
        # Saving has its own group, since training steps run meanwhile. The supervisor enforces the timeout.
        self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=LONGEST_TIME_S))
        self._finisher = ThreadPoolExecutor(1)
        self._rank: int | None = None
        self._state: dict[str, torch.Tensor] = {}

    def prepare_save(self, seed: int | None) -> None:
        rank = self.worker.index
        self._allocate(rank)
        self._state[_seed_key(rank)].fill_(-1 if seed is None else seed)
        filler = TensorFiller(seed, rank)
        for key, tensor in self._tensors(rank).items():
            for _ in self._fill_finite(filler, _bytes_of(self._state[key]), tensor.datatype):
                self.worker.tick()

    def save(self, folder: str) -> Callable[[], float]:
        writer = dcp.FileSystemWriter("", sync_files=False)  # the store syncs
        writer.fs, writer.path = _StoreFileSystem(self), folder
        if self.workload.checkpoint.mechanism == "dcp":
            with self._collective():
                dcp.save(self._state, storage_writer=writer, process_group=self._group)
            ended = self.finish_writing(folder)
            return lambda: ended
        with self.worker.extend_timeout(self.workload.timeout), warnings.catch_warnings(action="ignore"):
            saving = dcp.async_save(self._state, storage_writer=writer, process_group=self._group)
        assert isinstance(saving, Future)

        def finish() -> float:
            saving.result()
            return self.finish_writing(folder)

        finishing = self._finisher.submit(finish)

        def wait() -> float:
            with self._collective():
                return finishing.result()

        return wait

    def prepare_load(self, source: int) -> None:
        self._allocate(source)
        for tensor in self._state.values():
            tensor.zero_()
            self.worker.tick()

    def load(self, folder: str, source: int) -> None:
        reader = _SafeReader("")
        reader.fs, reader.path = _StoreFileSystem(self), folder
        with self._collective():
            dcp.load(self._state, storage_reader=reader, process_group=self._group)

    def check_load(self, folder: str, source: int) -> None:
        seed = int(self._state[_seed_key(source)])
        filler = TensorFiller(None if seed < 0 else seed, source)
        scratch = np.empty(_MAX_READ_BYTES, np.uint8)
        for key, tensor in self._tensors(source).items():
            loaded = _bytes_of(self._state[key])
            for start in range(0, len(loaded), len(scratch)):
                expected = scratch[: len(loaded) - start]
                list(self._fill_finite(filler, expected, tensor.datatype))
                if not np.array_equal(loaded[start : start + len(expected)], expected):
                    raise DataError(f"{key} in {self.store.where(folder)} differs from what was saved")
                self.worker.tick()

    def _tensors(self, rank: int) -> dict[str, Tensor]:
        shards = self.layout.shards(rank)
        return {"/".join((each.stem, *tensor.path)): tensor for each in shards for tensor in each.tensors}

    def _allocate(self, rank: int) -> None:
        if rank != self._rank:
            self._rank, self._state = rank, {_seed_key(rank): torch.zeros(1, dtype=torch.int64)}
            for key, tensor in self._tensors(rank).items():
                self._state[key] = torch.empty(tensor.elements, dtype=_DTYPES[tensor.datatype])

    @staticmethod
    def _fill_finite(filler: TensorFiller, target: Array, datatype: str) -> Iterator[Array]:
        """Fill `target` with finite values, so that tensors compare equal. One flipped bit mends a NaN."""
        for chunk in filler.chunks(target, datatype):
            if _DTYPES[datatype].is_floating_point:
                finite = torch.from_numpy(chunk).view(_DTYPES[datatype]).isfinite().numpy()
                chunk[np.flatnonzero(~finite) * WIDTHS[datatype] + WIDTHS[datatype] - 1] ^= 0x40
            yield chunk

    @contextlib.contextmanager
    def _collective(self) -> Iterator[None]:
        """Wrap a collective call, in which a rank may wait for its peers. A failure reaches every rank."""
        try:
            with self.worker.parked(), warnings.catch_warnings(action="ignore"):
                yield
        except dcp.CheckpointException as error:
            rank, (cause, _) = min(error.failures.items())
            if self.worker.index in error.failures:
                raise DataError(first_line(error.failures[self.worker.index][0])) from None
            raise DataError(f"rank {rank} could not do its part: {cause}") from None


def _seed_key(rank: int) -> str:
    return f"trainmark_seed_{rank}"


def _bytes_of(tensor: torch.Tensor) -> Array:
    return tensor.view(torch.uint8).numpy()


class _StoreFileSystem(FileSystem):
    """Adapts a store to torch's FileSystem. The store writes atomically, so torch's rename is skipped."""

    def __init__(self, backend: CheckpointBackend) -> None:
        self._backend = backend

    @contextlib.contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[io.IOBase]:
        backend, name = self._backend, str(path).removesuffix(".tmp")
        if mode == "wb":
            size_bytes = 0 if name.endswith(DCP_METADATA) else backend.layout.rank_bytes(backend.worker.index)
            with backend.writing(name, size_bytes) as writer:
                yield writer
            return
        with reading_from(backend.store, name), Reader(backend.store).open(name) as file:
            yield io.BufferedReader(_TensorReader(file, backend.worker.tick), 1 << 16)
            backend.traffic.add_file(file.size)

    def concat_path(self, path: str | os.PathLike[str], suffix: str) -> str:
        return f"{path}/{suffix}"

    def exists(self, path: str | os.PathLike[str]) -> bool:
        return False

    def mkdir(self, path: str | os.PathLike[str]) -> None:
        pass

    def rename(self, path: str | os.PathLike[str], new_path: str | os.PathLike[str]) -> None:
        pass


class _TensorReader(FileObject):
    """Reads straight into the tensor that torch is loading, unless O_DIRECT needs aligned memory."""

    def __init__(self, file: File, tick: Callable[[], None]) -> None:
        super().__init__(file)
        self._file, self._tick = file, tick

    def readinto(self, buffer: Any, /) -> int:
        view = memoryview(buffer).cast("B")[:_MAX_READ_BYTES]
        if self._file.reader.store.alignment > 1:
            size = super().readinto(view)
        else:
            size = self._file.read_into(self.tell(), view)
            self.seek(size, os.SEEK_CUR)
        self._tick()
        return size


class _SafeReader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        with self.fs.create_stream(f"{self.path}/{DCP_METADATA}", "rb") as file:
            return parse_metadata(file.read())
