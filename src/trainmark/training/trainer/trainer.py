"""The trainer for users' models. It shares its engine with the benchmarks."""

import logging
import os
import time
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from trainmark.analysis import formulas, shares
from trainmark.core import keys
from trainmark.core.errors import UsageError
from trainmark.core.settings import Settings
from trainmark.core.units import plural
from trainmark.training import probes
from trainmark.training.balance import Balancer
from trainmark.training.batches import BatchReader
from trainmark.training.checkpoint import FILE, Stateful
from trainmark.training.engine import Engine, Loss, explain_out_of_memory
from trainmark.training.peers import find_peers
from trainmark.training.sharded import Sharded
from trainmark.training.strategies import Replicated
from trainmark.training.torchapi import is_sharded, note_stepped
from trainmark.training.trainer.arguments import (
    Probe,
    Resilience,
    checkpoint_folder,
    refuse_unusable,
)
from trainmark.training.trainer.checkpoints import Checkpoints
from trainmark.training.trainer.divergence import Divergence
from trainmark.training.trainer.folder_lock import FolderLock
from trainmark.training.trainer.loss import checked_loss
from trainmark.training.trainer.metrics import StepMetrics
from trainmark.training.trainer.replay_log import ReplayLog
from trainmark.training.trainer.steps import Stepper
from trainmark.training.trainer.supervision import SUPERVISOR, Policy, Saved

Batch = TypeVar("Batch")


