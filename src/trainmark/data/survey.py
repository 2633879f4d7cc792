"""Work out what a user's own data set holds, and fit a workload to it. Nothing is written there."""

import itertools
import os
import posixpath
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from trainmark.core import stalls
from trainmark.core.errors import DataError, UsageError
from trainmark.core.units import ceil_div, format_bytes, plural
from trainmark.data import pagecache
from trainmark.data.catalog import FORMATS, STORES, layout_of
from trainmark.data.dataset import discovery
from trainmark.data.dataset.manifest import Manifest
from trainmark.data.files import Reader, reading_from
from trainmark.data.formats.base import Format, WalkedInfo
from trainmark.data.series import series_of
from trainmark.data.stores.base import Store
from trainmark.workload.listings import Listing, Split
from trainmark.workload.locations import FILE_SYSTEMS, store_name
from trainmark.workload.phases import FILES_KEYS
from trainmark.workload.reading import WorkloadRequest
from trainmark.workload.schema import Hdf5, Workload

_PATTERN_KEYS: dict[Split, str] = {"train": "train_files", "valid": "eval_files"}
_PROBED_FILES = 64
_THREADS = 8
_MARKS = 20_000
"""The most offsets of samples that are kept, over all the files. Every rank gets them."""
_LEAST_BETWEEN_MARKS = 4

Warn = Callable[[str], None]


class _Probed(NamedTuple):
    name: str
    samples: int
    size_bytes: float
    """The size of all its samples."""
    file_bytes: int
    marks: list[tuple[int, int]]


def surveyed(request: WorkloadRequest, warn: Warn) -> WorkloadRequest:
    """Return the request with the listings, counts and sizes of a user's own files, if it reads such files.

    Files that trainmark or DLIO generated are left to the inventory, which need not open each of them.
    """
    workload = request.workload
    dataset, workflow = workload.dataset, workload.workflow
    if dataset.eval_files and not dataset.train_files:
        raise UsageError("dataset.eval_files needs dataset.train_files too")
    if dataset.train_files and workflow.generate_data and not workload.listings:
        raise UsageError("dataset.train_files names files that exist; set workflow.generate_data=false")
    reads = (
        workflow.train
        and workload.loader_key != "synthetic"
        and layout_of(workload.format_key).access != "none"
    )
    if workload.listings or workflow.generate_data or not reads:
        return request
    survey = _by_patterns if dataset.train_files else _by_layout
    try:
        fitted = stalls.Deadline("it", workload.timeout).run(survey, workload, warn)
    except OSError as error:
        raise UsageError(f"cannot use {_store_of(workload).location}: {error.strerror or error}") from None
    except DataError as error:
        raise UsageError(str(error)) from None
    return replace(request, workload=fitted)


def _by_layout(workload: Workload, warn: Warn) -> Workload:
    store, codec = _store_of(workload), _codec_of(workload)
    store.reach()
    has_manifest = any(each.split == "train" for each in Manifest(store).recorded)
    if has_manifest or any(map(discovery.is_named_by_dlio, itertools.islice(store.list("train"), 1))):
        return workload
    found: dict[Split, list[str]] = {}
    looked_at: set[str] = set()
    for split in _splits(workload):
        names, seen = discovery.in_usual_places(store, split, codec)
        if split == "train" and (not seen or any(map(discovery.is_named_by_dlio, (names or seen)[:1]))):
            return workload
        if not names and (split == "train" or _stated(workload, "num_files_eval")):
            raise _none_found(workload, store, split, seen)
        found[split] = sorted(names, key=lambda name: (name.rpartition("/")[2], name))
        looked_at.update(seen)
    left = looked_at.union(discovery.beside_splits(store)).difference(*found.values())
    left = {
        name for name in left if discovery.format_by_suffix(name) and not discovery.is_named_by_dlio(name)
    }
    if left := left.difference(discovery.for_evaluation(list(left))):
        warn(
            f"{store.location} has other data that is not read, such as {min(left)}. "
            "dataset.train_files chooses the files."
        )
    return _fitted(workload, found, warn)


def _none_found(workload: Workload, store: Store, split: Split, seen: Sequence[str]) -> UsageError:
    name, other = workload.dataset.format, discovery.likely_format(seen)
    if split == "valid":
        return UsageError(
            f"{store.location} has no {name} files to evaluate on; name them with dataset.train_files and "
            "dataset.eval_files, or set workflow.evaluation=false"
        )
    switch = f"set dataset.format={other}, or " if other and other != name else ""
    return UsageError(
        f"{store.location} has 0 {name} files to train on, though it has others such as {min(seen)}; "
        f"{switch}name the files with dataset.train_files, or set workflow.generate_data=true"
    )


