"""The base class of loaders."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainmark.data.feed import Batch, Feed


class Loader(ABC):
    """Runs a feed's streams for one rank. Only `batches` is timed, and only it may read samples."""

    def __init__(self, feed: "Feed") -> None:
        self.feed = feed

    def prepare(self, epoch: int) -> None:  # noqa: B027
        """Set up for an epoch. This is called before the data is evicted from the page cache."""

    @abstractmethod
    def batches(self, epoch: int) -> "Iterator[Batch]":
        """Yield every batch of every stream."""

    def close(self) -> None:  # noqa: B027
        """Release resources after the last epoch."""
