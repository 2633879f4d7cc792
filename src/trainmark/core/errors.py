"""The errors that trainmark raises."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass


class TrainmarkError(Exception):
    """The base of every error that trainmark raises."""


class UsageError(TrainmarkError):
    """The input was refused, and nothing ran."""


class RunError(TrainmarkError):
    """The work began and could not be finished."""


class DataError(RunError):
    """A file could not be read or written. The message names it and says all, so it needs no traceback."""


@dataclass(eq=False)
class RankError(RunError):
    """A rank raised, died or fell silent. `rank` is the first to fail, not a peer that failed after it."""

    rank: int
    phase: str
    reason: str
    traceback: str = ""

    @property
    def summary(self) -> str:
        return f"rank {self.rank} failed while {self.phase}: {self.reason}"

    def __str__(self) -> str:
        return f"{self.summary}\n\n{self.traceback}" if self.traceback else self.summary


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known name that `word` most likely stands for, also when its section was left off."""
    names = list(known)
    word = word.lower()
    same_leaf = [name for name in names if name.rpartition(".")[2] == word.rpartition(".")[2]]
    if same_leaf:
        return difflib.get_close_matches(word, same_leaf, n=1, cutoff=0)[0]
    return next(iter(difflib.get_close_matches(word, names, n=1)), None)
