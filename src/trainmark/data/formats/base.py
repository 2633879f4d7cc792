"""The base class of formats."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, BinaryIO, ClassVar, Literal, NamedTuple

from trainmark.core.errors import UsageError
from trainmark.core.units import ceil_div
from trainmark.data.series import Series
from trainmark.workload.listings import Listing

if TYPE_CHECKING:
    from trainmark.data.content import Content
    from trainmark.data.files import File
    from trainmark.data.random_bytes import Array

Access = Literal["whole", "sequential", "random", "none"]
Locate = Callable[[int], tuple[int, int]]
"""Gives the offset and the length of a sample in one file. It stays valid after the file is closed."""


class FileInfo(NamedTuple):
    samples: int
    sample_bytes: float


class WalkedInfo(FileInfo):
    """What a probe gives if it had to go through the whole file."""

    starts: Sequence[int]
    """The offset of each sample."""

    @classmethod
    def of(cls, starts: Sequence[int], total_bytes: float) -> "WalkedInfo":
        info = cls(len(starts), total_bytes / max(1, len(starts)))
        info.starts = starts
        return info


def too_few(count: int, needed: int) -> ValueError:
    return ValueError(
        f"it is cut short or was made otherwise: sample {needed:,} is needed, and it has {count:,}"
    )


class Format(ABC):
    """A file format. Each reader creates its own instance, so an instance may cache facts about files.

    A format whose files are read whole needs only `write` and `decode`. It raises a ValueError that says what
    is wrong with a file, and the caller adds the file's name.
    """

    access: ClassVar[Access] = "whole"
    """How a sample is reached, which decides how far samples can be shuffled without reading a file twice."""
    compressions: ClassVar[tuple[str, ...]] = ()
    """The values of `dataset.compression` that the format supports."""
    mapped: ClassVar[bool] = False
    seeks: ClassVar[bool] = True
    """Whether `write` must seek. If not, a large file is uploaded to an object store as it is written."""
    sample_overhead_bytes: ClassVar[int] = 0
    file_overhead_bytes: ClassVar[int] = 0
    _counts: Mapping[str, int] = {}
    _marks: Mapping[str, Sequence[tuple[int, int]]] = {}

    def __init__(self, series: Series) -> None:
        self.series = series

    @classmethod
    def adapt(cls, series: Series) -> Series:
        """Return the series as this format will write it. Raise UsageError if it cannot write it."""
        if not cls.compressions:
            return series.model_copy(update={"compression": "none"})
        if series.compression not in ("none", *cls.compressions):
            raise UsageError(
                f"dataset.compression={series.compression}: {series.format_name} takes none or "
                f"{', '.join(cls.compressions)}"
            )
        return series

    def is_read_whole(self) -> bool:
        return self.access == "whole"

    def suffixes(self) -> tuple[str, ...]:
        """Return the suffixes that the format's files may have, in lower case."""
        return (f".{self.series.format_name}",)

    @classmethod
    def file_bytes(cls, series: Series, sample_bytes: float) -> float:
        """Estimate the size of a file whose samples have this size."""
        return series.samples_per_file * (sample_bytes + cls.sample_overhead_bytes) + cls.file_overhead_bytes

    def writing_bytes(self) -> int:
        """Return the minimum memory that writing a file takes."""
        return self.series.sample_bytes

    @abstractmethod
    def write(self, file: BinaryIO, content: "Content") -> None: ...

    def companions(self, name: str) -> tuple[str, ...]:
        """Return the paths of the index files that belong to a file."""
        return ()

    def write_companion(self, file: BinaryIO, which: int, content: "Content") -> None:
        raise NotImplementedError

    def decode(self, data: memoryview) -> "Sequence[Array] | Array":
        """Return the samples of a whole file. They may be views of `data`."""
        raise NotImplementedError

    def check(self, data: memoryview) -> int | None:
        """Check a file without decoding it: raise if it is truncated, and count its samples if cheap."""
        return None

    def read(self, file: "File", items: Sequence[int], decode: bool) -> "Iterable[Array | None]":
        """Return these samples in this order, or None for each if `decode` is false.

        A sample only has to stay valid until the next one is taken.
        """
        return self.pick(file.read(0, file.size), items, decode)

    def locator(self, file: "File") -> Locate | None:
        """If each sample is a plain range of the file's bytes, say where. A queue can then read ahead."""
        return None

    def take_survey(self, listing: Listing) -> None:
        self._counts, self._marks = dict(zip(listing.names, listing.counts, strict=False)), listing.marks

    def mark_before(self, file: "File", item: int) -> tuple[int, int]:
        """Return the last sample up to this one whose offset is known, with that offset."""
        marks = self._marks.get(file.name, ())
        place = bisect.bisect_right(marks, item, key=lambda mark: mark[0])
        return marks[place - 1] if place else (0, 0)

    def likely_end(self, file: "File", items: Sequence[int]) -> int:
        """Estimate where the last of these samples ends, so that a sequential read goes no further."""
        held = self._counts.get(file.name, self.series.samples_per_file)
        return ceil_div(file.size * (items[-1] + 1), held)

    def pick(self, data: memoryview, items: Sequence[int], decode: bool) -> "Iterable[Array | None]":
        """Like `read`, but take the samples from the bytes of a whole file."""
        samples = self.decode(data) if decode else None
        count = self.check(data) if samples is None else len(samples)
        if count is not None and count <= max(items):
            raise too_few(count, max(items) + 1)
        return [None] * len(items) if samples is None else (samples[item] for item in items)

    def probe(self, file: "File") -> FileInfo:
        """Return a file's sample count and size, reading as little as possible. Raise if it is truncated."""
        samples = self.decode(file.read(0, file.size))
        return FileInfo(len(samples), samples[0].nbytes if len(samples) else 0)

    def as_stored(self, sample: "Array") -> "Array":
        """Return what reading gives for a sample that was written. Only a lossy format changes it."""
        return sample
