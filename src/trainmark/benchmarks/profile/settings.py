"""The settings of `profile`, and what a run of it is asked to do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from trainmark.core.errors import UsageError
from trainmark.core.fields import Section
from trainmark.core.jobs import DEFAULT_TIMEOUT_S, Timeout
from trainmark.core.result import Result


class Options(Section):
    timeout: Timeout = DEFAULT_TIMEOUT_S
    """How long all ranks may stand still before that is reported as a hang"""
    kill_on_hang: bool = False
    """End a job that hangs, once the hang has been reported"""
    profiler_steps: Annotated[int, Field(ge=0, le=20)] | None = None
    """The steps for which the torch profiler runs, to see messages and kernels. Unset, it is 3 on CPUs or
    with `--from`, and otherwise 0, since the profiler can slow a GPU job down for good"""


@dataclass
class Request:
    options: Options
    command: Sequence[str]
    traces: Sequence[Path]
    runs: Sequence[tuple[str, Result]]
    """The results of `--from`, each after its path."""
    say: Callable[[str], object]
    """Tells the user something while the job runs."""
    job_stdout: int | None = None
    """The descriptor for the job's standard output, if it is not ours."""
    exit_code: int | None = None
    """That of the job, once it has ended. A negative one is a signal."""


class ReportedElsewhere(UsageError):
    """The job's ranks reported to the command of another host, so this one writes nothing."""
