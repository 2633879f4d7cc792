"""What one forecast is about."""

from dataclasses import dataclass
from typing import Self

from trainmark.benchmarks.plan.model.hardware import Hardware
from trainmark.core.settings import Settings
from trainmark.parallel import shape
from trainmark.parallel.job import LlmJob
from trainmark.parallel.memory import Optimizer


@dataclass(frozen=True)
class Case:
    """A job on its hardware, with the choices of software that the job itself does not hold."""

    job: LlmJob
    hardware: Hardware
    precision: str = "bf16"
    """With fp8, only the layers' matrix products change. All else, and so the job, stays in bf16."""
    is_compiled: bool = False
    optimizer: Optimizer = "adamw"
    step_time: float | None = None
    """The setting of that name, which only emulation reads."""

    @classmethod
    def of(cls, settings: Settings, ranks: int, hardware: Hardware, precision: str) -> Self:
        job = LlmJob.of(settings, ranks)
        return cls(job, hardware, precision, settings.compile, settings.optimizer, settings.step_time)

    @property
    def peak_flops(self) -> float | None:
        accelerator = self.hardware.accelerator
        return accelerator.flops.get(self.precision) if accelerator else None

    @property
    def model_flops(self) -> int:
        """The FLOPs of a step that MFU counts."""
        return shape.flops_per_token(self.job.llm, self.job.sequence_length) * self.job.tokens_per_step

    @property
    def least_step_s(self) -> float:
        """No step can be shorter: the FLOPs that a causal model needs, at the peak or the emulated rate."""
        job = self.job
        if self.hardware.device == "emulated":
            return self.model_flops * job.flop_s(self.step_time, self.peak_flops) / job.layout.ranks
        if self.hardware.device == "cpu" or not self.peak_flops:
            return 0.0
        masked = 1.5 * job.llm.layers * shape.forward_flops(job.llm, job.sequence_length).attention
        return (self.model_flops - masked * job.tokens_per_step) / (job.layout.ranks * self.peak_flops)
