"""parquet: a row for each sample.

A generated file has the columns `image` (bytes) and `label`, or the layout of the MLCommons fork of DLIO.
"""

from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from trainmark.core.units import name_all
from trainmark.data.content import Content
from trainmark.data.files import File, FileObject, cut_short
from trainmark.data.formats import layouts, parquet_columns, parquet_sizes
from trainmark.data.formats.base import FileInfo, too_few
from trainmark.data.random_bytes import Array

_MAGIC = b"PAR1"
_PIECE_BYTES = 16 << 20
"""A row group is made and decoded in pieces of this size, since pyarrow needs several times a piece's."""


class _Part(NamedTuple):
    """The rows to take from a row group, and where its columns are."""

    group: int
    rows: range
    start: int
    length: int


class Description(NamedTuple):
    names: list[str]
    has_stated_columns: bool
    group_rows: int
    """The rows in the first row group."""


class Parquet(layouts.Parquet):
    """A row group is fetched in one read."""

    def write(self, file: BinaryIO, content: Content) -> None:
        compressed = self.series.compression != "none"
        level = max(1, self.series.compression_level) if compressed else None
        write = self._write_columns if self.series.group_rows else self._write_images
        write(file, content, compression=self.series.compression, compression_level=level)

    def _write_images(self, file: BinaryIO, content: Content, **options: object) -> None:
        schema = pa.schema([pa.field("image", pa.binary(), False), pa.field("label", pa.int64(), False)])
        with pq.ParquetWriter(
            file, schema, use_dictionary=False, write_statistics=False, store_schema=False, **options
        ) as writer:
            for block in content.blocks(layouts.ROW_GROUP_BYTES):
                offsets = np.arange(len(block) + 1, dtype=np.int32) * np.int32(content.sample_bytes)
                buffers = [None, pa.py_buffer(offsets), pa.py_buffer(block)]
                images = pa.Array.from_buffers(pa.binary(), len(block), buffers)
                zeros = pa.py_buffer(bytes(8 * len(block)))
                labels = pa.Array.from_buffers(pa.int64(), len(block), [None, zeros])
                writer.write_table(pa.Table.from_arrays([images, labels], schema=schema), len(block))

    def _write_columns(self, file: BinaryIO, content: Content, **options: object) -> None:
        """The fork writes with pyarrow's defaults, and its reader needs the dictionaries that those make."""
        columns = parquet_sizes.columns_of(self.series, content.sample_bytes)
        kinds = list(map(parquet_columns.arrow_type, columns))
        kinds = kinds if self.series.columns else [pa.list_(pa.uint8(), content.sample_bytes)]
        schema = pa.schema(zip((each.name for each in columns), kinds, strict=True))
        step = max(1, _PIECE_BYTES // content.sample_bytes)

        def piece(first: int, count: int) -> Any:
            parts = parquet_columns.split(content.block(first, count), columns)
            return pa.record_batch(list(map(parquet_columns.to_arrow, parts, columns, kinds)), schema=schema)

        with pq.ParquetWriter(file, schema, **options) as writer:
            for rows in self.series.row_groups():
                pieces = (piece(first, min(step, rows.stop - first)) for first in rows[::step])
                writer.write_table(pa.Table.from_batches(pieces, schema), len(rows))

    def read(self, file: File, items: Sequence[int], decode: bool) -> Iterator[Array | None]:
        metadata = _metadata(file)
        if items[-1] >= metadata.num_rows:
            raise too_few(metadata.num_rows, items[-1] + 1)
        parts = list(_parts(metadata, self._chosen(metadata), range(items[0], items[-1] + 1)))
        for part, data in zip(parts, file.read_ranges([each[2:] for each in parts]), strict=True):
            yield from self._decoded(metadata, part, data) if decode else [None] * len(part.rows)

    def _chosen(self, metadata: Any) -> Sequence[int]:
        """Return the positions of the columns to read. A nested column is stored as several."""
        if not (wanted := self.series.read_columns):
            return range(metadata.num_columns)
        paths = [f"{metadata.schema.column(place).path}." for place in range(metadata.num_columns)]
        if missing := [name for name in wanted if not any(path.startswith(f"{name}.") for path in paths)]:
            raise ValueError(f"it has no column {name_all(missing)}, which reader.columns names")
        starts = tuple(f"{name}." for name in wanted)
        return [place for place, path in enumerate(paths) if path.startswith(starts)]

    def _decoded(self, metadata: Any, part: _Part, data: memoryview) -> Iterator[Array]:
        """Decode all the columns that were read, and yield a sample for each row."""
        group, chosen = metadata.row_group(part.group), list(self.series.read_columns) or None
        step = max(1, _PIECE_BYTES * group.num_rows // max(1, group.total_byte_size))
        buffer_bytes = _PIECE_BYTES if step < group.num_rows else 0
        source = FileObject(data, part.start)
        reader = pq.ParquetFile(source, metadata=metadata, pre_buffer=False, buffer_size=buffer_bytes)
        is_as_stated, first = not chosen and self._has_stated_columns(reader.schema_arrow), 0
        for batch in reader.iter_batches(min(step, group.num_rows), [part.group], chosen, use_threads=False):
            wanted = batch[max(0, part.rows.start - first) : part.rows.stop - first]
            if len(wanted) and is_as_stated:
                yield from parquet_columns.joined_rows(wanted, self.series.columns)
            elif len(wanted):
                yield from parquet_columns.largest_values(wanted)
            if (first := first + len(batch)) >= part.rows.stop:
                return

    def _has_stated_columns(self, schema: Any) -> bool:
        stated = [(each.name, parquet_columns.arrow_type(each)) for each in self.series.columns]
        return stated == [(field.name, field.type) for field in schema]

    def probe(self, file: File) -> FileInfo:
        metadata = _metadata(file)
        if self.series.columns and self._has_stated_columns(metadata.schema.to_arrow_schema()):
            return FileInfo(metadata.num_rows, self.series.sample_bytes)
        total = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
        return FileInfo(metadata.num_rows, total / metadata.num_rows if metadata.num_rows else 0)

    def as_stored(self, sample: Array) -> Array:
        if not self.series.columns:
            return sample
        parts = parquet_columns.split(sample[np.newaxis], self.series.columns)
        return np.concatenate([part.view(np.uint8) for part in parts])

    def describe(self, file: File) -> Description:
        metadata = _metadata(file)
        schema = metadata.schema.to_arrow_schema()
        rows = metadata.row_group(0).num_rows if metadata.num_row_groups else 0
        return Description(schema.names, self._has_stated_columns(schema), rows)


def _metadata(file: File) -> Any:
    """Read the metadata from the footer alone. pyarrow would speculatively fetch the last 64 KiB."""
    tail = bytes(file.read(file.size - 8, 8))
    if tail[4:] != _MAGIC:
        raise cut_short(file.size)
    length = int.from_bytes(tail[:4], "little")
    return pq.read_metadata(pa.BufferReader(_MAGIC + file.read(file.size - 8 - length, length) + tail))


def _parts(metadata: Any, chosen: Sequence[int], items: range) -> Iterator[_Part]:
    end = 0
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        first, end = end, end + group.num_rows
        if rows := range(max(first, items.start) - first, min(end, items.stop) - first):
            columns = [group.column(place) for place in chosen]
            starts = [each.dictionary_page_offset or each.data_page_offset for each in columns]
            stop = max(at + each.total_compressed_size for at, each in zip(starts, columns, strict=True))
            yield _Part(index, rows, min(starts), stop - min(starts))
