"""The Trainer as the benchmarks use it: on a workload's fixed batch, and with the step in parts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from trainmark.analysis import shares
from trainmark.training import probes
from trainmark.training.balance import WINDOW_STEPS
from trainmark.training.batches import count_samples
from trainmark.training.engine import Engine, MicroBatch
from trainmark.training.models.build import BuiltModel, to_loss
from trainmark.training.models.spec import TrainingSpec
from trainmark.training.peers import Peers
from trainmark.training.strategies import Exchange, Replicated, Sharded
from trainmark.training.trainer.trainer import Trainer

LEARNING_RATE = 1e-3
MOMENTUM = 0.9
# The usual 65,536 overflows at first, and a step that overflows skips its update and so takes less time.
_LOSS_SCALE = 128.0
_SPEED_WINDOWS = 2


class BenchmarkTrainer(Trainer):
    """Trains a workload with the ranks of `group`, or alone and unwrapped if there is none.

    With `fixed_buckets`, a new trainer rounds exactly as one that has run for a while.
    """

    def __init__(
        self,
        model: BuiltModel,
        spec: TrainingSpec,
        device: torch.device,
        group: dist.ProcessGroup | None,
        *,
        fixed_buckets: bool = False,
    ) -> None:
        self.model, self.device, self.group = model, device, group
        self.settings = settings = spec.settings
        shared: Replicated | Sharded | None = None
        if group is not None and settings.strategy == "fsdp":
            shared = Sharded(model, settings, group)
        elif group is not None:
            shared = Replicated(
                model.module, settings, group, fixed_buckets=fixed_buckets, unused=spec.unused_weights
            )
        trained = [weight for weight in model.module.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.SGD(trained, lr=LEARNING_RATE, momentum=MOMENTUM)
        self.scaler = torch.amp.GradScaler(device.type, _LOSS_SCALE, enabled=settings.precision == "fp16")
        engine = Engine(
            model.module,
            self.optimizer,
            self.scaler,
            lambda module, inputs: to_loss(module(*inputs)),
            settings,
            Peers(group, device),
            shared,
            remedy=f"lower batch_size from {settings.batch_size}",
            lag=model.lag,
        )
        self._begin(engine)
        self.batch_sizes: list[int] = []
        """Each rank's share, if the workload has a global batch."""
        self._take_share()

    def step(self, batch: Any = None) -> float:
        """Without a batch: a step on the workload's, with no message or wait but those of DDP or FSDP.

        Reading its loss would be such a wait, so it returns NaN.
        """
        if batch is not None:
            return super().step(batch)
        self.compute_gradients()
        self.finish_step()
        return float("nan")

    @property
    def fixed_s(self) -> float:
        """What paced compute is to take for this rank's step."""
        settings = self.settings
        samples = sum(count_samples(micro_batch.batch) for micro_batch in self._engine.micro_batches)
        return settings.step_time * samples / settings.batch_size * (1 + settings.inject.slowness(self.rank))

    def compute_gradients(
        self,
        weight: float = 1.0,
        midway: Callable[[], None] | None = None,
        computed: Callable[[], None] | None = None,
    ) -> None:
        """Forward and backward for one step, leaving the ranks' mean gradient of `weight` times the loss."""
        self._engine.run_passes(weight=weight, midway=midway, computed=computed)

    def compute_local_gradients(self) -> None:
        """The same work without any collective. A sharded model cannot do that."""
        self._engine.run_passes(self._engine.alone)

    def finish_step(self) -> None:
        """The update, except in emulation, where `step_time` stands for all of the device's work."""
        if self.settings.device != "emulated":
            self.update()

    def update(self) -> None:
        self._engine.update()

    def exchange(self) -> Exchange:
        assert self._engine.shared
        return self._engine.shared.exchange()

    def align(self) -> None:
        """Wait for the other ranks, so that all begin what follows together."""
        self._peers.align()

    def largest(self, value: float) -> float:
        """The largest of the ranks' values, for a decision that all must take alike."""
        return self._peers.largest(value)

    def balance(self, tick: Callable[[], None]) -> None:
        """Find the shares by trial passes. They then stay, so that timed steps are all alike."""
        engine = self._engine
        if self.settings.balance == "memory":
            with engine.module.register_forward_pre_hook(lambda *_: tick()):
                self._balancer.level_memory(engine, self.batch_sizes)
        else:
            with probes.restoring_state(engine):
                for _ in range(_SPEED_WINDOWS):
                    before = self.batch_sizes
                    for _ in range(WINDOW_STEPS):
                        tick()
                        [compute_s] = self._peers.gather(probes.time_passes(engine, engine.alone))
                        self._balancer.follow_speed(before, compute_s)
                    self._take_share()
                    if self.batch_sizes == before:
                        break
        self._take_share()

    def adopt_shares(self, batch_sizes: Sequence[int]) -> None:
        """Those that an earlier trainer of this job found."""
        self._balancer.adopt(batch_sizes)
        self._take_share()

    def _take_share(self) -> None:
        inputs, weight = self.model.inputs, 1.0
        if total := self.model.global_batch:
            self.batch_sizes = self._balancer.sizes(total)
            inputs = self.model.part(shares.spans(self.batch_sizes)[self.rank])
            weight = self.batch_sizes[self.rank] * self.world_size / total
        self._engine.micro_batches = [
            MicroBatch(inputs, weight / self.settings.accumulate)
        ] * self.settings.accumulate
