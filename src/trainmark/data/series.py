"""A series describes the files of one split: their names, and what each contains."""

import functools
import math
from collections.abc import Callable

from pydantic import BaseModel, ConfigDict

from trainmark.core.plug_ins import BUILT_IN_PREFIX
from trainmark.workload.built_ins import BUILT_IN, bare_name
from trainmark.workload.listings import Split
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

    def has_names_of(self, other: "Series") -> bool:
        """Whether both series have the same format and the same file names."""
        same_names = bool(self.files and other.files) and self.namer()(0) == other.namer()(0)
        return same_names and self.format == other.format


def series_of(workload: Workload, split: Split) -> Series:
    """Return the series that the workload asks for. `Format.adapt` then fits it to the format."""
    dataset, training = workload.dataset, split == "train"
    subfolders = dataset.num_subfolders_train if training else dataset.num_subfolders_eval
    numbered = not training and (dataset.record_length_bytes_stdev or workload.format_key == "synthetic")
    return Series(
        split=split,
        format=_recorded_format(workload.format_key),
        suffix=bare_name(dataset.format),
        prefix=dataset.file_prefix,
        files=dataset.num_files_train if training else dataset.num_files_eval,
        subfolders=subfolders if subfolders > 1 else 0,
        first_number=dataset.num_files_train if numbered else 0,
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
    )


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
