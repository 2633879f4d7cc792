"""What every kind of run shares: how it tells of its progress, and how it records a failure."""

import traceback
from collections.abc import Callable
from typing import Protocol

from trainmark.core.errors import RankError, TrainmarkError
from trainmark.core.result import Failure, Result

PREPARING = "preparing"

Progress = Callable[[str, str, float | None], None]
"""Is told the benchmark, what it is doing, and the finished share of its current job."""


class Runner(Protocol):
    @property
    def result(self) -> Result | None:
        """After `run`, also an interrupted one, what was saved last."""

    def run(self) -> Result:
        """Raises UsageError before anything is written. A failure of the work is recorded, not raised."""


def failure(benchmark: str | None, error: Exception) -> Failure:
    if isinstance(error, RankError):
        details = error.traceback or None
        return Failure(
            benchmark=benchmark, message=error.summary, rank=error.rank, phase=error.phase, traceback=details
        )
    if isinstance(error, TrainmarkError):
        return Failure(benchmark=benchmark, message=str(error))
    details = "".join(traceback.format_exception(error))
    first_line = str(error).partition("\n")[0]
    return Failure(benchmark=benchmark, message=f"{type(error).__name__}: {first_line}", traceback=details)