def _by_patterns(workload: Workload, warn: Warn) -> Workload:
    patterns = {split: getattr(workload.dataset, _PATTERN_KEYS[split]) for split in _splits(workload)}
    is_url = ["://" in pattern for each in patterns.values() for pattern in each]
    if any(is_url) != all(is_url):
        raise UsageError("dataset.train_files and dataset.eval_files must be all URLs, or all paths")
    if any(is_url):
        workload, patterns = _in_bucket(workload, patterns)
    store = _store_of(workload)
    store.reach()
    found = {split: _matches(workload, store, split, each, warn) for split, each in patterns.items() if each}
    if store_name(workload) in FILE_SYSTEMS:
        root = os.path.commonpath([posixpath.dirname(path) for paths in found.values() for path in paths])
        workload = _changed(workload, data_folder=root)
        found = {split: [path[len(root) :].lstrip("/") for path in paths] for split, paths in found.items()}
    # The workload's sizes described other files, and nothing here is trainmark's to remove.
    described = {"record_dims": (), "record_length_bytes_stdev": 0, "hdf5": Hdf5(), "keep_files": True}
    workload = _with_format(_changed(workload, **described), found["train"], warn)
    codec = _codec_of(workload)
    for split, names in found.items():
        indexes = {index for name in names for index in codec.companions(name)}
        found[split] = discovery.of_format(names, codec) or [name for name in names if name not in indexes]
        if others := sorted(set(names) - indexes - set(found[split])):
            warn(
                f"dataset.{_PATTERN_KEYS[split]} also matches {plural(len(others), 'file')} without the "
                f"suffix of {workload.dataset.format}, such as {others[0]}. Those are not read."
            )
    if 0 < len(others := discovery.for_evaluation(found["train"])) < len(found["train"]):
        warn(f"dataset.train_files matches files such as {others[0]}, which seem to be for evaluation.")
    return _fitted(workload, found, warn)


def _in_bucket(
    workload: Workload, patterns: dict[Split, Sequence[str]]
) -> tuple[Workload, dict[Split, Sequence[str]]]:
    """Move the data folder to the prefix that all the URLs share, and make them relative to it."""
    urls = [url for each in patterns.values() for url in each]
    folders = zip(*(discovery.fixed_part(url)[0].split("/") for url in urls), strict=False)
    root = "/".join(parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, folders))
    if not root.partition("://")[2]:
        raise UsageError(
            "dataset.train_files and dataset.eval_files must lie in one bucket, as in s3://BUCKET/*"
        )
    inside: dict[Split, Sequence[str]] = {
        split: [url[len(root) + 1 :] for url in each] for split, each in patterns.items()
    }
    return _changed(workload, data_folder=root), inside


def _matches(
    workload: Workload, store: Store, split: Split, patterns: Sequence[str], warn: Warn
) -> list[str]:
    names: set[str] = set()
    for pattern in patterns:
        where = f" in {store.location}"
        if store_name(workload) in FILE_SYSTEMS:
            matched = discovery.matching_files(pattern, (store.location, "."))
            where = "" if pattern.startswith(("/", "~")) else f"{where} or in the working folder"
        else:
            matched = discovery.matching_names(pattern, store)
        if not matched.names:
            raise UsageError(f"dataset.{_PATTERN_KEYS[split]}: no file{where} matches {pattern}")
        if missing := matched.missing:
            count = f"{len(missing):,} of the names that {pattern} stands for"
            warn(f"No file matches {count}, such as {missing[0]}.")
        names.update(matched.names)
    return sorted(names)


def _with_format(workload: Workload, names: Sequence[str], warn: Warn) -> Workload:
    """Take the format from the files' suffix, if they are not of the workload's."""
    likely, codec = discovery.likely_format(names), _codec_of(workload)
    if not likely or discovery.of_format(names, codec):
        return workload
    try:
        _probe(
            _store_of(workload),
            codec,
            next(name for name in names if discovery.format_by_suffix(name) == likely),
        )
    except DataError:
        warn(f"The files are read as {likely}, as their suffix says, and not as {workload.dataset.format}.")
        is_shadowed = workload.key_of("format", likely) != likely
        return _changed(workload, format=f"trainmark:{likely}" if is_shadowed else likely, compression="none")
    return workload


def _fitted(workload: Workload, found: dict[Split, list[str]], warn: Warn) -> Workload:
    store, listings = _store_of(workload), {}
    for split, names in found.items():
        wanted = _stated(workload, FILES_KEYS[split].removeprefix("dataset."))
        if wanted and len(names) < wanted:
            raise UsageError(
                f"{store.location} has {plural(len(names), f'{workload.dataset.format} file')} and the "
                f"workload reads {wanted:,}; set {FILES_KEYS[split]}={len(names)}"
            )
        if wanted and len(names) > wanted:
            warn(f"Only the first {wanted:,} of {len(names):,} files in {store.location} are read.")
        if names:
            listings[split] = listing = _listing(workload, store, names, wanted or len(names))
            warn(_describe(workload, store, split, listing))
    train, dataset = listings["train"], workload.dataset
    changes: dict[str, Any] = {
        "num_files_train": len(train.names),
        "num_samples_per_file": train.read_per_file,
    }
    changes["num_files_eval"] = len(listings["valid"].names) if "valid" in listings else 0
    if dataset.train_files or not (dataset.record_dims or _stated(workload, "record_length_bytes")):
        changes |= {"record_length_bytes": max(1.0, train.sample_bytes), "record_element_type": "uint8"}
    return _changed(workload, **changes).with_listings(listings)


