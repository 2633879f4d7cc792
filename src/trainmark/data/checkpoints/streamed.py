"""Stream PyTorch's or TensorFlow's checkpoint files through a few buffers, whatever the model's size."""

import contextlib
from collections.abc import Callable, Sequence

from trainmark.data.checkpoints import tfbundle, torchzip
from trainmark.data.checkpoints.backend import CheckpointBackend, for_checkpoint_io, size_problem
from trainmark.data.checkpoints.contents import BufferPool, TensorFiller
from trainmark.data.files import File, Reader, reading_from
from trainmark.data.read_ahead import ReadAhead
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
        """Read a file sequentially, as `torch.load` does, and leave reading ahead to the kernel.

        Nothing reads ahead under O_DIRECT or on an object store, so there a queue reads ranges side by side.
        """
        is_buffered = self.store.folder is not None and not self.workload.checkpoint.odirect
        reader = Reader(self.store, _FILE_READ_BYTES if is_buffered else _RANGE_BYTES)
        with contextlib.ExitStack() as stack:
            if not is_buffered:
                stack.callback(ReadAhead(reader, for_checkpoint_io(self.workload), _RANGES_AT_ONCE).close)
            for name, tensors in self._files.items():
                with reading_from(self.store, f"{folder}/{name}"), reader.open(f"{folder}/{name}") as file:
                    self._read(file, tensors)
        self.traffic.retries += reader.cost.retries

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

    def _read(self, file: File, tensors: Sequence[Tensor]) -> None:
        # A short file would give a rate for bytes that were never read.
        if problem := size_problem(file.size, tensors):
            raise ValueError(f"it {problem}")
        step = file.reader.transfer_bytes or file.size
        for _ in file.read_ranges((at, min(step, file.size - at)) for at in range(0, file.size, step)):
            file.reader.cost.latencies_s.clear()
            self.worker.tick()
        self.traffic.add_file(file.size)
