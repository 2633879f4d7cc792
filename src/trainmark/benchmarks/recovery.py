"""The time from a real fault to the next finished step, and whether the training came through unharmed.

The job checkpoints, and in the next step its victims get SIGKILL or SIGSTOP. The supervisor is told nothing:
it notices an exit or missing heartbeats, as it does in any job. It then ends every rank, starts new ones,
and they go on from the checkpoint. Survivors are not kept, because tearing down a broken group can stall.
"""

import functools
import itertools
import os
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist

from trainmark.benchmarks.context import Context, Observation
from trainmark.benchmarks.sweep import build_trainer
from trainmark.cluster.rank import Rank
from trainmark.core.errors import RankError, RunError
from trainmark.core.result import Check, Labels, Metric
from trainmark.core.settings import Scenario
from trainmark.core.units import name_ranks, plural
from trainmark.training import state
from trainmark.training.devices import synchronize
from trainmark.training.recipe import Recipe
from trainmark.training.workload import seed_all

_CHECK = "recovered_state"
_PHASES = ("detect", "regroup", "restore", "redo")
_STEPS = 4
_FAULT_STEP = 2
"""Counted from 0, so also the number of steps in the checkpoint."""
_SIGNAL_NOTE = "signalled"
_OUTPUT_SHOWN = 4000
_NO_DETERMINISTIC_KERNEL = "does not have a deterministic implementation"


@dataclass(frozen=True)
class Attempt:
    deterministic: bool
    folder: Path | None = None
    """Where the checkpoint goes. An undisturbed run has none."""
    victims: tuple[int, ...] = ()
    resume: bool = False


@dataclass(frozen=True)
class Trained:
    """Times are on the host's monotonic clock."""

    joined_at: float
    restored_at: float
    stepped_at: float
    first_step: int
    fingerprint: state.Fingerprint


def train(rank: Rank, recipe: Recipe, attempt: Attempt) -> Trained:
    joined_at = time.monotonic()
    if attempt.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    trainer = build_trainer(rank, recipe, dist.group.WORLD, fixed_buckets=True)
    first_step = 0
    if attempt.folder and attempt.resume:
        rank.progress("restoring the checkpoint")
        first_step = state.restore(trainer, attempt.folder, rank.index)
    synchronize(rank.device)
    restored_at, ended_at = time.monotonic(), []
    for step in range(first_step, _STEPS):
        midway = None
        if attempt.folder and attempt.victims and step == _FAULT_STEP:
            rank.progress("saving the checkpoint")
            state.save(trainer, attempt.folder, rank.index, step)
            trainer.align()
            midway = functools.partial(_strike, rank, attempt.victims, recipe.settings.fault, attempt.folder)
        rank.progress(f"training at {plural(rank.world_size, 'rank')}", step / _STEPS)
        # Gradients differ by rank and by step, so a step that is lost, repeated or one rank short shows.
        seed_all(recipe.settings.seed, rank.index, step)
        trainer.compute_gradients(weight=0.5 + float(torch.rand(())), midway=midway)
        trainer.update()
        synchronize(rank.device)
        ended_at.append(time.monotonic())
        # In every job alike, once the first step has loaded what it needs.
        rank.expect_heartbeats(recipe.settings.heartbeat_timeout)
    rank.progress("comparing the state")
    return Trained(joined_at, restored_at, ended_at[0], first_step, state.fingerprint(trainer))


