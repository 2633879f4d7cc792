"""Prepare a data folder for generation, record the result, and remove generated files.

A file is removed only if the manifest records it and it still begins with the bytes that were generated.
"""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from trainmark.core.errors import UsageError
from trainmark.core.units import format_bytes, plural
from trainmark.data.dataset.generation import is_ours, space_needed
from trainmark.data.dataset.inventory import Inventory
from trainmark.data.series import Series

_SPLITS = ("train", "valid")
_LOCK = ".trainmark-lock"
_REMOVE_THREADS, _REMOVE_BATCH = 4, 256


@dataclass(frozen=True)
class SplitTask:
    """A series to write."""

    series: Series
    present: frozenset[int]
    """The indexes of its files that exist already."""
    replaces: Series | None = None
    """A series that was generated under the same names, with other contents."""


def tasks_for(inventory: Inventory, wanted: Sequence[Series]) -> list[SplitTask]:
    """Plan the generation. Raise UsageError if it would overwrite other people's files, or cannot fit."""
    tasks = [task for series in wanted if series.files and (task := _task(inventory, series))]
    if inventory.store.folder is not None:
        _refuse_too_large(inventory, inventory.store.folder, tasks)
    return tasks


def begin(inventory: Inventory, tasks: Sequence[SplitTask]) -> None:
    for split in _SPLITS if inventory.store.folder else ():
        Path(inventory.store.where(split)).mkdir(parents=True, exist_ok=True)
    for task in tasks:
        if task.replaces:
            remove(inventory, task.replaces)
        inventory.manifest.begin(task.series)


def finish(inventory: Inventory, tasks: Sequence[SplitTask]) -> None:
    for task in tasks:
        inventory.manifest.finish(task.series)


def sweep(inventory: Inventory, tasks: Sequence[SplitTask]) -> None:
    """Remove the temporary files of ranks that were killed while writing."""
    indexers = [task.series.indexer() for task in tasks]
    with contextlib.suppress(OSError):
        for folder in (*_SPLITS, "index"):
            inventory.store.sweep(folder, lambda name: any(each(name) is not None for each in indexers))


def remove(inventory: Inventory, series: Series) -> int:
    """Remove a series' files and return how many. A file that someone else has overwritten is kept."""
    store, name_of, present = inventory.store, series.namer(), set(inventory.present(series))
    inventory.manifest.begin(series)

    def remove_one(index: int) -> bool:
        codec, name = inventory.format_type(series), name_of(index)
        if index in present and not is_ours(store, codec, index):
            return False
        for path in (name, *codec.companions(name)):
            store.remove(path)
        return index in present

    removed = 0
    with ThreadPoolExecutor(_REMOVE_THREADS) as pool:
        for first in range(0, series.files, _REMOVE_BATCH):
            removed += sum(pool.map(remove_one, range(first, min(first + _REMOVE_BATCH, series.files))))
    inventory.manifest.forget(series)
    return removed


def remove_empty_folders(folder: Path, removed: Sequence[Series]) -> None:
    names = {each.namer()(index) for each in removed for index in range(min(each.files, each.subfolders))}
    subfolders = [name.rpartition("/")[0] for name in names]
    for name in (*subfolders, *(f"index/{split}" for split in _SPLITS), "index", *_SPLITS):
        with contextlib.suppress(OSError):
            (folder / name).rmdir()


@contextlib.contextmanager
def locked(folder: Path | None) -> Iterator[None]:
    """Keep two runs from generating into one folder at once, where the file system supports locks."""
    if folder is None:
        yield
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / _LOCK).open("a")
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}; set dataset.data_folder") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise UsageError(f"another run is generating in {folder}; wait for it to end") from None
        try:
            yield
        finally:
            (folder / _LOCK).unlink(missing_ok=True)


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110


def _task(inventory: Inventory, series: Series) -> SplitTask | None:
    inventory.refuse_other_format(series)
    present = frozenset(inventory.present(series))
    where, name_of = inventory.store.where(series.split), series.namer()
    recorded = next((each for each in inventory.manifest.recorded if each.namer()(0) == name_of(0)), None)
    if inventory.store.folder and os.path.lexists(where) and not os.path.isdir(where):  # noqa: PTH112
        raise UsageError(f"{where} is not a folder; remove it, or set dataset.data_folder")
    indexes = sorted(present)
    codec = inventory.format_type(recorded or series)
    sampled = [indexes[at] for at in (0, len(indexes) // 2, -1)] if present else []
    ours = [is_ours(inventory.store, codec, index) for index in sampled] or [True]
    if recorded and recorded != series and any(ours):
        if present:
            inventory.warn(f"The files in {where} were generated with other settings, and are replaced.")
        return SplitTask(series, frozenset(), recorded)
    # Our own files are reused even without a record, since their manifest may have been lost.
    recognized = all(ours) and (codec.access != "none" or not present)
    names = list(map(name_of, sampled))
    if recognized or (recorded and (any(ours) or not inventory.probe(series, names))):
        return SplitTask(series, present)
    infos = inventory.probe(series, names) if len(present) == series.files else []
    if infos and all(
        each.samples == series.samples_per_file
        and inventory.is_of_size(each.sample_bytes, series, probed=True)
        for each in infos
    ):
        inventory.warn(f"{where} already holds such files from another tool, and they are left as they are.")
        return None
    raise UsageError(
        f"generating would overwrite {plural(len(present), 'file')} that trainmark has no record of, such as "
        f"{inventory.store.where(names[0])}; remove them, or set dataset.data_folder"
    )


def _refuse_too_large(inventory: Inventory, folder: Path, tasks: Sequence[SplitTask]) -> None:
    system = os.statvfs(nearest_existing(folder))
    block_bytes = min(system.f_frsize or 4096, 4096)  # a network file system gives its transfer size
    needed_bytes = needed_files = freed_bytes = 0
    for task in tasks:
        codec, indexes = inventory.format_type(task.series), range(task.series.files)
        kept_bytes = space_needed(codec, sorted(task.present), block_bytes)
        needed_bytes += space_needed(codec, indexes, block_bytes) - kept_bytes
        if old := task.replaces:
            freed_bytes += space_needed(inventory.format_type(old), list(inventory.present(old)), block_bytes)
        else:
            needed_files += (len(indexes) - len(task.present)) * (1 + len(codec.companions("train/x")))
    free_bytes = system.f_bavail * system.f_frsize + freed_bytes
    advice = "free some, or set dataset.data_folder or a smaller dataset.num_files_train"
    if system.f_blocks and needed_bytes > free_bytes:
        raise UsageError(
            f"the data set needs {format_bytes(needed_bytes)} and {folder} has {format_bytes(free_bytes)} "
            f"free; {advice}"
        )
    if system.f_files and needed_files > system.f_favail:
        raise UsageError(
            f"the data set needs {needed_files:,} inodes and {folder} has {system.f_favail:,} free; {advice}"
        )
