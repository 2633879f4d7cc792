"""What a Trainer and the supervisor of `trainmark.launch` say to each other."""

import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:  # the supervisor imports this module, and not torch
    from trainmark.training.peers import Peers

_POLL_S = 0.002


@dataclass(frozen=True)
class Policy:
    """What to do from now on when a rank is lost."""

    on_failure: str


@dataclass(frozen=True)
class Saved:
    """A checkpoint of later steps than any before is whole."""


@dataclass(frozen=True)
class Strike:
    """Kill this process, and make the file `mark`, by which the next ranks know that it was done."""

    pid: int
    mark: Path


@dataclass(frozen=True)
class Back:
    """Every rank has come back to the staged failure. Write the time since then into `answer`."""

    mark: Path
    answer: Path


@dataclass(frozen=True)
class SupervisorClient:
    """A rank's side of it."""

    report: Callable[[object], None]
    folder: Path
    """Private to the launch, and removed at its end. It is made when first needed."""
    _trainers: Iterator[int] = field(default_factory=itertools.count)

    def next_folder(self) -> Path:
        """One for each Trainer that the function makes, and the same after a restart."""
        self.folder.mkdir(0o700, exist_ok=True)
        (folder := self.folder / str(next(self._trainers))).mkdir(exist_ok=True)
        return folder

    def stage_failure(self, peers: "Peers", victim: int, mark: Path) -> NoReturn:
        """The victim is killed, and the supervisor ends the others when it notices."""
        peers.align()
        if peers.rank == victim:
            self.report(Strike(os.getpid(), mark))
        while True:
            threading.Event().wait()

    def recovery_s(self, peers: "Peers", mark: Path) -> float:
        """Both ends are read from the supervisor's clock, as no rank lives through both."""
        answer = mark.with_suffix(".time")
        peers.align()
        if peers.rank == 0 and not answer.exists():
            self.report(Back(mark, answer))
            while not answer.exists():  # a rank does not outlive its supervisor, so this ends
                time.sleep(_POLL_S)
        return peers.largest(0.0 if peers.rank else float(answer.read_text()))


SUPERVISOR: ContextVar[SupervisorClient | None] = ContextVar("supervisor", default=None)
"""Set in the ranks of `launch`, whose function is handed nothing that it could pass to a Trainer."""
