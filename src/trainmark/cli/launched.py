"""Running a command as one of several processes that a launcher started."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from trainmark.cluster.bookmarks import RESTART, Bookmarks, Restart
from trainmark.cluster.launcher import Place, find_place, private_folder, refuse_misplaced
from trainmark.core.errors import TrainmarkError
from trainmark.core.jobs import DEFAULT_TIMEOUT_S
from trainmark.core.units import parse_seconds

if TYPE_CHECKING:
    from trainmark.cluster.site import Site

_INTERRUPTED = 128 + signal.SIGINT

Command = Callable[[], int]
Guard = Callable[[Command], int]
"""Turns an error into a message and an exit code."""


def lead_or_follow(
    command: Callable[["Site | None"], int], guarded: Guard, timeout: Callable[[], object] = lambda: None
) -> int:
    """Only the first process runs it, and all return its exit code. `timeout` gives the wait for all."""
    if (place := find_place(os.environ)) is None:
        return command(None)
    refuse_misplaced(place)
    bookmarks, timeout_s = Bookmarks(private_folder(place), sys.argv[1:]), DEFAULT_TIMEOUT_S
    with contextlib.suppress(ValueError, TrainmarkError):  # the command refuses it
        timeout_s = min(max(1.0, parse_seconds(timeout() or timeout_s)), 86400.0)
    if (code := bookmarks.ended_with()) is not None:
        if place.rank == 0:
            sys.stderr.write(f"This run has ended with exit code {code}; a restart does not repeat it.\n")
    elif place.rank:
        return guarded(lambda: _follow(place, bookmarks, timeout_s))
    else:
        return _lead(place, bookmarks, timeout_s, command, guarded)
    _close(bookmarks, place, code)
    return code


def _follow(place: Place, bookmarks: Bookmarks, timeout_s: float) -> int:
    """Only rank 0 can say that the run has ended. If it was lost, a restart resumes the run."""
    from trainmark.cluster.follower import follow

    code = RESTART
    try:
        return (code := follow(place, timeout_s))
    finally:
        if place.kind == "torchrun":  # else the folder is rank 0's, and may be its next command's by now
            _close(bookmarks, place, code)


def _lead(
    place: Place, bookmarks: Bookmarks, timeout_s: float, command: Callable[["Site"], int], guarded: Guard
) -> int:
    from trainmark.cluster.leader import Leader

    with Leader(place, timeout_s) as leader:
        leader.bookmarks = bookmarks if place.kind == "torchrun" else None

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
        _close(bookmarks, place, leader.exit_code)
    return leader.exit_code


def _close(bookmarks: Bookmarks, place: Place, code: int) -> None:
    """SIGTERM may be torchrun's own, before a restart, so the run is then left to resume."""
    if code in (0, _INTERRUPTED) or place.restarts_left <= 0:
        bookmarks.discard()
    elif code != RESTART and code < 128:
        with contextlib.suppress(TrainmarkError):
            bookmarks.end(code)
