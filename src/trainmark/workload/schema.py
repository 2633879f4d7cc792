"""Every key of a workload, with its default and its range. The names and defaults are DLIO's."""

import math
import shlex
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from trainmark.core.fields import (
    Bytes,
    Choice,
    Count,
    Flag,
    Fraction,
    Index,
    Many,
    Maybe,
    Ratio,
    Seconds,
    Section,
)
from trainmark.core.jobs import DEFAULT_TIMEOUT_S, Timeout
from trainmark.workload.built_ins import PLUG_IN_PREFIX, bare_name
from trainmark.workload.checkpoints import Checkpoint, Model
from trainmark.workload.listings import Listing, Split
from trainmark.workload.parquet import Parquet
from trainmark.workload.storage_options import StorageOptions
from trainmark.workload.times import Time, no_time
from trainmark.workload.values import (
    ITEM_BYTES,
    MAX_TOTAL,
    Edition,
    ElementType,
    MeanBytes,
    OptionalCount,
    PathText,
    Patterns,
    Shuffle,
    Total,
    Word,
)

Dims = Annotated[Many[Count], Field(max_length=16)]
Readers = Annotated[Index, Field(le=1024)]


class Workflow(Section):
    generate_data: Flag = False
    """Write the data set first, or finish writing it"""
    train: Flag = True
    """Run the training epochs"""
    evaluation: Flag = False
    """Evaluate between the training epochs"""
    checkpoint: Flag = False
    """Write checkpoints; without training, write and read them alone"""
    profiling: Flag = False
    """Sample disk and CPU counters each second"""


class Storage(Section):
    storage_type: Word = "local_fs"
    """local_fs, parallel_fs (the same), direct_fs (with O_DIRECT), s3, aistore, or a plug-in"""
    storage_root: PathText = "./"
    """Goes in front of a relative data_folder; for an object store, the bucket"""
    flush_command: Maybe[PathText] = None
    """A command that empties the file system's own cache; it runs on each host before each epoch and load"""
    post_generation_settle_seconds: Seconds = 0.0
    """A pause after generating, for an object store to show its new objects"""
    storage_options: StorageOptions = Field(default_factory=StorageOptions)

    @field_validator("flush_command")
    @classmethod
    def _check_command(cls, command: str | None) -> str | None:
        if command is not None and not shlex.split(command):
            raise ValueError("must name a program")
        return command


class Hdf5(Section):
    num_dset_per_record: Count = 1
    """HDF5 datasets that share record_dims[0]"""
    chunk_dims: Dims = ()
    """Chunk shape, with the sample axis"""
    max_shape: Dims = ()
    """Maximum shape, without the sample axis"""


class Dataset(Section):
    data_folder: PathText = "./data/"
    """Holds train/ and valid/; a folder, or s3://BUCKET/PATH"""
    train_files: Patterns = ()
    """Glob patterns of your own files to train on, in place of train/"""
    eval_files: Patterns = ()
    """Glob patterns of your own files to evaluate on, in place of valid/"""
    format: Word = "tfrecord"
    """The file format; trainmark list shows them"""
    file_prefix: PathText = "img"
    """The prefix of the file names"""
    num_files_train: Total = 8
    """Files to train on"""
    num_files_generated: Maybe[Total] = None
    """The files of train/, and the N in their names, if fewer are trained on"""
    num_files_eval: Total = 0
    """Files to evaluate on"""
    num_samples_per_file: Annotated[Total, Field(ge=1)] = 1
    """Samples in each file"""
    num_subfolders_train: Index = 0
    """Subfolders of train/"""
    num_subfolders_eval: Index = 0
    """Subfolders of valid/"""
    record_length_bytes: Annotated[MeanBytes, Field(ge=1)] = 65536
    """Mean size of a sample, which is a square of about this many elements"""
    record_length_bytes_stdev: MeanBytes = 0
    """Standard deviation of the sample size between files"""
    record_length_bytes_resize: MeanBytes = 0
    """Size of a sample in its batch; 0 keeps it"""
    record_dims: Dims = ()
    """A sample's shape, in place of its size"""
    record_element_type: ElementType = "uint8"
    """A NumPy integer or float type"""
    compression: Choice[Literal["none", "gzip", "lzf", "bz2", "zip", "xz"]] = "none"
    """none, gzip, lzf, bz2, zip or xz"""
    compression_level: Annotated[Index, Field(le=9)] = 4
    """The compression level, from 0 to 9"""
    hdf5: Hdf5 = Field(default_factory=Hdf5)
    parquet: Parquet = Field(default_factory=Parquet)
    generation_buffer_size: Annotated[Bytes, Field(ge=1)] = 2**31
    """The largest single write of an indexed_binary file"""
    keep_files: Flag = True
    """false removes the generated files after the run"""

    @field_validator("file_prefix")
    @classmethod
    def _check_prefix(cls, prefix: str) -> str:
        if "/" in prefix or prefix.startswith(".") or len(prefix.encode(errors="replace")) > 128:
            raise ValueError("must be the start of a file name: no slash, no dot in front, at most 128 bytes")
        return prefix

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.record_dims and self.record_length_bytes_stdev:
            raise ValueError("record_dims fixes the size; set dataset.record_length_bytes_stdev=0")
        if math.prod(self.record_dims) > 2**40:
            raise ValueError("record_dims must have at most 2^40 elements")
        if self.files_in_train < self.num_files_train:
            raise ValueError("num_files_generated must be at least num_files_train")
        if max(self.files_in_train, self.num_files_eval) * self.num_samples_per_file > MAX_TOTAL:
            raise ValueError("files times num_samples_per_file must be at most 2^53")
        return self

    @property
    def files_in_train(self) -> int:
        return self.num_files_generated or self.num_files_train


