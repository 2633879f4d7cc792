"""Find a split's files: from the manifest if trainmark generated them, else by listing and probing."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from trainmark.core import stalls
from trainmark.core.errors import UsageError
from trainmark.core.units import format_bytes, plural
from trainmark.data import pagecache
from trainmark.data.dataset.manifest import Manifest
from trainmark.data.files import Reader
from trainmark.data.formats.base import FileInfo, Format
from trainmark.data.series import Series
from trainmark.data.stores.base import Store
from trainmark.workload.listings import Listing, Split
from trainmark.workload.phases import FILES_KEYS

_SIZE_TOLERANCE = 0.2


@dataclass(frozen=True)
class Files:
    series: Series
    """What the files contain, which may be more than the workload reads."""
    sample_bytes: float
    listed: tuple[str, ...] | None = None
    """The files' paths, or None if trainmark generated them and the paths follow from `series`."""
    surveyed: Listing | None = None
    """What is known of a user's own files."""

    def counter(self) -> Callable[[int], int]:
        """Return a function that gives the number of samples in the file of an index."""
        each = self.series.samples_per_file
        return self.surveyed.counts.__getitem__ if self.surveyed and self.surveyed.counts else lambda _: each

    def file_bytes(self, format_type: type[Format]) -> float:
        if self.surveyed:
            return self.surveyed.file_bytes
        return format_type.file_bytes(self.series, self.sample_bytes)

    def namer(self) -> Callable[[int], str]:
        return self.series.namer() if self.listed is None else self.listed.__getitem__


