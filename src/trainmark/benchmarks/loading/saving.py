"""What a rank does at a checkpoint, and in a run of checkpoints alone."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter

from trainmark.analysis.checkpoints import CheckpointRecord
from trainmark.cluster import counters
from trainmark.cluster.member import Member
from trainmark.core.errors import DataError
from trainmark.core.workload.places import at_checkpoints
from trainmark.core.workload.schema import Workload
from trainmark.core.workload.shards import Layout, Schedule, folder_name
from trainmark.data import pagecache
from trainmark.data.checkpoints.mechanism import SLOWEST_SYNC_BYTES_PER_S, Mechanism, Traffic
from trainmark.data.checkpoints.shelf import Shelf
from trainmark.data.checkpoints.streamed import Streamed
from trainmark.data.sampler import derive_seed
from trainmark.data.stores.base import Store


@dataclass(frozen=True)
class CheckpointJob:
    workload: Workload
    schedule: Schedule
    store_type: type[Store]
    seed: int
    """New in each run, so that storage which deduplicates gains nothing from an earlier one."""
    cache_method: str | None


def write_and_read(member: Member, job: CheckpointJob) -> None:
    saver, schedule = Saver(member, job), job.schedule
    pause_s = abs(job.workload.checkpoint.time_between_checkpoints)
    total = schedule.writes + len(schedule.reads)
    work = (
        (act, step)
        for act, steps in ((saver.save, schedule.steps), (saver.load, schedule.reads))
        for step in steps
    )
    for done, (act, step) in enumerate(work):
        member.progress("pausing between checkpoints", done / total)
        with member.unhurried(pause_s):
            time.sleep(pause_s)
        act(1, step)
    saver.settle()


class Saver:
    """Ranks begin each checkpoint together. Its time is the slowest rank's."""

    def __init__(self, member: Member, job: CheckpointJob) -> None:
        member.progress("preparing for checkpoints")
        self._member, self._job, self._settings = member, job, job.workload.checkpoint
        self._layout = layout = Layout(job.workload)
        self._shelf = Shelf(job.store_type(at_checkpoints(job.workload)), layout)
        kind: type[Mechanism] = Streamed
        if layout.kind == "dcp":
            from trainmark.data.checkpoints.dcp import Dcp  # it imports torch

            kind = Dcp
        self._mechanism = kind(job.workload, layout, self._shelf.store, member)
        self._unsettled: tuple[CheckpointRecord, float, Callable[[], float]] | None = None
        self._retries = 0
        self.is_due = job.schedule.is_due

    def save(self, epoch: int, step: int) -> None:
        member, mechanism, folder = self._member, self._mechanism, folder_name(epoch, step)
        self.settle(blocks=True)
        member.progress(f"preparing {folder}")
        self._make_room(folder)
        mechanism.prepare_save(
            derive_seed(self._job.seed, folder) % 2**63 if self._settings.randomize_tensor else None
        )
        mechanism.traffic = Traffic()
        member.park()
        member.progress(f"saving {folder}")
        record = CheckpointRecord("save", epoch, step, time.time())
        start = perf_counter()
        wait = mechanism.save(folder)
        if self._settings.rank_sync:
            member.park()
        record.blocked_s = record.elapsed_s = perf_counter() - start
        self._unsettled = record, start, wait
        if self._settings.mechanism != "dcp_async":
            self.settle()

    def settle(self, *, blocks: bool = False) -> None:
        """Wait for the last save to end. With `blocks`, the run would otherwise have gone on."""
        if self._unsettled is None:
            return
        (record, start, wait), self._unsettled = self._unsettled, None
        member, folder = self._member, folder_name(record.epoch, record.step)
        member.progress(f"saving {folder}")
        asked = perf_counter()
        ended = wait()
        record.elapsed_s = max(record.elapsed_s, ended - start)
        # Without training there is nothing that the wait could hold up.
        record.blocked_s += max(0.0, ended - asked) * (blocks and self._job.workload.workflow.train)
        member.park()
        if member.index == 0:
            with self._changing(folder):
                self._shelf.finish(folder)
        self._report(record)

    def load(self, epoch: int, step: int) -> None:
        member, mechanism, folder = self._member, self._mechanism, folder_name(epoch, step)
        self.settle()
        shift = member.placement.largest_host * self._settings.recovery_rank_shift
        source, root = (member.index + shift) % member.world_size, self._shelf.store.folder
        paths = [root / name for name in self._shelf.names(folder, source)] if root else []
        member.progress(f"evicting {folder}")
        for path in paths if pagecache.CAN_EVICT else ():
            with member.unhurried(self._layout.rank_bytes(source) / SLOWEST_SYNC_BYTES_PER_S):
                pagecache.evict(path, sync=True)
        resident = pagecache.resident_share(paths) if self._job.cache_method == "residency" else None
        mechanism.prepare_load(source)
        mechanism.traffic = traffic = Traffic()
        member.park()
        member.progress(f"loading {folder}")
        record, fetched_bytes = CheckpointRecord("load", epoch, step, time.time()), counters.fetched_bytes()
        start = perf_counter()
        mechanism.load(folder, source)
        if self._settings.rank_sync:
            member.park()
        record.blocked_s = record.elapsed_s = perf_counter() - start
        record.fetched_bytes = counters.fetched_bytes() - fetched_bytes
        if self._job.cache_method != "kernel":
            record.fetched_bytes = traffic.paged_bytes * (1 - (resident or 0.0))
        member.park()  # so that checking does not compete with a rank that is still being timed
        member.progress(f"checking {folder}")
        mechanism.check_load(folder, source)
        self._report(record)

    def _make_room(self, folder: str) -> None:
        """An earlier checkpoint of this name goes first, so that its removal is not timed."""
        member, shelf = self._member, self._shelf
        if member.index == 0:
            with self._changing(folder):
                shelf.begin(folder)
                with member.unhurried(self._job.workload.timeout):
                    shelf.clear_strays(folder)
        member.park()
        with self._changing(folder):
            for name in shelf.names(folder, member.index):
                shelf.store.remove(name)
                member.tick()

    def _report(self, record: CheckpointRecord) -> None:
        traffic, retries = self._mechanism.traffic, self._shelf.store.retries or 0
        record.file_bytes, record.paged_bytes = traffic.file_bytes, traffic.paged_bytes
        record.making_s, record.retries, self._retries = traffic.making_s, retries - self._retries, retries
        self._member.report(record)

    @contextlib.contextmanager
    def _changing(self, folder: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            where = self._shelf.store.where(folder)
            raise DataError(f"cannot write to {where}: {error.strerror or error}") from None