class Reader(Section):
    data_loader: Word = "tensorflow"
    """The loader, by default that of framework; trainmark list shows them"""
    batch_size: Count = 1
    """Samples in a batch, per rank"""
    batch_size_eval: Count = 1
    """Samples in an evaluation batch, per rank"""
    read_threads: Readers = 1
    """Readers of each rank; with 0 the rank reads between its steps, and 1 is automatic in edition 3.0"""
    queue_depth: Annotated[Count, Field(le=1024)] = 1
    """Requests in flight for each reader; in edition 3.0, 64 for object stores, direct_fs and parquet"""
    write_threads: Annotated[Count, Field(le=1024)] = 1
    """Threads of each rank that generate files; 1 is automatic"""
    computation_threads: Readers = 1
    """Parsing threads of tf.data or DALI"""
    prefetch_size: Index = 2
    """Batches that a rank's readers may prefetch"""
    transfer_size: Maybe[Annotated[Bytes, Field(le=2**30)]] = None
    """The largest single read from a file"""
    file_shuffle: Shuffle = "off"
    """off, seed or random"""
    sample_shuffle: Shuffle = "off"
    """off, seed or random"""
    shuffle_size: Index = 1024
    """Shuffle buffer, for formats that are read in sequence"""
    read_type: Choice[Literal["on_demand", "memory"]] = "on_demand"
    """on_demand opens a random-access file for each sample; memory keeps it open"""
    multiprocessing_context: Maybe[Choice[Literal["fork", "spawn", "forkserver"]]] = "fork"
    """How workers start: fork, spawn or forkserver"""
    pin_memory: Flag = True
    """Passed to PyTorch if there is a GPU"""
    odirect: Flag = False
    """Read with O_DIRECT, past the page cache"""
    dont_use_mmap: Flag = False
    """Makes native_dali read instead of map"""
    preprocess_time: Time = Field(default_factory=no_time)
    """Emulated preprocessing time for each sample"""
    transformed_record_dims: Dims = ()
    """Shape of a sample in its batch"""
    transformed_record_element_type: ElementType = "uint8"
    """The element type of a resized sample"""
    decode: Flag = True
    """false reads the same bytes and drops them, and is the default in edition 3.0"""
    columns: Many[str] = ()
    """The parquet columns to read, with any that lie between them; none means all"""
    verify: Flag = False
    """Compare each sample with what was generated"""
    cache: Choice[Literal["auto", "drop", "keep"]] = "auto"
    """drop evicts the data before each epoch, and keep does not; auto drops data smaller than 5 x memory"""


class Train(Section):
    epochs: Count = 1
    """Passes over the data set"""
    computation_time: Time = Field(default_factory=no_time)
    """Emulated compute for each step"""
    total_training_steps: OptionalCount = -1
    """Steps in an epoch, if fewer than the data allows"""
    seed: Total = 123
    """Seeds the contents, the shuffling and random times"""
    seed_change_epoch: Flag = True
    """Shuffle anew in each epoch"""


class Evaluation(Section):
    eval_time: Time = Field(default_factory=no_time)
    """Emulated compute for each evaluation step"""
    eval_after_epoch: Index = 1
    """The first epoch that is evaluated"""
    epochs_between_evals: Count = 1
    """Epochs between evaluations"""


class Excluded(Section):
    exclude_start_steps: Index = 1
    """First steps that utilization leaves out"""
    exclude_end_steps: Index = 0
    """Last steps that utilization leaves out"""


