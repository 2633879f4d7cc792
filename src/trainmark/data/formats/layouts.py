"""The settings that each built-in format accepts, and the sizes of its files.

`--plan` needs only this module, so it imports neither NumPy nor a format's library. The other modules of this
package add reading and writing, in subclasses of the same names.
"""

from typing import ClassVar

from trainmark.core.errors import UsageError
from trainmark.core.keys import show
from trainmark.data.formats import parquet_sizes
from trainmark.data.formats.base import Format
from trainmark.data.formats.example import framed_bytes
from trainmark.data.series import Series
from trainmark.workload.values import ITEM_BYTES

ROW_GROUP_BYTES = 8 << 20
"""The most that a row group of a generated parquet file holds, unless one sample is larger."""
TF_BUFFER_BYTES = 256 << 10
"""The buffer through which tf.data reads TFRecord files whose records are smaller than that."""
TAR_BLOCK_BYTES = 512
MEGATRON_TYPES = ("uint8", "int8", "int16", "int32", "int64", "float64", "float32", "uint16")
"""Megatron's index gives the type of its tokens as a position in this list, counted from 1."""

_MAX_JPEG_SIDE = 65500
_MAX_PARQUET_VALUE_BYTES = 2**31 - 2**20
_CSV_ENDINGS = {"none": "", "gzip": ".gz", "bz2": ".bz2", "xz": ".xz", "zip": ".zip"}
# The mean number of characters in a random element, with its comma.
_CSV_WIDTHS = {"uint8": 3.58, "int8": 3.66, "uint16": 5.84, "int16": 6.17, "uint32": 10.75, "int32": 11.0}


class Npy(Format):
    seeks = False
    file_overhead_bytes = 128

    def writing_bytes(self) -> int:
        """Interleaved samples must all be in memory at once, while a single sample is streamed."""
        count = self.series.samples_per_file
        return count * self.series.sample_bytes if count > 1 else 0


class Npz(Npy):
    compressions = ("zip", "gzip", "bz2", "xz")
    sample_overhead_bytes, file_overhead_bytes = 8, 490


class Png(Format):
    _channels: ClassVar[tuple[int, ...]] = (1, 3, 4)

    @classmethod
    def adapt(cls, series: Series) -> Series:
        if series.samples_per_file != 1:
            raise UsageError(
                f"a {series.format_name} file holds 1 sample, and dataset.num_samples_per_file is "
                f"{series.samples_per_file}; set it to 1"
            )
        dims = series.mean_shape
        if len(dims) != 2 and not (len(dims) == 3 and dims[2] in cls._channels):
            raise UsageError(
                f"dataset.record_dims of a {series.format_name} image must be [rows,columns] or "
                f"[rows,columns,channels], with {' or '.join(map(str, cls._channels))} channels"
            )
        return super().adapt(series).model_copy(update={"dtype": "uint8"})

    @classmethod
    def file_bytes(cls, series: Series, sample_bytes: float) -> float:
        return sample_bytes if series.raw else sample_bytes * 1.0005 + float(sample_bytes**0.5) + 68


class Jpeg(Png):
    _channels = (1, 3)

    @classmethod
    def adapt(cls, series: Series) -> Series:
        if max(series.mean_shape) > _MAX_JPEG_SIDE and not series.raw:
            raise UsageError(
                f"a side of a jpeg image is at most {_MAX_JPEG_SIDE:,} pixels, and these records need "
                f"{max(series.mean_shape):,}; choose smaller records or another format"
            )
        return super().adapt(series)

    @classmethod
    def file_bytes(cls, series: Series, sample_bytes: float) -> float:
        return sample_bytes if series.raw else sample_bytes * 0.6 + 330


class Csv(Format):
    seeks = False
    compressions = ("gzip", "bz2", "xz", "zip")

    @classmethod
    def adapt(cls, series: Series) -> Series:
        return super().adapt(series).model_copy(update={"suffix": "csv" + _CSV_ENDINGS[series.compression]})

    @classmethod
    def file_bytes(cls, series: Series, sample_bytes: float) -> float:
        elements = series.samples_per_file * sample_bytes / ITEM_BYTES[series.dtype]
        return elements * _CSV_WIDTHS.get(series.dtype, 24) * (1 if series.compression == "none" else 0.45)


