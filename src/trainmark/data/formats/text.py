"""csv: a line of decimal numbers for each sample."""

import bz2
import contextlib
import gzip
import io
import lzma
import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from trainmark.data.content import Content
from trainmark.data.files import File, FileObject
from trainmark.data.formats import layouts
from trainmark.data.formats.base import FileInfo
from trainmark.data.random_bytes import Array
from trainmark.workload.values import ITEM_BYTES

_MAGIC = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"PK\x03\x04")
_PIECE = 1 << 16
_BYTE_TEXT = np.array([f"{value},".encode() for value in range(256)], "S4")


class Csv(layouts.Csv):
    def suffixes(self) -> tuple[str, ...]:
        return ".csv", f".{self.series.suffix}"

    def write(self, file: BinaryIO, content: Content) -> None:
        with self._compressing(file) as text:
            for sample in content.samples():
                row = sample.reshape(-1)
                for start in range(0, len(row), _PIECE):
                    piece = _with_commas(row[start : start + _PIECE])
                    text.write(piece if start + _PIECE < len(row) else piece[:-1] + b"\n")

    def decode(self, data: memoryview) -> Array:
        text = _decompress(data)
        try:
            lines = np.loadtxt(io.BytesIO(text), self.series.dtype, delimiter=",", ndmin=2)
        except ValueError:
            lines = np.loadtxt(io.BytesIO(text), np.float64, delimiter=",", ndmin=2)
        return lines.reshape(1, -1) if self.series.samples_per_file == 1 else lines

    def check(self, data: memoryview) -> int | None:
        if bytes(data[:6]).startswith(_MAGIC):
            return None
        _require_last_line(data)
        return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))

    def probe(self, file: File) -> FileInfo:
        text = _decompress(file.read(0, file.size))
        elements = text.count(b",", 0, text.index(b"\n")) + 1
        return FileInfo(text.count(b"\n"), elements * ITEM_BYTES[self.series.dtype])

    @contextlib.contextmanager
    def _compressing(self, file: BinaryIO) -> Iterator[Any]:
        level = max(1, self.series.compression_level)
        with contextlib.ExitStack() as stack:
            match self.series.compression:
                case "gzip":
                    yield stack.enter_context(gzip.GzipFile("", "wb", level, file, mtime=0))
                case "bz2":
                    yield stack.enter_context(bz2.BZ2File(file, "wb", compresslevel=level))
                case "xz":
                    yield stack.enter_context(lzma.LZMAFile(file, "wb", preset=level))
                case "zip":
                    archive = zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=level)
                    stack.enter_context(archive)
                    yield stack.enter_context(archive.open("samples.csv", "w", force_zip64=True))
                case _:
                    yield file


def _with_commas(elements: Array) -> bytes:
    if elements.dtype == np.uint8:
        padded: bytes = _BYTE_TEXT[elements].tobytes()
        return padded.replace(b"\0", b"")
    return (",".join(map(str, elements.tolist())) + ",").encode()


def _decompress(data: memoryview) -> bytes:
    """Decompress according to the magic bytes, because DLIO gives a gzip file the suffix `.csv`."""
    text = bytes(data)
    for magic, unpack in zip(_MAGIC, (gzip.decompress, bz2.decompress, lzma.decompress, _unzip), strict=True):
        if text.startswith(magic):
            text = unpack(text)
            break
    _require_last_line(text)
    return text


def _unzip(data: bytes) -> bytes:
    with zipfile.ZipFile(FileObject(memoryview(data))) as archive:
        return archive.read(archive.infolist()[0])


def _require_last_line(text: bytes | memoryview) -> None:
    if text[-1:] != b"\n":
        raise ValueError("it is cut short: its last line does not end with a line break")
