"""Running each tool once, and turning what it leaves into one number."""

import itertools
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

READERS = 2


def rate(step_times_s, batch_size):
    """Samples a second, for every tool. The first step is left out, since it holds a loader's start."""
    return batch_size * (len(step_times_s) - 1) / sum(step_times_s[1:])


def merged_steps(times_by_reader):
    """The steps of a consumer that takes each batch as soon as a reader has it."""
    ends = sorted(itertools.chain.from_iterable(map(itertools.accumulate, times_by_reader)))
    return [end - start for start, end in itertools.pairwise([0.0, *ends])]


def wall_s(command, folder):
    """The fork asks sudo to drop the host's caches before each epoch, so it is given one that refuses."""
    (shims := folder / "shims").mkdir(exist_ok=True)
    if not (shims / "sudo").exists():
        (shims / "sudo").symlink_to(shutil.which("false"))
    path = os.pathsep.join([str(shims), str(Path(command[0]).parent), os.environ["PATH"]])
    start = time.perf_counter()
    done = subprocess.run(
        list(map(str, command)), cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, timeout=900
    )
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr.decode(errors='replace')[-3000:]}")
    return time.perf_counter() - start


class Dlio:
    """DLIO, its fork, or our own `dlio_benchmark`. All three take the same keys and write the same files."""

    def __init__(self, program):
        self._program = program

    def wall_s(self, folder, settings):
        shutil.rmtree(folder / "out", ignore_errors=True)
        words = [f"++workload.{key}={value}" for key, value in settings.items()]
        return wall_s([self._program, "workload=default", "++hydra.run.dir=out", *words], folder)

    def samples_per_s(self, folder, settings):
        self.wall_s(folder, settings)
        times_s = json.loads((folder / "out/0_output.json").read_text())["1"]["proc"]["block1"]
        batch_size = settings["reader.batch_size"]
        if len(times_s) != (steps := settings["dataset.num_files_train"] // batch_size):
            sys.exit(f"{self._program} ran {len(times_s)} of {steps} steps")
        return rate(times_s, batch_size)

    def bytes_per_s(self, folder, settings):
        """Only ours leaves this file. The time is the whole epoch's, with its first step, as fio's is."""
        self.wall_s(folder, settings)
        metrics = json.loads((folder / "out/result.json").read_text())["metrics"]
        return next(each["value"] for each in metrics if each["name"] == "read_bandwidth")

    def checkpoint_s(self, folder, settings, phase):
        self.wall_s(folder, settings)
        return json.loads((folder / "out/0_per_epoch_stats.json").read_text())["1"][f"{phase}_ckpt1"][
            "duration"
        ]


def bare_loop(paths, batch_size):
    """Open, `preadv` into one buffer and close, in a process for each reader."""
    context = multiprocessing.get_context("fork")
    together, times = context.Barrier(READERS), context.SimpleQueue()

    def read(own):
        # On a page and in huge pages, as ours is; a copy into a plain bytearray can take half as long again.
        memory, marks = np.ones(max(map(os.path.getsize, own)) + 4096, np.uint8), []
        buffer = memory[-memory.ctypes.data % 4096 :].data
        together.wait()
        for index, path in enumerate(own):
            if index % batch_size == 0:
                marks.append(time.perf_counter())
            descriptor = os.open(path, os.O_RDONLY)
            os.preadv(descriptor, [buffer], 0)
            os.close(descriptor)
        marks.append(time.perf_counter())
        times.put([end - start for start, end in itertools.pairwise(marks)])

    readers = [
        context.Process(target=read, args=(list(map(str, paths[at::READERS])),)) for at in range(READERS)
    ]
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join()
        if reader.exitcode:
            sys.exit("the bare loop failed")
    return rate(merged_steps([times.get() for _ in readers]), batch_size)


def fio_bytes_per_s(program, folder, way, *options):
    """Over the job's whole time, with its closing sync. Its buffers get huge pages, as NumPy's do."""
    command = [shutil.which("env"), "GLIBC_TUNABLES=glibc.malloc.hugetlb=1", program, "--ioengine=psync"]
    wall_s([*command, "--output-format=json", "--output=fio.json", f"--rw={way}", *options], folder)
    (job,) = json.loads((folder / "fio.json").read_text())["jobs"]
    done = job[way.removeprefix("rand")]
    # With several jobs in a group, job_runtime is the sum of theirs.
    return done["io_bytes"] / max(done["runtime"], job["job_runtime"] if way == "write" else 0) * 1000
