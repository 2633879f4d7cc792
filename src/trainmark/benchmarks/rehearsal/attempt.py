"""One attempt on a rank: from a start or a restart until the end, or until the job loses a rank."""

import math
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import perf_counter

import torch.distributed as dist

from trainmark.benchmarks.common import faults
from trainmark.benchmarks.common.checkpoint_folders import CheckpointFolders
from trainmark.benchmarks.common.checkpoints import PaddedCheckpoint
from trainmark.benchmarks.common.trainers import build_trainer
from trainmark.benchmarks.rehearsal.cursor import DataCursor, reads_data
from trainmark.benchmarks.rehearsal.goodput import CheckpointInterval
from trainmark.benchmarks.rehearsal.settings import SLOTS
from trainmark.benchmarks.rehearsal.steps import StepTimer, Usual
from trainmark.benchmarks.storage import epochs, eviction
from trainmark.cluster.worker.rank import Rank
from trainmark.core.errors import DataError, RunError
from trainmark.data.feed import Batch, Feed
from trainmark.parallel.layout import Layout
from trainmark.training.models.spec import TrainingSpec
from trainmark.workload import shards


@dataclass(frozen=True)
class RehearsalConfig:
    """What is the same in every attempt."""

    spec: TrainingSpec
    feed: Feed
    evicts: bool
    scratch: Sequence[Path]
    checkpoint_folders: CheckpointFolders
    padded_to: shards.CheckpointLayout | None
    """The workload's checkpoint, if it has one."""
    checkpoint_every_s: float


@dataclass(frozen=True)
class Attempt:
    checkpoints: int = 0
    """The number of checkpoints that are complete."""
    ends_at: float | None = None
    """The deadline, or None on the first attempt."""
    usual: Usual = field(default_factory=Usual)
    batch_sizes: Sequence[int] = ()
    victim: int | None = None
    fault_after_s: float = math.inf


@dataclass(frozen=True)
class Ready:
    """A rank has restored its state and has its first batch."""

    at: float
    step: int
    ends_at: float
    usual: Usual
    batch_sizes: Sequence[int]


@dataclass(frozen=True)
class FirstBatch:
    """The samples of the first batch after a checkpoint or a start."""

    step: int
    ids: list[int]


def run_attempt(rank: Rank, config: RehearsalConfig, attempt: Attempt) -> None:
    _RankAttempt(rank, config, attempt).run()


