"""What a Trainer measures in a step."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StepMetrics:
    """What a Trainer measured in one step. It is the same on every rank."""

    steps: int
    """Steps done, with this one."""
    loss: float
    """The mean over the global batch."""
    samples: int
    """The size of the global batch."""
    step_s: float
    """The slowest rank's time, from when the last had its batch."""
    compute_s: float
    """The slowest rank's forward and backward passes."""
    sync_s: float
    """What that rank then waited for the averaged gradients."""
    update_s: float
    """The slowest rank's optimizer step."""
    memory_bytes: int
    """The most that any rank held after its backward pass."""
    wait_s: float | None = None
    """The time since the step before, or since the Trainer was made. Old checkpoints do not record it."""

    @property
    def samples_per_s(self) -> float:
        """The rate while the step ran, which a loader that keeps up would give."""
        return self.samples / self.step_s

    @property
    def wall_samples_per_s(self) -> float | None:
        """The rate by the clock, with the wait before the step."""
        return None if self.wait_s is None else self.samples / (self.wait_s + self.step_s)
