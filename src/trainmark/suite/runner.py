"""What every kind of run shares: how it tells of its progress, and how it ends."""

import os
import traceback
from collections.abc import Callable
from typing import Any, Protocol

from trainmark.cluster.launchers.environment import find_launch_env
from trainmark.core.errors import RankError, RunError, TrainmarkError, one_line
from trainmark.core.result import Failure, Result, Status

PREPARING = "preparing"

Progress = Callable[[str, str, float | None], None]
"""Is told the benchmark, what it is doing, and the finished share of its current job."""


class Runner(Protocol):
    @property
    def result(self) -> Result | None:
        """After `run`, also an interrupted one, what was saved last."""

    def run(self) -> Result:
        """Raises UsageError before anything is written. A failure of the work is recorded, not raised."""


def outside_launcher() -> list[str]:
    """A warning for a run that starts its own ranks, though a launcher has started this process."""
    if place := find_launch_env(os.environ):
        return [f"This ran on one host, apart from the other ranks of {place.kind}; the commands join them."]
    return []


def conduct(
    work: Callable[[], None],
    save: Callable[[Status], Result],
    result_as: Callable[[Status], Result],
    errors: list[Failure],
    benchmark: str | None = None,
) -> Result:
    """Do the work, and save however it ends. Its failure is added to `errors`, not raised."""
    try:
        save("running")
        work()
    except KeyboardInterrupt:
        save("interrupted")
        raise
    except Exception as error:
        if str(error) not in {each.message for each in errors}:
            errors.append(failure(benchmark, error))
    try:
        return save("failed" if errors else "complete")
    except RunError as error:  # the folder cannot be written, so the caller gets the only copy
        if str(error) not in {each.message for each in errors}:
            errors.append(failure(None, error))
        return result_as("failed")


def failure(benchmark: str | None, error: Exception) -> Failure:
    if isinstance(error, RankError):
        details = error.traceback or None
        where: dict[str, Any] = {"rank": error.rank, "host": error.host, "phase": error.phase}
        return Failure(benchmark=benchmark, message=error.summary, traceback=details, **where)
    if isinstance(error, TrainmarkError):
        return Failure(benchmark=benchmark, message=str(error))
    details = "".join(traceback.format_exception(error))
    return Failure(benchmark=benchmark, message=one_line(error), traceback=details)
