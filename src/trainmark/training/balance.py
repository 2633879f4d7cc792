"""The load balancer, which decides each rank's share of the global batch.

Every rank decides from the same gathered numbers, so all arrive at the same shares.
"""

import statistics
from collections.abc import Sequence

from trainmark.analysis import formulas, shares
from trainmark.training import probes
from trainmark.training.engine import Engine

WINDOW_STEPS = 5

# Below these, a change of shares would only follow the noise.
_MIN_SPEED_GAIN = 0.03
_MIN_IMBALANCE = 0.02
_MEMORY_ROUNDS = 3


class Balancer:
    def __init__(self, ranks: int) -> None:
        self.weights: Sequence[float] = [1.0] * ranks
        self._rates: list[list[float]] = []

    def sizes(self, total: int) -> list[int]:
        return shares.split(total, self.weights)

    def follow_speed(self, sizes: Sequence[float], compute_s: Sequence[float]) -> None:
        """Record one step. After each window of steps, make the shares proportional to the median rates.

        If a step also has a fixed cost, repeating this still converges to equal step times.
        """
        self._rates.append([size / time_s for size, time_s in zip(sizes, compute_s, strict=True)])
        if len(self._rates) == WINDOW_STEPS:
            rates = [statistics.median(own) for own in zip(*self._rates, strict=True)]
            self._rates.clear()
            if shares.speed_gain(self.weights, rates) >= _MIN_SPEED_GAIN:
                self.weights = rates

    def level_memory(self, engine: Engine, sizes: Sequence[int]) -> None:
        """Measure the memory per sample in trial passes, then move samples while the highest peak falls."""
        rank = engine.peers.rank
        with probes.restoring_state(engine):
            engine.run_passes()  # the first pass allocates lasting buffers, which are not a cost per sample
            best, peaks = list(sizes), probes.peak_memory(engine)
            if formulas.imbalance(peaks) < _MIN_IMBALANCE:
                return
            sample_bytes = shares.sample_bytes(sizes, peaks, probes.peak_memory(engine, 0.5))
            if sample_bytes * max(sizes) < _MIN_IMBALANCE * max(peaks):
                return
            for _ in range(_MEMORY_ROUNDS):
                if (proposed := shares.level_memory(best, peaks, sample_bytes)) == best:
                    break
                new_peaks = probes.peak_memory(engine, proposed[rank] / sizes[rank])
                if max(new_peaks) >= max(peaks):
                    break
                best, peaks = proposed, new_peaks
                self.weights = best
