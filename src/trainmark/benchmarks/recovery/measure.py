"""The time from a real fault to the next finished step, and whether the training came through unharmed.

The job checkpoints, and in the next step its victims get SIGKILL or SIGSTOP. The supervisor is told nothing:
it notices an exit or missing heartbeats, as it does in any job. It then ends every rank, starts new ones,
and they go on from the checkpoint. Survivors are not kept, because tearing down a broken group can stall.
Under torchrun the whole command ends instead, and it is torchrun that starts it again.
"""

import functools
import itertools
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import torch.distributed as dist

from trainmark.benchmarks.base import Context, Observation
from trainmark.benchmarks.common import faults
from trainmark.benchmarks.common.training import build_trainer
from trainmark.cluster import folders
from trainmark.cluster.resume import Restart
from trainmark.cluster.worker.rank import Rank
from trainmark.core.errors import RankError, RunError
from trainmark.core.result import Check, Labels, Metric
from trainmark.core.settings import Scenario
from trainmark.core.units import name_ranks, plural
from trainmark.training import state
from trainmark.training.devices import synchronize
from trainmark.training.models.build import seed_all
from trainmark.training.models.spec import TrainingSpec

_CHECK = "recovered_state"
_PHASES = ("detect", "regroup", "restore", "redo")
_STEPS = 4
_FAULT_STEP = 2
"""Counted from 0, so also the number of steps in the checkpoint."""
_ROUNDING_FP32, _ROUNDING = 1e-3, 3e-2
_NO_DETERMINISTIC_KERNEL = "does not have a deterministic implementation"


@dataclass(frozen=True)
class RecoveryJob:
    deterministic: bool
    folders: tuple[Path, ...] = ()
    """Where each host keeps the checkpoint. An undisturbed run has none."""
    victims: tuple[int, ...] = ()
    resume: bool = False
    planned_ranks: int | None = None
    """The job whose global batch it trains on, if ranks are not replaced."""


@dataclass(frozen=True)
class Trained:
    """Times are on the supervisor's monotonic clock."""

    joined_at: float
    restored_at: float
    stepped_at: float
    first_step: int
    fingerprint: state.Fingerprint


@dataclass(frozen=True)
class Fault:
    folders: tuple[Path, ...]
    signalled_at: float
    detected_at: float


@dataclass
class Course:
    """How far the benchmark has come. It outlasts a restart of the command."""

    done: int = 0
    deterministic: bool = True
    references: dict[int, list[state.Fingerprint]] = field(default_factory=dict)
    checks: list[Check | None] = field(default_factory=list)
    fault: Fault | None = None


def train(rank: Rank, spec: TrainingSpec, attempt: RecoveryJob) -> Trained:
    joined_at = rank.now()
    if attempt.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    trainer = build_trainer(
        rank, spec, dist.group.WORLD, fixed_buckets=True, planned_ranks=attempt.planned_ranks
    )
    first_step = 0
    if attempt.resume:
        rank.progress("restoring the checkpoint")
        first_step = state.restore(trainer, *folders.shelf(rank, attempt.folders))
    synchronize(rank.device)
    restored_at, ended_at = rank.now(), []
    for step in range(first_step, _STEPS):
        midway = None
        if attempt.victims and step == _FAULT_STEP:
            rank.progress("saving the checkpoint")
            state.save(trainer, *folders.shelf(rank, attempt.folders), step)
            trainer.align()
            midway = functools.partial(_strike, rank, attempt.victims, spec.settings.fault)
        rank.progress(f"training at {plural(rank.world_size, 'rank')}", step / _STEPS)
        # Gradients differ by rank and by step, so a step that is lost, repeated or one rank short shows.
        seed_all(spec.settings.seed, 0 if attempt.planned_ranks else rank.index, step)
        trainer.compute_gradients(weight=0.5 + float(torch.rand(())), midway=midway)
        trainer.update()
        synchronize(rank.device)
        ended_at.append(rank.now())
        # In every job alike, once the first step has loaded what it needs.
        rank.expect_heartbeats(spec.settings.heartbeat_timeout)
    rank.progress("comparing the state")
    return Trained(joined_at, restored_at, ended_at[0], first_step, state.fingerprint(trainer))


def _strike(rank: Rank, victims: tuple[int, ...], fault: str) -> None:
    """Between forward and backward, the victims wait for each other. The first on each host then signals
    the others there, and itself."""
    if rank.index not in victims:
        return
    rank.store.set(f"victim/{rank.index}", f"{rank.host_index} {os.getpid()}")
    places = (map(int, rank.store.get(f"victim/{victim}").split()) for victim in victims)
    pids = [pid for host_index, pid in places if host_index == rank.host_index]
    if pids[0] == os.getpid():
        faults.strike(rank, fault, pids[::-1])
    threading.Event().wait()


def run(context: Context) -> Iterator[Observation]:
    course: Course = context.resumed or Course()
    for scenario in context.settings.scenarios[course.done :]:
        if course.fault is None:
            _prepare(context, scenario.ranks, course)
            course.fault = _train_until_fault(context, scenario, course.deterministic)
            if context.executor.cluster.launcher:
                raise Restart(course)
        marks, trained = _recover(context, scenario, course.fault, course.deterministic)
        course.done, course.fault = course.done + 1, None
        yield from _report(context, scenario, marks, trained[0].first_step)
        if course.deterministic:
            course.checks.append(_compare(context, scenario, course.references[scenario.ranks], trained))
    alike = "within rounding of" if context.settings.on_failure == "shrink" else "bit-identical to"
    passed = Check(name=_CHECK, verdict="pass", reason=f"{alike} an undisturbed run")
    yield min(filter(None, course.checks), key=lambda check: check.verdict != "fail", default=passed)


