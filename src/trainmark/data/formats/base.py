"""What a format is."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, BinaryIO, ClassVar, Literal, NamedTuple

from trainmark.core.errors import UsageError
from trainmark.data.series import Series

if TYPE_CHECKING:
    from trainmark.data.content import Content
    from trainmark.data.files import File
    from trainmark.data.random_bytes import Array

Access = Literal["whole", "sequential", "random", "none"]


class FileInfo(NamedTuple):
    samples: int
    sample_bytes: float


def too_few(held: int, needed: int) -> ValueError:
    return ValueError(
        f"it is cut short or was made otherwise: sample {needed:,} is needed, and it has {held:,}"
    )


class Format(ABC):
    """Each reader makes its own, so it may remember what it learns of a file.

    A format whose files are read whole needs only `write` and `decode`. A ValueError says what is wrong with
    a file; the caller adds its name.
    """

    access: ClassVar[Access] = "whole"
    """How a sample is reached, which decides how far samples can be shuffled without reading a file twice."""
    compressions: ClassVar[tuple[str, ...]] = ()
    """The values of `dataset.compression` that it applies."""
    mapped: ClassVar[bool] = False
    seeks: ClassVar[bool] = True
    """Whether `write` must seek. If not, a large file goes to an object store as it is made."""

    def __init__(self, series: Series) -> None:
        self.series = series

    @classmethod
    def adapt(cls, series: Series) -> Series:
        """The series as this format will write it. Raises UsageError if it cannot."""
        if not cls.compressions:
            return series.model_copy(update={"compression": "none"})
        if series.compression not in ("none", *cls.compressions):
            raise UsageError(
                f"dataset.compression={series.compression}: {series.format} takes none or "
                f"{', '.join(cls.compressions)}"
            )
        return series

    def is_read_whole(self) -> bool:
        return self.access == "whole"

    def suffixes(self) -> tuple[str, ...]:
        """How the names of its files may end, in lower case."""
        return (f".{self.series.format}",)

    @classmethod
    def file_bytes(cls, series: Series, sample_bytes: float) -> float:
        """About the size of a file whose samples have this size."""
        return series.samples_per_file * sample_bytes

    def writing_bytes(self) -> int:
        """The least memory that writing a file takes."""
        return self.series.sample_bytes

    @abstractmethod
    def write(self, file: BinaryIO, content: "Content") -> None: ...

    def companions(self, name: str) -> tuple[str, ...]:
        """The paths of the index files that go with a file."""
        return ()

    def write_companion(self, file: BinaryIO, which: int, content: "Content") -> None:
        raise NotImplementedError

    def decode(self, data: memoryview) -> "Sequence[Array] | Array":
        """The samples of a whole file. They may be views of `data`."""
        raise NotImplementedError

    def check(self, data: memoryview) -> int | None:
        """In place of `decode`: raise if the file is plainly cut short, and count its samples if cheap."""
        return None

    def read(self, file: "File", items: Sequence[int], decode: bool) -> "Iterable[Array | None]":
        """These samples in this order, or None for each if they are not to be decoded.

        A sample need only hold until the next is taken.
        """
        return self.pick(file.read(0, file.size), items, decode)

    def pick(self, data: memoryview, items: Sequence[int], decode: bool) -> "Iterable[Array | None]":
        """Like `read`, from a whole file's bytes."""
        samples = self.decode(data) if decode else None
        held = self.check(data) if samples is None else len(samples)
        if held is not None and held <= max(items):
            raise too_few(held, max(items) + 1)
        return [None] * len(items) if samples is None else _picked(samples, items)

    def probe(self, file: "File") -> FileInfo:
        """What a file holds, at the least cost. Raises if it is cut short."""
        samples = self.decode(file.read(0, file.size))
        return FileInfo(len(samples), samples[0].nbytes if len(samples) else 0)

    def as_stored(self, sample: "Array") -> "Array":
        """What reading gives for a sample that was written; another array only if the format is lossy."""
        return sample


def _picked(samples: "Sequence[Array] | Array", items: Sequence[int]) -> "Iterator[Array]":
    return (samples[item] for item in items)