def _listing(workload: Workload, store: Store, names: Sequence[str], wanted: int) -> Listing:
    """Count the samples of the first files that have any, unless each file is one sample."""
    stated, marks = _stated(workload, "num_samples_per_file"), max(1, _MARKS // wanted)

    def probe_all(chosen: Sequence[str]) -> list[_Probed]:
        def probe(name: str) -> _Probed:
            return _probe(store, _codec_of(workload), name, marks)

        return list(stalls.in_threads(probe, chosen, _THREADS))

    # Nothing in an array says which of its axes counts samples, so by default none does.
    kind = workload.format_key
    is_one = (kind in ("npy", "npz") and (stated or 1) == 1) or (kind in ("csv", "hdf5") and stated == 1)
    if is_one or layout_of(kind).access == "whole":
        some = probe_all(names[: wanted : max(1, wanted // _PROBED_FILES)])
        if is_one or all(each.samples == 1 for each in some):
            sizes = (
                statistics.fmean(each.size_bytes for each in some),
                statistics.fmean(each.file_bytes for each in some),
            )
            return Listing(tuple(names[:wanted]), 1, 1, (), *sizes)
    held, rest = list[_Probed](), iter(names)
    while chosen := list(itertools.islice(rest, wanted - len(held))):
        held += [each for each in probe_all(chosen) if each.samples]
    if not held:
        raise UsageError(f"the files in {store.location} hold no samples; the first is {names[0]}")
    counts = tuple(each.samples for each in held)
    is_even, most = len(set(counts)) == 1, max(counts)
    return Listing(
        names=tuple(each.name for each in held),
        samples_per_file=most,
        read_per_file=stated if is_even and stated and 1 < stated < most else most,
        counts=() if is_even else counts,
        sample_bytes=sum(each.size_bytes for each in held) / sum(counts),
        file_bytes=statistics.fmean(each.file_bytes for each in held),
        marks={each.name: each.marks for each in held if each.marks},
    )


def _probe(store: Store, codec: Format, name: str, marks: int = 1) -> _Probed:
    with (
        reading_from(store, name),
        pagecache.keep_uncached(store.folder and store.folder / name),
        Reader(store).open(name) as file,
    ):
        info = codec.probe(file)
    starts = info.starts if isinstance(info, WalkedInfo) else ()
    step = max(_LEAST_BETWEEN_MARKS, ceil_div(len(starts), marks + 1))
    own = [(item, starts[item]) for item in range(step, len(starts), step)]
    return _Probed(name, info.samples, info.samples * info.sample_bytes, file.size, own)


def _describe(workload: Workload, store: Store, split: Split, listing: Listing) -> str:
    files, most = len(listing.names), listing.samples_per_file
    each = f"{min(listing.counts):,} to {most:,}" if listing.counts else f"{most:,}"
    size_bytes = listing.file_bytes if most == 1 else listing.sample_bytes  # not an image's decoded size
    about = "about " if most == 1 and files >= 2 * _PROBED_FILES else ""
    found, size = plural(files, f"{workload.dataset.format} file"), format_bytes(files * listing.file_bytes)
    samples = f"{plural(listing.samples, 'sample')} of {format_bytes(size_bytes)} on average"
    return (
        f"Found {found} to {'train' if split == 'train' else 'evaluate'} on in {store.location}, "
        f"{about}{size} in all: {samples}, {each} in a file."
    )


def _splits(workload: Workload) -> tuple[Split, ...]:
    evaluates = workload.workflow.evaluation and _stated(workload, "num_files_eval") != 0
    return ("train", "valid") if evaluates else ("train",)


def _stated(workload: Workload, key: str) -> int | None:
    return getattr(workload.dataset, key) if key in workload.dataset.model_fields_set else None


def _changed(workload: Workload, **changes: Any) -> Workload:
    return workload.model_copy(update={"dataset": workload.dataset.model_copy(update=changes)})


def _store_of(workload: Workload) -> Store:
    """Looking at the data needs no O_DIRECT, and must work where there is none."""
    buffered = workload.model_copy(update={"reader": workload.reader.model_copy(update={"odirect": False})})
    return STORES.load(store_name(workload))(buffered)


def _codec_of(workload: Workload) -> Format:
    format_type = FORMATS.load(workload.format_key)
    return format_type(format_type.adapt(series_of(_changed(workload, num_samples_per_file=1), "train")))
