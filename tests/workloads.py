"""Small workloads, and what the tests of `io` read back from a run."""

import json
from pathlib import Path

import pytest
from support import ROOT

import trainmark

DLIO = ROOT.parent / "shared" / "dlio"
needs_dlio = pytest.mark.skipif(not DLIO.is_dir(), reason="DLIO's files are not in ../shared/dlio")

IMAGES = ("png", "jpeg")
STORED = (
    *IMAGES,
    "npz",
    "npy",
    "hdf5",
    "csv",
    "tfrecord",
    "indexed_binary",
    "mmap_indexed_binary",
    "parquet",
)
DALI_FORMATS = (*IMAGES, "npy", "tfrecord")
READING_LOADERS = ("pytorch", "tensorflow", "dali", "native_dali", "native")

SMALL = {
    "workflow.evaluation": False,
    "dataset.data_folder": "data",
    "dataset.num_files_train": 8,
    "dataset.num_files_eval": 0,
    "dataset.num_subfolders_train": 0,
    "dataset.num_subfolders_eval": 0,
    "dataset.record_length_bytes": 1024,
    "reader.data_loader": "native",
    "reader.batch_size": 1,
    "train.epochs": 1,
    "train.computation_time": 0,
    "evaluation.eval_time": 0,
}
_SHORT = {
    "format": "dataset.format",
    "files": "dataset.num_files_train",
    "per_file": "dataset.num_samples_per_file",
    "size": "dataset.record_length_bytes",
    "folder": "dataset.data_folder",
    "loader": "reader.data_loader",
    "batch": "reader.batch_size",
    "threads": "reader.read_threads",
    "shuffle": "reader.sample_shuffle",
    "verify": "reader.verify",
    "decode": "reader.decode",
    "cache": "reader.cache",
    "epochs": "train.epochs",
    "compute": "train.computation_time",
    "generate": "workflow.generate_data",
}


def settings(**given):
    """`a__b` stands for the key `a.b`."""
    return SMALL | {_SHORT.get(key, key.replace("__", ".")): value for key, value in given.items()}


def words(**given):
    return ["io", "default", *(f"{key}={value}" for key, value in settings(**given).items())]


def attempt(**given):
    return trainmark.io("default", **settings(**given))


def run(**given):
    result = attempt(**given)
    assert result.status == "complete", result.errors
    return result


def generate(**given):
    return run(generate=True, workflow__train=False, **given)


def value(result, name, phase="train", epoch=1):
    return result.metric(name, phase=phase, epoch=epoch).value


def raw(result, name, **labels):
    lines = map(json.loads, (result.folder / "samples.jsonl").read_text().splitlines())
    return [line for line in lines if line["name"] == name and labels.items() <= line["labels"].items()]


def ids_read(result, epoch=1, phase="train"):
    """For each rank, the samples whose contents were verified, in the order of their arrival."""
    return [list(map(int, line["values"])) for line in raw(result, "sample_id", epoch=epoch, phase=phase)]


def files_in(folder="data"):
    return {
        str(path.relative_to(folder)): path.stat().st_size
        for path in Path(folder).rglob("*")
        if path.is_file()
    }


def train_files(folder="data"):
    return sorted(
        path for path in Path(folder, "train").rglob("*") if path.is_file() and path.suffix != ".idx"
    )