@dataclass(frozen=True)
class Inventory:
    store: Store
    format_type: type[Format]
    manifest: Manifest
    command: str
    """The command line that would generate the data."""
    warn: Callable[[str], None]
    listings: Mapping[Split, Listing] = field(default_factory=dict)

    def find(self, wanted: Series) -> Files:
        """Find the files to read. Raise UsageError if they are too few, unfinished, or too short."""
        if listing := self.listings.get(wanted.split):
            series = wanted.model_copy(update={"samples_per_file": listing.samples_per_file})
            files, where = Files(series, listing.sample_bytes, listing.names, listing), self.store.location
            wanted = wanted.model_copy(update={"samples_per_file": listing.read_per_file})
        else:
            self.refuse_other_format(wanted)
            files, where = self._generated(wanted) or self._listed(wanted), self.store.where(wanted.split)
        in_file = files.series.samples_per_file
        fact = f"the files in {where} hold {plural(in_file, 'sample')} each"
        if in_file < wanted.samples_per_file:
            raise UsageError(
                f"{fact}, and the workload says {wanted.samples_per_file:,}; "
                f"set dataset.num_samples_per_file={in_file}, or generate the data anew"
            )
        if in_file > wanted.samples_per_file:
            self.warn(f"The workload reads {wanted.samples_per_file:,} of each file's samples, and {fact}.")
        if files.series.compression != wanted.compression:
            self.warn(
                f"The files in {where} have compression {files.series.compression}, and the workload says "
                f"{wanted.compression}. They are read as they are."
            )
        if not self.is_of_size(files.sample_bytes, wanted, probed=files.listed is not None):
            found, stated = (
                f"{format_bytes(n)} ({n:,.0f} bytes)" for n in (files.sample_bytes, wanted.sample_bytes)
            )
            self.warn(
                f"The samples in {where} have {found}, and the workload says {stated}. "
                "Bytes are counted as they are read."
            )
        return files

    def refuse_other_format(self, wanted: Series) -> None:
        """A plug-in and a built-in of one name use the same suffix, so they cannot share a folder."""
        for other in self.manifest.recorded:
            same_name = other.format != wanted.format and other.format_name == wanted.format_name
            if same_name and other.split == wanted.split and next(self.present(other), None) is not None:
                name = other.format_name
                raise UsageError(
                    f"another format named {name} wrote the files in {self.store.where(other.split)}: "
                    f"dataset.format={name} is the plug-in, if it is installed, and trainmark:{name} the "
                    "built-in; choose the other one, remove the files, or set dataset.data_folder"
                )

    def present(self, series: Series) -> Iterator[int]:
        """Yield the indexes of the series' files that exist."""
        indexes = map(series.indexer(), self._list(series.split))
        return (index for index in indexes if index is not None)

    def probe(self, series: Series, names: list[str]) -> list[FileInfo]:
        """Probe the first, the middle and the last file. Skip a damaged one, which the run will report."""
        infos = []
        for name in dict.fromkeys(names[index] for index in (0, len(names) // 2, -1)):
            with (
                contextlib.suppress(Exception),
                pagecache.keep_uncached(self.store.folder and self.store.folder / name),
                Reader(self.store).open(name) as file,
            ):
                infos.append(self.format_type(series).probe(file))
        return infos

    @staticmethod
    def is_of_size(sample_bytes: float, wanted: Series, *, probed: bool) -> bool:
        """Whether the size is as wanted. A probe may be off by two standard deviations, plus headers."""
        slack = 2 * wanted.record_stdev / wanted.record_bytes * wanted.sample_bytes + 128 if probed else 0
        return abs(sample_bytes - wanted.sample_bytes) <= _SIZE_TOLERANCE * wanted.sample_bytes + slack

    def _generated(self, wanted: Series) -> Files | None:
        def can_serve(series: Series) -> bool:
            same_kind = series.split == wanted.split and series.format == wanted.format
            return same_kind and series.files >= wanted.files

        unfinished = list(filter(can_serve, self.manifest.unfinished))
        candidates = sorted(
            filter(can_serve, self.manifest.finished),
            key=lambda each: (not each.has_names_of(wanted), each.prefix != wanted.prefix, each.files),
        )
        if any(each.has_names_of(wanted) for each in unfinished) or (unfinished and not candidates):
            raise UsageError(
                f"the data set in {self.store.location} is incomplete: {self.store.where(wanted.split)} has "
                f"{sum(1 for _ in self.present(unfinished[0])):,} of {plural(unfinished[0].files, 'file')}; "
                f"finish it with: {self.command}"
            )
        for series in candidates:
            found = sum(index < wanted.files for index in self.present(series))
            if found == wanted.files and not self._was_replaced(series, wanted.files):
                self._note_subset(wanted, series.files)
                return Files(series, series.sample_bytes)
        return None

    def _was_replaced(self, series: Series, files: int) -> bool:
        """Whether another tool has written files of quite another size under the same names."""
        if self.store.folder is None or files < 2 or series.compression != "none" or series.record_stdev:
            return False
        expected = self.format_type.file_bytes(series, series.sample_bytes)
        sizes = [(self.store.folder / series.namer()(index)).stat().st_size for index in (0, files - 1)]
        return all(size and abs(size - expected) > 4096 + 0.4 * max(size, expected) for size in sizes)

    def _listed(self, wanted: Series) -> Files:
        suffixes, where = self.format_type(wanted).suffixes(), self.store.where(wanted.split)
        by_base_name = sorted((name.rpartition("/")[2], name) for name in self._list(wanted.split))
        names = [name for base, name in by_base_name if base.lower().endswith(suffixes) and base[0] != "."]
        if len(names) < wanted.files:
            fewer = f"set {FILES_KEYS[wanted.split]}={len(names)}, or " if names else ""
            raise UsageError(
                f"{where} has {plural(len(names), f'{wanted.format_name} file')} and the workload reads "
                f"{wanted.files:,}; {fewer}generate them with: {self.command}"
            )
        self._note_subset(wanted, len(names))
        del names[wanted.files :]
        if not (infos := self.probe(wanted, names)):
            return Files(wanted, wanted.sample_bytes, tuple(names))
        series = wanted.model_copy(update={"samples_per_file": max(each.samples for each in infos)})
        return Files(series, sum(each.sample_bytes for each in infos) / len(infos), tuple(names))

    def _note_subset(self, wanted: Series, found: int) -> None:
        if found > wanted.files:
            where = self.store.where(wanted.split)
            self.warn(f"Only the first {wanted.files:,} of {found:,} files in {where} are read.")

    def _list(self, split: str) -> Iterator[str]:
        try:
            yield from stalls.ticking(self.store.list(split))
        except OSError as error:
            raise UsageError(f"cannot list {self.store.where(split)}: {error.strerror or error}") from None