class Output(Section):
    folder: Maybe[PathText] = None
    """The run's folder, unless --out is given"""
    metric: Excluded = Field(default_factory=Excluded)


class Threshold(Section):
    au: Fraction = 0.9
    """The target for accelerator utilization"""


class Mlperf(Section):
    edition: Edition = "2.0"
    """2.0 or 3.0: the MLPerf Storage whose files, defaults and rules apply"""


class Profiling(Section):
    profiler: Choice[Literal["none", "iostat", "darshan", "tensorboard"]] = "iostat"
    """iostat or none; the counters are read directly"""
    iostat_devices: Many[str] = ()
    """Disks to sample; none means all that are used"""


class Inject(Section):
    slow_rank: Maybe[Index] = None
    """The rank to slow down"""
    slow_by: Ratio = 0.0
    """The fraction by which that rank's compute takes longer"""

    @model_validator(mode="after")
    def _check_both_given(self) -> Self:
        if (self.slow_rank is None) == ("slow_by" in self.model_fields_set):
            raise ValueError("slow_rank and slow_by go together; give both")
        return self


class Workload(Section):
    ranks: Annotated[Count, Field(le=2**20)] = 1
    """Emulated accelerators; the same as -n"""
    device: Choice[Literal["auto", "emulated", "cpu"]] = "emulated"
    timeout: Timeout = DEFAULT_TIMEOUT_S
    """How long a rank may be silent, or wait for a batch; the same as --timeout"""
    tolerance: Fraction = 0.1
    """How far a host or rank may fall below its peers before it fails the run"""
    hosts: Count = 1
    """For --plan: the hosts that will read"""
    host_memory: Maybe[Annotated[Bytes, Field(ge=1)]] = None
    """For --plan: the memory of each host; by default this host's"""
    framework: Choice[Literal["tensorflow", "pytorch"]] = "tensorflow"
    """tensorflow or pytorch: the checkpoints' format, and the default loader"""
    workflow: Workflow = Field(default_factory=Workflow)
    storage: Storage = Field(default_factory=Storage)
    dataset: Dataset = Field(default_factory=Dataset)
    reader: Reader = Field(default_factory=Reader)
    train: Train = Field(default_factory=Train)
    evaluation: Evaluation = Field(default_factory=Evaluation)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    model: Model = Field(default_factory=Model)
    output: Output = Field(default_factory=Output)
    metric: Threshold = Field(default_factory=Threshold)
    mlperf: Mlperf = Field(default_factory=Mlperf)
    profiling: Profiling = Field(default_factory=Profiling)
    inject: Inject = Field(default_factory=Inject)
    _shadowed: frozenset[tuple[str, str]] = frozenset()
    """The result of `find_shadowed` on the supervisor. Copies and pickles keep it, and dumps do not."""
    _listings: Mapping[Split, Listing] = {}
    _implied: frozenset[str] = frozenset()

    @property
    def implied_keys(self) -> frozenset[str]:
        """The keys that edition 3.0 set by itself. Copies and pickles keep them, and dumps do not."""
        return self._implied

    @property
    def listings(self) -> Mapping[Split, Listing]:
        """What a survey found of a user's own data. Copies and pickles keep it, and dumps do not."""
        return self._listings

    def with_listings(self, listings: Mapping[Split, Listing]) -> "Workload":
        copy = self.model_copy()
        copy._listings = listings
        return copy

    def key_of(self, kind: str, stored: str) -> str:
        """Return the catalog's key for the stored name of a format, store or loader."""
        return PLUG_IN_PREFIX + stored if (kind, stored) in self._shadowed else bare_name(stored)

    @property
    def format_key(self) -> str:
        """The format's key in its catalog. Code that treats a built-in format specially compares this."""
        return self.key_of("format", self.dataset.format)

    @property
    def loader_key(self) -> str:
        """The loader's key in its catalog, used in the same way."""
        return self.key_of("loader", self.reader.data_loader)

    @property
    def resized_elements(self) -> int | None:
        """The number of elements in a sample after resizing, or None if samples are not resized."""
        if self.reader.transformed_record_dims:
            return math.prod(self.reader.transformed_record_dims)
        return math.isqrt(int(self.dataset.record_length_bytes_resize)) ** 2 or None

    @property
    def resized_bytes(self) -> int | None:
        return (self.resized_elements or 0) * ITEM_BYTES[self.reader.transformed_record_element_type] or None

    @property
    def readers(self) -> int:
        return max(1, self.reader.read_threads)

    @property
    def reader_depth(self) -> int:
        """The number of batches that one reader may prefetch."""
        return math.ceil(self.reader.prefetch_size / self.readers) or 2
