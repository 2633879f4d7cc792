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


def lead_or_follow(
    command: Callable[["Cluster | None"], int], guarded: Guard, timeout: Callable[[], object] = lambda: None
) -> int:
    """Only the first process runs it, and all return its exit code. `timeout` gives the wait for all."""
    if (place := find_launch_env(os.environ)) is None:
        return command(None)
    refuse_misplaced(place)
    resume_store, timeout_s = ResumeStore(private_folder(place), sys.argv[1:]), DEFAULT_TIMEOUT_S
    with contextlib.suppress(ValueError, TrainmarkError):  # the command refuses it
        timeout_s = min(max(1.0, parse_seconds(timeout() or timeout_s)), 86400.0)
    if (code := resume_store.ended_with()) is not None:
        if place.rank == 0:
            sys.stderr.write(f"This run has ended with exit code {code}; a restart does not repeat it.\n")
    elif place.rank:
        return guarded(lambda: _follow(place, resume_store, timeout_s))
    else:
        return _lead(place, resume_store, timeout_s, command, guarded)
    _close(resume_store, place, code)
    return code


def _follow(place: LaunchEnv, resume_store: ResumeStore, timeout_s: float) -> int:
    """Only rank 0 can say that the run has ended. If it was lost, a restart resumes the run."""
    from trainmark.cluster.launchers.agent import follow

    code = RESTART
    try:
        return (code := follow(place, timeout_s))
    finally:
        if place.kind == "torchrun":  # else the folder is rank 0's, and may be its next command's by now
            _close(resume_store, place, code)


def _lead(
    place: LaunchEnv,
    resume_store: ResumeStore,
    timeout_s: float,
    command: Callable[["Cluster"], int],
    guarded: Guard,
) -> int:
    from trainmark.cluster.launchers.launched import LaunchedCluster

    with LaunchedCluster(place, timeout_s) as leader:
        leader.resume_store = resume_store if place.kind == "torchrun" else None

        def lead() -> int:
            try:
                leader.gather()
                return command(leader)
            except KeyboardInterrupt:
                return _INTERRUPTED
            except Restart as restart:
                what = "A process was lost" if restart.memo is None else "A fault was staged"
                sys.stderr.write(f"{what}. torchrun will report a failure, and restart the ranks.\n")
                return RESTART

        # All is said and saved before the others are let go: a launcher may end all once one has exited.
        leader.exit_code = guarded(lead)
        _close(resume_store, place, leader.exit_code)
    return leader.exit_code


def _close(resume_store: ResumeStore, place: LaunchEnv, code: int) -> None:
    """SIGTERM may be torchrun's own, before a restart, so the run is then left to resume."""
    if code in (0, _INTERRUPTED) or place.restarts_left <= 0:
        resume_store.discard()
    elif code != RESTART and code < 128:
        with contextlib.suppress(TrainmarkError):
            resume_store.end(code)