class Trainer:
    """Trains `model` with DDP or FSDP, on its own device: in `trainmark.launch`, under torchrun, or alone.

    Every rank must make the same calls in the same order. docs/reference/trainer.md explains the arguments.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        loss: Loss | None = None,
        strategy: Literal["ddp", "fsdp", "zero1"] = "ddp",
        on_failure: Literal["replace", "shrink", "stop"] = "replace",
        checkpoints: str | os.PathLike[str] | None = None,
        checkpoint_every: float | str = "5min",
        keep: Sequence[Stateful] = (),
        balance: Literal["none", "speed", "memory"] = "none",
        precision: Literal["fp32", "bf16", "fp16"] = "fp32",
        accumulate: int = 1,
        bucket_size: int | str | None = None,
        compression: Literal["none", "fp16", "bf16"] = "none",
        find_unused_parameters: bool | Literal["auto"] = "auto",
    ) -> None:
        resilience = keys.build(Resilience, {"on_failure": on_failure, "checkpoint_every": checkpoint_every})
        given: dict[str, object] = {"balance": balance, "precision": precision, "accumulate": accumulate}
        given |= {"bucket_size": bucket_size, "compression": compression, "strategy": strategy}
        settings = keys.build(Settings, given | {"find_unused_parameters": find_unused_parameters})
        own_folder = None if checkpoints is None else checkpoint_folder(checkpoints)
        refuse_unusable(model, optimizer, keep, settings)
        compute = checked_loss(loss)
        peers = find_peers(next(model.parameters()).device)
        shared: Replicated | Sharded | None = None
        if peers.group is not None and settings.strategy != "ddp":
            from trainmark.training.trainer import sharding  # it imports FSDP, which DDP ranks do without

            with explain_out_of_memory(peers.rank, peers.device, "apply fully_shard on the meta device"):
                shared = sharding.ShardedModel(model, optimizer, settings, peers.group)
        elif peers.group is not None:
            remedy = 'its gradients do not fit; use a smaller model, or strategy="fsdp"'
            with explain_out_of_memory(peers.rank, peers.device, remedy):
                # The buckets are fixed, so that a restart does not change the rounding.
                shared = Replicated(model, settings, peers.group, fixed_buckets=True)
        scaler = torch.amp.GradScaler(peers.device.type, enabled=settings.precision == "fp16")
        remedy = f"lower the batch size, or raise accumulate from {settings.accumulate}"
        batches = BatchReader(spread=loss is None)
        engine = Engine(model, optimizer, scaler, compute, settings, peers, shared, remedy, batches)
        self._engine, self._peers, self._resilience = engine, peers, resilience
        self._balancer = Balancer(self.world_size)
        self._has_shared = self._has_levelled = False
        if supervisor := SUPERVISOR.get():
            supervisor.report(Policy(resilience.on_failure))
        self._supervisor = None if resilience.on_failure == "stop" else supervisor
        self._private_folder = self._supervisor.next_folder() if self._supervisor else None
        folder = own_folder or self._private_folder
        self._divergence, self._has_diverged = Divergence(engine), False
        self._log = ReplayLog(engine, Checkpoints(engine, folder, keep) if folder else None)
        self._lock = FolderLock(own_folder / FILE) if own_folder and peers.rank == 0 else None
        self._saved_at = time.monotonic()
        [indices] = peers.gather(peers.device.index if peers.device.type == "cuda" else -1)
        self._devices = tuple(torch.device("cpu" if at < 0 else f"cuda:{at:.0f}") for at in indices)
        self._stepper = Stepper(engine)

    @property
    def rank(self) -> int:
        return self._peers.rank

    @property
    def world_size(self) -> int:
        return self._peers.size

    @property
    def devices(self) -> tuple[torch.device, ...]:
        """Each rank's device, as its own host numbers it."""
        return self._devices

    @property
    def metrics(self) -> StepMetrics:
        """The metrics of the latest step."""
        if not self._log.steps:
            raise UsageError("there are no metrics before the first step")
        return self._log.metrics()

    @property
    def replaying(self) -> bool:
        """Whether the program is still behind its checkpoint, so that the model is ahead of the loop."""
        return self._log.replaying

    def share(self, batch: Batch) -> Batch:
        """This rank's part of a global batch, or of a sequence of its indices."""
        layout = self._engine.batches.read(batch, for_model=False)
        if (samples := layout.samples) < self.world_size:
            raise UsageError(
                f"a batch of {plural(samples, 'sample')} cannot be shared among {self.world_size} ranks; "
                "leave out a last batch that is so small"
            )
        self._has_shared = True
        if self.world_size > 1:
            layout.refuse_to_cut_colours()
        own: Batch = layout.take(shares.spans(self._balancer.sizes(samples))[self.rank])
        return own

    def step(self, batch: Any) -> float:
        """Train on this rank's samples, and return the mean loss over all ranks' samples."""
        engine, log = self._engine, self._log
        sizes_change = engine.settings.balance != "none" or self._resilience.on_failure == "shrink"
        if sizes_change and not self._has_shared:
            raise UsageError(
                'with balance, or on_failure="shrink", the ranks\' batch sizes change: '
                "call step(trainer.share(batch)) with the global batch"
            )
        if not (samples := engine.batches.read(batch).samples):
            raise UsageError(f"rank {self.rank} was given a batch without samples")
        self._hold_folder()
        if log.replaying:
            self._stepper.set_micro_batches(batch, samples, 1.0, samples)
            note_stepped(engine.optimizer)
            log.end_step(None)
            self._stepper.restart_wait()
            return self.metrics.loss
        log.catch_up()
        due = time.monotonic() - self._saved_at >= self._resilience.checkpoint_every
        sizes, dues = self._peers.gather(samples, due)
        # Save before the step, so that the checkpoint includes what the program did after the last one.
        if dues[0] and log.checkpointer and log.steps > log.saved_steps:
            self._save()
        # Under FSDP each pass has collectives, so all ranks must make the same number.
        fewest = int(min(sizes)) if isinstance(engine.shared, Sharded) else samples
        self._stepper.set_micro_batches(batch, samples, self.world_size / sum(sizes), fewest)
        metrics, compute_s = self._stepper.train(log.seed, log.steps, sizes)
        log.end_step(metrics)
        if engine.settings.balance == "speed":
            self._balancer.follow_speed(sizes, compute_s)
        if engine.settings.balance == "memory" and self.world_size > 1 and not self._has_levelled:
            self._has_levelled = True
            self._balancer.level_memory(engine, [int(size) for size in sizes])
        return self.metrics.loss

    def synchronize_gradients(self, tensors: Iterable[torch.Tensor]) -> None:
        """Replace each tensor, in place, by the mean of the ranks' tensors."""
        listed = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
        for tensor in listed:
            if not isinstance(tensor, torch.Tensor) or not (
                tensor.is_floating_point() or tensor.is_complex()
            ):
                kind = tensor.dtype if isinstance(tensor, torch.Tensor) else type(tensor).__name__
                raise UsageError(f"synchronize_gradients averages floating-point tensors, not {kind}")
            if is_sharded(tensor):
                raise UsageError(
                    "synchronize_gradients cannot average shards; FSDP has averaged them in step"
                )
        if self.world_size == 1:
            return
        # Gloo aborts the process over messages of different sizes, and NCCL hangs.
        sizes = [(tensor.numel(), tensor.element_size()) for tensor in listed]
        if len(set(self._peers.gather(hash(tuple(sizes)) % 2**48)[0])) > 1:
            raise UsageError("synchronize_gradients needs tensors of the same sizes and types on every rank")
        for tensor in listed:
            # A copy, as it may be strided or listed twice. Divided first, so that fp16 does not overflow.
            sent = tensor.detach().to(self._peers.device).div(self.world_size).contiguous()
            dist.all_reduce(sent, group=self._peers.group)
            tensor.detach().copy_(sent)

    def measure_scaling_efficiency(self, n: int, *, steps: int = 10, at_least: float | None = None) -> float:
        """The throughput of the first `n` ranks together, over `n` times that of one alone."""
        self._refuse_sharded("measure_scaling_efficiency", "scaling")
        if not isinstance(n, int) or not 1 <= n <= self.world_size:
            raise UsageError(f"n={n!r}: must be a whole number from 1 to the world size, {self.world_size}")
        probe = self._probe(steps=steps, at_least=at_least)
        value = probes.scaling_efficiency(self._engine, n, probe.steps, self.metrics.update_s)
        return probe.judged("scaling_efficiency", value)

    def measure_communication_overhead(self, *, steps: int = 10, at_most: float | None = None) -> float:
        """The share of a step that is spent waiting for gradients."""
        self._refuse_sharded("measure_communication_overhead", "gradient-sync")
        probe = self._probe(steps=steps, at_most=at_most)
        value = probes.communication_overhead(self._engine, probe.steps, self.metrics.update_s)
        return probe.judged("communication_overhead", value)

    def check_memory_balance(self, *, at_most: float | None = None) -> float:
        """(max - min) / max of the ranks' peak memory."""
        probe = self._probe(at_most=at_most)
        with probes.restoring_state(self._engine):
            peaks = probes.peak_memory(self._engine)
        return probe.judged("memory_imbalance", formulas.imbalance(peaks))

    def save_checkpoint(self) -> None:
        """Save now, whatever `checkpoint_every` says."""
        if not self._log.checkpointer:
            raise UsageError("there is nowhere to save; give the Trainer a folder as checkpoints")
        if self._log.count_call():
            self._save()

    def resume(self) -> int:
        """Go straight to the checkpoint, if there is one, and return the number of steps that are done."""
        self._log.catch_up()
        return self._log.steps

    def simulate_failure(self, rank: int) -> float:
        """Save, have `rank` killed, and return the seconds until all ranks are back at this call."""
        if not (self._supervisor and self._private_folder):
            raise UsageError('simulate_failure needs trainmark.launch, and on_failure "replace" or "shrink"')
        log = self._log
        mark = self._private_folder / f"failure-{log.steps}-{log.calls}"
        if not mark.exists():
            if not isinstance(rank, int) or not 0 <= rank < self.world_size:
                raise UsageError(f"there is no rank {rank!r} to lose; they are 0 to {self.world_size - 1}")
            self.save_checkpoint()
            self._supervisor.stage_failure(self._peers, rank, mark)
        log.count_call()
        return self._supervisor.recovery_s(self._peers, mark)

    def _hold_folder(self) -> None:
        if self._lock and (checkpointer := self._log.checkpointer):
            try:
                self._lock.hold(checkpointer.refuse_foreign)
            except OSError as error:
                raise UsageError(
                    f"cannot use checkpoints={checkpointer.file.parent}: {error.strerror}; "
                    "give checkpoints another folder"
                ) from None

    def _save(self) -> None:
        log = self._log
        place = self._divergence.find(log.metrics().loss if log.steps else 0.0)
        if place and not self._has_diverged and self.rank == 0:
            logging.getLogger("trainmark").warning(
                "After step %d %s is not finite, so no checkpoint is saved until it is again.%s",
                log.steps,
                place,
                f" The checkpoint of step {log.saved_steps} is kept." if log.saved_steps else "",
            )
        self._has_diverged = bool(place)
        if place:
            return
        self._hold_folder()
        advances = log.steps > log.saved_steps
        log.save()
        if self._lock:
            self._lock.note_checkpoint()
        self._saved_at = time.monotonic()
        if self._supervisor and advances:
            self._supervisor.report(Saved())

    def _refuse_sharded(self, method: str, benchmark: str) -> None:
        if (strategy := self._engine.settings.strategy) != "ddp":
            raise UsageError(
                f"{method} times ranks on their own, and a rank with a shard cannot train alone; "
                f"run the {benchmark} benchmark with strategy={strategy} and your model"
            )

    def _probe(self, **given: object) -> Probe:
        if not self._engine.micro_batches:
            raise UsageError("take a step first: the measurement repeats the latest batch")
        return keys.build(Probe, given)
