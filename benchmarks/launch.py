"""A one-step job on 8 ranks, from a cold interpreter to its exit: trainmark.launch against torchrun."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

RANKS, PAIRS, MIN_RATIO = 8, 5, 2.5
JOB = str(Path(__file__).with_name("one_step.py"))
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
COMMANDS = {
    "trainmark": [sys.executable, JOB, str(RANKS)],
    "torchrun": [sys.executable, "-m", "torch.distributed.run", *LOOPBACK, f"--nproc-per-node={RANKS}", JOB],
}


def wall_s(command):
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    took_s = time.perf_counter() - start
    if done.returncode or done.stdout.count("stepped") != RANKS:
        sys.exit(f"{command} did not finish:\n{done.stderr}")
    return took_s


wall_s(COMMANDS["trainmark"])  # fills the page cache for both
ratios = []
for pair in range(PAIRS):
    times_s = {name: wall_s(COMMANDS[name]) for name in sorted(COMMANDS, reverse=pair % 2)}
    ratios.append(times_s["torchrun"] / times_s["trainmark"])
    print(f"trainmark {times_s['trainmark']:.1f} s, torchrun {times_s['torchrun']:.1f} s: {ratios[-1]:.2f}x")
print(f"median {statistics.median(ratios):.2f}x; the target is {MIN_RATIO}x")
sys.exit(statistics.median(ratios) < MIN_RATIO)