class _RankAttempt:
    def __init__(self, rank: Rank, config: RehearsalConfig, attempt: Attempt) -> None:
        self._rank, self._config, self._attempt = rank, config, attempt
        self._settings, layout = config.spec.settings, Layout.of(config.spec.settings, rank.world_size)
        self._feed = replace(config.feed, rank=layout.index("dp", rank.index))
        epochs.use_scratch(config.scratch[rank.host_index])
        self._trainer = trainer = build_trainer(
            rank, config.spec, dist.group.WORLD, known_shares=attempt.batch_sizes
        )
        self._timer = StepTimer(trainer)
        least_bytes = config.padded_to.rank_bytes(rank.index) if config.padded_to else 0
        self._slots = [
            PaddedCheckpoint(rank, trainer.engine, config.checkpoint_folders, f"slot-{slot}", least_bytes)
            for slot in range(SLOTS)
        ]
        self._checkpoints, self._step, self._usual = attempt.checkpoints, 0, attempt.usual
        self._is_cold = attempt.ends_at is not None
        if attempt.ends_at is None:
            self._warm_up()
        elif attempt.checkpoints:
            rank.progress("restoring the checkpoint")
            self._step = self._slots[(attempt.checkpoints - 1) % SLOTS].load(evicts=True)
        rank.progress("finding its place in the data")
        self._first_step = self._step
        self._cursor = (
            DataCursor(self._feed, self._step, rank.tick) if reads_data(layout, rank.index) else None
        )
        # Filling an empty pipeline belongs to a start, not to the steady wait for data.
        self._first: Batch | None = self._cursor.take() if self._cursor else None

    def run(self) -> None:
        rank, attempt, settings = self._rank, self._attempt, self._settings
        rank.idle_barrier()
        self._ends_at = attempt.ends_at or self._trainer.peers.largest(rank.now()) + settings.duration
        rank.report(
            Ready(now := rank.now(), self._step, self._ends_at, self._usual, self._trainer.batch_sizes)
        )
        if rank.index == attempt.victim and now + attempt.fault_after_s < self._ends_at:
            timer = threading.Timer(
                attempt.fault_after_s, faults.inject_fault, (rank, settings.fault, [os.getpid()])
            )
            timer.daemon = True
            timer.start()
        while True:
            interval = CheckpointInterval(self._step, now)
            if goes_on := self._train(interval):
                rank.progress("saving a checkpoint")
                start = perf_counter()
                interval.checkpoint_bytes = self._save()
                rank.idle_barrier()
                interval.checkpoint_s = perf_counter() - start
                self._checkpoints += 1
            interval.ended_at = now = rank.now()
            rank.report(interval)
            if not goes_on:
                return

    def _save(self) -> int:
        slot = self._slots[self._checkpoints % SLOTS]
        try:
            return slot.save(self._step)
        except RunError as error:
            raise DataError(f"cannot write a checkpoint to {slot.folder}: {error}") from None

    def _warm_up(self) -> None:
        """Warm up before the clock starts, since a long job would not notice its start."""
        rank = self._rank
        if self._settings.is_llm:  # its ranks may be built minutes apart, which would look like a hang
            rank.idle_barrier()
        rank.progress("warming up")
        for _ in range(max(2, self._settings.warmup)):
            rank.tick()
            times = self._timer.take()
        self._usual = self._timer.usual(times)
        if self._settings.device == "emulated":
            self._trainer.engine.update()  # so that a checkpoint holds the optimizer's state
        if self._config.evicts:
            rank.progress("evicting the data")
            eviction.evict_all(rank, self._feed)

    def _train(self, interval: CheckpointInterval) -> bool:
        """Train until a checkpoint is due or the time is up, and return whether the job goes on.

        The ranks must stop at the same step, so they agree on the time after each half of what is left.
        """
        rank, settings, steps = self._rank, self._settings, 1
        started_at = self._trainer.peers.largest(interval.started_at)
        while True:
            for _ in range(steps):
                rank.progress("training", 1 - max(0.0, self._ends_at - rank.now()) / settings.duration)
                self._take_step(interval)
            now = self._trainer.peers.largest(rank.now())
            step_s = (now - started_at) / len(interval.waits_s)
            left_s = min(self._ends_at, started_at + self._config.checkpoint_every_s) - now
            if left_s < step_s / 2:
                return self._ends_at - now >= step_s / 2
            steps = math.ceil(left_s / step_s / 2)

    def _take_step(self, interval: CheckpointInterval) -> None:
        rank = self._rank
        begins_epoch = self._step > self._first_step and self._step % self._feed.phase.steps == 0
        if begins_epoch and self._config.evicts and self._feed.workload.reader.cache == "drop":
            eviction.evict_all(rank, self._feed)
            rank.idle_barrier()
        interval.waits_s.append(self._read(self._cursor, interval) if self._cursor else 0.0)
        times = self._timer.take()
        if self._is_cold:
            cold, times, self._is_cold = times, self._usual.limit(times), False
            interval.warmup_s = cold.total_s - times.total_s
        interval.computes_s.append(times.compute_s)
        interval.syncs_s.append(times.sync_s)
        for which, seconds in times.passes_s.items():
            interval.passes_s[which] = interval.passes_s.get(which, 0.0) + seconds
        self._step += 1
        if self._settings.fault == "hang" and len(interval.waits_s) == 1:
            rank.expect_heartbeats(self._settings.heartbeat_timeout)

    def _read(self, cursor: DataCursor, interval: CheckpointInterval) -> float:
        """Take the step's batch, and return the wait for it."""
        start = perf_counter()
        batch, self._first = self._first or cursor.take(), None
        wait_s = perf_counter() - start
        if self._step == interval.first_step:
            self._rank.report(FirstBatch(self._step, batch.ids))
        if self._feed.workload.reader.verify:
            interval.ids += batch.ids[: epochs.RAW_VALUES - len(interval.ids)]
        return wait_s
