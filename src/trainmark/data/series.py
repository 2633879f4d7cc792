"""A series describes the files of one split: their names, and what each contains."""

import functools
import math
from collections.abc import Callable, Iterator

from pydantic import BaseModel, ConfigDict

from trainmark.core.plug_ins import BUILT_IN_PREFIX
from trainmark.workload.built_ins import BUILT_IN, bare_name
from trainmark.workload.listings import Split
from trainmark.workload.parquet import DEFAULT_GROUP_ROWS, Column
from trainmark.workload.schema import Workload
from trainmark.workload.values import ITEM_BYTES, ElementType, Total

_DLIO_SHAPE_SEED = 10
# Never add to these. In a manifest any other bare name is a plug-in's, even once a built-in has that name.
_ORIGINAL_FORMATS = (
    *("npz", "npy", "png", "jpeg", "hdf5", "csv", "tfrecord"),
    *("indexed_binary", "mmap_indexed_binary", "parquet", "synthetic"),
)


class Series(BaseModel):
    """Everything that decides the files' names and contents. Manifests store it.

    Plug-ins may use `samples_per_file`, `dtype`, `compression`, `compression_level` and `sample_bytes`.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    split: Split
    format: str
    """The format's key, but `trainmark:NAME` for a later built-in, and NAME for a plug-in of its name."""
    suffix: str
    prefix: str
    files: Total
    subfolders: Total
    first_number: Total
    """DLIO numbers the valid files after the train files, and draws their shapes in that order."""
    samples_per_file: Total
    record_bytes: float
    record_stdev: float
    dims: tuple[int, ...]
    dtype: ElementType
    compression: str
    compression_level: int
    hdf5_datasets: int
    hdf5_chunk_dims: tuple[int, ...]
    hdf5_max_shape: tuple[int, ...]
    seed: Total
    # A manifest leaves out the following fields if they have their defaults, so earlier releases can read it.
    raw: bool = False
    """Whether an image file holds its sample's bytes alone, as in MLPerf Storage v3.0."""
    group_rows: Total = 0
    """The rows in a parquet row group. If set, files are laid out as by the MLCommons fork of DLIO."""
    batch_rows: Total = 0
    """If set, a row group also ends after each multiple of this many rows."""
    columns: tuple[Column, ...] = ()
    read_columns: tuple[str, ...] = ()
    """The parquet columns that a reader fetches, or none for all. Only a reader's copy has them."""

    @property
    def format_name(self) -> str:
        return bare_name(self.format)

    @property
    def mean_shape(self) -> tuple[int, ...]:
        return self.dims or (math.isqrt(int(self.record_bytes)),) * 2

    @property
    def sample_bytes(self) -> int:
        """The size of a sample that has the mean shape."""
        return math.prod(self.mean_shape) * ITEM_BYTES[self.dtype]

    def namer(self) -> Callable[[int], str]:
        """Return a function that maps a file's index to its path in the data folder."""
        head, tail, folders = f"{self.prefix}_", f"_of_{self.files}.{self.suffix}", self.subfolders
        split, digits, folder_digits = self.split, len(str(self.files)), len(str(folders))
        if not folders:
            return lambda index: f"{split}/{head}{str(index).zfill(digits)}{tail}"
        return lambda index: (
            f"{split}/{str(index % folders).zfill(folder_digits)}/{head}{str(index).zfill(digits)}{tail}"
        )

    def indexer(self) -> Callable[[str], int | None]:
        """Return the inverse of `namer`, which gives None for a path that is not in this series."""
        name_of, tail, digits = self.namer(), f"_of_{self.files}.{self.suffix}", len(str(self.files))

        def index_of(name: str) -> int | None:
            number = name.removesuffix(tail)[-digits:]
            if number.isascii() and number.isdigit() and int(number) < self.files:
                return int(number) if name_of(int(number)) == name else None
            return None

        return index_of

    def shape(self, index: int) -> tuple[int, ...]:
        """Return the shape of the samples in one file."""
        if not self.record_stdev:
            return self.mean_shape
        sigma = self.record_stdev / (2 * math.sqrt(self.record_bytes))
        sides = _drawn_sides(self.mean_shape[0], sigma, self.first_number + self.files)
        start = 2 * (self.first_number + index)
        return tuple(sides[start : start + 2])

    def row_groups(self) -> Iterator[range]:
        """Yield the rows of each group in a parquet file that has `group_rows`."""
        for batch in range(0, self.samples_per_file, self.batch_rows or self.samples_per_file):
            end = min(batch + (self.batch_rows or self.samples_per_file), self.samples_per_file)
            for first in range(batch, end, self.group_rows):
                yield range(first, min(first + self.group_rows, end))

    def has_names_of(self, other: "Series") -> bool:
        """Whether both series have the same format and the same file names."""
        same_names = bool(self.files and other.files) and self.namer()(0) == other.namer()(0)
        return same_names and self.format == other.format


