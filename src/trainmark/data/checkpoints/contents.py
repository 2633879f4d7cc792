"""Generate the bytes of a checkpoint's tensors on a thread, a little ahead of the writer."""

import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from time import perf_counter

import numpy as np

from trainmark.data.random_bytes import WORD, Array, RandomBytes
from trainmark.workload.shards import Tensor

Checksum = Callable[[int, Array], int]
"""A function that extends a running checksum with more bytes."""

_CHUNK_BYTES = 4 << 20
_BUFFERS = 4
_ONE = {
    "int8": b"\x01",
    "uint8": b"\x01",
    "fp16": struct.pack("<e", 1),
    "bf16": struct.pack("<f", 1)[2:],
    "fp32": struct.pack("<f", 1),
    "fp64": struct.pack("<d", 1),
}


class TensorFiller:
    """Fills tensors with random bits, or with ones if there is no seed."""

    def __init__(self, seed: int | None, rank: int) -> None:
        self._random = None if seed is None else RandomBytes([seed, rank])
        self._words = 0

    def chunks(self, target: Array, datatype: str) -> Iterator[Array]:
        """Fill `target`, and yield each chunk once it is filled."""
        for start in range(0, len(target), _CHUNK_BYTES):
            self._fill(chunk := target[start : start + _CHUNK_BYTES], datatype)
            yield chunk

    def _fill(self, chunk: Array, datatype: str) -> None:
        if self._random is None:
            word = f"<u{len(_ONE[datatype])}"
            chunk.view(word)[:] = np.frombuffer(_ONE[datatype], word)
            return
        words, rest = divmod(len(chunk), 8)
        self._random.fill(chunk[: 8 * words].view(WORD), self._words)
        if rest:
            self._random.fill(last := np.empty(1, WORD), self._words + words)
            chunk[-rest:] = last.view(np.uint8)[:rest]
        self._words += words + bool(rest)


class BufferPool:
    """Supplies the bytes of `tensors` in order, through a few reused buffers."""

    def __init__(self, tensors: Sequence[Tensor], filler: TensorFiller, checksum: Checksum) -> None:
        self.waited_s = 0.0
        """The time spent waiting for bytes that were not generated yet."""
        self._free: SimpleQueue[Array] = SimpleQueue()
        self._filled: SimpleQueue[tuple[Array, int, int] | BaseException] = SimpleQueue()
        size = min(_CHUNK_BYTES, max((tensor.size_bytes for tensor in tensors), default=0))
        for _ in range(_BUFFERS):
            self._free.put(np.empty(size, np.uint8))
        # The thread is a daemon, since a rank that stops early has failed and is killed anyway.
        threading.Thread(target=self._generate, args=(tensors, filler, checksum), daemon=True).start()

    def write(self, tensor: Tensor, write: Callable[[memoryview], object]) -> int:
        """Pass the next tensor's bytes to `write`, and return their checksum."""
        left, checksum = tensor.size_bytes, 0
        while left:
            start = perf_counter()
            if isinstance(filled := self._filled.get(), BaseException):
                raise filled
            self.waited_s += perf_counter() - start
            buffer, size, checksum = filled
            write(buffer[:size].data)
            self._free.put(buffer)
            left -= size
        return checksum

    def _generate(self, tensors: Sequence[Tensor], filler: TensorFiller, checksum: Checksum) -> None:
        try:
            for tensor in tensors:
                running = 0
                for left in range(tensor.size_bytes, 0, -_CHUNK_BYTES):
                    buffer = self._free.get()
                    (chunk,) = filler.chunks(buffer[:left], tensor.datatype)
                    running = checksum(running, chunk)
                    self._filled.put((buffer, len(chunk), running))
        except BaseException as error:
            self._filled.put(error)
