"""The bytes of a checkpoint's tensors, made on a thread a little ahead of the writer."""

import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from time import perf_counter

import numpy as np

from trainmark.core.workload.shards import Tensor
from trainmark.data.content import Array

Checksum = Callable[[int, Array], int]
"""From a checksum so far and more bytes to that of both."""

_CHUNK_BYTES = 4 << 20
_BUFFERS = 4
_PIECE_BYTES = 128 << 10
_ONE = {
    "int8": b"\x01",
    "uint8": b"\x01",
    "fp16": struct.pack("<e", 1),
    "bf16": struct.pack("<f", 1)[2:],
    "fp32": struct.pack("<f", 1),
    "fp64": struct.pack("<d", 1),
}


class Filler:
    """Random bits, or without a seed ones. They must never change: stored dcp checkpoints are compared."""

    def __init__(self, seed: int | None, rank: int) -> None:
        self._generator = None if seed is None else np.random.PCG64DXSM([seed, rank])

    def chunks(self, target: Array, datatype: str) -> Iterator[Array]:
        """Fill these bytes, and give each stretch as it is done."""
        for start in range(0, len(target), _CHUNK_BYTES):
            self._fill(chunk := target[start : start + _CHUNK_BYTES], datatype)
            yield chunk

    def _fill(self, chunk: Array, datatype: str) -> None:
        """A generator is slower than fast storage, so a chunk is one fresh random piece under many random
        keys. No stretch of it repeats, which is what compression and deduplication look for."""
        if self._generator is None:
            word = f"<u{len(_ONE[datatype])}"
            chunk.view(word)[:] = np.frombuffer(_ONE[datatype], word)
            return
        pieces, rest = divmod(len(chunk), _PIECE_BYTES)
        if pieces:
            piece, keys = self._generator.random_raw(_PIECE_BYTES // 8), self._generator.random_raw(pieces)
            words = chunk[: pieces * _PIECE_BYTES].view(np.uint64).reshape(pieces, -1)
            np.bitwise_xor(piece, keys[:, None], out=words)
        if rest:
            chunk[-rest:] = self._generator.random_raw(-(-rest // 8)).view(np.uint8)[:rest]


class Supply:
    """Hands out `tensors` in their order, from a few buffers that it uses again and again."""

    def __init__(self, tensors: Sequence[Tensor], filler: Filler, checksum: Checksum) -> None:
        self.waited_s = 0.0
        """For bytes that were not yet made."""
        self._free: SimpleQueue[Array] = SimpleQueue()
        self._made: SimpleQueue[tuple[Array, int, int] | BaseException] = SimpleQueue()
        size = min(_CHUNK_BYTES, max((tensor.size_bytes for tensor in tensors), default=0))
        for _ in range(_BUFFERS):
            self._free.put(np.empty(size, np.uint8))
        # A daemon, since a rank that stops early has failed, and is ended as a whole.
        threading.Thread(target=self._make, args=(tensors, filler, checksum), daemon=True).start()

    def write(self, tensor: Tensor, write: Callable[[memoryview], object]) -> int:
        """Pass the next tensor's bytes to `write`, and return their checksum."""
        left, checksum = tensor.size_bytes, 0
        while left:
            start = perf_counter()
            if isinstance(made := self._made.get(), BaseException):
                raise made
            self.waited_s += perf_counter() - start
            buffer, size, checksum = made
            write(buffer[:size].data)
            self._free.put(buffer)
            left -= size
        return checksum

    def _make(self, tensors: Sequence[Tensor], filler: Filler, checksum: Checksum) -> None:
        try:
            for tensor in tensors:
                so_far = 0
                for left in range(tensor.size_bytes, 0, -_CHUNK_BYTES):
                    buffer = self._free.get()
                    (chunk,) = filler.chunks(buffer[:left], tensor.datatype)
                    so_far = checksum(so_far, chunk)
                    self._made.put((buffer, len(chunk), so_far))
        except BaseException as error:
            self._made.put(error)
