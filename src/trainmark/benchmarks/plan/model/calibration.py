"""Fit the parameters to measured steps, and forecast with an interval.

The logarithm of a step's time is the model's, plus what the model misses. Jobs that are alike miss alike, so
that part is a Gaussian process. The parameters take their most probable values under the prior.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainmark.analysis.stats import student
from trainmark.benchmarks.plan.model import step
from trainmark.benchmarks.plan.model.case import Case
from trainmark.benchmarks.plan.model.parameters import Array, Parameters, Priors
from trainmark.benchmarks.plan.model.step import Parts
from trainmark.benchmarks.plan.model.work import Work, work_of

_NOISE = 0.02
"""How much two runs differ that have the same settings."""
_MISSED = 0.08
"""How much the model misses with the right parameters."""
_OF_SCALE = 0.3
"""The share of that variance which changes with a job's scale. The rest is in the kernels."""
_SHAPE_OCTAVES, _SCALE_OCTAVES = 1.0, 5.0
"""The doublings of a size over which what the model misses becomes largely new."""
_OTHER_GPU = 0.5
"""The share of a parameter's spread that lies between one kind of GPU and another, in one framework."""
_PRIOR_RUNS = 6
"""The sizes above count as much as this many runs, when the runs show a larger or a smaller scatter."""
_DEGREES = 12
"""The degrees of freedom of the interval before any run. Real errors have heavier tails than normal ones."""
_SURPRISE = 1.7
"""A run that is more standard deviations than this from what the others forecast counts less."""
_MEDIAN_SQUARE = 0.455  # of a standard normal variable
_ITERATIONS, _ROUNDS, _NUDGE = 20, 4, 1e-4
_LENGTHS = (0.0, 0.03, 0.1, 0.3, 0.6, 1.0)


class Jobs(NamedTuple):
    """Some cases, as the arrays that the model and the Gaussian process take."""

    work: Work
    shapes: Array
    scales: Array
    """Each has a row for each case. The nearer two rows are, the more alike the model misses."""
    gpus: NDArray[np.str_]
    is_measured: NDArray[np.bool_]
    """For each case and parameter, whether the rate that the parameter multiplies was measured."""
    least_s: Array

    @classmethod
    def of(cls, cases: Sequence[Case], work: Work | None = None) -> "Jobs":
        return cls(
            work or work_of(cases),
            np.array([_shapes(each) for each in cases]),
            np.array([_scales(each) for each in cases]),
            np.array([each.hardware.name for each in cases]),
            np.array([[name in each.hardware.measured for name in Parameters._fields] for each in cases]),
            np.array([each.least_step_s for each in cases]),
        )


def _shapes(case: Case) -> list[float]:
    """What decides the kernels of a layer."""
    job, layout = case.job, case.job.layout
    sizes = (
        job.llm.hidden,
        layout.tp,
        layout.cp,
        layout.ep,
        job.batch_size * job.positions,
        job.sequence_length,
    )
    choices = (
        *(case.precision == "fp8", case.is_compiled, job.attention == "plain", job.llm.experts > 0),
        *(job.recompute == "full", job.recompute == "selective"),
    )
    return [*(math.log2(size) / _SHAPE_OCTAVES for size in sizes), *map(float, choices)]


def _scales(case: Case) -> list[float]:
    """What decides how the layers' times add up to a step."""
    job, layout = case.job, case.job.layout
    sizes = (layout.ranks, layout.pp, layout.interleave, layout.shard, job.micro_batches, job.llm.layers)
    return [*(math.log2(size) / _SCALE_OCTAVES for size in sizes), float(layout.keeps_weights_whole)]


class Forecasts(NamedTuple):
    step_s: Array
    margin: Array
    """The 95% interval is from step_s / margin to step_s x margin."""
    parts_s: Parts[Array]


def slopes(work: Work, points: Array) -> tuple[Array, Array]:
    """Return the logarithm of each job's step, and its derivative by each parameter."""
    count = points.shape[-1]
    nudges = _NUDGE * np.eye(count + 1, count, -1)[:, None]
    logs = np.log(step.step_s(work, points + nudges))
    return logs[0], (logs[1:] - logs[0]).T / _NUDGE


def _alike(one: Array, other: Array) -> Array:
    squares = (one**2).sum(axis=1)[:, None] + (other**2).sum(axis=1) - 2 * one @ other.T
    correlation: Array = np.exp(-np.sqrt(np.maximum(squares, 0.0)))
    return correlation


def _missed(one: Jobs, other: Jobs) -> Array:
    """The covariance of what the model misses: in the kernels, and in how a job of this scale runs them."""
    shapes, scales = _alike(one.shapes, other.shapes), _alike(one.scales, other.scales)
    same_gpu = one.gpus[:, None] == other.gpus
    covariance: Array = (1 - _OF_SCALE) * shapes * same_gpu + _OF_SCALE * scales * (1 + shapes) / 2
    return _MISSED**2 * covariance


