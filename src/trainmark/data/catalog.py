"""Look up formats, stores and loaders by name: the built-in ones, and those that plug-ins add."""

import importlib
import importlib.util
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from trainmark.core.errors import UsageError, nearest
from trainmark.data.formats import layouts
from trainmark.data.formats.base import Format
from trainmark.data.loaders.base import Loader
from trainmark.data.stores.base import Store

T = TypeVar("T")


class Entry(NamedTuple):
    target: str
    summary: str
    library: str | None = None
    """An optional library that it imports, which the pip extra `extra` installs."""
    extra: str | None = None


@dataclass(frozen=True)
class Catalog(Generic[T]):
    kind: str
    key: str
    base: type[T]
    built_in: dict[str, Entry]

    def plug_ins(self) -> dict[str, str]:
        from importlib.metadata import entry_points

        found = entry_points(group=f"trainmark.{self.kind}s")
        return {each.name.lower(): each.value for each in found if each.name.lower() not in self.built_in}

    def module(self, name: str) -> str:
        """Check that `name` can be used, and return its module. A built-in one is not imported for that."""
        if name not in self.built_in:
            return self.load(name).__module__
        entry = self.built_in[name]
        if entry.library and not is_installed(entry.library):
            raise UsageError(
                f"{self.key}={name} needs {entry.library}; install it with pip install '.[{entry.extra}]' "
                f"in trainmark's folder, or choose another {self.kind}"
            )
        return f"trainmark.data.{self.kind}s.{entry.target.partition(':')[0]}"

    def load(self, name: str) -> type[T]:
        if name in self.built_in:
            module = importlib.import_module(self.module(name))
            found: type[T] = getattr(module, self.built_in[name].target.partition(":")[2])
            return found
        from importlib.metadata import EntryPoint

        if (target := self.plug_ins().get(name)) is None:
            guess = nearest(name, [*self.built_in, *self.plug_ins()])
            hint = f"did you mean {guess}?" if guess else f"choose from {', '.join(self.built_in)}"
            raise UsageError(f"{self.key}={name[:80]}: no such {self.kind}; {hint}")
        source = f"the {self.kind} plug-in {name} ({target})"
        try:
            found = EntryPoint(name, target, "").load()
        except Exception as error:
            raise UsageError(f"{source} cannot be loaded: {type(error).__name__}: {error}") from error
        if not (isinstance(found, type) and issubclass(found, self.base)):
            raise UsageError(f"{source} is not a subclass of trainmark.plugin.{self.base.__name__}")
        if missing := sorted(getattr(found, "__abstractmethods__", ())):
            raise UsageError(f"{source} lacks {' and '.join(missing)}")
        return found


def layout_of(name: str) -> type[Format]:
    """Return a class with the format's class methods, without importing a built-in format's library."""
    if name not in FORMATS.built_in:
        return FORMATS.load(name)
    layout: type[Format] = getattr(layouts, FORMATS.built_in[name].target.partition(":")[2])
    return layout


def is_installed(library: str) -> bool:
    try:
        return importlib.util.find_spec(library) is not None
    except ImportError:
        return False


FORMATS = Catalog(
    "format",
    "dataset.format",
    Format,  # type: ignore[type-abstract]
    {
        "npz": Entry("arrays:Npz", "A zipped NumPy array"),
        "npy": Entry("arrays:Npy", "A NumPy array"),
        "png": Entry("images:Png", "One image in a file"),
        "jpeg": Entry("images:Jpeg", "One image in a file, also as .jpg"),
        "hdf5": Entry("hdf5:Hdf5", "HDF5 datasets, whole or chunked"),
        "csv": Entry("text:Csv", "A line of numbers for each sample"),
        "tfrecord": Entry("tfrecord:TfRecord", "TensorFlow's records; needs no TensorFlow"),
        "indexed_binary": Entry("indexed:IndexedBinary", "Samples back to back, with an index"),
        "mmap_indexed_binary": Entry("indexed:MappedIndexedBinary", "The same, read through a mapping"),
        "parquet": Entry("parquet:Parquet", "A row for each sample", "pyarrow", "parquet"),
        "synthetic": Entry("synthetic:Synthetic", "Tiny files that are never read"),
    },
)
STORES = Catalog(
    "store",
    "storage.storage_type",
    Store,  # type: ignore[type-abstract]
    {
        "local_fs": Entry("local:Local", "A folder"),
        "parallel_fs": Entry("local:Local", "A folder on a mounted parallel file system"),
        "s3": Entry("s3:S3", "A bucket, also as s3://BUCKET/PATH", "botocore", "s3"),
        "aistore": Entry("s3:S3", "AIStore, through its S3 endpoint", "botocore", "s3"),
    },
)
LOADERS = Catalog(
    "loader",
    "reader.data_loader",
    Loader,  # type: ignore[type-abstract]
    {
        "pytorch": Entry("pytorch:Pytorch", "torch's DataLoader"),
        "tensorflow": Entry("tensorflow:Tensorflow", "tf.data", "tensorflow", "tensorflow"),
        "dali": Entry("dali:Dali", "DALI with Python workers, on the CPU", "nvidia.dali", "dali"),
        "native_dali": Entry(
            "native_dali:NativeDali", "DALI's own readers, on the CPU", "nvidia.dali", "dali"
        ),
        "native": Entry("native:Native", "Threads that read into reused buffers"),
        "synthetic": Entry("synthetic:Synthetic", "Reads nothing; shows the cost of the steps alone"),
    },
)
