"""What `trainmark profile` adds to a job: time in steps of 50 ms, and memory and files over 100,000 steps.

    python benchmarks/profile/overhead.py [PAIRS]

The job's model has 50 small modules. It sleeps for the rest of 50 ms, so that whatever the hooks take adds to
the step, and the noise of real compute does not hide it. Runs with and without `profile` take turns.
"""

import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

JOB = "job"
WARMUP, STEPS, LONG_STEPS = 3, 200, 100_000


def train(steps, layers, sleep_s):
    """Print the mean step, and now and then the memory of this process and of the command."""
    import torch

    torch.set_num_threads(1)
    model = torch.nn.Sequential(
        *(each for _ in range(layers) for each in (torch.nn.Linear(8, 8), torch.nn.Tanh()))
    )
    model.register_forward_hook(lambda *_: time.sleep(sleep_s) if sleep_s else None)
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer, memory, ends = torch.optim.SGD(model.parameters(), 1e-3), {}, {}
    batches = torch.utils.data.DataLoader(torch.ones(WARMUP + steps, 8), batch_size=None)
    gc.freeze()
    for step, batch in enumerate(batches, 1 - WARMUP):
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (0, steps):
            ends[step] = time.perf_counter()
        if steps == LONG_STEPS and step in (steps // 5, steps // 2, steps):
            parents = (each for each in psutil.Process().parents() if "profile" in each.cmdline())
            sizes = [each.memory_info().rss for each in (psutil.Process(), next(parents))]
            memory[step] = [*sizes, sum(each.stat().st_size for each in Path("run").iterdir())]
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps({"step_s": (ends[steps] - ends[0]) / steps, "memory": memory}))
    if "RANK" in os.environ:  # or Gloo's threads may abort the process as it exits
        torch.distributed.barrier()
        del model
        torch.distributed.destroy_process_group()


def run(ranks, *words, is_profiled):
    launcher = (
        ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    )
    job = [sys.executable, *launcher, str(Path(__file__).absolute()), JOB, *map(str, words)]
    profile = [sys.executable, "-m", "trainmark", "profile", "-o", "run", "--"] if is_profiled else []
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run([*profile, *job], cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def main(pairs=16):
    is_met = True
    for ranks in (1, 2):
        sleep_s = 0.1 - run(ranks, 40, 25, 0.05, is_profiled=False)["step_s"]
        ratios, plain = [], []
        for pair in range(pairs):
            order = (False, True) if pair % 2 else (True, False)
            step_s = {each: run(ranks, STEPS, 25, sleep_s, is_profiled=each)["step_s"] for each in order}
            ratios.append(step_s[True] / step_s[False] - 1)
            plain.append(step_s[False])
        is_met &= statistics.median(ratios) < 0.01
        print(
            f"{ranks} rank(s), steps of {1e3 * statistics.median(plain):.1f} ms: profile adds a median of "
            f"{statistics.median(ratios):.2%} (pairs: {', '.join(f'{each:+.2%}' for each in sorted(ratios))})"
        )
    memory = run(2, LONG_STEPS, 1, 0, is_profiled=True)["memory"]
    for step, sizes in memory.items():
        rank, command, files = (each / 2**20 for each in sizes)
        print(
            f"after {int(step):,} steps: a rank {rank:.1f} MiB, the command {command:.1f} MiB, "
            f"files {files:.2f} MiB"
        )
    first, _, last = memory.values()
    return is_met and all(after < before + 5 * 2**20 for before, after in zip(first, last, strict=True))


if __name__ == "__main__":
    if sys.argv[1:2] == [JOB]:
        train(int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
    else:
        sys.exit(not main(*map(int, sys.argv[1:])))
