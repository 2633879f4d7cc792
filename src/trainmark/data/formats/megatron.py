"""megatron: the sequences of Megatron's IndexedDataset, back to back in a `.bin` file, with a `.idx` file.

The index has a header, each sequence's length in tokens, its offset in bytes, and the documents' bounds.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

import numpy as np

from trainmark.data.content import CHUNK_BYTES, Content
from trainmark.data.files import File, cut_short
from trainmark.data.formats import layouts
from trainmark.data.formats.base import FileInfo, Locate, too_few
from trainmark.data.random_bytes import Array
from trainmark.data.series import Series
from trainmark.workload.values import ITEM_BYTES

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
"""The magic, the version, the tokens' type, and the numbers of sequences and of the documents' bounds."""
_LENGTH, _OFFSET = np.dtype("<i4"), np.dtype("<i8")
_CHECKED_LENGTHS = 1024
_MAX_HELD_BYTES = 64 << 20
_MAX_CACHED_FILES = 16384


class Megatron(layouts.Megatron):
    """A reader holds up to 64 MiB of offsets. Beyond that it reads each sample's offset from the index."""

    def __init__(self, series: Series) -> None:
        super().__init__(series)
        self._indexes: dict[str, Locate] = {}
        self._held_bytes = 0

    def suffixes(self) -> tuple[str, ...]:
        return (".bin",)

    def companions(self, name: str) -> tuple[str, ...]:
        return (f"{name.rpartition('.')[0]}.idx",)

    def write(self, file: BinaryIO, content: Content) -> None:
        for chunk in content.chunks():
            file.write(chunk.data)

    def write_companion(self, file: BinaryIO, which: int, content: Content) -> None:
        """Each sequence is a document of its own."""

        def write_each(count: int, dtype: np.dtype[np.generic], value: Callable[[Array], Array]) -> None:
            step = CHUNK_BYTES // _OFFSET.itemsize
            for first in range(0, count, step):
                file.write(value(np.arange(first, min(first + step, count))).astype(dtype).data)

        code, count = layouts.MEGATRON_TYPES.index(self.series.dtype) + 1, content.count
        file.write(_HEADER.pack(_MAGIC, 1, code, count, count + 1))
        tokens = content.sample_bytes // content.dtype.itemsize
        write_each(count, _LENGTH, lambda items: np.full_like(items, tokens))
        write_each(count, _OFFSET, lambda items: items * content.sample_bytes)
        write_each(count + 1, _OFFSET, lambda items: items)

    def read(self, file: File, items: Sequence[int], decode: bool) -> Iterator[Array | None]:
        for offset, length in map(self.locator(file), items):
            data = file.read(offset, length)
            yield np.frombuffer(data, np.uint8) if decode else None

    def locator(self, file: File) -> Locate:
        if file.name not in self._indexes:
            if len(self._indexes) >= _MAX_CACHED_FILES:
                self._indexes, self._held_bytes = {}, 0
            self._indexes[file.name] = self._open_index(file)
        return self._indexes[file.name]

    def probe(self, file: File) -> FileInfo:
        with file.reader.open(self.companions(file.name)[0]) as index:
            count, _ = _check(index, file.size)
        return FileInfo(count, file.size / max(1, count))

    def _open_index(self, file: File) -> Locate:
        reader, name, size = file.reader, self.companions(file.name)[0], file.size
        with reader.open(name) as index:
            count, each = _check(index, size)
            start, table_bytes = _HEADER.size + count * _LENGTH.itemsize, count * _OFFSET.itemsize
            held = None
            if each is None and self._held_bytes + table_bytes <= _MAX_HELD_BYTES:
                held = np.append(np.frombuffer(index.read(start, table_bytes), _OFFSET), size)
                self._held_bytes += table_bytes

        def locate(item: int) -> tuple[int, int]:
            if item >= count:
                raise too_few(count, item + 1)
            if each is not None:
                return item * each, each
            if held is not None:
                first, end = held[item : item + 2].tolist()
            else:
                with reader.open(name) as index:
                    pair = index.read(
                        start + item * _OFFSET.itemsize, min(2, count - item) * _OFFSET.itemsize
                    )
                    first, end = [*np.frombuffer(pair, _OFFSET).tolist(), size][:2]
            if not 0 <= first <= end <= size:
                raise ValueError(f"its index is damaged: sequence {item:,} lies outside the file")
            return first, end - first

        return locate


def _check(index: File, data_bytes: int) -> tuple[int, int | None]:
    """Check an index against its data. Return the number of sequences, and their size if all have one."""
    name = index.name.rpartition("/")[2]
    if index.size < _HEADER.size or index.read(0, len(_MAGIC)) != _MAGIC:
        raise ValueError(f"{name} is not an index of Megatron's, which begins with MMIDIDX")
    _, version, code, count, _ = _HEADER.unpack(index.read(0, _HEADER.size))
    if version != 1 or not 1 <= code <= len(layouts.MEGATRON_TYPES):
        raise ValueError(f"its index {name} has version {version} and type {code}, which are unknown")
    offsets = _HEADER.size + count * _LENGTH.itemsize
    if index.size < offsets + count * _OFFSET.itemsize:
        raise ValueError(f"its index {name} is cut short")
    if not count:
        return 0, None

    def entry(start: int, dtype: np.dtype[np.generic], item: int) -> int:
        return int.from_bytes(
            index.read(start + item * dtype.itemsize, dtype.itemsize), "little", signed=True
        )

    token_bytes = ITEM_BYTES[layouts.MEGATRON_TYPES[code - 1]]
    end = entry(offsets, _OFFSET, count - 1) + entry(_HEADER.size, _LENGTH, count - 1) * token_bytes
    if end > data_bytes:
        raise cut_short(data_bytes, end)
    if end < data_bytes:
        raise ValueError(f"it has {data_bytes:,} bytes, and its index {name} describes {end:,}")
    lengths = np.frombuffer(
        index.read(_HEADER.size, min(count, _CHECKED_LENGTHS) * _LENGTH.itemsize), _LENGTH
    )
    each = int(lengths[0]) * token_bytes
    return count, each if (lengths == lengths[0]).all() and each * count == data_bytes else None
