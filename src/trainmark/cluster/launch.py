"""Keeping the function of `trainmark.launch` running through lost ranks, if it has made a Trainer.

Every rank is started anew, since a survivor may stay stuck in a broken group for the whole of its timeout.
"""

import contextlib
import logging
import os
import shutil
import signal
import tempfile
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import Field

from trainmark.cluster.base import Cluster
from trainmark.cluster.executor import JobExecutor
from trainmark.cluster.host import facts
from trainmark.cluster.spawner import TRAINING_LIBRARIES
from trainmark.core import errors, keys
from trainmark.core.errors import RankError, RecoveryError, TrainmarkError, UsageError
from trainmark.core.fields import Choice, Count, Section
from trainmark.core.folder import replacing
from trainmark.core.jobs import DEFAULT_TIMEOUT_S, MAX_LOCAL_RANKS, Timeout
from trainmark.core.units import plural
from trainmark.training.trainer.supervision import SUPERVISOR, Back, Policy, Saved, Strike, SupervisorClient

if TYPE_CHECKING:
    from trainmark.cluster.worker.rank import Rank

T = TypeVar("T")

_MAX_RESTARTS_IN_VAIN = 3


class _LaunchOptions(Section):
    ranks: Annotated[Count, Field(le=MAX_LOCAL_RANKS)]
    device: Choice[Literal["auto", "cuda", "cpu", "emulated"]]
    timeout: Timeout


def launch(
    fn: Callable[..., T],
    /,
    *args: Any,
    ranks: int,
    device: str = "auto",
    timeout: float | str = DEFAULT_TIMEOUT_S,
) -> list[T]:
    """Call `fn(*args)` on `ranks` local processes, with the process group ready, and return their values.

    `device` is `cuda` (a GPU for each rank), `cpu`, or `auto`: `cuda` if there are enough GPUs. `timeout`
    is how long a rank may be frozen, idle or kept waiting in a collective; it does not limit the job.

    Raises RankError for the first rank to fail, unless a Trainer has asked to go on after a lost one.
    No rank outlives the call.
    """
    options = keys.build(_LaunchOptions, {"ranks": ranks, "device": device, "timeout": timeout})
    if not callable(fn):
        raise UsageError(f"launch needs a function, not {type(fn).__name__}; pass it without calling it")
    (cluster := Cluster()).prepare(TRAINING_LIBRARIES)
    cuda = options.device == "cuda" or (options.device == "auto" and facts.gpu_count() >= options.ranks)
    return _supervise(JobExecutor(cuda, options.timeout, cluster=cluster), fn, args, options.ranks)


class _Listener:
    def __init__(self) -> None:
        self.on_failure = "stop"
        self.restarts_in_vain = 0
        self.staged = False
        self.errors: dict[int, TrainmarkError] = {}
        self._struck_at: dict[Path, float] = {}

    def __call__(self, rank: int, report: object) -> None:
        match report:
            case Policy(on_failure):
                self.on_failure = on_failure
            case Saved():
                self.restarts_in_vain = 0
            case Strike(pid, mark):
                mark.touch()
                self.staged, self._struck_at[mark] = True, time.monotonic()
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            case Back(mark, answer):
                took_s = time.monotonic() - self._struck_at[mark]
                with replacing(answer) as file:
                    file.write(repr(took_s))
            case TrainmarkError():
                self.errors[rank] = report


def _supervise(executor: JobExecutor, fn: Callable[..., T], args: tuple[object, ...], ranks: int) -> list[T]:
    listener, restarts = _Listener(), 0
    folder = Path(tempfile.gettempdir(), f"trainmark-{uuid.uuid4().hex}")
    executor = replace(executor, on_report=listener)
    try:
        while True:
            try:
                return executor.run(_call, folder, fn, *args, ranks=ranks, restarts=restarts)
            except RankError as failure:
                _raise_unless_recoverable(failure, listener, ranks)
                if listener.on_failure == "shrink":
                    executor, ranks = _without_device(executor, failure.rank, ranks), ranks - 1
                cause = f"rank {failure.rank} was killed by simulate_failure"
                logging.getLogger("trainmark").warning(
                    "Starting again on %s: %s",
                    plural(ranks, "rank"),
                    cause if listener.staged else failure.summary,
                )
            restarts += 1
            listener.restarts_in_vain += not listener.staged
            listener.staged = False
            listener.errors.clear()
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _raise_unless_recoverable(failure: RankError, listener: _Listener, ranks: int) -> None:
    if not failure.lost and failure.rank in listener.errors:
        raise listener.errors[failure.rank] from failure
    if not failure.lost or listener.on_failure == "stop":  # an exception would only be raised again
        raise failure
    if listener.on_failure == "shrink" and ranks == 1:
        raise RecoveryError(f"no rank is left to go on with: {failure.summary}") from failure
    if listener.restarts_in_vain == _MAX_RESTARTS_IN_VAIN and not listener.staged:
        raise RecoveryError(
            f"{_MAX_RESTARTS_IN_VAIN} restarts in a row did not reach a new checkpoint; "
            f"in the last, {failure.summary}"
        ) from failure


def _without_device(executor: JobExecutor, lost: int, ranks: int) -> JobExecutor:
    """The lost rank's GPU may be what failed, so it is the one that is left out."""
    if not executor.cuda:
        return executor
    listed = (os.environ | dict(executor.variables)).get("CUDA_VISIBLE_DEVICES")
    gpus = listed.split(",")[:ranks] if listed else list(map(str, range(ranks)))
    del gpus[lost]
    return replace(executor, variables={**executor.variables, "CUDA_VISIBLE_DEVICES": ",".join(gpus)})


def _call(rank: "Rank", folder: Path, function: Callable[..., T], *args: object) -> T:
    rank.count_cpu_as_progress()
    SUPERVISOR.set(SupervisorClient(rank.report, folder))
    try:
        return function(*args)
    except (errors.PerformanceError, RecoveryError, errors.ResourceError) as error:
        if type(error).__module__ == TrainmarkError.__module__:  # a user's subclass may not travel
            rank.report(error)
        raise
