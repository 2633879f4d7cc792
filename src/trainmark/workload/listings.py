"""The files of a user's own data set, as a survey found them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

Split = Literal["train", "valid"]


@dataclass(frozen=True)
class Listing:
    names: tuple[str, ...]
    """The paths within the data folder."""
    samples_per_file: int
    """The most samples that a file holds."""
    read_per_file: int
    """The same, unless the files are alike and the workload reads only the first samples of each."""
    counts: tuple[int, ...]
    """The samples in each file. It is empty if all files hold the same number."""
    sample_bytes: float
    file_bytes: float
    """The mean size of a file."""
    marks: Mapping[str, Sequence[tuple[int, int]]] = field(default_factory=dict)
    """For files without an index, some samples and their offsets, from which a reader can find its first."""

    @property
    def samples(self) -> int:
        return sum(self.counts) or len(self.names) * self.samples_per_file
