"""png and jpeg: one image in a file."""

import io
from typing import IO, BinaryIO

import numpy as np
from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin

from trainmark.data.content import Content
from trainmark.data.files import File, Stream, cut_short
from trainmark.data.formats import layouts
from trainmark.data.formats.base import FileInfo
from trainmark.data.random_bytes import Array

_TAIL_BYTES = 64


class Png(layouts.Png):
    def write(self, file: BinaryIO, content: Content) -> None:
        # Random pixels end up in stored blocks at any level, and level 0 does not first try to pack them.
        file.write(_encoded(content.block(0, 1)[0], "PNG", compress_level=0))

    def decode(self, data: memoryview) -> list[Array]:
        return [_decode(data)]

    def check(self, data: memoryview) -> int:
        return _check(data)

    def probe(self, file: File) -> FileInfo:
        return _probe(file)


class Jpeg(layouts.Jpeg):
    def suffixes(self) -> tuple[str, ...]:
        return ".jpeg", ".jpg"

    def write(self, file: BinaryIO, content: Content) -> None:
        file.write(_encoded(content.block(0, 1)[0], "JPEG"))

    def decode(self, data: memoryview) -> list[Array]:
        return [_decode(data)]

    def check(self, data: memoryview) -> int:
        return _check(data)

    def probe(self, file: File) -> FileInfo:
        return _probe(file)

    def as_stored(self, sample: Array) -> Array:
        return _decode(_encoded(sample, "JPEG"))


def _encoded(sample: Array, kind: str, **options: int) -> memoryview:
    file = io.BytesIO()  # given a real file, Pillow writes to its descriptor and overlooks a short write
    Image.fromarray(sample[..., 0] if sample.shape[2:] == (1,) else sample).save(file, kind, **options)
    return file.getbuffer()


def _decode(data: memoryview) -> Array:
    _check(data)
    return np.asarray(_open(io.BytesIO(data)))


def _check(data: memoryview) -> int:
    end = _end_mark(data)
    # Cameras append data of their own, so the mark may lie further back.
    if end not in bytes(data[-_TAIL_BYTES:]) and end not in bytes(data):
        raise cut_short(len(data))
    return 1


def _probe(file: File) -> FileInfo:
    end, tail = _end_mark(file.read(0, 4)), min(file.size, _TAIL_BYTES)
    if end not in bytes(file.read(file.size - tail, tail)):
        _check(file.read(0, file.size))
    image = _open(io.BufferedReader(Stream(file), 4096))
    return FileInfo(1, image.width * image.height * len(image.getbands()))


def _end_mark(head: memoryview) -> bytes:
    return b"IEND" if bytes(head[:4]) == b"\x89PNG" else b"\xff\xd9"


def _open(file: IO[bytes]) -> ImageFile.ImageFile:
    """By its first bytes, since names lie, and without `Image.open`, which refuses very large images."""
    is_png = file.read(4) == b"\x89PNG"
    file.seek(0)
    return PngImagePlugin.PngImageFile(file) if is_png else JpegImagePlugin.JpegImageFile(file)
