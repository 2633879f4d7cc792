"""Count the hosts, links and ranks that are accused on healthy hosts, while one core is kept busy.

Run it as root: `tests/contained.sh python benchmarks/accusations.py [RUNS]`. The hosts are four network
namespaces. It fails if more than one run in 50 accuses any, or if a slow host is missed.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(TESTS := Path(__file__).parents[1] / "tests"))

from hosts import Hosts
from support import wait_for

import trainmark

RUNS = int(sys.argv[1]) if sys.argv[1:] else 50
LINKS = ["links"], {}
SHAPED_LINKS = ["links"], {"link_size": "2MiB"}
SCALING = ["scaling"], {"device": "cpu", "model": "mlp", "ranks": [4], "steps": 10, "warmup": 2}
# A name, what each host sends at, the run, the number of runs, and the hosts that should be accused.
CASES = [
    ("links, unshaped", [None] * 4, LINKS, RUNS, []),
    ("links, all at 400 Mbit/s", ["400mbit"] * 4, SHAPED_LINKS, RUNS, []),
    ("scaling on CPUs, unshaped", [None] * 4, SCALING, RUNS, []),
    (
        "links, node2 at 300 Mbit/s",
        ["400mbit", "400mbit", "300mbit", "400mbit"],
        SHAPED_LINKS,
        RUNS // 5,
        ["node2"],
    ),
]


def measure(hosts, pipe):
    for number, (name, rates, (benchmarks, settings), runs, slow) in enumerate(CASES):
        for host, rate in enumerate(rates):
            hosts.shape(host, rate)
        wrong, undecided = 0, 0
        for run in range(runs):
            out = hosts.shared / f"{number}-{run}"
            pipe.write(json.dumps([benchmarks, settings, str(out)]) + "\n")
            wait_for((out / "done").exists, within_s=600)
            result = trainmark.load(out)
            accused = [host for each in result.findings for host in each.hosts]
            wrong += accused != slow
            undecided += result.check("peers").verdict == "inconclusive"
            if accused != slow:
                print(" ", [each.message for each in result.findings])
        print(f"{name}: {wrong} of {runs} runs wrong, {undecided} inconclusive", flush=True)
        yield wrong <= (0 if slow else runs // 50)


with tempfile.TemporaryDirectory() as folder, Hosts(Path(folder), 4) as cluster:
    os.mkfifo(orders := cluster.shared / "orders")
    busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    ranks = [
        subprocess.Popen([*words[:-2], TESTS / "shaped_runs.py", orders])
        for words in cluster.by_hand(range(4))
    ]
    try:
        with orders.open("w", buffering=1) as file:
            met = list(measure(cluster, file))
    finally:
        busy.kill()
        for each in (busy, *ranks):
            each.wait(60)
sys.exit(not all(met))
