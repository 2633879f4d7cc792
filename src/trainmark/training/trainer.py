"""The training step that every benchmark times."""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from trainmark.training.devices import synchronize
from trainmark.training.recipe import DTYPES, Recipe
from trainmark.training.strategies import Alone, Exchange, Replicated, Sharded, Strategy
from trainmark.training.workload import Workload, to_loss

LEARNING_RATE = 1e-3
MOMENTUM = 0.9
# The usual 65,536 overflows at first, and a step that overflows skips its update and so takes less time.
_LOSS_SCALE = 128.0


class Trainer:
    """Trains a workload with the ranks of `group`, or alone and unwrapped if there is none.

    With `fixed_buckets`, a new trainer rounds exactly as one that has run for a while.
    """

    def __init__(
        self,
        workload: Workload,
        recipe: Recipe,
        device: torch.device,
        group: dist.ProcessGroup | None,
        *,
        fixed_buckets: bool = False,
    ) -> None:
        self.workload = workload
        self.settings = settings = recipe.settings
        self.device = device
        self.group = group
        self._alone = Alone(workload.module)
        self._shared: Replicated | Sharded | None = None
        if group is not None and settings.strategy == "fsdp":
            self._shared = Sharded(workload, settings, group)
        elif group is not None:
            self._shared = Replicated(workload.module, recipe, group, fixed_buckets=fixed_buckets)
        trained = [weight for weight in workload.module.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.SGD(trained, lr=LEARNING_RATE, momentum=MOMENTUM)
        self.scaler = torch.amp.GradScaler(device.type, _LOSS_SCALE, enabled=settings.precision == "fp16")

    def step(self) -> None:
        self.compute_gradients()
        self.finish_step()

    def compute_gradients(self, weight: float = 1.0, midway: Callable[[], None] | None = None) -> None:
        """Forward and backward for one step, leaving the ranks' mean gradient of `weight` times the loss."""
        self._run_batches(self._shared or self._alone, weight, midway)

    def compute_local_gradients(self) -> None:
        """The same work without any collective. A sharded model cannot do that."""
        assert not isinstance(self._shared, Sharded)
        self._run_batches(self._alone, 1.0, None)

    def finish_step(self) -> None:
        """The update, except in emulation, where `step_time` stands for all of the device's work."""
        if self.settings.device != "emulated":
            self.update()

    def update(self) -> None:
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def exchange(self) -> Exchange:
        assert self._shared
        return self._shared.exchange()

    def align(self) -> None:
        """Wait for the other ranks, so that all begin what follows together."""
        self.largest(0.0)

    def largest(self, value: float) -> float:
        """The largest of the ranks' values, for a decision that all must take alike."""
        values = torch.tensor(value, dtype=torch.float64, device=self.device)
        if self.group is not None:
            dist.all_reduce(values, dist.ReduceOp.MAX, group=self.group)
        synchronize(self.device)  # where a heartbeat can tell that this rank is waiting
        return float(values)

    def _run_batches(self, strategy: Strategy, weight: float, midway: Callable[[], None] | None) -> None:
        precision, batches = self.settings.precision, self.settings.accumulate
        self.optimizer.zero_grad()
        for batch in range(1, batches + 1):
            with strategy.batch(sync=batch == batches) as module:
                with torch.autocast(self.device.type, DTYPES[precision], enabled=precision != "fp32"):
                    loss = to_loss(module(*self.workload.inputs))
                if self.workload.lag_s:
                    synchronize(self.device)
                    time.sleep(self.workload.lag_s)
                if midway:
                    midway()
                self.scaler.scale(loss * (weight / batches)).backward()
