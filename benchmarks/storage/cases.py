"""The works that are compared. Each gives its contestants, and the ratios that are asked of ours."""

import os
import shutil
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tools import READERS, Dlio, bare_loop, fio_bytes_per_s, wall_s

BIN = Path(sys.executable).parent
OURS = Dlio(BIN / "dlio_benchmark")
MIB, GIB, GB = 2**20, 2**30, 10**9

_GENERATE = {"workflow.generate_data": True, "workflow.train": False}
_WARM = {"reader.cache": "keep"}
_RAW = _WARM | {"reader.decode": False}
_NATIVE = _RAW | {"reader.data_loader": "native"}


@dataclass
class Work:
    unit: str
    contestants: dict
    """From a name to a function that measures once; None for a peer that is absent."""
    ratios: list
    """Each is a row's title, our contestant, the peers of which the best counts, and the least ratio."""


def _data(name, files, size, batch_size):
    framework = "tensorflow" if name == "tfrecord" else "pytorch"
    return {
        "framework": framework,
        "workflow.evaluation": False,
        "dataset.data_folder": "data",
        "dataset.format": name,
        "dataset.num_files_train": files,
        "dataset.num_files_eval": 0,
        "dataset.num_subfolders_train": 0,
        "dataset.num_subfolders_eval": 0,
        "dataset.record_length_bytes": size,
        "reader.data_loader": framework,
        "reader.batch_size": batch_size,
        "reader.read_threads": READERS,
        "train.epochs": 1,
        "train.computation_time": 0,
    }


SMALL, LARGE = _data("npz", 4096, 128 << 10, 16), _data("npz", 48, 32 * MIB, 1)
RECORDS = _data("tfrecord", 512, 2828486, 1)


def _reading(folder, peers, data, names):
    """Writes the data. Returns the named peers' contestants, and a maker of ours."""
    OURS.wall_s(folder, data | _GENERATE)
    paths = sorted((folder / "data/train").iterdir())
    others = {
        name: peers[name] and partial(Dlio(peers[name]).samples_per_s, folder, data)
        for name in ("DLIO", "fork")
    }
    others["bare loop"] = partial(bare_loop, paths, data["reader.batch_size"])
    return {name: others[name] for name in names}, lambda more: partial(
        OURS.samples_per_s, folder, data | more
    )


def small_files(folder, peers):
    others, ours = _reading(folder, peers, SMALL, ("DLIO", "fork", "bare loop"))
    return Work(
        "samples/s",
        others | {"decoding": ours(_WARM), "pytorch": ours(_RAW), "native": ours(_NATIVE)},
        [
            ("4,096 npz of 128 KiB, `pytorch`, decoding", "decoding", ["DLIO"], 15),
            ("The same, not decoding", "pytorch", ["fork"], 2),
            ("The same, `native`", "native", ["fork"], 6),
            ("The same", "native", ["bare loop"], 0.6),
        ],
    )


def large_files(folder, peers):
    others, ours = _reading(folder, peers, LARGE, ("bare loop",))
    title = "48 npz of 32 MiB, `native`, not decoding"
    return Work("samples/s", others | {"native": ours(_NATIVE)}, [(title, "native", ["bare loop"], 0.9)])


def _fio_ways(peers, measure):
    """fio with each engine and block size, of which the best counts."""
    ways = {}
    for engine, depth in (("psync", 1), ("io_uring", 8)):
        for block in ("1M", "4M", "16M"):
            options = [f"--ioengine={engine}", f"--iodepth={depth}", f"--bs={block}", "--direct=1"]
            ways[f"fio {engine} {block}"] = peers["fio"] and partial(measure, *options)
    return ways


def _fio_readers(folder):
    paths = sorted(f"data/train/{path.name}" for path in (folder / "data/train").iterdir())
    jobs = ([f"--name=reader{at}", f"--filename={':'.join(paths[at::READERS])}"] for at in range(READERS))
    return [word for job in jobs for word in job]


def direct(folder, peers):
    OURS.wall_s(folder, LARGE | _GENERATE)
    common = ["--readonly", "--file_service_type=sequential", "--group_reporting"]

    def fio(*options):
        return fio_bytes_per_s(peers["fio"], folder, "read", *options, *common, *_fio_readers(folder)) / GB

    others = _fio_ways(peers, fio)
    settings = (
        LARGE | _NATIVE | {"reader.odirect": True, "reader.queue_depth": 8, "reader.transfer_size": "4MiB"}
    )
    return Work(
        "GB/s",
        others | {"native": lambda: OURS.bytes_per_s(folder, settings) / GB},
        [("The same with O_DIRECT at depth 8, on the disk", "native", list(others), 0.9)],
    )


def random_reads(folder, peers):
    data = _data("indexed_binary", READERS, 4096, 1024) | {"dataset.num_samples_per_file": 131_072}
    OURS.wall_s(folder, data | _GENERATE)
    data |= _NATIVE | {"reader.odirect": True, "reader.queue_depth": 32, "reader.sample_shuffle": "seed"}
    files = ":".join(str(path) for path in (folder / "data/train").glob("*.indexed_binary"))
    options = [
        "--ioengine=io_uring",
        "--iodepth=32",
        "--bs=4k",
        "--direct=1",
        "--readonly",
        "--group_reporting",
    ]

    def ours(jobs):
        return OURS.bytes_per_s(folder, data | {"reader.read_threads": jobs}) / 4096

    def fio(jobs):
        job = [f"--numjobs={jobs}", f"--io_size={GIB // jobs}", "--name=reader", f"--filename={files}"]
        return fio_bytes_per_s(peers["fio"], folder, "randread", *options, *job) / 4096

    work = Work("reads/s", {}, [])
    for jobs, title in ((1, "4 KiB random direct reads at depth 32, 1 reader"), (2, "The same, 2 readers")):
        peer = f"fio io_uring x{jobs}"
        work.contestants |= {
            f"native x{jobs}": partial(ours, jobs),
            peer: peers["fio"] and partial(fio, jobs),
        }
        work.ratios.append((title, f"native x{jobs}", [peer], 0.5))
    return work


