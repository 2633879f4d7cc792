"""The times of a job's steps, in a fixed amount of memory however many there are."""

import collections
import math
import random

import numpy as np
from numpy.typing import NDArray

from trainmark.analysis import stats
from trainmark.benchmarks.profile.metrics import STEP_TIME
from trainmark.core.result import Metric

Floats = NDArray[np.float64]

_KEPT = 4096
_MAX_GROUPS = 1024


class StepSeries:
    def __init__(self) -> None:
        self.count = 0
        self.latest: collections.deque[Floats] = collections.deque(maxlen=_KEPT)
        """The parts of the latest steps."""
        self.group_steps = 1
        self._group_sums: list[float] = []
        """Consecutive steps, `group_steps` to a group. Neighbours merge when there are too many."""
        self._sample: list[float] = []
        """A uniform sample of all steps, for the percentiles."""
        self._random = random.Random(0)
        self._sum = self._squares = self._longest = 0.0
        self._shortest = math.inf

    def add(self, parts: Floats) -> None:
        seconds = float(parts.sum())
        self.latest.append(parts)
        if self.count == _MAX_GROUPS * self.group_steps:
            sums = self._group_sums
            self._group_sums = [first + second for first, second in zip(sums[::2], sums[1::2], strict=True)]
            self.group_steps *= 2
        if self.count % self.group_steps == 0:
            self._group_sums.append(0.0)
        self._group_sums[-1] += seconds
        self.count += 1
        if self.count <= _KEPT:
            self._sample.append(seconds)
        elif (index := self._random.randrange(self.count)) < _KEPT:
            self._sample[index] = seconds
        self._sum, self._squares = self._sum + seconds, self._squares + seconds**2
        self._shortest, self._longest = min(self._shortest, seconds), max(self._longest, seconds)

    @property
    def group_means_s(self) -> list[float]:
        return [each / self.group_steps for each in self._group_sums[: self.count // self.group_steps]]

    def metric(self) -> Metric:
        mean_s = self._sum / self.count
        variance = max(0.0, self._squares - self.count * mean_s**2) / max(1, self.count - 1)
        exact = {"count": self.count, "mean": mean_s, "std": math.sqrt(variance)}
        exact |= {"min": self._shortest, "max": self._longest}
        interval = stats.Estimate(mean_s, stats.mean(self.group_means_s).margin).ci95
        return STEP_TIME.metric(mean_s, None, interval, stats.describe(self._sample).model_copy(update=exact))
