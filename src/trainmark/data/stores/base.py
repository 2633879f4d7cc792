"""What a store is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, Protocol

from trainmark.workload.schema import Workload


class Source(Protocol):
    """A file that is open for reading."""

    size: int

    def read_into(self, offset: int, view: memoryview) -> int:
        """Return the bytes that were put in `view`: 0 at the end of the file."""

    def close(self) -> None: ...


class Store(ABC):
    """The files of a data folder, by paths such as `train/img_0_of_8.npz`. Each reader makes its own.

    Failures are OSErrors, and a missing file is a FileNotFoundError.
    """

    folder: Path | None = None
    """Set it if the files are plain files there. They may then be evicted, mapped and opened directly."""
    alignment = 1
    """Offsets, lengths and addresses of reads are multiples of this, which divides 4096."""
    scan_bytes = 1 << 20
    """The size of a read from a file that is read in sequence."""

    def __init__(self, workload: Workload) -> None:
        self.location = str(Path(workload.storage.storage_root, workload.dataset.data_folder))

    @abstractmethod
    def open(self, name: str) -> Source: ...

    @abstractmethod
    def create(self, name: str) -> AbstractContextManager[BinaryIO]:
        """A file that can be written, read and sought, and that gets its name only if the block ends well."""

    @abstractmethod
    def list(self, folder: str) -> Iterator[str]:
        """The paths of all files under `folder`, in any order; none if there is no such folder."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """A file that is not there is no error."""

    @property
    def retries(self) -> int | None:
        """Requests that were made again so far; None for a store that makes none."""
        return None

    def reach(self) -> None:  # noqa: B027
        """Raise if the store cannot be used at all."""

    def open_whole(self, name: str) -> Source:
        """For a file that will be read from its start to its end."""
        return self.open(name)

    def stream(self, name: str, size_bytes: int, *, sync: bool) -> AbstractContextManager[BinaryIO]:
        """Like `create`, for a file of about this size that is only appended to."""
        return self.create(name)

    def sync_folder(self, folder: str) -> None:  # noqa: B027
        """Make the names in it durable."""

    def sweep(self, folder: str, is_ours: Callable[[str], bool]) -> None:  # noqa: B027
        """Remove what killed writers left of those files under it."""

    def where(self, name: str) -> str:
        return f"{self.location}/{name}"
