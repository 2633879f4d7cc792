"""Every default scenario, 20 times for each fault: none may stall, be slow, or end in another state."""

import collections
import statistics
import sys
import tempfile

import trainmark

REPEATS = 20
LIMITS_S = {"kill": 2.0, "hang": 5.0}

missed = False
for fault, limit_s in LIMITS_S.items():
    times_s = collections.defaultdict(list)
    for repeat in range(REPEATS):
        with tempfile.TemporaryDirectory() as folder:
            result = trainmark.run("recovery", device="emulated", fault=fault, seed=repeat, out=folder)
        if not result.meets_requirements:
            sys.exit(f"{fault}, repeat {repeat}: {result.errors or result.checks}")
        for metric in result.select("recovery_time"):
            times_s[f"{metric.labels['ranks']} ranks lose {metric.labels['failed']}"].append(metric.value)
    for scenario, each_s in times_s.items():
        print(f"{fault}, {scenario}: median {statistics.median(each_s):.2f} s, longest {max(each_s):.2f} s")
        missed |= max(each_s) >= limit_s
sys.exit(missed)
