"""Keep a second run from training into a Trainer's checkpoint folder."""

import errno
import weakref
from collections.abc import Callable
from pathlib import Path

from trainmark.core.locks import InFolder, Lock, LockedError


class FolderLock:
    """It is taken when a Trainer begins to train, so a program that only loads a checkpoint is not refused.

    A Trainer has no `close`, and one that the program is done with may live on. It therefore gives way to a
    later Trainer of its process, and to the ranks that the process launches.
    """

    def __init__(self, checkpoint: Path) -> None:
        self._folder = checkpoint.parent.resolve()
        self._checkpoint = self._folder / checkpoint.name
        self._lock = Lock(InFolder(self._folder), "checkpoints")
        self._own: tuple[int, int] | None = None
        self._was_lost = False
        weakref.finalize(self, self._lock.release)

    def hold(self, inspect: Callable[[], None]) -> None:
        """Raise OSError unless this process holds the folder. `inspect` is called before it is taken."""
        if self in _HELD:
            try:
                self._lock.check()
                return
            except (LockedError, FileNotFoundError):  # the program may have moved the folder aside
                self._was_lost = True
                self._lock.release()
                _HELD.remove(self)
                self._folder.mkdir(exist_ok=True)
        inspect()
        if not self._was_lost:  # or it would push out the later Trainer that has the new folder
            release_folders(self._folder)
        self._lock.hold("replace")
        if self._was_lost and self._stamp() not in (None, self._own):
            self._lock.release()
            raise LockedError(errno.EBUSY, "this run's lock is gone, and the checkpoint there is another's")
        self._was_lost = False
        self.note_checkpoint()
        _HELD.add(self)

    def note_checkpoint(self) -> None:
        """Take the checkpoint that is there now for this Trainer's own."""
        self._own = self._stamp()

    def _stamp(self) -> tuple[int, int] | None:
        try:
            status = self._checkpoint.stat()
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns


_HELD: weakref.WeakSet[FolderLock] = weakref.WeakSet()


def release_folders(only: Path | None = None) -> None:
    """Release the locks of this process's Trainers. One that trains on takes its lock again."""
    for each in [each for each in _HELD if only in (None, each._folder)]:
        each._lock.release()
        _HELD.remove(each)
