"""What a rank does from a start or a restart until the end, or until the job loses a rank."""

import math
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter

import torch.distributed as dist

from trainmark.benchmarks.common import faults
from trainmark.benchmarks.common.training import build_trainer
from trainmark.benchmarks.rehearsal.checkpoints import Stock
from trainmark.benchmarks.rehearsal.cursor import DataCursor
from trainmark.benchmarks.rehearsal.goodput import CheckpointInterval
from trainmark.benchmarks.storage import epochs
from trainmark.cluster.worker.rank import Rank
from trainmark.data.feed import Batch, Feed
from trainmark.training.devices import Stopwatch
from trainmark.training.models.spec import TrainingSpec
from trainmark.workload.shards import Layout


@dataclass(frozen=True)
class RehearsalConfig:
    """What is the same in every life."""

    spec: TrainingSpec
    feed: Feed
    evicts: bool
    scratch: Sequence[Path]
    places: Sequence[Path]
    """Where each host keeps the checkpoints."""
    layout: Layout | None


@dataclass(frozen=True)
class Attempt:
    checkpoints: int = 0
    """The whole ones so far."""
    ends_at: float | None = None
    """None in the first life, which starts the clock."""
    usual_compute_s: float = math.inf
    batch_sizes: Sequence[int] = ()
    victim: int | None = None
    strike_after_s: float = math.inf


@dataclass(frozen=True)
class Ready:
    at: float
    step: int
    ends_at: float
    usual_compute_s: float
    batch_sizes: Sequence[int]


@dataclass(frozen=True)
class Entered:
    """The first batch of a stint."""

    step: int
    ids: list[int]


def live(rank: Rank, script: RehearsalConfig, life: Attempt) -> None:
    _Living(rank, script, life).run()


class _Living:
    def __init__(self, rank: Rank, script: RehearsalConfig, life: Attempt) -> None:
        self._rank, self._script, self._life = rank, script, life
        self._settings, self._feed = script.spec.settings, replace(script.feed, rank=rank.index)
        epochs.use_scratch(script.scratch[rank.host_index])
        self._trainer = trainer = build_trainer(
            rank, script.spec, dist.group.WORLD, known_shares=life.batch_sizes
        )
        self._watch: Stopwatch | None = None
        trainer.model.module.register_forward_pre_hook(self._begin_passes)
        self._stock = Stock(
            rank, trainer, script.places, script.layout.rank_bytes(rank.index) if script.layout else 0
        )
        self._checkpoints, self._step, self._usual_s = life.checkpoints, 0, life.usual_compute_s
        self._is_cold = life.ends_at is not None
        if life.ends_at is None:
            self._warm_up()
        elif life.checkpoints:
            rank.progress("restoring the checkpoint")
            self._step = self._stock.load(life.checkpoints - 1)
        rank.progress("finding its place in the data")
        self._place = DataCursor(self._feed, self._step, rank.tick)
        # Filling an empty pipeline belongs to a start, not to the steady wait for data.
        self._first: Batch | None = self._place.take()

    def run(self) -> None:
        rank, life, settings = self._rank, self._life, self._settings
        rank.idle_barrier()
        self._ends_at = life.ends_at or self._trainer.largest(rank.now()) + settings.duration
        rank.report(
            Ready(now := rank.now(), self._step, self._ends_at, self._usual_s, self._trainer.batch_sizes)
        )
        if rank.index == life.victim and now + life.strike_after_s < self._ends_at:
            timer = threading.Timer(life.strike_after_s, faults.strike, (rank, settings.fault, [os.getpid()]))
            timer.daemon = True
            timer.start()
        while True:
            stint = CheckpointInterval(self._step, now)
            if goes_on := self._train(stint):
                rank.progress("saving a checkpoint")
                start = perf_counter()
                stint.checkpoint_bytes = self._stock.save(self._checkpoints, self._step)
                rank.idle_barrier()
                stint.checkpoint_s = perf_counter() - start
                self._checkpoints += 1
            stint.ended_at = now = rank.now()
            rank.report(stint)
            if not goes_on:
                return

    def _warm_up(self) -> None:
        """Before the clock starts: a long job would not notice its start."""
        rank = self._rank
        rank.progress("warming up")
        for _ in range(max(2, self._settings.warmup)):
            rank.tick()
            compute_s, _ = self._compute()
        self._usual_s = self._trainer.largest(compute_s)
        if self._settings.device == "emulated":
            self._trainer.update()  # so that a checkpoint holds the optimizer's state
        if self._script.evicts:
            rank.progress("evicting the data")
            epochs.evict(rank, self._feed, sync=True)

    def _train(self, stint: CheckpointInterval) -> bool:
        """Until a checkpoint is due, or else until the end. Returns whether the job goes on.

        The ranks must stop at the same step, so they agree on the time after each half of what is left.
        """
        rank, settings, steps = self._rank, self._settings, 1
        started_at = self._trainer.largest(stint.started_at)
        while True:
            for _ in range(steps):
                rank.progress("training", 1 - max(0.0, self._ends_at - rank.now()) / settings.duration)
                self._take_step(stint)
            now = self._trainer.largest(rank.now())
            step_s = (now - started_at) / len(stint.waits_s)
            left_s = min(self._ends_at, started_at + settings.checkpoint_every) - now
            if left_s < step_s / 2:
                return self._ends_at - now >= step_s / 2
            steps = math.ceil(left_s / step_s / 2)

    def _take_step(self, stint: CheckpointInterval) -> None:
        rank, reader = self._rank, self._feed.workload.reader
        if not self._first and self._place.at_end_of_epoch and self._script.evicts and reader.cache == "drop":
            epochs.evict(rank, self._feed, sync=False)
            rank.idle_barrier()
        start = perf_counter()
        batch, self._first = self._first or self._place.take(), None
        stint.waits_s.append(perf_counter() - start)
        if self._step == stint.first_step:
            rank.report(Entered(self._step, batch.ids))
        if reader.verify:
            stint.ids += batch.ids[: epochs.RAW_VALUES - len(stint.ids)]
        compute_s, sync_s = self._compute()
        if self._is_cold:
            stint.warming_s, self._is_cold = max(0.0, compute_s - self._usual_s), False
            compute_s -= stint.warming_s
        stint.computes_s.append(compute_s)
        stint.syncs_s.append(sync_s)
        self._step += 1
        if self._settings.fault == "hang" and len(stint.waits_s) == 1:
            rank.expect_heartbeats(self._settings.heartbeat_timeout)

    def _begin_passes(self, *_: object) -> None:
        """Before this, DDP broadcasts the buffers, where a rank waits for the others."""
        if self._watch:
            self._watch.mark()
            self._watch = None

    def _compute(self) -> tuple[float, float]:
        """The time that a step computed, and that it waited for the other ranks."""
        self._watch = watch = Stopwatch(self._rank.device)
        self._trainer.compute_gradients(computed=watch.mark)
        watch.mark()
        self._trainer.finish_step()
        watch.mark()
        _, passes_s, _, update_s = spans_s = watch.spans_s()
        compute_s = passes_s + update_s
        # Emulated compute is known, so whatever the passes took beyond it is the wrapper's.
        if self._settings.device == "emulated":
            compute_s = min(compute_s, self._trainer.fixed_s)
        return compute_s, sum(spans_s) - compute_s
