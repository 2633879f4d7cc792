"""parquet: a row for each sample, with the columns `image` (bytes) and `label`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from trainmark.data.content import Content
from trainmark.data.files import File, FileObject, cut_short
from trainmark.data.formats import layouts
from trainmark.data.formats.base import FileInfo, too_few
from trainmark.data.random_bytes import Array

_MAGIC = b"PAR1"


class Parquet(layouts.Parquet):
    """A row group is fetched in one read, with all its columns."""

    def write(self, file: BinaryIO, content: Content) -> None:
        schema = pa.schema([pa.field("image", pa.binary(), False), pa.field("label", pa.int64(), False)])
        compressed = self.series.compression != "none"
        with pq.ParquetWriter(
            file,
            schema,
            compression=self.series.compression,
            compression_level=max(1, self.series.compression_level) if compressed else None,
            use_dictionary=False,
            write_statistics=False,
            store_schema=False,
        ) as writer:
            for block in content.blocks(layouts.ROW_GROUP_BYTES):
                offsets = np.arange(len(block) + 1, dtype=np.int32) * np.int32(content.sample_bytes)
                buffers = [None, pa.py_buffer(offsets), pa.py_buffer(block)]
                images = pa.Array.from_buffers(pa.binary(), len(block), buffers)
                zeros = pa.py_buffer(bytes(8 * len(block)))
                labels = pa.Array.from_buffers(pa.int64(), len(block), [None, zeros])
                writer.write_table(pa.Table.from_arrays([images, labels], schema=schema), len(block))

    def read(self, file: File, items: Sequence[int], decode: bool) -> Iterator[Array | None]:
        metadata = _metadata(file)
        if items[-1] >= metadata.num_rows:
            raise too_few(metadata.num_rows, items[-1] + 1)
        end = 0
        for index in range(metadata.num_row_groups):
            group = metadata.row_group(index)
            first, end = end, end + group.num_rows
            if not (rows := range(max(first, items[0]) - first, min(end, items[-1] + 1) - first)):
                continue
            start, stop = _span(group)
            data = file.read(start, stop - start)
            if not decode:
                yield from [None] * len(rows)
                continue
            reader = pq.ParquetFile(FileObject(data, start), metadata=metadata, pre_buffer=False)
            yield from map(_row_reader(reader.read_row_group(index, use_threads=False)), rows)

    def probe(self, file: File) -> FileInfo:
        metadata = _metadata(file)
        total = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
        return FileInfo(metadata.num_rows, total / max(1, metadata.num_rows))


def _metadata(file: File) -> Any:
    """Read the metadata from the footer alone. pyarrow would speculatively fetch the last 64 KiB."""
    tail = bytes(file.read(file.size - 8, 8))
    if tail[4:] != _MAGIC:
        raise cut_short(file.size)
    length = int.from_bytes(tail[:4], "little")
    return pq.read_metadata(pa.BufferReader(_MAGIC + file.read(file.size - 8 - length, length) + tail))


def _span(group: Any) -> tuple[int, int]:
    columns = [group.column(index) for index in range(group.num_columns)]
    starts = [each.dictionary_page_offset or each.data_page_offset for each in columns]
    return min(starts), max(at + each.total_compressed_size for at, each in zip(starts, columns, strict=True))


def _row_reader(table: Any) -> Callable[[int], Array]:
    """Return a function that gives a row's bytes in the largest column. All columns have been decoded."""
    column = max(table.columns, key=lambda each: (each.type == pa.binary(), each.nbytes)).combine_chunks()
    if column.type in (pa.binary(), pa.string()):
        _, offsets_buffer, values = column.buffers()
        offsets = np.frombuffer(offsets_buffer, np.int32)[column.offset :]
        data = np.frombuffer(values or b"", np.uint8)
        return lambda row: data[offsets[row] : offsets[row + 1]]
    size = column.nbytes // len(column)
    data = np.frombuffer(max(filter(None, column.buffers()), key=len, default=b""), np.uint8)
    return lambda row: data[row * size : (row + 1) * size]
