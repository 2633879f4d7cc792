"""How far `plan` is off on published runs that it has not seen, as docs/method/forecast.md gives it.

Run `python benchmarks/plan/accuracy.py`. With `--literally`, every empty cell of the runs under test takes
`plan`'s default, and not what that framework does. It fails if a target is missed.
"""

import itertools
import random
import statistics
import sys
from collections import defaultdict

import fit
import numpy as np
import published

from trainmark.benchmarks.plan.model import memory
from trainmark.benchmarks.plan.model.calibration import Calibration, Jobs
from trainmark.benchmarks.plan.model.parameters import Priors
from trainmark.benchmarks.plan.model.work import Describer

DRAWS = 20
VTRAIN = {"vTrain, one node": 0.0837, "vTrain, several nodes": 0.1473}
ONE_CHOICE = (
    "llm.layers",
    "llm.hidden",
    "sequence_length",
    "global_batch",
    "ranks",
    "accelerator",
    "precision",
    "compile",
)
"""Runs of one source that share these are layouts of one model, cluster and batch."""

fitted_on = published.read()
runs = published.read(literally=True) if "--literally" in sys.argv else fitted_on
blind = {name: fit.fit([run for run in fitted_on if run.source != name]) for name in published.SOURCES}


def calibrated(source, measured):
    priors = Priors(blind[source], blind[source])
    jobs = Jobs.of([run.case for run in measured]) if measured else None
    return Calibration(priors, jobs, [run.step_s for run in measured])


def score(own, count):
    """Return the mean error, the share within the interval and the mean margin, for runs of one source."""
    jobs, steps_s, draws = Jobs.of([run.case for run in own]), np.array([run.step_s for run in own]), []
    for seed in range(DRAWS if count else 1):
        seen = random.Random(seed).sample(range(len(own)), count)
        forecasts = calibrated(own[0].source, [own[index] for index in seen]).forecast(jobs)
        ratios, margins = np.delete(forecasts.step_s / steps_s, seen), np.delete(forecasts.margin, seen)
        draws.append([np.abs(ratios - 1).mean(), (np.abs(np.log(ratios)) <= np.log(margins)).mean()])
    return np.mean(draws, axis=0)


def scores(group):
    """A set of several sources gets the mean of theirs. Ten runs are left out where they would be all."""
    by_source = [
        [run for run in runs if (run.group, run.source) == (group, name)] for name in published.SOURCES
    ]
    by_source = [own for own in by_source if own]
    found = {
        count: np.mean([score(own, count) for own in larger], axis=0)
        for count in (0, 5, 10)
        if (larger := [own for own in by_source if len(own) > count])
    }
    show(group, f"{sum(map(len, by_source)):,}", found)
    return found


def show(name, count, found):
    cells = [f"{found[each][0]:.1%} ({found[each][1]:.0%})" if each in found else "" for each in (0, 5, 10)]
    print(f"| {' | '.join([name, count, *cells])} |", flush=True)


def losses(group, count):
    """For each choice among measured layouts, how much slower the first choice is than the fastest."""
    members, choices = [run for run in runs if run.group == group], defaultdict(list)
    for run in members:
        choices[tuple(run.cells.get(key) for key in ONE_CHOICE)].append(run)
    choices = [own for own in choices.values() if len({run.case.job for run in own}) > 1]
    options = [(own, Jobs.of([run.case for run in own])) for own in choices]
    for seed in range(DRAWS if count and options else 1):
        calibration = calibrated(
            members[0].source, random.Random(seed).sample(members, count if options else 0)
        )
        for own, jobs in options:
            first = own[np.argmin(calibration.forecast(jobs).step_s)]
            yield first.step_s / min(run.step_s for run in own) - 1


print("| Set | Runs | Blind | From 5 runs | From 10 runs |\n|---|---|---|---|---|")
by_set = {group: scores(group) for group in published.EIGHT_SETS}
means = {count: np.mean([each[count] for each in by_set.values()], axis=0) for count in (0, 5)}
show("**Mean of the eight**", "", means)
for group in published.OTHER_SETS:
    scores(group)

print("\n| Set | Choices | Blind: median loss | Worst | From 10 runs: median loss |\n|---|---|---|---|---|")
every_loss = []
for group in (*published.EIGHT_SETS, published.LARGE_PLAYBOOK):
    if own := list(losses(group, 0)):
        every_loss += own
        cells = statistics.median(own), max(own), statistics.median(losses(group, 10))
        print(f"| {group} | {len(own)} | {' | '.join(f'{each:.1%}' for each in cells)} |")
median_loss = statistics.median(every_loss)
print(f"| **All** | {len(every_loss)} | {median_loss:.1%} | | |")

print()
peaks = defaultdict(list)
for run in (run for run in runs if run.source == "simumax_b200"):
    ratio = memory.peak_bytes(run.case, Describer()) / 2**30 / float(run.published["memory_gib"])
    peaks["expert" if run.group == "experts" else "dense"].append(abs(ratio - 1))
for kind, own in (*peaks.items(), ("all", [*itertools.chain(*peaks.values())])):
    print(f"Memory, {kind} ({len(own)} runs): off by {statistics.fmean(own):.1%}, and at most {max(own):.1%}")

targets = {
    "blind": means[0][0] <= 0.15,
    "from 5 runs": means[5][0] <= 0.08,
    "vTrain": all(by_set[group][10][0] < theirs for group, theirs in VTRAIN.items()),
    "coverage": all(0.85 <= each[1] <= 0.99 for each in means.values()),
    "first choice": median_loss <= 0.05,
    "memory": statistics.fmean(own) <= 0.05,
}
sys.exit(
    f"Missed: {', '.join(missed)}" if (missed := [name for name, met in targets.items() if not met]) else 0
)
