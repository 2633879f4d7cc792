"""What a command leaves on its host for its own next start, under a launcher that restarts it."""

import hashlib
import os
import pickle
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainmark.cluster.private_files import read_privately, write_privately

RESTART = 75
"""The exit code of a command that wants to be started again."""


class Restart(BaseException):
    """Ends the command so that the launcher starts it again. A `memo` is there for it when it resumes."""

    def __init__(self, memo: object) -> None:
        self.memo = memo


class ResumeStore:
    """They lie in a private folder, and hold only what this command wrote."""

    def __init__(self, folder: Path, arguments: Sequence[str]) -> None:
        name = hashlib.sha256(b"\0".join(map(os.fsencode, arguments))).hexdigest()[:16]
        self._folder, self._bookmark, self._ending = folder, folder / name, folder / f"{name}.exit"

    def write(self, bookmark: object) -> None:
        import cloudpickle  # every command imports this module

        write_privately(self._bookmark, cloudpickle.dumps(bookmark))

    def take(self) -> Any:
        """The last bookmark, once, or None."""
        if (data := read_privately(self._bookmark)) is None:
            return None
        self._bookmark.unlink()
        return pickle.loads(data)

    def end(self, exit_code: int) -> None:
        """torchrun takes a missed target for a crash. The next start must not measure it all again."""
        write_privately(self._ending, str(exit_code).encode())

    def ended_with(self) -> int | None:
        return None if (data := read_privately(self._ending)) is None else int(data)

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