def records(folder, peers):
    others, ours = _reading(folder, peers, RECORDS, ("fork",))
    return Work(
        "samples/s",
        others | {"tensorflow": ours(_WARM), "native": ours(_NATIVE)},
        [
            ("512 tfrecord of 2.8 MB, `tensorflow`, decoding", "tensorflow", ["fork"], 1),
            ("The same, `native`, not decoding", "native", ["fork"], 3),
        ],
    )


def _whole_command(folder, settings):
    words = [f"{key}={value}" for key, value in settings.items()]
    return wall_s([BIN / "trainmark", "io", "default", *words, "--no-report", "--exit-zero"], folder)


def _generating(title, data, least, folder, peers):
    def afresh(run):
        def measure():
            shutil.rmtree(folder / "data", ignore_errors=True)
            return run(folder, data | _GENERATE)

        return measure

    contestants = {name: peers[name] and afresh(Dlio(peers[name]).wall_s) for name in ("DLIO", "fork")}
    return Work(
        "s", contestants | {"ours": afresh(_whole_command)}, [(title, "ours", ["DLIO", "fork"], least)]
    )


_CHECKPOINT_BYTES = 1690 * MIB
_SAVED = "checkpoints/global_epoch1_step1/model_states-0.pt"


def _our_checkpoint(folder, phase, direct):
    settings = {
        "workflow.train": False,
        "workflow.checkpoint": True,
        "model.model_size_bytes": _CHECKPOINT_BYTES,
    }
    settings |= {
        "checkpoint.fsync": True,
        "checkpoint.time_between_checkpoints": 0,
        "checkpoint.odirect": direct,
    }
    settings[f"checkpoint.num_checkpoints_{'write' if phase == 'save' else 'read'}"] = 1
    if phase == "save":
        _remove(folder / _SAVED)
    return _CHECKPOINT_BYTES / GB / OURS.checkpoint_s(folder, settings, phase)


def _fio_checkpoint(folder, peers, way, *options):
    """fio writes a new file of that size with one sync, and reads our own file."""
    if way == "write":
        _remove(folder / "fio.data")
    file = (
        ["--filename=fio.data", "--end_fsync=1"] if way == "write" else [f"--filename={_SAVED}", "--readonly"]
    )
    job = ["--name=rank", f"--size={_CHECKPOINT_BYTES}", *file, *options]
    return fio_bytes_per_s(peers["fio"], folder, way, *job) / GB


def checkpoints(folder, peers):
    fio = partial(_fio_checkpoint, folder, peers)
    contestants = {phase: partial(_our_checkpoint, folder, phase, False) for phase in ("save", "load")}
    contestants["fio writing"] = peers["fio"] and partial(fio, "write", "--bs=4M", "--fallocate=none")
    contestants["fio reading"] = peers["fio"] and partial(fio, "read", "--bs=4M", "--invalidate=1")
    ratios = [("Save 1.65 GiB with fsync, on the disk", "save", ["fio writing"], 0.8)]
    return Work("GB/s", contestants, [*ratios, ("Load it", "load", ["fio reading"], 0.8)])


def direct_checkpoints(folder, peers):
    others = _fio_ways(peers, partial(_fio_checkpoint, folder, peers, "write"))
    contestants = others | {"save": partial(_our_checkpoint, folder, "save", True)}
    return Work("GB/s", contestants, [("Save it with O_DIRECT", "save", list(others), 0.9)])


def _remove(path):
    path.unlink(missing_ok=True)
    os.sync()


def start_up(folder, peers):
    settings = {"train.epochs": 1, "train.computation_time": 0, "evaluation.eval_time": 0}
    OURS.wall_s(folder, _GENERATE)
    contestants = {
        "DLIO": peers["DLIO"] and partial(Dlio(peers["DLIO"]).wall_s, folder, settings),
        "pytorch": partial(_whole_command, folder, settings),
        "native": partial(_whole_command, folder, settings | {"reader.data_loader": "native"}),
    }
    ratios = [("`default`, one epoch, whole command, `pytorch`", "pytorch", ["DLIO"], 2)]
    return Work("s", contestants, [*ratios, ("The same, `native`", "native", ["DLIO"], 8)])


WORKS = {
    "small": small_files,
    "large": large_files,
    "direct": direct,
    "random": random_reads,
    "records": records,
    "generate-npz": partial(_generating, "Generate the 48 npz, whole command", LARGE, 4),
    "generate-records": partial(_generating, "Generate the 512 tfrecord, whole command", RECORDS, 6),
    "checkpoints": checkpoints,
    "direct-checkpoints": direct_checkpoints,
    "start": start_up,
}
ON_DISK = ("direct", "random", "checkpoints", "direct-checkpoints")
