"""npy and npz: one array in a file, with the samples on its last axis."""

import functools
import io
import math
import struct
import zipfile
from typing import IO, Any, BinaryIO, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from trainmark.data.content import Content
from trainmark.data.files import File, FileObject, cut_short
from trainmark.data.formats import layouts
from trainmark.data.formats.base import FileInfo
from trainmark.data.random_bytes import Array
from trainmark.data.series import Series

_ZIP_METHODS = {
    "none": zipfile.ZIP_STORED,
    "zip": zipfile.ZIP_DEFLATED,
    "gzip": zipfile.ZIP_DEFLATED,
    "bz2": zipfile.ZIP_BZIP2,
    "xz": zipfile.ZIP_LZMA,
}

_HEAD_BYTES = 4096
_ZIP_END = b"PK\x05\x06"
_ZIP_END_BYTES = 22
_ZIP_ENTRY = struct.Struct("<26xHH")
# The start of an archive as NumPy writes it: flags, method, checksum, and for `x.npy` its 64-bit size.
_FIRST_ENTRY = struct.Struct("<4s2xHH4xI8x11s2xQ8x")
_PLAIN_X = b"\x05\x00\x14\x00x.npy\x01\x00"


class _Header(NamedTuple):
    start: int
    end: int
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]

    @property
    def info(self) -> FileInfo:
        return FileInfo(self.shape[-1], math.prod(self.shape[:-1]) * self.dtype.itemsize)


def _header(head: memoryview | bytes, size: int) -> _Header:
    if len(head) < 12:
        raise cut_short(size)
    if head[:6] != b"\x93NUMPY":
        raise ValueError("it is not a NumPy array")
    width = 2 if head[6] == 1 else 4
    if (start := 8 + width + int.from_bytes(head[8 : 8 + width], "little")) > size:
        raise cut_short(size, start)
    header = _parse_header(bytes(head[:start]))
    if header.end > size:
        raise cut_short(size, header.end)
    return header


@functools.lru_cache(maxsize=1024)
def _parse_header(text: bytes) -> _Header:
    file, npy = io.BytesIO(text), np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded")
    shape = shape or (1,)
    return _Header(len(text), len(text) + math.prod(shape) * dtype.itemsize, shape, fortran, dtype)


def samples_of(array: Array) -> Array:
    return array.transpose(array.ndim - 1, *range(array.ndim - 1))


def _decode(data: memoryview, series: Series) -> Array:
    """A file's only sample is the whole array, whatever its shape."""
    header = _header(data, len(data))
    flat = np.frombuffer(data[header.start : header.end], header.dtype)
    if series.samples_per_file == 1 and header.shape[-1] != 1:
        return flat[None]
    return samples_of(flat.reshape(header.shape, order="F" if header.fortran else "C"))


class _ChecksumWriter:
    """Forwards writes to a file, and keeps their total size and CRC-32."""

    def __init__(self, file: IO[bytes]) -> None:
        self.size = self.crc = 0
        self._file = file

    def write(self, data: bytes | memoryview) -> None:
        self.crc = zlib_ng.crc32(data, self.crc)
        self.size += self._file.write(data)


def _write(file: IO[bytes] | _ChecksumWriter, content: Content) -> None:
    header = {"descr": content.dtype.str, "fortran_order": False, "shape": (*content.shape, content.count)}
    np.lib.format.write_array_header_1_0(file, header)
    if content.count == 1:
        for chunk in content.chunks():
            file.write(chunk.data)
        return
    elements = content.block(0, content.count).reshape(content.count, -1).T
    step = max(1, 2**20 // content.count)
    for start in range(0, len(elements), step):
        file.write(elements[start : start + step].tobytes())


class Npy(layouts.Npy):
    def write(self, file: BinaryIO, content: Content) -> None:
        _write(file, content)

    def decode(self, data: memoryview) -> Array:
        return _decode(data, self.series)

    def check(self, data: memoryview) -> int:
        return _header(data, len(data)).shape[-1]

    def probe(self, file: File) -> FileInfo:
        return _header(file.read(0, min(file.size, _HEAD_BYTES)), file.size).info


class Npz(layouts.Npz):
    def write(self, file: BinaryIO, content: Content) -> None:
        method, level = _ZIP_METHODS[self.series.compression], max(1, self.series.compression_level)
        with zipfile.ZipFile(file, "w", method, compresslevel=level) as archive:
            if method == zipfile.ZIP_STORED and file.seekable():
                _add_uncompressed(archive, file, content)
            else:
                with archive.open("x.npy", "w", force_zip64=True) as entry:
                    _write(entry, content)
            with archive.open("y.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, np.zeros(content.count, np.int64))

    def decode(self, data: memoryview) -> Array:
        """Decode as `numpy.load` does, including the checksum, but without copying the array."""
        self.check(data)
        start = _FIRST_ENTRY.size
        magic, flags, method, crc, name, size = _FIRST_ENTRY.unpack(bytes(data[:start]).ljust(start))
        if (magic, flags, method, name) != (b"PK\x03\x04", 0, zipfile.ZIP_STORED, _PLAIN_X):
            archive, entry = _open(FileObject(data))
            if entry.compress_type != zipfile.ZIP_STORED:
                return _decode(memoryview(archive.read(entry)), self.series)
            start, size, crc = entry.header_offset + _ZIP_ENTRY.size, entry.file_size, entry.CRC
            start += sum(_ZIP_ENTRY.unpack_from(data, entry.header_offset))
        if zlib_ng.crc32(stored := data[start : start + size]) != crc:
            raise ValueError("it is damaged: the checksum of its array is wrong")
        return _decode(stored, self.series)

    def check(self, data: memoryview) -> None:
        plain_end = data[-_ZIP_END_BYTES : 4 - _ZIP_END_BYTES] == _ZIP_END
        if not plain_end and not zipfile.is_zipfile(FileObject(data)):
            raise cut_short(len(data))

    def probe(self, file: File) -> FileInfo:
        archive, entry = _open(FileObject(file))
        with archive.open(entry) as array:
            return _header(array.read(_HEAD_BYTES), entry.file_size).info


def _add_uncompressed(archive: zipfile.ZipFile, file: BinaryIO, content: Content) -> None:
    """Add `x.npy` as `archive.open` would, but with a checksum that is many times faster than zlib's."""
    entry = zipfile.ZipInfo("x.npy")
    entry.external_attr, entry.header_offset, entry.CRC = 0o600 << 16, 0, 0
    file.write(entry.FileHeader(zip64=True))
    _write(writer := _ChecksumWriter(file), content)
    entry.CRC, entry.file_size, entry.compress_size = writer.crc, writer.size, writer.size
    archive.start_dir = file.tell()
    file.seek(0)
    file.write(entry.FileHeader(zip64=True))
    archive.filelist.append(entry)


def _open(stream: FileObject) -> tuple[zipfile.ZipFile, zipfile.ZipInfo]:
    """Open the archive, and return it with its array `x`, or else its largest array."""
    archive = zipfile.ZipFile(stream)
    if not (entries := archive.infolist()):
        raise ValueError("it holds no array")
    return archive, max(entries, key=lambda entry: (entry.filename == "x.npy", entry.file_size))
