"""Over several seeds: whether a rehearsal's parts add up, and whether it projects its own goodput."""

import statistics
import sys
import tempfile

import trainmark

SEEDS, MAX_POINTS = range(8), 0.05
JOB = {"ranks": 2, "device": "emulated", "step_time": "100ms", "duration": "20s"}

measured, projected, long_run, misses = [], [], [], []
for seed in SEEDS:
    with tempfile.TemporaryDirectory() as folder:
        result = trainmark.run("rehearsal", out=folder, seed=seed, mtbf="4s", checkpoint_every="1s", **JOB)
    wall_s = result.metric("wall_time").value
    gap = sum(each.value for each in result.select("time_spent")) / wall_s - 1
    other = result.metric("time_spent", part="other").value / wall_s
    measured.append(result.metric("goodput").value)
    projected.append(result.metric("projected_goodput", job="rehearsed").value)
    long_run += [each.value for each in result.select("projected_goodput", job="long", interval="given")]
    misses.append(abs(gap) > 0.02 or other >= 0.05)
    print(
        f"seed {seed}: {result.metric('failures').value:.0f} failures, goodput {measured[-1]:.1%}, projected "
        f"{projected[-1]:.1%}; the parts are {gap:+.2%} off, and other is {other:.1%}"
    )
means = [statistics.fmean(each) for each in (measured, projected, long_run)]
print("Mean goodput {:.1%}; projected {:.1%} at the failures met, and {:.1%} at the mtbf".format(*means))
sys.exit(any(misses) or max(abs(each - means[0]) for each in means) > MAX_POINTS)