class Hdf5(Format):
    access = "random"
    compressions = ("gzip", "lzf")
    sample_overhead_bytes, file_overhead_bytes = 8, 2048

    @classmethod
    def adapt(cls, series: Series) -> Series:
        parts, first = series.hdf5_datasets, series.mean_shape[0]
        if parts > 1 and (series.record_stdev or first % parts):
            raise UsageError(
                f"dataset.hdf5.num_dset_per_record={parts} must divide a sample's first dimension, which "
                f"{'varies' if series.record_stdev else f'is {first}'}; set dataset.record_dims"
            )
        shape = (series.samples_per_file, *hdf5_part_shape(series, series.mean_shape))
        chunk, largest = series.hdf5_chunk_dims, series.hdf5_max_shape
        if largest and (len(largest) != len(shape) - 1 or any(map(int.__lt__, largest, shape[1:]))):
            raise UsageError(f"dataset.hdf5.max_shape={show(largest)} must cover {show(shape[1:])}")
        if chunk and len(chunk) != len(shape):
            raise UsageError(f"dataset.hdf5.chunk_dims={show(chunk)} needs as many values as {show(shape)}")
        return super().adapt(series)


def hdf5_part_shape(series: Series, shape: tuple[int, ...]) -> tuple[int, ...]:
    first = shape[0] // series.hdf5_datasets
    return shape[1:] if first == 1 and len(series.dims) > 1 else (first, *shape[1:])


class TfRecord(Format):
    seeks = False
    access = "sequential"

    @classmethod
    def file_bytes(cls, series: Series, sample_bytes: float) -> float:
        return series.samples_per_file * framed_bytes(int(sample_bytes))


class IndexedBinary(Format):
    seeks = False
    access = "random"

    def writing_bytes(self) -> int:
        return 0


class MappedIndexedBinary(IndexedBinary):
    mapped = True


class Parquet(Format):
    seeks = False
    access = "sequential"
    compressions = ("gzip",)
    sample_overhead_bytes, file_overhead_bytes = 12, 400

    @classmethod
    def adapt(cls, series: Series) -> Series:
        if series.group_rows:
            series = series.model_copy(update={"dtype": "uint8"})
        if row_bytes := sum(each.size_bytes for each in series.columns):
            sizes = {
                "dims": (row_bytes,),
                "record_bytes": float(row_bytes),
                "record_stdev": 0.0,
                "first_number": 0,
            }
            series = series.model_copy(update=sizes)
        if series.sample_bytes > _MAX_PARQUET_VALUE_BYTES:
            raise UsageError("a parquet value is under 2 GiB; choose smaller records or another format")
        return super().adapt(series)

    @classmethod
    def file_bytes(cls, series: Series, sample_bytes: float) -> float:
        if not series.group_rows:
            return super().file_bytes(series, sample_bytes)
        return sum(parquet_sizes.estimate(series, sample_bytes))

    def writing_bytes(self) -> int:
        """pyarrow takes a row group as a whole."""
        return max(1, self.series.group_rows) * self.series.sample_bytes


class WebDataset(Format):
    seeks = False
    access = "sequential"

    @classmethod
    def adapt(cls, series: Series) -> Series:
        return super().adapt(series).model_copy(update={"suffix": "tar"})

    @classmethod
    def file_bytes(cls, series: Series, sample_bytes: float) -> float:
        """An image and its caption each have a header, and are padded to whole blocks. Two blocks end it."""
        padded = sample_bytes + -sample_bytes % TAR_BLOCK_BYTES
        return series.samples_per_file * (padded + 3 * TAR_BLOCK_BYTES) + 2 * TAR_BLOCK_BYTES


class Megatron(IndexedBinary):
    @classmethod
    def adapt(cls, series: Series) -> Series:
        if series.dtype not in MEGATRON_TYPES:
            raise UsageError(
                f"dataset.record_element_type={series.dtype}: megatron takes {', '.join(MEGATRON_TYPES)}"
            )
        return super().adapt(series).model_copy(update={"suffix": "bin"})


class Synthetic(Format):
    access = "none"

    @classmethod
    def file_bytes(cls, series: Series, sample_bytes: float) -> float:
        return len(str(series.first_number + series.files))

    def writing_bytes(self) -> int:
        return 0
