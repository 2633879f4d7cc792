"""Keep a second run from training into a Trainer's checkpoint folder."""

import weakref
from collections.abc import Callable
from pathlib import Path

from trainmark.core.locks import InFolder, Lock


class FolderLock:
    """It is taken when a Trainer begins to train, so a program that only loads a checkpoint is not refused.

    A Trainer has no `close`, and one that the program is done with may live on. It therefore gives way to a
    later Trainer of its process, and to the ranks that the process launches.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._lock = Lock(InFolder(self._folder), "checkpoints")
        weakref.finalize(self, self._lock.release)

    def hold(self, inspect: Callable[[], None]) -> None:
        """Raise OSError unless this process holds the folder. `inspect` is called before it is taken."""
        if self in _HELD:
            self._lock.check()
            return
        inspect()
        release_folders(self._folder)
        self._lock.hold("replace")
        _HELD.add(self)


_HELD: weakref.WeakSet[FolderLock] = weakref.WeakSet()


def release_folders(only: Path | None = None) -> None:
    """Release the locks of this process's Trainers. One that trains on takes its lock again."""
    for each in [each for each in _HELD if only in (None, each._folder)]:
        each._lock.release()
        _HELD.remove(each)
