"""The errors that trainmark raises."""

import contextlib
import difflib
import shlex
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path


class TrainmarkError(Exception):
    """The base of every error that trainmark raises."""


class UsageError(TrainmarkError):
    """The input was refused, and nothing ran."""


class RunError(TrainmarkError):
    """The work began and could not be finished."""


class DataError(RunError):
    """A file could not be read or written. The message names the file and the cause, without a traceback."""


@dataclass(eq=False)
class RankError(RunError):
    """A rank raised, died or hung. `rank` is the first to fail, not a peer that failed because of it."""

    rank: int | None
    """This is None if all ranks waited alike, so that nothing shows which of them is at fault."""
    phase: str
    reason: str
    traceback: str = ""
    host: str | None = None
    """The rank's host, if the job spans several hosts."""
    lost: bool = False
    """Whether the process died or froze, as opposed to raising or stalling."""
    raised: bool = False
    """Whether it raised an exception, which a peer's failure can cause too."""

    @property
    def summary(self) -> str:
        where = f" on {self.host}" if self.host else ""
        who = "the job" if self.rank is None else f"rank {self.rank}"
        return f"{who}{where} failed while {self.phase}: {self.reason}"

    def __str__(self) -> str:
        return f"{self.summary}\n\n{self.traceback}" if self.traceback else self.summary


class RecoveryError(RunError):
    """Training could not go on after a failure, or from its checkpoint."""


@dataclass(eq=False)
class ResourceError(RunError):
    """A rank ran out of memory, or of space for a checkpoint."""

    rank: int
    resource: str
    remedy: str

    def __str__(self) -> str:
        return f"rank {self.rank} ran out of {self.resource}; {self.remedy}"


@dataclass(eq=False)
class PerformanceError(TrainmarkError):
    """A measured fraction missed the limit that the caller set."""

    name: str
    value: float
    target: float

    def __str__(self) -> str:
        side = "least" if self.value < self.target else "most"
        return f"{self.name} is {self.value:.1%}, and must be at {side} {self.target * 100:g}%"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def one_line(error: BaseException) -> str:
    """Return the error's type and first line. Use it for errors that trainmark did not raise."""
    return f"{type(error).__name__}: {text}" if (text := first_line(error)) else type(error).__name__


def reason_for(error: OSError) -> str:
    if isinstance(error, FileNotFoundError) and not str(error.filename).startswith("/"):
        try:
            Path.cwd()
        except OSError:
            return "the working folder has been removed"
    return error.strerror or first_line(error) or type(error).__name__


def describe_os_error(error: OSError) -> str:
    return f"{error.filename}: {reason_for(error)}" if error.filename else reason_for(error)


@contextlib.contextmanager
def without_os_errors(doing: str = "", kind: type[TrainmarkError] = RunError) -> Iterator[None]:
    """Raise `kind` in place of an OSError. `doing` completes "cannot ...". This is also a decorator."""
    try:
        yield
    except OSError as error:
        if not doing:
            raise kind(describe_os_error(error)) from error
        raise kind(f"cannot {doing}: {reason_for(error)}") from None


def nearest(word: str, known: Iterable[str]) -> str | None:
    """Return the known name that `word` most likely means, even if its section was left out."""
    names = list(known)
    word = word.lower()
    same_leaf = [name for name in names if name.rpartition(".")[2] == word.rpartition(".")[2]]
    if same_leaf:
        return difflib.get_close_matches(word, same_leaf, n=1, cutoff=0)[0]
    return next(iter(difflib.get_close_matches(word, names, n=1)), None)


def install_command(extra: str) -> str:
    """It names this Python, since the pip of another would look for a package of that name on the index."""
    return f"{shlex.quote(sys.executable)} -m pip install 'trainmark[{extra}]'"
