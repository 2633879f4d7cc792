"""The state that a command saves on its host, so that it can resume when a launcher restarts it."""

import hashlib
import os
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainmark.cluster.private_files import read_privately, remove_private, write_privately

RESTART = 75
"""The exit code of a command that wants to be started again."""


class Restart(BaseException):
    """Ends the command so that the launcher restarts it. The benchmark gets `memo` back when it resumes."""

    def __init__(self, memo: object) -> None:
        self.memo = memo


class ResumeStore:
    """Keeps the resume state in a private folder, under a name made from the command's arguments."""

    def __init__(self, folder: Path, arguments: Sequence[str]) -> None:
        name = hashlib.sha256(b"\0".join(map(os.fsencode, arguments))).hexdigest()[:16]
        self._folder, self._state_file, self._exit_file = folder, folder / name, folder / f"{name}.exit"

    def write(self, state: object) -> None:
        import cloudpickle  # not at the top, since even --help imports this module

        write_privately(self._state_file, cloudpickle.dumps(state))

    def take(self) -> Any:
        """Return the saved state and delete it. Return None if there is none."""
        if (data := read_privately(self._state_file)) is None:
            return None
        self._state_file.unlink()
        return pickle.loads(data)

    def end(self, exit_code: int) -> None:
        """Record that the run has ended: torchrun takes a missed target for a crash, and would repeat it."""
        write_privately(self._exit_file, str(exit_code).encode())

    def ended_with(self) -> int | None:
        return None if (data := read_privately(self._exit_file)) is None else int(data)

    def discard(self) -> None:
        remove_private(self._folder)
