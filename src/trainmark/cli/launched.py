"""Running a command as one of several processes that a launcher started."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from trainmark.cluster.launchers.environment import (
    LaunchEnv,
    find_launch_env,
    private_folder,
    refuse_misplaced,
)
from trainmark.cluster.resume import RESTART, Restart, ResumeStore
from trainmark.core.errors import TrainmarkError
from trainmark.core.jobs import DEFAULT_TIMEOUT_S
from trainmark.core.units import parse_seconds

if TYPE_CHECKING:
    from trainmark.cluster.base import Cluster

_INTERRUPTED = 128 + signal.SIGINT

Command = Callable[[], int]
Guard = Callable[[Command], int]
"""Turns an error into a message and an exit code."""


def run_on_first_process(
    command: Callable[["Cluster | None"], int], guarded: Guard, timeout: Callable[[], object] = lambda: None
) -> int:
    """Run the command on the first process, and return its exit code on all. They join within `timeout`."""
    if (launch := find_launch_env(os.environ)) is None:
        return command(None)
    refuse_misplaced(launch)
    resume_store, timeout_s = ResumeStore(private_folder(launch), sys.argv[1:]), DEFAULT_TIMEOUT_S
    with contextlib.suppress(ValueError, TrainmarkError):  # the command refuses it
        timeout_s = min(max(1.0, parse_seconds(timeout() or timeout_s)), 86400.0)
    if (code := resume_store.ended_with()) is not None:
        if launch.rank == 0:
            sys.stderr.write(f"This run has ended with exit code {code}; a restart does not repeat it.\n")
    elif launch.rank:
        return guarded(lambda: _serve(launch, resume_store, timeout_s))
    else:
        return _supervise(launch, resume_store, timeout_s, command, guarded)
    _close(resume_store, launch, code)
    return code


def _serve(launch: LaunchEnv, resume_store: ResumeStore, timeout_s: float) -> int:
    """Only rank 0 can say that the run has ended. If it was lost, a restart resumes the run."""
    from trainmark.cluster.launchers.agent import follow

    code = RESTART
    try:
        return (code := follow(launch, timeout_s))
    finally:
        if launch.kind == "torchrun":  # else the folder is rank 0's, and may be its next command's by now
            _close(resume_store, launch, code)


def _supervise(
    launch: LaunchEnv,
    resume_store: ResumeStore,
    timeout_s: float,
    command: Callable[["Cluster"], int],
    guarded: Guard,
) -> int:
    from trainmark.cluster.launchers.launched import LaunchedCluster

    with LaunchedCluster(launch, timeout_s) as cluster:
        cluster.resume_store = resume_store if launch.kind == "torchrun" else None

        def supervise() -> int:
            try:
                cluster.gather()
                return command(cluster)
            except KeyboardInterrupt:
                return _INTERRUPTED
            except Restart as restart:
                what = "A process was lost" if restart.memo is None else "A fault was staged"
                sys.stderr.write(f"{what}. torchrun will report a failure, and restart the ranks.\n")
                return RESTART

        # All is said and saved before the others are let go: a launcher may end all once one has exited.
        cluster.exit_code = guarded(supervise)
        _close(resume_store, launch, cluster.exit_code)
    return cluster.exit_code


def _close(resume_store: ResumeStore, launch: LaunchEnv, code: int) -> None:
    """SIGTERM may be torchrun's own, before a restart, so the run is then left to resume."""
    if code in (0, _INTERRUPTED) or launch.restarts_left <= 0:
        resume_store.discard()
    elif code != RESTART and code < 128:
        with contextlib.suppress(TrainmarkError):
            resume_store.end(code)
