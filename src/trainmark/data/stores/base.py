"""The base class of stores."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from trainmark.data.stores.queues import ReadQueue, Source, ThreadQueue
from trainmark.workload.schema import Workload


class Store(ABC):
    """The files of a data folder, by paths such as `train/img_0_of_8.npz`. Each reader has its own instance.

    A store raises an OSError for a failure, and a FileNotFoundError for a missing file.
    """

    folder: Path | None = None
    """The folder, if these are plain files. They may then be evicted, mapped and opened directly."""
    endpoint: str | None = None
    """The servers, if there are any, for the result to record."""
    alignment = 1
    """Offsets, lengths and addresses of reads are multiples of this, which divides 4096."""
    scan_bytes = 1 << 20
    """The size of a read from a file that is read in sequence."""

    def __init__(self, workload: Workload) -> None:
        root, folder = map(os.path.expanduser, (workload.storage.storage_root, workload.dataset.data_folder))
        self.location = str(Path(root, folder))

    @abstractmethod
    def open(self, name: str) -> Source: ...

    @abstractmethod
    def create(self, name: str) -> AbstractContextManager[BinaryIO]:
        """Open a file to write, read and seek in. It appears under `name` only if the block succeeds."""

    @abstractmethod
    def list(self, folder: str) -> Iterator[str]:
        """Yield the paths of all files under `folder` in any order, or nothing if it does not exist."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file. It is not an error if the file does not exist."""

    @property
    def retries(self) -> int | None:
        """The number of requests retried so far, or None for a store that makes no requests."""
        return None

    def reach(self) -> None:  # noqa: B027
        """Raise if the store cannot be used at all."""

    def open_whole(self, name: str) -> Source:
        """Open a file that will be read from its start to its end."""
        return self.open(name)

    @classmethod
    def open_queue(cls, workload: Workload, depth: int) -> ReadQueue:
        """Make a queue for up to `depth` reads at once. Those of built-in stores need no thread for each."""
        return ThreadQueue(lambda: cls(workload).open)

    def stream(self, name: str, size_bytes: int, *, sync: bool) -> AbstractContextManager[BinaryIO]:
        """Like `create`, for a file of about this size that is only appended to."""
        return self.create(name)

    def sync_folder(self, folder: str) -> None:  # noqa: B027
        """Make the folder's entries durable."""

    def sweep(self, folder: str, is_ours: Callable[[str], bool]) -> None:  # noqa: B027
        """Remove the temporary files that killed writers left under `folder`, for names that are ours."""

    def where(self, name: str) -> str:
        return f"{self.location}/{name}"
