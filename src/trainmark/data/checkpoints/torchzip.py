"""The file that `torch.save` makes, written as a stream and without torch.

It is a zip archive of a pickle that describes the tensors, and of each tensor's bytes. `torch.save` needs
them all in memory, and `zipfile` would take their checksums on the writer's thread, and far more slowly.
"""

import io
import pickle
import struct
import zipfile
from collections.abc import Callable, Sequence
from typing import TypeAlias

from zlib_ng import zlib_ng

from trainmark.core import keys
from trainmark.data.checkpoints.contents import BufferPool
from trainmark.data.files import File, FileObject
from trainmark.data.random_bytes import Array
from trainmark.workload.shards import Tensor

_Tree: TypeAlias = "dict[str, _Tree | tuple[int, Tensor]]"

_ROOT = b"trainmark/"
_STORAGES = {
    "int8": "Char",
    "uint8": "Byte",
    "fp16": "Half",
    "bf16": "BFloat16",
    "fp32": "Float",
    "fp64": "Double",
}
_ALIGNMENT = 64
_ZIP64, _IN_ZIP64 = 45, 0xFFFFFFFF
# The version, sizes follow the data, no compression, and the time and date of 1980-01-01.
_ENTRY = struct.pack("<5H", _ZIP64, 8, 0, 0, 0x21)
_LOCAL_BYTES = 30
_END, _END_BYTES = b"PK\x05\x06", 22


def checksum(running: int, data: Array) -> int:
    return zlib_ng.crc32(data.data, running)


def write_archive(
    write: Callable[[bytes | memoryview], object], tensors: Sequence[Tensor], buffers: BufferPool
) -> None:
    directory: list[bytes] = []
    position = 0

    def add(name: str, content: bytes | Tensor) -> None:
        nonlocal position
        path = _ROOT + name.encode()
        extra = struct.pack("<HHQQ", 1, 16, 0, 0)
        padding = -(position + _LOCAL_BYTES + len(path) + len(extra) + 4) % _ALIGNMENT
        extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
        sizes = struct.pack("<IIIHH", 0, _IN_ZIP64, _IN_ZIP64, len(path), len(extra))
        write(head := b"PK\x03\x04" + _ENTRY + sizes + path + extra)
        if isinstance(content, bytes):
            write(content)
            size, crc = len(content), zlib_ng.crc32(content)
        else:
            size, crc = content.size_bytes, buffers.write(content, write)
        write(tail := struct.pack("<4sIQQ", b"PK\x07\x08", crc, size, size))
        listed = struct.pack("<III5HII", crc, _IN_ZIP64, _IN_ZIP64, len(path), 28, 0, 0, 0, 0, _IN_ZIP64)
        zip64_extra = struct.pack("<HHQQQ", 1, 24, size, size, position)
        directory.append(struct.pack("<4sH", b"PK\x01\x02", _ZIP64) + _ENTRY + listed + path + zip64_extra)
        position += len(head) + size + len(tail)

    add("data.pkl", _pickled(tensors))
    add("byteorder", b"little")
    for index, tensor in enumerate(tensors):
        add(f"data/{index}", tensor)
    add("version", b"3\n")
    count, size = len(directory), sum(map(len, directory))
    write(
        b"".join(directory)
        + struct.pack("<4sQHHIIQQQQ", b"PK\x06\x06", 44, _ZIP64, _ZIP64, 0, 0, count, count, size, position)
        + struct.pack("<4sIQI", b"PK\x06\x07", 0, position + size, 1)
        + struct.pack("<4s4HIIH", _END, 0, 0, *[min(count, 0xFFFF)] * 2, size, min(position, _IN_ZIP64), 0)
    )


def is_ours(file: File) -> bool:
    """Whether the file begins as ours do, as far as it goes."""
    head = bytes(file.read(0, min(file.size, _LOCAL_BYTES + len(_ROOT))))
    start = b"PK\x03\x04" + _ENTRY
    return start.startswith(head[: len(start)]) and _ROOT.startswith(head[_LOCAL_BYTES:])


def has_footer(file: File) -> bool:
    return file.size >= _END_BYTES and file.read(file.size - _END_BYTES, len(_END)) == _END


def verify(file: File, on_read: Callable[[], None]) -> None:
    """Raise if the checksum of any entry in the archive is wrong."""
    with zipfile.ZipFile(io.BufferedReader(FileObject(file))) as archive:
        for entry in archive.infolist():
            with archive.open(entry) as data:
                while data.read(8 << 20):
                    on_read()


def _pickled(tensors: Sequence[Tensor]) -> bytes:
    root = keys.nested({".".join(tensor.path): (index, tensor) for index, tensor in enumerate(tensors)})
    return pickle.PROTO + b"\x02" + _dict(root, {}) + pickle.STOP


def _dict(tree: _Tree, memo: dict[bytes, int]) -> bytes:
    items = (
        _text(key) + (_dict(each, memo) if isinstance(each, dict) else _tensor(*each, memo))
        for key, each in tree.items()
    )
    return pickle.EMPTY_DICT + (pickle.MARK + b"".join(items) + pickle.SETITEMS if tree else b"")


def _tensor(index: int, tensor: Tensor, memo: dict[bytes, int]) -> bytes:
    """Pickle the call `_rebuild_tensor_v2(storage, offset, size, stride, requires_grad, hooks)`."""

    def memoized(code: bytes) -> bytes:
        if code in memo:
            return pickle.BINGET + bytes([memo[code]])
        return code + pickle.BINPUT + bytes([memo.setdefault(code, len(memo))])

    function, length = memoized(_name("torch._utils", "_rebuild_tensor_v2")), _number(tensor.elements)
    kind = memoized(_text("storage")) + memoized(_name("torch", f"{_STORAGES[tensor.datatype]}Storage"))
    storage = _tuple(kind, _text(str(index)), memoized(_text("cpu")), length) + pickle.BINPERSID
    hooks = memoized(_name("collections", "OrderedDict")) + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = _tuple(storage, _number(0), _tuple(length), _tuple(_number(1)), pickle.NEWFALSE, hooks)
    return function + arguments + pickle.REDUCE


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _name(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _text(text: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(text)) + text.encode("ascii")


def _number(number: int) -> bytes:
    size = number.bit_length() // 8 + 1
    return pickle.LONG1 + bytes([size]) + number.to_bytes(size, "little")
