"""The cost of short steps, and how CPU and memory grow with the files and the steps.

Exits with 1 if a target is missed.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import trainmark

MIB = 2**20
ROUNDS = 3
PLAIN = "workflow.evaluation=false dataset.num_files_eval=0 train.epochs=1 reader.batch_size=1"
SYNTHETIC = f"{PLAIN} reader.data_loader=synthetic dataset.num_files_train=1"


def run(folder, words):
    """The result, and the peaks of all its processes' memory added up."""
    command = [
        sys.executable,
        "-m",
        "trainmark",
        "io",
        "default",
        *words.split(),
        "-o",
        "out",
        "--overwrite",
        "--exit-zero",
    ]
    with tempfile.TemporaryFile() as log:
        process, peaks = psutil.Popen(command, cwd=folder, stdout=log, stderr=subprocess.STDOUT), {}
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError, IndexError):
                for each in (process, *process.children(recursive=True)):
                    peaks[each.pid] = (
                        int(Path(f"/proc/{each.pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10
                    )
            time.sleep(0.05)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read().decode())
    return trainmark.load(Path(folder, "out")), sum(peaks.values())


def figure(result, name):
    return result.metric(name, phase="train", epoch=None).value


def short_steps(folder):
    for ranks, least in ((1, 0.97), (2, 0.9)):
        settings = dict(word.split("=") for word in SYNTHETIC.split())
        settings |= {"dataset.num_samples_per_file": 2000 * ranks, "train.computation_time": "3.5ms"}
        results = [
            trainmark.io("default", ranks=ranks, out=Path(folder, "out"), overwrite=True, **settings)
            for _ in range(ROUNDS)
        ]
        share, overhead_s = (
            statistics.median(figure(each, name) for each in results)
            for name in ("accelerator_utilization", "step_overhead")
        )
        yield (
            f"3.5 ms steps, -n {ranks}: {share:.1%}, with {overhead_s * 1e6:.0f} us of overhead a step",
            share >= least,
        )


def more_files(folder):
    sets = {
        files: f"{PLAIN} dataset.data_folder={files} dataset.num_files_train={files} dataset.format=npy"
        for files in (20_000, 200_000)
    }
    reading = (
        "reader.data_loader=native reader.read_threads=2 reader.batch_size=16 reader.sample_shuffle=seed"
    )
    costs, peaks = ({files: [] for files in sets} for _ in range(2))
    for words in sets.values():
        run(folder, f"{words} workflow.generate_data=true workflow.train=false")
    for files, words in [*sets.items()] * ROUNDS:
        result, peak = run(folder, f"{words} {reading} train.computation_time=0")
        costs[files].append(
            figure(result, "client_cpu_per_gib") * figure(result, "bytes_read") / 2**30 / files
        )
        peaks[files].append(peak)
    (few_s, many_s), (few, many) = (map(statistics.median, each.values()) for each in (costs, peaks))
    yield (
        f"20,000 to 200,000 files: {few_s * 1e6:.1f} to {many_s * 1e6:.1f} us of CPU a sample",
        many_s < 1.2 * few_s,
    )
    yield f"The same: {few / MIB:.0f} to {many / MIB:.0f} MiB in all processes", many - few < 50 * MIB


def more_steps(folder):
    few, many = (
        run(folder, f"{SYNTHETIC} train.computation_time=0 dataset.num_samples_per_file={steps}")[1]
        for steps in (10**5, 10**7)
    )
    yield f"100,000 to 10,000,000 steps: {few / MIB:.0f} to {many / MIB:.0f} MiB", many - few < 50 * MIB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ram", metavar="DIR", default="/dev/shm", help="a RAM disk with 2 GiB free")
    all_met = True
    with tempfile.TemporaryDirectory(dir=parser.parse_args().ram) as folder:
        for measure in (short_steps, more_files, more_steps):
            for text, met in measure(folder):
                print(text + ("" if met else ": MISSED"), flush=True)
                all_met &= met
    return not all_met


if __name__ == "__main__":
    sys.exit(main())
