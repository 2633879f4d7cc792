"""trainmark's speed on small objects, as ratios to depth / latency and to a bare obstore loop, in turns.

obstore is skipped unless the given Python has it. Prints a Markdown table, and exits with 1 if a ratio is
missed.
"""

import argparse
import contextlib
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from cases import BIN, Work
from compare import medians, report, rows
from object_server import serving
from tools import wall_s

import trainmark

OBJECTS, DEPTH, LATENCY_S = 4096, 64, 0.05
TIMED_EPOCHS = 5
ACCESS = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret", "AWS_EC2_METADATA_DISABLED": "true"}

OBSTORE_LOOP = """
import asyncio, os, sys, time
from obstore.store import S3Store

endpoint, depth, epochs = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
store = S3Store("data", endpoint=endpoint, region="us-east-1", client_options={"allow_http": True})
names = [f"train/{name}" for name in os.listdir("data/train")] * epochs
left = iter(names)

async def read():
    for name in left:
        await (await store.get_async(name)).bytes_async()

async def side_by_side():
    await asyncio.gather(*(read() for _ in range(depth)))

store.get(names[0]).bytes()
start = time.process_time()
if depth == 1:
    for name in names:
        store.get(name).bytes()
else:
    asyncio.run(side_by_side())
print(len(names) / (time.process_time() - start), flush=True)
os._exit(0)  # obstore's threads may still run while Python shuts down
"""


def io(folder, size, settings):
    settings = {
        "workflow.evaluation": False,
        "dataset.data_folder": "data",
        "dataset.format": "npy",
        "dataset.num_files_train": OBJECTS,
        "dataset.num_files_eval": 0,
        "dataset.num_subfolders_train": 0,
        "dataset.record_length_bytes": size,
        "reader.data_loader": "native",
        "reader.decode": False,
        "reader.batch_size": 16,
        "reader.read_threads": 1,
        "train.epochs": 1,
        "train.computation_time": 0,
    } | settings
    words = [f"{key}={value}" for key, value in settings.items()]
    options = ["--no-report", "--exit-zero", "-o", "out", "--overwrite"]
    wall_s([BIN / "trainmark", "io", "default", *words, *options], folder)
    result = trainmark.load(folder / "out")
    if result.status != "complete" or any(each.value for each in result.select("retries")):
        sys.exit(f"trainmark failed or retried; its errors are {result.errors}")
    return result


def reading(endpoint, depth, epochs):
    return {
        "dataset.data_folder": "s3://data",
        "storage.storage_options.endpoint_url": endpoint,
        "reader.queue_depth": depth,
        "train.epochs": epochs,
    }


def ours_per_cpu_s(folder, size, endpoint, depth):
    """All the command's processes count. A run of one epoch is subtracted, to leave out their start."""

    def cpu_s(epochs):
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        io(folder, size, reading(endpoint, depth, epochs))
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    return TIMED_EPOCHS * OBJECTS / (cpu_s(1 + TIMED_EPOCHS) - cpu_s(1))


def obstore_per_cpu_s(python, folder, endpoint, depth):
    command = [python, "-c", OBSTORE_LOOP, endpoint, str(depth), str(TIMED_EPOCHS)]
    return float(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True, timeout=900).stdout)


@contextlib.contextmanager
def without_latency(size, folder, python):
    with serving(folder / "data", 0) as endpoint:
        contestants, peers = {}, {depth: f"obstore at depth {depth}" for depth in (1, DEPTH)}
        for depth, peer in peers.items():
            contestants[f"depth {depth}"] = partial(ours_per_cpu_s, folder, size, endpoint, depth)
            contestants[peer] = python and partial(obstore_per_cpu_s, python, folder, endpoint, depth)
        ratios = [
            (f"Objects of {size >> 10} KiB, one at a time", "depth 1", [peers[1]], 0.8),
            (f"The same, at depth {DEPTH}", f"depth {DEPTH}", list(peers.values()), 0.8),
        ]
        yield Work("objects/CPU s", contestants, ratios)


@contextlib.contextmanager
def behind_latency(size, folder, python):
    def ours():
        result = io(folder, size, reading(endpoint, DEPTH, 1))
        return result.metric("throughput", phase="train", epoch=1).value

    with serving(folder / "data", LATENCY_S) as endpoint:
        title = f"Objects of {size >> 10} KiB behind {LATENCY_S * 1000:.0f} ms, at depth {DEPTH}"
        contestants = {"ours": ours, "depth / latency": lambda: DEPTH / LATENCY_S}
        yield Work("objects/s", contestants, [(title, "ours", ["depth / latency"], 0.8)])


WORKS = {
    "latency": (behind_latency, 4 << 10),
    "cpu-4k": (without_latency, 4 << 10),
    "cpu-128k": (without_latency, 128 << 10),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"of {', '.join(WORKS)}; by default all")
    parser.add_argument("--obstore", metavar="PYTHON", default=sys.executable, help="a Python with obstore")
    parser.add_argument("--ram", metavar="DIR", default="/dev/shm", help="a RAM disk with 1 GiB free")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.works) - set(WORKS):
        parser.error(f"no such work: {', '.join(unknown)}")
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(ACCESS)
    python = shutil.which(options.obstore)
    python = python and Path(python).absolute()
    if not python or subprocess.run([python, "-c", "import obstore"], capture_output=True).returncode:
        print("obstore is absent, and is skipped", file=sys.stderr)
        python = None
    table = []
    for name in options.works or WORKS:
        print(name, file=sys.stderr)
        make, size = WORKS[name]
        with tempfile.TemporaryDirectory(dir=options.ram) as text:
            io(
                folder := Path(text).absolute(),
                size,
                {"workflow.generate_data": True, "workflow.train": False},
            )
            with make(size, folder, python) as work:
                table += rows(work, medians(work, options.rounds))
    return report(table)


if __name__ == "__main__":
    sys.exit(main())
