"""TensorFlow's checkpoint files, written as a stream and without TensorFlow.

The data file is the tensors' bytes back to back. The index is a LevelDB table from each tensor's name to a
protobuf message that gives its type, shape, place and checksum.
"""

import re
import struct
from collections.abc import Callable, Sequence

import google_crc32c
import numpy as np

from trainmark.data.files import File
from trainmark.data.formats.example import field, varint
from trainmark.data.formats.tfrecord import masked_crc
from trainmark.data.random_bytes import Array
from trainmark.workload.shards import Tensor

_TYPES = {"fp32": 1, "fp64": 2, "uint8": 4, "int8": 6, "bf16": 14, "fp16": 19}
_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_MARK = b"# Written by trainmark\n"
_VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
_LOCATION = re.compile(rb"\x12.\x12.\x08%s\x20(%s)\x28(%s)\x35" % (_VARINT, _VARINT, _VARINT), re.DOTALL)
"""The shape, the offset and the size in an entry of the index."""
_VERIFY_BYTES = 8 << 20


def checksum(running: int, data: Array) -> int:
    return int(google_crc32c.extend(running, data))


def state(prefix: str) -> bytes:
    """Return the contents of the folder's `checkpoint` file, which names its latest checkpoint."""
    return _MARK + f'model_checkpoint_path: "{prefix}"\nall_model_checkpoint_paths: "{prefix}"\n'.encode()


def index(tensors: Sequence[Tensor], checksums: Sequence[int]) -> bytes:
    entries, offset = {b"": _number(1, 1) + field(3, _number(1, 1))}, 0  # the header: one shard, version 1
    for tensor, crc in zip(tensors, checksums, strict=True):
        shape = field(2, field(2, _number(1, tensor.elements)))
        location = _number(4, offset) + _number(5, tensor.size_bytes)
        entry = _number(1, _TYPES[tensor.datatype]) + shape + location + bytes([6 << 3 | 5]) + masked_crc(crc)
        entries["/".join(tensor.path).encode()] = entry
        offset += tensor.size_bytes
    table = bytearray()

    def add(block: dict[bytes, bytes]) -> bytes:
        start, restarts = len(table), []
        for key, value in sorted(block.items()):
            restarts.append(len(table) - start)
            table.extend(b"\0" + varint(len(key)) + varint(len(value)) + key + value)
        restarts = restarts or [0]
        table.extend(struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts)))
        handle = varint(start) + varint(len(table) - start)
        table.append(0)  # not compressed
        table.extend(masked_crc(google_crc32c.value(bytes(table[start:]))))
        return handle

    data = add(entries)
    handles = add({}) + add({max(entries): data})
    return bytes(table) + handles.ljust(40, b"\0") + _MAGIC


def is_ours(state_file: File) -> bool:
    return state_file.size >= len(_MARK) and state_file.read(0, len(_MARK)) == _MARK


def data_bytes_if_ours(index: bytes) -> int | None:
    """Return the size of an index's data file. Only ours state an offset of 0; TensorFlow omits it."""

    def number(encoded: bytes) -> int:
        return sum((byte & 127) << 7 * place for place, byte in enumerate(encoded))

    sizes = [(number(offset), number(size)) for offset, size in _LOCATION.findall(index)]
    return max(map(sum, sizes)) if any(offset == 0 for offset, _ in sizes) else None


def has_footer(index_file: File) -> bool:
    return index_file.size >= len(_MAGIC) and index_file.read(index_file.size - 8, 8) == _MAGIC


def verify(data: File, index_file: File, tensors: Sequence[Tensor], on_read: Callable[[], None]) -> None:
    """Raise unless the index file matches the one that is computed from the data file."""
    checksums, start = [], 0
    for tensor in tensors:
        crc, end = 0, start + tensor.size_bytes
        for at in range(start, end, _VERIFY_BYTES):
            crc = checksum(crc, np.frombuffer(data.read(at, min(_VERIFY_BYTES, end - at)), np.uint8))
            on_read()
        checksums.append(crc)
        start = end
    if index_file.read(0, index_file.size) != index(tensors, checksums):
        raise ValueError("it does not match its index: it is damaged, or trainmark did not write it")


def _number(number: int, value: int) -> bytes:
    return bytes([number << 3]) + varint(value)
