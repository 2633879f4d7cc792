"""png and jpeg: one image in a file."""

import io
from typing import IO, BinaryIO

import numpy as np
from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin

from trainmark.data.content import Content
from trainmark.data.files import File, FileObject, cut_short
from trainmark.data.formats import layouts
from trainmark.data.formats.base import FileInfo
from trainmark.data.random_bytes import Array

_TAIL_BYTES = 64


class Png(layouts.Png):
    def write(self, file: BinaryIO, content: Content) -> None:
        # Random pixels end up in stored blocks at any level, and level 0 does not first try to compress them.
        file.write(_encoded(content.block(0, 1)[0], "PNG", compress_level=0))

    def decode(self, data: memoryview) -> list[Array]:
        self.check(data)
        return [np.asarray(_open(io.BytesIO(data)))]

    def check(self, data: memoryview) -> int:
        end = _end_marker(data)
        # Cameras append data of their own, so the marker may lie further back.
        if end not in bytes(data[-_TAIL_BYTES:]) and end not in bytes(data):
            raise cut_short(len(data))
        return 1

    def probe(self, file: File) -> FileInfo:
        end, tail = _end_marker(file.read(0, 4)), min(file.size, _TAIL_BYTES)
        if end not in bytes(file.read(file.size - tail, tail)):
            self.check(file.read(0, file.size))
        image = _open(io.BufferedReader(FileObject(file), 4096))
        return FileInfo(1, image.width * image.height * len(image.getbands()))


class Jpeg(Png, layouts.Jpeg):
    def suffixes(self) -> tuple[str, ...]:
        return ".jpeg", ".jpg"

    def write(self, file: BinaryIO, content: Content) -> None:
        file.write(_encoded(content.block(0, 1)[0], "JPEG"))

    def as_stored(self, sample: Array) -> Array:
        return self.decode(_encoded(sample, "JPEG"))[0]


def _encoded(sample: Array, kind: str, **options: int) -> memoryview:
    file = io.BytesIO()  # given a real file, Pillow writes to its descriptor and overlooks a short write
    Image.fromarray(sample[..., 0] if sample.shape[2:] == (1,) else sample).save(file, kind, **options)
    return file.getbuffer()


def _end_marker(head: memoryview) -> bytes:
    return b"IEND" if bytes(head[:4]) == b"\x89PNG" else b"\xff\xd9"


def _open(file: IO[bytes]) -> ImageFile.ImageFile:
    """Open an image by its magic bytes, as suffixes can be wrong. `Image.open` would refuse a huge one."""
    is_png = file.read(4) == b"\x89PNG"
    file.seek(0)
    return PngImagePlugin.PngImageFile(file) if is_png else JpegImagePlugin.JpegImageFile(file)