def series_of(workload: Workload, split: Split) -> Series:
    """Return the series that the workload asks for. `Format.adapt` then fits it to the format."""
    dataset, training = workload.dataset, split == "train"
    subfolders = dataset.num_subfolders_train if training else dataset.num_subfolders_eval
    numbered = not training and (dataset.record_length_bytes_stdev or workload.format_key == "synthetic")
    is_image = workload.format_key in ("png", "jpeg")
    group_rows, batch_rows = _row_groups(workload)
    return Series(
        split=split,
        format=_recorded_format(workload.format_key),
        suffix=bare_name(dataset.format),
        prefix=dataset.file_prefix,
        files=dataset.files_in_train if training else dataset.num_files_eval,
        subfolders=subfolders if subfolders > 1 else 0,
        first_number=dataset.files_in_train if numbered else 0,
        samples_per_file=dataset.num_samples_per_file,
        record_bytes=dataset.record_length_bytes,
        record_stdev=dataset.record_length_bytes_stdev,
        dims=dataset.record_dims,
        dtype=dataset.record_element_type,
        compression=dataset.compression,
        compression_level=dataset.compression_level,
        hdf5_datasets=dataset.hdf5.num_dset_per_record,
        hdf5_chunk_dims=dataset.hdf5.chunk_dims,
        hdf5_max_shape=dataset.hdf5.max_shape,
        seed=workload.train.seed,
        raw=is_image and workload.mlperf.edition == "3.0" and workload.loader_key != "native_dali",
        group_rows=group_rows,
        batch_rows=batch_rows,
        columns=dataset.parquet.columns if group_rows else (),
    )


def _row_groups(workload: Workload) -> tuple[int, int]:
    """Return `group_rows` and `batch_rows`, in such a way that equal files give equal values."""
    parquet, samples = workload.dataset.parquet, workload.dataset.num_samples_per_file
    if workload.format_key != "parquet" or not (parquet.is_stated or workload.mlperf.edition == "3.0"):
        return 0, 0
    batch_rows = min(parquet.generation_batch_size or samples, samples)
    group_rows = min(parquet.row_group_size or DEFAULT_GROUP_ROWS, batch_rows)
    return group_rows, batch_rows if batch_rows % group_rows and batch_rows < samples else 0


def _recorded_format(key: str) -> str:
    if bare_name(key) in _ORIGINAL_FORMATS:
        return key
    return BUILT_IN_PREFIX + key if key in BUILT_IN["format"] else bare_name(key)


@functools.lru_cache(maxsize=2)
def _drawn_sides(side: int, sigma: float, files: int) -> memoryview:
    """Draw two side lengths for each file as DLIO does, so that both tools write the same sizes."""
    import numpy as np

    draws = np.random.RandomState(_DLIO_SHAPE_SEED).normal(side, sigma, 2 * files)
    return np.maximum(draws, 1, out=draws).astype(np.int32).data
