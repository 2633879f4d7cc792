"""Stream PyTorch's or TensorFlow's checkpoint files through a few buffers, whatever the model's size."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from trainmark.data.checkpoints import tfbundle, torchzip
from trainmark.data.checkpoints.backend import CheckpointBackend, size_problem
from trainmark.data.checkpoints.contents import BufferPool, TensorFiller
from trainmark.data.files import Reader, reading_from
from trainmark.workload.shards import TF_ENDINGS, TF_STATE, Shard, Tensor

_FILE_READ_BYTES = 1 << 20
_RANGE_BYTES = 16 << 20
_RANGES_AT_ONCE = 4


class Streamed(CheckpointBackend):
    def prepare_save(self, seed: int | None) -> None:
        rank = self.worker.index
        self._shards = self.layout.shards(rank)
        tensors = [tensor for shard in self._shards for tensor in shard.tensors]
        checksum = torchzip.checksum if self.layout.kind == "pytorch" else tfbundle.checksum
        self._buffers = BufferPool(tensors, TensorFiller(seed, rank), checksum)

    def save(self, folder: str) -> Callable[[], float]:
        for shard in self._shards:
            if self.layout.kind == "pytorch":
                with self.writing(f"{folder}/{shard.stem}.pt", shard.size_bytes) as writer:
                    torchzip.write_archive(writer.write, shard.tensors, self._buffers)
            else:
                self._save_bundle(folder, shard)
        if self.layout.kind == "tensorflow" and self.worker.index == 0:
            with self.writing(f"{folder}/{TF_STATE}", 0) as writer:
                writer.write(tfbundle.state(f"{self._shards[-1].stem}.pb-1"))
        self.traffic.making_s = self._buffers.waited_s
        ended = self.finish_writing(folder)
        return lambda: ended

    def prepare_load(self, source: int) -> None:
        self._files = self.layout.own_files(source)

    def load(self, folder: str, source: int) -> None:
        """Read a file sequentially, as `torch.load` does. Fetch an object in several concurrent ranges,
        since one connection is slower than any object store."""
        is_file = self.store.folder is not None
        with ThreadPoolExecutor(1 if is_file else _RANGES_AT_ONCE) as pool:
            for name, tensors in self._files.items():
                with reading_from(self.store, f"{folder}/{name}"):
                    self._read(f"{folder}/{name}", tensors, pool, is_file)

    def check_load(self, folder: str, source: int) -> None:
        reader, tick = Reader(self.store), self.worker.tick
        for shard in self.layout.shards(source) if self.workload.reader.verify else ():
            stem = f"{folder}/{shard.stem}"
            if self.layout.kind == "pytorch":
                with reading_from(self.store, f"{stem}.pt"), reader.open(f"{stem}.pt") as file:
                    torchzip.verify(file, tick)
                continue
            data, index = (stem + ending for ending in TF_ENDINGS)
            with reading_from(self.store, data), reader.open(data) as first, reader.open(index) as second:
                tfbundle.verify(first, second, shard.tensors, tick)

    def _save_bundle(self, folder: str, shard: Shard) -> None:
        data, index = (f"{folder}/{shard.stem}{ending}" for ending in TF_ENDINGS)
        with self.writing(data, shard.size_bytes) as writer:
            checksums = [self._buffers.write(tensor, writer.write) for tensor in shard.tensors]
        with self.writing(index, 0) as writer:
            writer.write(tfbundle.index(shard.tensors, checksums))

    def _read(self, name: str, tensors: Sequence[Tensor], pool: ThreadPoolExecutor, is_file: bool) -> None:
        step, lock = _FILE_READ_BYTES if is_file else _RANGE_BYTES, threading.Lock()
        with Reader(self.store).open(name) as first:
            size = first.size
        if problem := size_problem(size, tensors):  # the rate would be that of bytes that were never read
            raise ValueError(f"it {problem}")
        offsets = iter(range(0, size, step))

        def next_offset() -> int | None:
            with lock:
                return next(offsets, None)

        def work() -> None:
            reader = Reader(self.store)
            with reader.open(name) as file:
                while (offset := next_offset()) is not None:
                    file.read(offset, min(step, size - offset))
                    reader.cost.latencies_s.clear()
                    self.worker.tick()

        threads = 1 if is_file else min(_RANGES_AT_ONCE, math.ceil(size / step))
        for future in [pool.submit(work) for _ in range(threads)]:
            future.result()
        self.traffic.add_file(size)
