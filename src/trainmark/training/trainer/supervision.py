"""The messages that a Trainer sends to the supervisor of `trainmark.launch`."""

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
    """Tells the supervisor what to do from now on when a rank is lost."""

    on_failure: str


@dataclass(frozen=True)
class Saved:
    """Says that a checkpoint of a later step than any before has been written."""


@dataclass(frozen=True)
class KillRequest:
    """Asks the supervisor to kill `pid`, and to create `marker` so that the new ranks do not ask again."""

    pid: int
    marker: Path


@dataclass(frozen=True)
class Recovered:
    """Says that all ranks are back at the simulated failure. The recovery time is to go into `time_file`."""

    marker: Path
    time_file: Path


@dataclass(frozen=True)
class SupervisorClient:
    """Lets a rank send these messages to the supervisor."""

    report: Callable[[object], None]
    folder: Path
    """A folder that is private to the launch. It is created when first needed, and removed at the end."""
    _trainer_numbers: Iterator[int] = field(default_factory=itertools.count)

    def next_folder(self) -> Path:
        """Return a folder for the function's next Trainer, which gets the same one after a restart."""
        self.folder.mkdir(0o700, exist_ok=True)
        (folder := self.folder / str(next(self._trainer_numbers))).mkdir(exist_ok=True)
        return folder

    def stage_failure(self, peers: "Peers", victim: int, marker: Path) -> NoReturn:
        """Have the victim killed, and wait. The supervisor ends the other ranks when it detects the loss."""
        peers.align()
        if peers.rank == victim:
            self.report(KillRequest(os.getpid(), marker))
        while True:
            threading.Event().wait()

    def recovery_s(self, peers: "Peers", marker: Path) -> float:
        """Return the time since the kill. The supervisor measures it, since no rank lives through it all."""
        time_file = marker.with_suffix(".time")
        peers.align()
        if peers.rank == 0 and not time_file.exists():
            self.report(Recovered(marker, time_file))
            while not time_file.exists():  # a rank does not outlive its supervisor, so this ends
                time.sleep(_POLL_S)
        return peers.largest(0.0 if peers.rank else float(time_file.read_text()))


SUPERVISOR: ContextVar[SupervisorClient | None] = ContextVar("supervisor", default=None)
"""Set in the ranks of `launch`, whose function is handed nothing that it could pass to a Trainer."""