def _prepare(context: Context, ranks: int, course: Course) -> None:
    if course.deterministic and ranks not in course.references:
        try:
            course.references[ranks] = _undisturbed(context, ranks)
        except RankError as error:
            if _NO_DETERMINISTIC_KERNEL not in error.reason:
                raise
            course.deterministic = False
            course.checks.append(_skipped("the model uses an operation that has no deterministic kernel"))


def _attempt(context: Context, ranks: int, deterministic: bool) -> RecoveryJob:
    return RecoveryJob(
        deterministic, planned_ranks=ranks if context.settings.on_failure == "shrink" else None
    )


def _survivors(context: Context, scenario: Scenario) -> int:
    return scenario.ranks - len(scenario.failed) * (context.settings.on_failure == "shrink")


def _undisturbed(context: Context, planned: int, ranks: int | None = None) -> list[state.Fingerprint]:
    trained = context.run(train, context.spec, _attempt(context, planned, True), ranks=ranks or planned)
    return [each.fingerprint for each in trained]


def _recover(
    context: Context, scenario: Scenario, fault: Fault, deterministic: bool
) -> tuple[list[float], list[Trained]]:
    """The moment of the signal and the end of each phase, and what the new ranks returned."""
    resumed = replace(_attempt(context, scenario.ranks, deterministic), folders=fault.folders, resume=True)
    try:
        ranks = _survivors(context, scenario)
        trained = context.executor.run(train, context.spec, resumed, ranks=ranks, restarts=1)
    finally:
        folders.remove(context.executor.cluster, scenario.ranks, fault.folders)
    ends = zip(*((each.joined_at, each.restored_at, each.stepped_at) for each in trained), strict=True)
    return [fault.signalled_at, fault.detected_at, *map(max, ends)], trained


def _train_until_fault(context: Context, scenario: Scenario, deterministic: bool) -> Fault:
    cluster = context.executor.cluster
    places = folders.make(cluster, scenario.ranks, context.folder, "checkpoint-")
    attempt = replace(
        _attempt(context, scenario.ranks, deterministic), folders=places, victims=scenario.failed
    )
    try:
        if struck := faults.run_until_struck(context, train, context.spec, attempt, ranks=scenario.ranks):
            return Fault(places, *struck)
        raise RunError(f"the job finished although it was to lose {name_ranks(scenario.failed)}")
    except BaseException:
        folders.remove(cluster, scenario.ranks, places)
        raise


def _report(context: Context, scenario: Scenario, marks: list[float], first_step: int) -> Iterator[Metric]:
    failed = ",".join(map(str, scenario.failed))
    labels: Labels = {"ranks": scenario.ranks, "failed": failed, "fault": context.settings.fault}
    for phase, (start, end) in zip(_PHASES, itertools.pairwise(marks), strict=True):
        yield Metric(
            name="recovery_phase_time", unit="seconds", labels=labels | {"phase": phase}, value=end - start
        )
    yield Metric(name="lost_steps", unit="count", labels=labels, value=_FAULT_STEP + 1 - first_step)
    yield Metric(name="recovery_time", unit="seconds", labels=labels, value=marks[-1] - marks[0])


def _compare(
    context: Context, scenario: Scenario, reference: list[state.Fingerprint], trained: list[Trained]
) -> Check | None:
    """None if the recovered state is the undisturbed one."""
    if not all(each.finite for each in reference):
        return _skipped("the model's weights are not finite even in an undisturbed run")
    if context.settings.on_failure == "shrink":
        return _compare_shrunk(context, scenario, reference[0], trained)
    pairs = list(zip(reference, (each.fingerprint for each in trained), strict=True))
    if not (differing := [index for index, (expected, found) in enumerate(pairs) if expected != found]):
        return None
    if _undisturbed(context, scenario.ranks) != reference:
        return _skipped("two undisturbed runs of this model differ, so there is nothing to compare with")
    expected, found = pairs[differing[0]]
    what = "optimizer state differs" if expected.weights == found.weights else "weights differ"
    return _failed(scenario, what, differing)


def _compare_shrunk(
    context: Context, scenario: Scenario, reference: state.Fingerprint, trained: list[Trained]
) -> Check | None:
    settings = context.settings
    tolerance = (
        _ROUNDING_FP32 if (settings.precision, settings.compression) == ("fp32", "none") else _ROUNDING
    )
    near = [reference.is_near(each.fingerprint, tolerance) for each in trained]
    if all(near):
        return None
    if not reference.is_near(_undisturbed(context, scenario.ranks, len(trained))[0], tolerance):
        return _skipped(
            "this model trains differently on fewer ranks, as one with batch norm or dropout does"
        )
    return _failed(
        scenario, "optimizer state differs", [rank for rank, alike in enumerate(near) if not alike]
    )


def _failed(scenario: Scenario, what: str, differing: list[int]) -> Check:
    return Check(
        name=_CHECK,
        verdict="fail",
        reason=f"at {plural(scenario.ranks, 'rank')}, losing {name_ranks(scenario.failed)}",
        cause=f"After recovery the {what} from an undisturbed run's on {name_ranks(differing)}.",
        advice="Keep all of the model's state in parameters and buffers, and check the storage under --out.",
    )


def _skipped(reason: str) -> Check:
    return Check(name=_CHECK, verdict="skipped", reason=reason)
