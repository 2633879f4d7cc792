"""The built-in formats, stores and loaders, and what a name means when a plug-in has it too.

A name that the user gives means the plug-in. `trainmark:NAME`, and a name that trainmark chose, mean the
built-in. Code compares a key: the bare name, or `plug-in:NAME` for a plug-in that has a built-in's name.
"""

from typing import NamedTuple

from trainmark.core.errors import UsageError
from trainmark.core.plug_ins import BUILT_IN_PREFIX, installed_in

PLUG_IN_PREFIX = "plug-in:"
SETTINGS = {"format": "dataset.format", "store": "storage.storage_type", "loader": "reader.data_loader"}


class Entry(NamedTuple):
    target: str
    """`module:Class`, within the package `trainmark.data.formats`, `.stores` or `.loaders`."""
    summary: str
    library: str | None = None
    """An optional library that it imports, which the pip extra `extra` installs."""
    extra: str | None = None


BUILT_IN = {
    "format": {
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
        "webdataset": Entry("webdataset:WebDataset", "A tar file whose neighbouring members form samples"),
        "megatron": Entry("megatron:Megatron", "Megatron's tokens in a .bin file, with their .idx"),
        "synthetic": Entry("synthetic:Synthetic", "Tiny files that are never read"),
    },
    "store": {
        "local_fs": Entry("local:Local", "A folder"),
        "parallel_fs": Entry("local:Local", "A folder on a mounted parallel file system"),
        "s3": Entry("s3:S3", "A bucket, also as s3://BUCKET/PATH", "botocore", "s3"),
        "aistore": Entry("s3:S3", "AIStore, through its S3 endpoint", "botocore", "s3"),
    },
    "loader": {
        "pytorch": Entry("pytorch:Pytorch", "torch's DataLoader"),
        "tensorflow": Entry("tensorflow:Tensorflow", "tf.data", "tensorflow", "tensorflow"),
        "dali": Entry("dali:Dali", "DALI with Python workers, on the CPU", "nvidia.dali", "dali"),
        "native_dali": Entry(
            "native_dali:NativeDali", "DALI's own readers, on the CPU", "nvidia.dali", "dali"
        ),
        "native": Entry("native:Native", "Threads that read into reused buffers"),
        "synthetic": Entry("synthetic:Synthetic", "Reads nothing; shows the cost of the steps alone"),
    },
}


class BuiltInName(str):
    """A name that trainmark chose, in a preset or as a default. No plug-in takes its place."""


def bare_name(key: str) -> str:
    return key.removeprefix(BUILT_IN_PREFIX).removeprefix(PLUG_IN_PREFIX)


def find_shadowed() -> frozenset[tuple[str, str]]:
    """Return the kind and the name of each built-in whose name an installed plug-in has too."""
    by_kind = zip(BUILT_IN, installed_in(f"trainmark.{kind}s" for kind in BUILT_IN), strict=True)
    plug_ins = ((kind, name.lower()) for kind, names in by_kind for name in names)
    return frozenset((kind, name) for kind, name in plug_ins if name in BUILT_IN[kind])


def stored_name(kind: str, given: object, shadowed: frozenset[tuple[str, str]]) -> str:
    """Return a setting's value as it is stored: `trainmark:NAME` for a shadowed built-in, else NAME."""
    word = str(given).strip().lower()
    name = word.removeprefix(BUILT_IN_PREFIX)
    if word != bare_name(word) and name not in BUILT_IN[kind]:
        choices = ", ".join(BUILT_IN[kind])
        raise UsageError(f"{SETTINGS[kind]}={word[:80]}: no such built-in {kind}; choose from {choices}")
    means_built_in = word != name or isinstance(given, BuiltInName)
    return BUILT_IN_PREFIX + name if means_built_in and (kind, name) in shadowed else name
