"""Small workloads, and what the tests of `io` read back from a run."""

import contextlib
import json
import mmap
import shutil
import time
from pathlib import Path

import psutil
import pytest
from support import ROOT

import trainmark
from trainmark.data.catalog import FORMATS
from trainmark.data.dataset.generation import Generation, write_share
from trainmark.data.dataset.inventory import Files
from trainmark.data.feed import Feed
from trainmark.data.files import ReadStats
from trainmark.data.series import series_of
from trainmark.data.stores.local import Local
from trainmark.workload.phases import phases_of
from trainmark.workload.reading import read_workload

DLIO = ROOT.parent / "shared" / "dlio"
needs_dlio = pytest.mark.skipif(not DLIO.is_dir(), reason="DLIO's files are not in ../shared/dlio")
OBSERVED = json.loads((DLIO / "observed.json").read_text()) if DLIO.is_dir() else {}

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


@contextlib.contextmanager
def kept_cached(paths):
    """Keep these files mapped, since a kernel with proactive reclaim drops other cached pages at any time."""
    with contextlib.ExitStack() as stack:
        for path in paths:
            with path.open("rb") as file:
                flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
                stack.enter_context(mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ))
        yield


LLAMA = {
    "model.num_layers": 4,
    "model.transformer.vocab_size": 256,
    "model.transformer.hidden_size": 64,
    "model.transformer.ffn_hidden_size": 128,
    "model.transformer.num_attention_heads": 8,
    "model.transformer.num_kv_heads": 2,
    "checkpoint.checkpoint_folder": "saved",
    "checkpoint.time_between_checkpoints": 0,
    "checkpoint.num_checkpoints_write": 2,
    "checkpoint.num_checkpoints_read": 2,
}
_SHORT_FOR_CHECKPOINTS = {
    "writes": "checkpoint.num_checkpoints_write",
    "reads": "checkpoint.num_checkpoints_read",
    "folder": "checkpoint.checkpoint_folder",
    "mechanism": "checkpoint.mechanism",
    "zero": "model.parallelism.zero_stage",
    "tp": "model.parallelism.tensor",
    "pp": "model.parallelism.pipeline",
}


def checkpoint_settings(blob=None, **given):
    """A tiny Llama, or an opaque model of `blob` bytes."""
    opaque = {"model.type": "cnn", "model.num_layers": -1, "model.model_size_bytes": blob} if blob else {}
    return LLAMA | opaque | {_SHORT_FOR_CHECKPOINTS.get(k, k.replace("__", ".")): v for k, v in given.items()}


def checkpoint_words(**given):
    return ["io", "llama_7b", *(f"{key}={value}" for key, value in checkpoint_settings(**given).items())]


def checkpoint(status="complete", **given):
    result = trainmark.io("llama_7b", **checkpoint_settings(**given))
    assert result.status == status, result.errors
    return result


def rank_peak_bytes(command):
    """The most that any of the command's processes held, sampled until it ends."""
    peak = 0
    while command.process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError, IndexError):
            for process in psutil.Process(command.process.pid).children(recursive=True):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max(peak, int(status.split("VmHWM:")[1].split()[0]) << 10)
        time.sleep(0.05)
    assert command.finish().code == 0, command.err
    return peak


def copy_writable(source, target):
    """Copy a folder without its permissions, since DLIO's files may be read-only."""
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    for folder in Path(target).glob("**/"):
        folder.chmod(0o755)


def workload_of(**given):
    return read_workload("default", settings(**given)).workload


def write_here(**given):
    """Generate the training files in this process."""
    workload = workload_of(**given)
    format_type = FORMATS.load(workload.format_key)
    series = format_type.adapt(series_of(workload, "train"))
    write_share(Generation(workload, format_type, Local, [series], False, 1), 0, lambda _: None, time.time)


def feed_of(store_type=Local, **given):
    workload = workload_of(**given)
    format_type = FORMATS.load(workload.format_key)
    series = format_type.adapt(series_of(workload, "train"))
    files = Files(series, series.sample_bytes)
    return Feed(workload, phases_of(workload)[0], files, format_type, store_type, 0, 0)


def batches_of(feed, epoch=1):
    """Read a rank's streams in this process. Return each batch's IDs and bytes, and what reading took."""
    batches, total = [], ReadStats()
    for batch in (batch for index in range(feed.streams) for batch in feed.stream(epoch, index)):
        assert not batch.failure, batch.failure
        batches.append((batch.ids, None if batch.data is None else batch.data.tobytes()))
        total.add(batch.cost)
    return batches, total


def read_epoch(store_type=Local, **given):
    return batches_of(feed_of(store_type, **given))
