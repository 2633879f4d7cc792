"""The works that are compared. Each gives its contestants, and the ratios that are asked of ours."""

import os
import shutil
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tools import READERS, Dlio, bare_loop, fio_bytes_per_s, fio_reads_per_s, wall_s

BIN = Path(sys.executable).parent
OURS = Dlio(BIN / "dlio_benchmark")
MIB, GIB = 2**20, 2**30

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
            ("The same", "native", ["bare loop"], 0.4),
        ],
    )


def large_files(folder, peers):
    others, ours = _reading(folder, peers, LARGE, ("bare loop",))
    title = "48 npz of 32 MiB, `native`, not decoding"
    return Work("samples/s", others | {"native": ours(_NATIVE)}, [(title, "native", ["bare loop"], 0.85)])


def direct(folder, peers):
    _, ours = _reading(folder, peers, LARGE, ())
    paths = sorted(f"data/train/{path.name}" for path in (folder / "data/train").iterdir())
    size = (folder / paths[0]).stat().st_size
    options = ["--readonly", "--direct=1", f"--bs={size // 4096 * 4096}", "--file_service_type=sequential"]
    for at in range(READERS):
        options += [f"--name=reader{at}", f"--filename={':'.join(paths[at::READERS])}"]
    contestants = {
        "native": lambda: ours(_NATIVE | {"reader.odirect": True})() * size / GIB,
        "fio": peers["fio"] and (lambda: fio_reads_per_s(peers["fio"], folder, *options) * size / GIB),
    }
    return Work("GiB/s", contestants, [("The same with O_DIRECT, on the disk", "native", ["fio"], 0.9)])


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


def checkpoints(folder, peers):
    """fio writes a file of that size as the rank does, buffered and with one sync, and reads our own file."""
    size = 1690 * MIB
    settings = {"workflow.train": False, "workflow.checkpoint": True, "model.model_size_bytes": size}
    settings |= {"checkpoint.fsync": True, "checkpoint.time_between_checkpoints": 0}
    job, saved = (
        ["--name=rank", f"--size={size}", "--bs=4M"],
        "checkpoints/global_epoch1_step1/model_states-0.pt",
    )

    def ours(phase, count):
        if phase == "save":
            _remove(folder / saved)
        return (
            size
            / GIB
            / OURS.checkpoint_s(folder, settings | {f"checkpoint.num_checkpoints_{count}": 1}, phase)
        )

    def fio(way, *options):
        if way == "write":
            _remove(folder / "fio.data")
        return fio_bytes_per_s(peers["fio"], folder, way, *job, *options) / GIB

    contestants = {"save": partial(ours, "save", "write"), "load": partial(ours, "load", "read")}
    contestants["fio writing"] = peers["fio"] and partial(
        fio, "write", "--filename=fio.data", "--end_fsync=1", "--fallocate=none"
    )
    contestants["fio reading"] = peers["fio"] and partial(
        fio, "read", f"--filename={saved}", "--readonly", "--invalidate=1"
    )
    ratios = [("Save 1.65 GiB with fsync, on the disk", "save", ["fio writing"], 0.8)]
    return Work("GiB/s", contestants, [*ratios, ("Load it", "load", ["fio reading"], 0.8)])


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
    "records": records,
    "generate-npz": partial(_generating, "Generate the 48 npz, whole command", LARGE, 4),
    "generate-records": partial(_generating, "Generate the 512 tfrecord, whole command", RECORDS, 6),
    "checkpoints": checkpoints,
    "start": start_up,
}
ON_DISK = ("direct", "checkpoints")
