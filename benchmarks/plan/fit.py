"""Fit the prior of `trainmark plan` to the published runs, and print it as the table `ON_GPUS`.

Each source has parameters of its own, which scatter around common ones. Only the common ones are kept.
"""

import random

import numpy as np
import published

from trainmark.benchmarks.plan.model.calibration import slopes
from trainmark.benchmarks.plan.model.parameters import ON_GPUS, Parameters, Prior, from_scale, to_scale
from trainmark.benchmarks.plan.model.work import work_of

START = Parameters(
    matmul=1.0,
    joules_per_flop=0.8e-12,
    fp8=1.1,
    last_wave=0.5,
    unaligned=0.5,
    operands=0.3,
    flash=1.2,
    elementwise=1.5,
    loss=2.0,
    compiled=0.6,
    selective=0.2,
    launch_s=40e-6,
    collective_launches=2.0,
    step_overhead_s=0.01,
    links=1.0,
    network=1.2,
    peer_s=2e-6,
    tp_exposed=0.8,
    cp_exposed=0.5,
    ep_exposed=1.0,
    pp_exposed=1.0,
    dp_exposed=0.3,
    imbalance=0.5,
    jitter=0.004,
)
"""Round values from the parameters' meanings. The common ones may move from them as far as a source's may."""
MOST_RUNS = 150
"""From each set, so that the large ones do not drown the others."""
ERROR, INDEPENDENT_RUNS = 0.05, 25
"""A set's runs miss alike, so it counts as no more than this many runs with this error."""


def fit(runs):
    """Return the prior for a source that is not among these runs."""
    spread, start = Prior.of(ON_GPUS).spread, to_scale(START)
    sources = [_Source(own) for name in published.SOURCES if (own := [r for r in runs if r.source == name])]
    common, size = start.copy(), len(start)
    for _ in range(25):
        # Given the common values, each source's own have a closed form, which is put in here.
        linear = [source.linearise() for source in sources]
        precision, pull = np.diag(spread**-2.0), start / spread**2
        for matrix, vector in linear:
            passed = np.linalg.inv(np.eye(size) + matrix * spread**2)
            precision, pull = precision + passed @ matrix, pull + passed @ vector
        common = np.linalg.solve(precision, pull)
        for source, (matrix, vector) in zip(sources, linear, strict=True):
            aim = np.linalg.solve(matrix + np.diag(spread**-2.0), vector + common / spread**2)
            source.point += 0.5 * (aim - source.point)
    return Prior(common, spread)


class _Source:
    def __init__(self, runs):
        chosen, weights = [], []
        for group in sorted({run.group for run in runs} - {published.LARGE_PLAYBOOK}):
            own = [run for run in runs if run.group == group]
            own = random.Random(0).sample(own, min(len(own), MOST_RUNS))
            chosen += own
            weights += [min(1, INDEPENDENT_RUNS / len(own)) / ERROR**2] * len(own)
        self.work, self.weights = work_of(run.case for run in chosen), np.array(weights)
        self.measured, self.point = np.log([run.step_s for run in chosen]), to_scale(START)

    def linearise(self):
        """Return the normal equations of its own parameters. Runs that are far off count less."""
        logs, derivatives = slopes(self.work, self.point)
        errors = self.measured - logs
        weighted = derivatives.T * self.weights / np.maximum(1, np.abs(errors) / ERROR)
        return weighted @ derivatives, weighted @ (errors + derivatives @ self.point)


if __name__ == "__main__":
    prior = fit(published.read())
    for name, value, spread in zip(Parameters._fields, from_scale(prior.mean), prior.spread, strict=True):
        print(f"    {name}=({value:.3g}, {spread:g}),")
