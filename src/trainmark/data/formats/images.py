"""png and jpeg: one image in a file."""

import io
from typing import IO, BinaryIO, ClassVar

import numpy as np
from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin

from trainmark.core.errors import UsageError
from trainmark.data.content import Array, Content
from trainmark.data.files import File, Stream, cut_short
from trainmark.data.formats.base import Format, Holding
from trainmark.data.series import Series

_TAIL_BYTES = 64
_LONGEST_JPEG_SIDE = 65500
_JPEG_RATIO = 0.6


class Png(Format):
    _channels: ClassVar[tuple[int, ...]] = (1, 3, 4)

    @classmethod
    def adapt(cls, series: Series) -> Series:
        if series.samples_per_file != 1:
            raise UsageError(
                f"a {series.format} file holds 1 sample, and dataset.num_samples_per_file is "
                f"{series.samples_per_file}; set it to 1"
            )
        dims = series.mean_shape
        if len(dims) != 2 and not (len(dims) == 3 and dims[2] in cls._channels):
            raise UsageError(
                f"dataset.record_dims of a {series.format} image must be [rows,columns] or "
                f"[rows,columns,channels], with {' or '.join(map(str, cls._channels))} channels"
            )
        return super().adapt(series).model_copy(update={"dtype": "uint8"})

    def file_bytes(self, sample_bytes: float) -> float:
        return sample_bytes * 1.0005 + sample_bytes**0.5 + 68

    def write(self, file: BinaryIO, content: Content) -> None:
        # Random pixels end up in stored blocks at any level, and level 0 does not first try to pack them.
        _image(content.block(0, 1)[0]).save(file, "PNG", compress_level=0)

    def decode(self, data: memoryview) -> list[Array]:
        self.check(data)
        return [np.asarray(_open(io.BytesIO(data)))]

    def check(self, data: memoryview) -> int:
        end = _end_mark(data)
        # Cameras append data of their own, so the mark may lie further back.
        if end not in bytes(data[-_TAIL_BYTES:]) and end not in bytes(data):
            raise cut_short(len(data))
        return 1

    def probe(self, file: File) -> Holding:
        end, tail = _end_mark(file.read(0, 4)), min(file.size, _TAIL_BYTES)
        if end not in bytes(file.read(file.size - tail, tail)):
            self.check(file.read(0, file.size))
        image = _open(io.BufferedReader(Stream(file), 4096))
        return Holding(1, image.width * image.height * len(image.getbands()))


class Jpeg(Png):
    _channels = (1, 3)

    @classmethod
    def adapt(cls, series: Series) -> Series:
        if max(series.mean_shape) > _LONGEST_JPEG_SIDE:
            raise UsageError(
                f"a side of a jpeg image is at most {_LONGEST_JPEG_SIDE:,} pixels, and these records need "
                f"{max(series.mean_shape):,}; choose smaller records or another format"
            )
        return super().adapt(series)

    def suffixes(self) -> tuple[str, ...]:
        return ".jpeg", ".jpg"

    def file_bytes(self, sample_bytes: float) -> float:
        return sample_bytes * _JPEG_RATIO + 330

    def write(self, file: BinaryIO, content: Content) -> None:
        file.write(_as_jpeg(content.block(0, 1)[0]))

    def as_stored(self, sample: Array) -> Array:
        return self.decode(_as_jpeg(sample))[0]


def _image(sample: Array) -> Image.Image:
    return Image.fromarray(sample[..., 0] if sample.shape[2:] == (1,) else sample)


def _as_jpeg(sample: Array) -> memoryview:
    file = io.BytesIO()  # given a real file, Pillow writes to its descriptor and overlooks a short write
    _image(sample).save(file, "JPEG")
    return file.getbuffer()


def _end_mark(head: memoryview) -> bytes:
    return b"IEND" if head[:4] == b"\x89PNG" else b"\xff\xd9"


def _open(file: IO[bytes]) -> ImageFile.ImageFile:
    """By its first bytes, since names lie, and without `Image.open`, which refuses very large images."""
    is_png = file.read(4) == b"\x89PNG"
    file.seek(0)
    return PngImagePlugin.PngImageFile(file) if is_png else JpegImagePlugin.JpegImageFile(file)
