"""How often `accept budget=1min` is right about six hosts with two rails each, which are network namespaces.

Run it as root: `tests/contained.sh python benchmarks/acceptance.py [RUNS [CASE...]]`. It fails if more than
one healthy run in 20 does not exit with 0 and an empty `drain.txt`, or if a run with faults names other ones.
"""

import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from hosts import Hosts
from support import Command, signal_all, wait_for

import trainmark

RUNS = int(sys.argv[1]) if sys.argv[1:] else 20
PLANTED = [
    ("host_lost", "node5"),
    ("silent_corruption", "node4"),
    ("slow_adapter", "node2"),
    ("slow_device", "node1"),
]
# The rate of every link, the number of runs, and whether the faults are planted.
CASES = {
    "shaped": ("400mbit", RUNS, False),
    "unshaped": (None, RUNS, False),
    "faults": ("400mbit", RUNS // 4, True),
}


def is_right(hosts, out, has_faults):
    words = ["accept", "budget=1min", "-o", out]
    words += ["inject.slow_rank=3", "inject.slow_by=0.25", "inject.corrupt_rank=8"] if has_faults else []
    start = time.monotonic()
    commands = [Command([*each, *words], python=False) for each in hosts.by_hand(sorted([*range(6)] * 2))]
    try:
        if has_faults:
            wait_for(lambda: "] rails" in commands[0].output()[1])
            signal_all(process for each in commands[10:] for process in each.family())
        code, took_s = commands[0].finish().code, time.monotonic() - start
    finally:
        left = [process for each in commands for process in each.clean_up()]
    result, expected = trainmark.load(out), PLANTED if has_faults else []
    named = sorted((each.kind, *each.hosts) for each in result.findings)
    drain = (out / "drain.txt").read_text().split()
    print(f"  exit code {code} after {took_s:.0f} s, drain.txt has {drain}", flush=True)
    if (code, named, drain, left) == (int(has_faults), expected, sorted(host for _, host in expected), []):
        return True
    print(commands[0].out)
    return False


met = []
with tempfile.TemporaryDirectory() as folder, Hosts(Path(folder), 6, rails=2) as cluster:
    for name in sys.argv[2:] or CASES:
        rate, runs, has_faults = CASES[name]
        for number in range(6):
            for rail in range(2):
                cluster.shape(
                    number, "300mbit" if has_faults and (number, rail) == (2, 1) else rate, rail=rail
                )
        right = sum(is_right(cluster, cluster.shared / f"{name}-{run}", has_faults) for run in range(runs))
        print(f"{name}: {right} of {runs} runs right", flush=True)
        met.append(runs - right <= (0 if has_faults else runs // 20))
sys.exit(not all(met))
