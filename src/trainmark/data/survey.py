"""Work out what a user's own data set holds, and fit a workload to it. Nothing is written there."""

import itertools
import os
import posixpath
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from trainmark.core import stalls
from trainmark.core.errors import DataError, UsageError
from trainmark.core.units import format_bytes, plural
from trainmark.data import pagecache
from trainmark.data.catalog import FORMATS, STORES, layout_of
from trainmark.data.dataset import discovery
from trainmark.data.dataset.manifest import Manifest
from trainmark.data.files import Reader, reading_from
from trainmark.data.formats.base import FileInfo, Format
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

Warn = Callable[[str], None]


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
    for split in _splits(workload):
        names, seen = discovery.in_usual_places(store, split, codec)
        if split == "train" and (not seen or any(map(discovery.is_named_by_dlio, (names or seen)[:1]))):
            return workload
        if not names and (split == "train" or _stated(workload, "num_files_eval")):
            raise _none_found(workload, store, split, seen)
        found[split] = sorted(names, key=lambda name: (name.rpartition("/")[2], name))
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
    found = {split: _matches(workload, store, split, each) for split, each in patterns.items() if each}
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


def _matches(workload: Workload, store: Store, split: Split, patterns: Sequence[str]) -> list[str]:
    names: set[str] = set()
    for pattern in patterns:
        where = f" in {store.location}"
        if store_name(workload) in FILE_SYSTEMS:
            matched = discovery.matching_files(pattern, (store.location, "."))
            where = "" if pattern.startswith(("/", "~")) else f"{where} or in the working folder"
        else:
            matched = discovery.matching_names(pattern, store)
        if not matched:
            raise UsageError(f"dataset.{_PATTERN_KEYS[split]}: no file{where} matches {pattern}")
        names.update(matched)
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
            next(name for name in names if discovery.likely_format([name]) == likely),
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
            listings[split] = listing = _listing(workload, store, names[:wanted])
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


def _listing(workload: Workload, store: Store, names: Sequence[str]) -> Listing:
    """Count the samples of every file, unless each file is one sample."""
    codec, stated = _codec_of(workload), _stated(workload, "num_samples_per_file")

    def probe_all(chosen: Sequence[str]) -> list[tuple[FileInfo, int]]:
        return list(
            stalls.in_threads(lambda name: _probe(store, _codec_of(workload), name), chosen, _THREADS)
        )

    # Nothing in an array says which of its axes counts samples, so by default none does.
    is_array = workload.format_key in ("npy", "npz") or (
        stated == 1 and workload.format_key in ("csv", "hdf5")
    )
    is_one_sample = is_array and (stated or 1) == 1
    some = (
        names[:: max(1, len(names) // _PROBED_FILES)] if codec.access == "whole" or is_one_sample else names
    )
    probed = probe_all(some)
    if is_one_sample or all(info.samples == 1 for info, _ in probed):
        sample_bytes = statistics.fmean(info.samples * info.sample_bytes for info, _ in probed)
        return Listing(tuple(names), 1, 1, (), sample_bytes, statistics.fmean(size for _, size in probed))
    probed = probed if len(some) == len(names) else probe_all(names)
    if not (held := [(name, *each) for name, each in zip(names, probed, strict=True) if each[0].samples]):
        raise UsageError(f"the files in {store.location} hold no samples; the first is {names[0]}")
    counts = tuple(info.samples for _, info, _ in held)
    is_even, most = len(set(counts)) == 1, max(counts)
    return Listing(
        names=tuple(name for name, _, _ in held),
        samples_per_file=most,
        read_per_file=stated if is_even and stated and 1 < stated < most else most,
        counts=() if is_even else counts,
        sample_bytes=sum(info.samples * info.sample_bytes for _, info, _ in held) / sum(counts),
        file_bytes=statistics.fmean(size for _, _, size in held),
    )


def _probe(store: Store, codec: Format, name: str) -> tuple[FileInfo, int]:
    with (
        reading_from(store, name),
        pagecache.keep_uncached(store.folder and store.folder / name),
        Reader(store).open(name) as file,
    ):
        return codec.probe(file), file.size


def _describe(workload: Workload, store: Store, split: Split, listing: Listing) -> str:
    files, most = len(listing.names), listing.samples_per_file
    each = f"{min(listing.counts):,} to {most:,}" if listing.counts else f"{most:,}"
    about = "about " if most == 1 and files >= 2 * _PROBED_FILES else ""
    found, size = plural(files, f"{workload.dataset.format} file"), format_bytes(files * listing.file_bytes)
    samples = f"{plural(listing.samples, 'sample')} of {format_bytes(listing.sample_bytes)} on average"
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
