"""hdf5: datasets `records_0`, `records_1`, ... with the samples on their first axis."""

import contextlib
import io
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import h5py
import numpy as np

from trainmark.data.content import Content
from trainmark.data.files import File, FileObject
from trainmark.data.formats import layouts
from trainmark.data.formats.base import FileInfo, Locate, too_few
from trainmark.data.random_bytes import Array
from trainmark.data.series import Series

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

_METADATA_BYTES = 2048
_MAX_CACHED_FILES = 16384
_CHUNK_CACHE_BYTES = 256 << 20


class _Extent(NamedTuple):
    """The location of a contiguous dataset in its file."""

    offset: int
    samples: int
    sample_bytes: int
    dtype: np.dtype[Any]


class Hdf5(layouts.Hdf5):
    """h5py has one lock for all threads, so it only locates a contiguous dataset, which we then read."""

    def __init__(self, series: Series) -> None:
        super().__init__(series)
        self._extents: dict[str, list[_Extent]] = {}

    def write(self, file: BinaryIO, content: Content) -> None:
        series = self.series
        part = layouts.hdf5_part_shape(series, content.shape)
        shape = (content.count, *part)
        largest = (content.count, *map(max, series.hdf5_max_shape or part, part))
        options: dict[str, object] = {"track_times": False}
        if series.hdf5_chunk_dims or series.hdf5_max_shape or series.compression != "none":
            chunk = tuple(map(min, series.hdf5_chunk_dims or (1, *part), largest))
            options |= {"chunks": chunk, "maxshape": largest}
        if series.compression != "none":
            level = series.compression_level if series.compression == "gzip" else None
            options |= {"compression": series.compression, "compression_opts": level}
        # HDF5 keeps a block for its metadata ahead of the data, but not when it writes through Python.
        tuning = {
            "alignment_threshold": max(_METADATA_BYTES // 2, math.prod(shape) * content.dtype.itemsize),
            "alignment_interval": _METADATA_BYTES,
            "rdcc_nbytes": _CHUNK_CACHE_BYTES,
        }
        with _Output(file) as output, h5py.File(output, "w", libver="latest", **tuning) as h5:
            datasets = [
                h5.create_dataset(f"records_{index}", shape, content.dtype, **options)
                for index in range(series.hdf5_datasets)
            ]
            first = 0
            for block in itertools.takewhile(lambda _: not output.error, content.blocks()):
                parts = block.reshape(len(block), len(datasets), *part)
                for index, dataset in enumerate(datasets):
                    dataset[first : first + len(block)] = parts[:, index]
                first += len(block)
            h5.create_dataset("labels", data=np.zeros(content.count, np.int64), track_times=False)

    def read(self, file: File, items: Sequence[int], decode: bool) -> Iterator[Array | None]:
        if file.name not in self._extents:
            with _records(file) as datasets:
                if not self._note_extents(file, datasets):
                    yield from self._read_chunked(file, datasets, items, decode)
                    return
        extents = self._extents[file.name]
        for item in items:
            parts = []
            for offset, samples, size, dtype in extents:
                if item >= samples:
                    raise too_few(samples, item + 1)
                data = file.read(offset + item * size, size)
                if decode:
                    parts.append(np.frombuffer(data if len(extents) == 1 else bytes(data), dtype))
            yield _concatenate(parts)

    def suffixes(self) -> tuple[str, ...]:
        return ".hdf5", ".h5"

    def locator(self, file: File) -> Locate | None:
        with _records(file) as datasets:
            if len(datasets) > 1 or not self._note_extents(file, datasets):
                return None
        ((offset, samples, size, _),) = self._extents[file.name]

        def locate(item: int) -> tuple[int, int]:
            if item >= samples:
                raise too_few(samples, item + 1)
            return offset + item * size, size

        return locate

    def _note_extents(self, file: File, datasets: list[h5py.Dataset]) -> bool:
        """Return whether the datasets are contiguous. A file's only sample is all of each."""
        if any(dataset.id.get_offset() is None for dataset in datasets):
            return False
        if len(self._extents) >= _MAX_CACHED_FILES:
            self._extents.clear()
        is_one = self.series.samples_per_file == 1
        self._extents[file.name] = [
            _Extent(each.id.get_offset(), 1, each.nbytes, each.dtype)
            if is_one
            else _Extent(each.id.get_offset(), len(each), _sample_bytes(each), each.dtype)
            for each in datasets
        ]
        return True

    def _read_chunked(
        self, file: File, datasets: list[h5py.Dataset], items: Sequence[int], decode: bool
    ) -> Iterator[Array | None]:
        if self.series.samples_per_file > 1:
            yield from _read_rows(file, datasets, items, decode)
        elif decode:
            yield _concatenate([np.asarray(dataset[()]) for dataset in datasets])
        else:
            for dataset in datasets:
                list(_read_rows(file, [dataset], range(len(dataset)), decode))
            yield None

    def probe(self, file: File) -> FileInfo:
        with _records(file) as datasets:
            return FileInfo(min(map(len, datasets)), sum(map(_sample_bytes, datasets)))


def _sample_bytes(dataset: h5py.Dataset) -> int:
    return int(math.prod(dataset.shape[1:]) * dataset.dtype.itemsize)


def _concatenate(parts: list[Array]) -> Array | None:
    return np.concatenate(parts, axis=None) if len(parts) > 1 else parts[0] if parts else None


@contextlib.contextmanager
def _records(file: File) -> Iterator[list[h5py.Dataset]]:
    """Open the `records` datasets in order, or else all but `labels`, at the top level if any are there."""
    with h5py.File(FileObject(file), "r", rdcc_nbytes=_CHUNK_CACHE_BYTES) as h5:
        names = sorted(set(h5) - {"labels"}, key=lambda name: (len(name), name))
        found = [h5[name] for name in [name for name in names if name.startswith("records")] or names]
        if not any(isinstance(each, h5py.Dataset) for each in found):
            h5.visititems(lambda name, each: found.append(each) if name != "labels" else None)
        datasets = [each for each in found if isinstance(each, h5py.Dataset) and each.shape]
        if not datasets or any(each.dtype.hasobject for each in datasets):
            raise ValueError("it has no dataset of numbers, or one whose elements vary in length")
        yield datasets


def _read_rows(
    file: File, datasets: list[h5py.Dataset], items: Sequence[int], decode: bool
) -> Iterator[Array | None]:
    fetched: dict[int, int] = {}
    for item in items:
        if item >= (count := min(map(len, datasets))):
            raise too_few(count, item + 1)
        if decode:
            yield _concatenate([np.asarray(dataset[item]) for dataset in datasets])
            continue
        for index, dataset in enumerate(datasets):
            if dataset.chunks is None:
                dataset[item]
            elif fetched.get(index) != (row := item - item % dataset.chunks[0]):
                fetched[index] = row
                starts = map(range, itertools.repeat(0), dataset.shape[1:], dataset.chunks[1:])
                for corner in itertools.product(*starts):
                    # Not `read_direct_chunk`, which fails when several threads call it at once.
                    if (chunk := dataset.id.get_chunk_info_by_coord((row, *corner))).size:
                        file.read(chunk.byte_offset, chunk.size)
        yield None


class _Output(io.RawIOBase):
    """Defers a write error until HDF5 has closed the file, because an exception can crash the library."""

    def __init__(self, file: BinaryIO) -> None:
        self.error: OSError | None = None
        self._file = file
        self._position = 0
        self._size = 0

    def __exit__(self, *exception: object) -> None:
        if self.error:
            raise self.error

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def write(self, data: "ReadableBuffer", /) -> int:
        size = memoryview(data).nbytes
        with self._deferring_errors():
            self._file.seek(self._position)
            self._file.write(data)
        self._position += size
        self._size = max(self._size, self._position)
        return size

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        view, data = memoryview(buffer).cast("B"), b""
        with self._deferring_errors():
            self._file.seek(self._position)
            data = self._file.read(len(view))
        view[:] = data.ljust(len(view), b"\0")
        self._position += len(view)
        return len(view)

    def truncate(self, size: int | None = None, /) -> int:
        self._size = self._position if size is None else size
        with self._deferring_errors():
            self._file.truncate(self._size)
        return self._size

    @contextlib.contextmanager
    def _deferring_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error
