"""png and jpeg: one image in a file, or its raw bytes as in MLPerf Storage v3.0."""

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
        if self.series.raw:
            for chunk in content.chunks():
                file.write(chunk.data)
        else:
            file.write(self._encode(content.block(0, 1)[0]))

    def _encode(self, sample: Array) -> memoryview:
        # Random pixels end up in stored blocks at any level, and level 0 does not first try to compress them.
        return _encoded(sample, "PNG", compress_level=0)

    def decode(self, data: memoryview) -> list[Array]:
        self.check(data)
        return [np.frombuffer(data, np.uint8) if self.series.raw else np.asarray(_open(io.BytesIO(data)))]

    def check(self, data: memoryview) -> int:
        if self.series.raw:
            if len(data) < (least := 1 if self.series.record_stdev else self.series.sample_bytes):
                raise cut_short(len(data), least)
            return 1
        end = _end_marker(data)
        # Cameras append data of their own, so the marker may lie further back.
        if end not in bytes(data[-_TAIL_BYTES:]) and end not in bytes(data):
            raise cut_short(len(data))
        return 1

    def probe(self, file: File) -> FileInfo:
        if self.series.raw and file.name.lower().endswith(self.suffixes()):  # only its name marks a raw file
            if not file.size:
                raise cut_short(0)
            return FileInfo(1, file.size)
        end, tail = _end_marker(file.read(0, 4)), min(file.size, _TAIL_BYTES)
        if end not in bytes(file.read(file.size - tail, tail)):
            self.check(file.read(0, file.size))
        image = _open(io.BufferedReader(FileObject(file), 4096))
        return FileInfo(1, image.width * image.height * len(image.getbands()))


class Jpeg(Png, layouts.Jpeg):
    def suffixes(self) -> tuple[str, ...]:
        return ".jpeg", ".jpg"

    def _encode(self, sample: Array) -> memoryview:
        return _encoded(sample, "JPEG")

    def as_stored(self, sample: Array) -> Array:
        return sample if self.series.raw else self.decode(self._encode(sample))[0]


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