def _strike(rank: Rank, victims: tuple[int, ...], fault: str, folder: Path) -> None:
    """Between forward and backward, the first victim waits for the others, then signals them and itself."""
    if rank.index not in victims:
        return
    rank.store.set(f"victim/{rank.index}", str(os.getpid()))
    if rank.index == victims[0]:
        pids = [int(rank.store.get(f"victim/{victim}")) for victim in reversed(victims)]
        with (folder / _SIGNAL_NOTE).open("wb", buffering=0) as note:
            note.write(repr(time.monotonic()).encode())
            for pid in pids:
                os.kill(pid, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    threading.Event().wait()


def run(context: Context) -> Iterator[Observation]:
    deterministic = True
    references: dict[int, list[state.Fingerprint]] = {}
    checks: list[Check | None] = []
    for scenario in context.settings.scenarios:
        if deterministic and scenario.ranks not in references:
            try:
                references[scenario.ranks] = _undisturbed(context, scenario.ranks)
            except RankError as error:
                if _NO_DETERMINISTIC_KERNEL not in error.reason:
                    raise
                deterministic = False
                checks.append(_skipped("the model uses an operation that has no deterministic kernel"))
        marks, trained = _recover(context, scenario, deterministic)
        yield from _report(context, scenario, marks, trained[0].first_step)
        if deterministic:
            checks.append(_compare(context, scenario, references[scenario.ranks], trained))
    passed = Check(name=_CHECK, verdict="pass", reason="bit-identical to an undisturbed run")
    yield min(filter(None, checks), key=lambda check: check.verdict != "fail", default=passed)


def _undisturbed(context: Context, ranks: int) -> list[state.Fingerprint]:
    return [each.fingerprint for each in context.run(train, context.recipe, Attempt(True), ranks=ranks)]


def _recover(context: Context, scenario: Scenario, deterministic: bool) -> tuple[list[float], list[Trained]]:
    """The moment of the signal and the end of each phase, and what the new ranks returned."""
    with tempfile.TemporaryDirectory(prefix="checkpoint-", dir=context.folder) as name:
        signalled_at, detected_at = _train_until_fault(context, scenario, Path(name), deterministic)
        resumed = Attempt(deterministic, Path(name), resume=True)
        trained = context.cluster.run(train, context.recipe, resumed, ranks=scenario.ranks, restarts=1)
    ends = zip(*((each.joined_at, each.restored_at, each.stepped_at) for each in trained), strict=True)
    return [signalled_at, detected_at, *map(max, ends)], trained


def _train_until_fault(
    context: Context, scenario: Scenario, folder: Path, deterministic: bool
) -> tuple[float, float]:
    """When the victims were signalled, and when the supervisor noticed."""
    attempt = Attempt(deterministic, folder, scenario.failed)
    # The survivors complain at length of the fault, which matters only if it is not the one that was staged.
    with (folder / "output").open("ab+") as output:
        cluster = replace(context.cluster, output_fds=(output.fileno(), output.fileno()))
        with cluster.start(train, context.recipe, attempt, ranks=scenario.ranks) as job:
            try:
                job.wait(cluster.on_heartbeat)
            except RankError as error:
                detected_at, failure = time.monotonic(), error
            else:
                raise RunError(f"the job finished although it was to lose {name_ranks(scenario.failed)}")
        note = folder / _SIGNAL_NOTE
        if note.exists() and (signalled_at := float(note.read_bytes() or "inf")) < detected_at:
            return signalled_at, detected_at
        output.seek(0)
        failure.traceback += output.read().decode(errors="replace")[-_OUTPUT_SHOWN:]
        raise failure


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
    pairs = list(zip(reference, (each.fingerprint for each in trained), strict=True))
    if not (differing := [index for index, (expected, found) in enumerate(pairs) if expected != found]):
        return None
    if _undisturbed(context, scenario.ranks) != reference:
        return _skipped("two undisturbed runs of this model differ, so there is nothing to compare with")
    expected, found = pairs[differing[0]]
    what = "optimizer state differs" if expected.weights == found.weights else "weights differ"
    return Check(
        name=_CHECK,
        verdict="fail",
        reason=f"at {plural(scenario.ranks, 'rank')}, losing {name_ranks(scenario.failed)}",
        cause=f"After recovery the {what} from an undisturbed run's on {name_ranks(differing)}.",
        advice="Keep all of the model's state in parameters and buffers, and check the storage under --out.",
    )


def _skipped(reason: str) -> Check:
    return Check(name=_CHECK, verdict="skipped", reason=reason)
