"""indexed_binary and mmap_indexed_binary: concatenated samples, with index files of offsets and sizes."""

from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np

from trainmark.data.content import CHUNK_BYTES, Content
from trainmark.data.files import File, cut_short
from trainmark.data.formats import layouts
from trainmark.data.formats.base import FileInfo, Locate, too_few
from trainmark.data.random_bytes import Array
from trainmark.data.series import Series

_ENTRY_BYTES = 8
_BLOCK_ENTRIES = 512
_MAX_CACHED_FILES = 16384
_MAX_CACHED_BLOCKS = 1024


class IndexedBinary(layouts.IndexedBinary):
    """Never loads a whole index. It computes offsets if samples have one size, and else reads blocks."""

    write_bytes = CHUNK_BYTES

    def __init__(self, series: Series) -> None:
        super().__init__(series)
        self._layouts: dict[str, tuple[int, int | None]] = {}
        self._blocks: dict[tuple[str, int], tuple[Array, Array]] = {}

    def write(self, file: BinaryIO, content: Content) -> None:
        for chunk in content.chunks(min(CHUNK_BYTES, self.write_bytes)):
            file.write(chunk.data)
            file.flush()

    def companions(self, name: str) -> tuple[str, ...]:
        return f"{name}.off.idx", f"{name}.sz.idx"

    def write_companion(self, file: BinaryIO, which: int, content: Content) -> None:
        step = CHUNK_BYTES // _ENTRY_BYTES
        for first in range(0, content.count, step):
            items = np.arange(first, min(first + step, content.count), dtype=np.uint64)
            file.write(((items if which == 0 else np.ones_like(items)) * content.sample_bytes).data)

    def read(self, file: File, items: Sequence[int], decode: bool) -> Iterator[Array | None]:
        for offset, length in map(self.locator(file), items):
            data = file.read_mapped(offset, length) if self.mapped else file.read(offset, length)
            yield np.frombuffer(data, np.uint8) if decode else None

    def locator(self, file: File) -> Locate:
        count, size = self._layout(file)

        def locate(item: int) -> tuple[int, int]:
            if item >= count:
                raise too_few(count, item + 1)
            return self._entry(file, item) if size is None else (item * size, size)

        return locate

    def probe(self, file: File) -> FileInfo:
        count, _ = self._layout(file)
        return FileInfo(count, file.size / count)

    def _layout(self, file: File) -> tuple[int, int | None]:
        """Return the number of samples in a file, and their size if all have the same."""
        if file.name not in self._layouts:
            with file.reader.open(self.companions(file.name)[1]) as index:
                count, sizes = index.size // _ENTRY_BYTES, _block(index, 0)
            size = int(sizes[0]) if (sizes == sizes[0]).all() else None
            if size is None or size * count != file.size:
                if (end := sum(self._entry(file, count - 1))) > file.size:
                    raise cut_short(file.size, end)
                size = None
            if len(self._layouts) >= _MAX_CACHED_FILES:
                self._layouts.clear()
            self._layouts[file.name] = count, size
        return self._layouts[file.name]

    def _entry(self, file: File, item: int) -> tuple[int, int]:
        block, position = divmod(item, _BLOCK_ENTRIES)
        if (file.name, block) not in self._blocks:
            if len(self._blocks) >= _MAX_CACHED_BLOCKS:
                self._blocks.clear()
            offsets, sizes = self.companions(file.name)
            with file.reader.open(offsets) as first, file.reader.open(sizes) as second:
                if first.size != second.size:
                    raise ValueError("it is cut short: its two indexes differ in length")
                self._blocks[file.name, block] = _block(first, block), _block(second, block)
        offsets_block, sizes_block = self._blocks[file.name, block]
        return int(offsets_block[position]), int(sizes_block[position])


class MappedIndexedBinary(IndexedBinary, layouts.MappedIndexedBinary):
    pass


def _block(index: File, block: int) -> Array:
    start = block * _BLOCK_ENTRIES * _ENTRY_BYTES
    if index.size % _ENTRY_BYTES or start >= index.size:
        raise ValueError(f"its index {index.name.rpartition('/')[2]} is cut short")
    length = min(_BLOCK_ENTRIES * _ENTRY_BYTES, index.size - start)
    return np.frombuffer(index.read(start, length), np.uint64).copy()
