"""`trainmark.launch`, which restarts a function after a lost rank if the function has made a Trainer.

All ranks are replaced, since a survivor may stay stuck in the broken process group for its whole timeout.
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
from trainmark.core import errors, keys, owned, streams
from trainmark.core.errors import RankError, RecoveryError, TrainmarkError, UsageError
from trainmark.core.fields import Choice, Count, Section
from trainmark.core.jobs import DEFAULT_TIMEOUT_S, MAX_LOCAL_RANKS, Timeout
from trainmark.core.units import plural
from trainmark.training.trainer import supervision
from trainmark.training.trainer.folder_lock import release_folders

if TYPE_CHECKING:
    from trainmark.cluster.worker.rank import Rank

T = TypeVar("T")

_LOG = logging.getLogger("trainmark")
_MAX_FUTILE_RESTARTS = 3
_CUDA_LIST, _HIP_LIST = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"


class _LaunchOptions(Section):
    ranks: Annotated[Count, Field(le=MAX_LOCAL_RANKS)]
    device: Choice[Literal["auto", "cuda", "cpu", "emulated"]]
    timeout: Timeout


@errors.without_os_errors()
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
    Its `rank` is None if all ranks waited alike. No rank outlives the call.
    """
    streams.reserve_closed()
    options = keys.build(_LaunchOptions, {"ranks": ranks, "device": device, "timeout": timeout})
    if not callable(fn):
        raise UsageError(f"launch needs a function, not {type(fn).__name__}; pass it without calling it")
    (cluster := Cluster()).prepare(TRAINING_LIBRARIES)
    cuda = options.device == "cuda" or (options.device == "auto" and facts.gpu_count() >= options.ranks)
    executor = JobExecutor(cuda, options.timeout, cluster=cluster, ticks=False)
    release_folders()  # or a Trainer that this program is done with would lock its ranks out
    return _supervise(executor, fn, args, options.ranks)


class _ReportHandler:
    """Handles the messages that Trainers send to the supervisor, over all restarts."""

    def __init__(self) -> None:
        self.on_failure = "stop"
        self.futile_restarts = 0
        self.simulated = False
        self.errors: dict[int, TrainmarkError] = {}
        self._killed_at: dict[Path, float] = {}

    def __call__(self, rank: int, report: object) -> None:
        match report:
            case supervision.Policy(on_failure):
                self.on_failure = on_failure
            case supervision.Saved():
                self.futile_restarts = 0
            case supervision.KillRequest(pid, marker):
                marker.touch()
                self.simulated, self._killed_at[marker] = True, time.monotonic()
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            case supervision.Recovered(marker, time_file):
                recovery_s = time.monotonic() - self._killed_at[marker]
                owned.write_text(time_file, repr(recovery_s), owned.any_file)
            case TrainmarkError():
                self.errors[rank] = report


def _supervise(executor: JobExecutor, fn: Callable[..., T], args: tuple[object, ...], ranks: int) -> list[T]:
    reports, restarts = _ReportHandler(), 0
    folder = Path(tempfile.gettempdir(), f"trainmark-{uuid.uuid4().hex}")
    executor = replace(executor, on_report=reports)
    try:
        while True:
            _LOG.debug("Attempt %d to launch %s", restarts + 1, getattr(fn, "__qualname__", type(fn)))
            try:
                return executor.run(_run_on_rank, folder, fn, *args, ranks=ranks, restarts=restarts)
            except RankError as failure:
                _raise_unless_recoverable(failure, reports, ranks)
                if reports.on_failure == "shrink" and failure.rank is not None:
                    executor, ranks = _without_device(executor, failure.rank, ranks), ranks - 1
                simulated = f"rank {failure.rank} was killed by simulate_failure"
                cause = simulated if reports.simulated else failure.summary
                _LOG.warning("Starting again on %s: %s", plural(ranks, "rank"), cause)
            restarts += 1
            reports.futile_restarts += not reports.simulated
            reports.simulated = False
            reports.errors.clear()
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _raise_unless_recoverable(failure: RankError, reports: _ReportHandler, ranks: int) -> None:
    if not failure.lost and failure.rank is not None and failure.rank in reports.errors:
        raise reports.errors[failure.rank] from failure
    if not failure.lost or reports.on_failure == "stop":  # an exception would only be raised again
        raise failure
    if reports.on_failure == "shrink" and ranks == 1:
        raise RecoveryError(f"no rank is left to go on with: {failure.summary}") from failure
    if reports.futile_restarts == _MAX_FUTILE_RESTARTS and not reports.simulated:
        raise RecoveryError(
            f"{_MAX_FUTILE_RESTARTS} restarts in a row did not reach a new checkpoint; "
            f"in the last, {failure.summary}"
        ) from failure


def _without_device(executor: JobExecutor, lost: int, ranks: int) -> JobExecutor:
    """Hide the lost rank's GPU from the new ranks, since that GPU may be what failed.

    On ROCm, the runtime and torch prefer HIP's list to CUDA's. Both number the GPUs that ROCR's list leaves
    visible, and given that list torch counts the GPUs by HIP's alone.
    """
    if not executor.cuda or executor.shares_gpus(ranks):
        return executor
    environment = os.environ | dict(executor.variables)
    lists = {name: environment[name] for name in (_CUDA_LIST, _HIP_LIST) if environment.get(name)}
    lists = lists or {_CUDA_LIST: ",".join(map(str, range(ranks)))}
    if "ROCR_VISIBLE_DEVICES" in environment and _HIP_LIST not in lists:
        lists[_HIP_LIST] = lists[_CUDA_LIST]
    kept = {
        name: ",".join(gpu for rank, gpu in enumerate(listed.split(",")[:ranks]) if rank != lost)
        for name, listed in lists.items()
    }
    return replace(executor, variables={**executor.variables, **kept})


def _run_on_rank(rank: "Rank", folder: Path, function: Callable[..., T], *args: object) -> T:
    supervision.SUPERVISOR.set(supervision.SupervisorClient(rank.report, folder))
    try:
        return function(*args)
    except (errors.PerformanceError, RecoveryError, errors.ResourceError) as error:
        if type(error).__module__ == TrainmarkError.__module__:  # a user's subclass may not unpickle
            rank.report(error)
        raise
    finally:
        release_folders()  # a rank runs no exit handlers