class Calibration:
    """With no measured job, it forecasts from the prior alone.

    The unknowns are the parameters' offsets from the prior, in units of their spreads. One row of them holds
    for all GPUs, and another for each kind of GPU that was measured.
    """

    def __init__(self, priors: Priors, measured: Jobs | None = None, steps_s: Sequence[float] = ()) -> None:
        self._priors, self._measured, self._runs = priors, measured, len(steps_s)
        self._gpus = np.unique(measured.gpus) if measured else np.array([], dtype=str)
        self._offsets = np.zeros((1 + len(self._gpus), len(Parameters._fields)))
        self._size = self._scatter = 1.0
        """The factors that the runs put on the variance of the misses, and then on all of a forecast's."""
        self.left_out_s: Array = np.zeros(0)
        """Each measured step, as the others alone forecast it."""
        if measured:
            self._fit(measured, np.log(steps_s))

    def model_s(self, work: Work, like: Case) -> Array:
        """The steps from the parameters alone, on the hardware of `like`. It is quick enough for a search."""
        steps_s: Array = step.step_s(work, self._points(Jobs.of([like], work), self._offsets))[0]
        return steps_s

    def forecast(self, jobs: Jobs) -> Forecasts:
        logs, effects, sensitivity = self._linearise(jobs)
        variance = sensitivity + self._size * (_MISSED**2 + _NOISE**2)
        if self._measured:
            missed = self._size * _missed(jobs, self._measured)
            shared = missed + effects @ self._effects.T
            logs = logs + missed @ self._weights
            variance = variance - ((shared @ self._inverse) * shared).sum(axis=1)
        deviation = np.sqrt(self._scatter * np.maximum(variance, _NOISE**2))
        step_s = np.maximum(np.exp(logs), jobs.least_s)
        parts_s = np.vstack(step.parts_s(jobs.work, self._points(jobs, self._offsets)))
        margin = np.exp(student(0.95, _DEGREES + self._runs) * deviation)
        return Forecasts(step_s, margin, Parts(*(parts_s * step_s / parts_s.sum(axis=0))))

    def _shares(self, jobs: Jobs) -> Array:
        """How much each row of the offsets counts for each job."""
        common = np.full((len(jobs.gpus), 1), math.sqrt(1 - _OTHER_GPU**2))
        return np.hstack([common, _OTHER_GPU * (jobs.gpus[:, None] == self._gpus)])

    def _spreads(self, jobs: Jobs) -> Array:
        return np.where(jobs.is_measured, self._priors.measured.spread, self._priors.assumed.spread)

    def _points(self, jobs: Jobs, offsets: Array) -> Array:
        means = np.where(jobs.is_measured, self._priors.measured.mean, self._priors.assumed.mean)
        return means + self._spreads(jobs) * (self._shares(jobs) @ offsets)

    def _linearise(self, jobs: Jobs) -> tuple[Array, Array, Array]:
        """Return the logarithms of the steps, their derivatives by the offsets, and their prior variance."""
        logs, derivatives = slopes(jobs.work, self._points(jobs, self._offsets))
        by_spread = derivatives * self._spreads(jobs)
        effects = (self._shares(jobs)[:, :, None] * by_spread[:, None]).reshape(len(logs), -1)
        return logs, effects, (by_spread**2).sum(axis=1)

    def _fit(self, jobs: Jobs, measured: Array) -> None:
        """Fit, find out how large the misses and each run's noise are, and fit again with those."""
        missed, noise, size = _missed(jobs, jobs), np.full(self._runs, _NOISE**2), 1.0
        for _ in range(_ROUNDS if self._runs > 2 else 1):
            self._size, unexplained = size, size * (missed + np.diag(noise))
            self._descend(jobs, measured, unexplained)
            logs, self._effects, _ = self._linearise(jobs)
            residuals = measured - logs + self._effects @ self._offsets.ravel()
            self._inverse = np.linalg.inv(unexplained + self._effects @ self._effects.T)
            self._weights = self._inverse @ residuals
            # These follow from the inverse, without fitting again for each run that is left out.
            surprises, variances = self._weights / np.diag(self._inverse), 1 / np.diag(self._inverse)
            usual = max(1.0, float(np.median(surprises**2 / variances)) / _MEDIAN_SQUARE)
            excess = (surprises**2 / usual / _SURPRISE**2 - variances) / size
            noise = np.maximum(_NOISE**2, noise + excess)
            # Runs that scatter widely must not drag the parameters far from what they can mean.
            size *= (_PRIOR_RUNS + self._runs * usual) / (_PRIOR_RUNS + self._runs)
        # Runs that agree, as repeats of one job do, say nothing of what they did not depend on.
        self._scatter = max(
            1.0, (_PRIOR_RUNS + float(residuals @ self._weights)) / (_PRIOR_RUNS + self._runs)
        )
        self.left_out_s = np.exp(measured - surprises)

    def _descend(self, jobs: Jobs, measured: Array, covariance: Array) -> None:
        """Take Gauss-Newton steps, each as long as is best."""
        whitening = np.linalg.inv(np.linalg.cholesky(covariance))
        for _ in range(_ITERATIONS):
            logs, effects, _ = self._linearise(jobs)
            effects, now = whitening @ effects, self._offsets.ravel()
            errors = whitening @ (measured - logs) + effects @ now
            aim = np.linalg.solve(effects.T @ effects + np.eye(len(now)), effects.T @ errors)
            tried = (now + np.outer(_LENGTHS, aim - now)).reshape(-1, *self._offsets.shape)
            misses = (measured - np.log(step.step_s(jobs.work, self._points(jobs, tried)))) @ whitening.T
            costs = (misses**2).sum(axis=1) + (tried**2).sum(axis=(1, 2))
            self._offsets = tried[np.argmin(costs)]
            if costs[0] - costs.min() < 1e-3:
                break
