"""Prepare a data folder for generation, record the result, and remove generated files.

A file is removed only if the manifest records it and it still begins with the bytes that were generated.
"""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainmark.core import owned, stalls
from trainmark.core.errors import UsageError
from trainmark.core.units import format_bytes, plural
from trainmark.data.dataset.generation import foreign_companions, is_ours, space_needed
from trainmark.data.dataset.inventory import Inventory
from trainmark.data.series import Series

_SPLITS = ("train", "valid")
_FOLDERS = (*_SPLITS, "index")
_REMOVE_THREADS = 4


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
        try:
            for task in tasks:
                _refuse_links(inventory, inventory.store.folder, task)
        except owned.ForeignFileError as error:
            raise UsageError(f"{error.strerror}; remove it, or set dataset.data_folder") from None
    return tasks


def needs_look(inventory: Inventory, tasks: Sequence[SplitTask]) -> bool:
    """Whether a file may exist under a name that is to be written, so that the writers must look first."""
    if any(task.present or task.replaces for task in tasks):
        return True
    has_indexes = any(inventory.format_type(task.series).companions("train/x") for task in tasks)
    names = (name for folder in _FOLDERS for name in stalls.ticking(inventory.store.list(folder)))
    return has_indexes and any(name.endswith(".idx") for name in names)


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
        for folder in _FOLDERS:
            inventory.store.sweep(folder, lambda name: any(each(name) is not None for each in indexers))


def remove(inventory: Inventory, series: Series) -> int:
    """Remove a series' files and return how many. A file that someone else has overwritten is kept."""
    store, name_of, present = inventory.store, series.namer(), set(inventory.present(series))
    inventory.manifest.begin(series)

    def remove_one(index: int) -> bool:
        codec, name = inventory.format_type(series), name_of(index)
        if index in present and not is_ours(store, codec, index):
            return False
        foreign = foreign_companions(store, codec, index)
        try:
            for path in (name, *codec.companions(name)):
                if path not in foreign:
                    store.remove(path)
        except owned.ForeignFileError:
            return False
        return index in present

    removed = sum(stalls.in_threads(remove_one, range(series.files), _REMOVE_THREADS))
    inventory.manifest.forget(series)
    return removed


def remove_empty_folders(folder: Path, removed: Sequence[Series]) -> None:
    names = {each.namer()(index) for each in removed for index in range(min(each.files, each.subfolders))}
    subfolders = [name.rpartition("/")[0] for name in names]
    for name in stalls.ticking((*subfolders, *(f"index/{split}" for split in _SPLITS), "index", *_SPLITS)):
        with contextlib.suppress(OSError):
            owned.refuse_links(folder, name)
            (folder / name).rmdir()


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


def _refuse_links(inventory: Inventory, folder: Path, task: SplitTask) -> None:
    """Refuse to write through a link, or over one. A data set that is only read may be made of links."""
    series = task.series
    if len(task.present) == series.files:
        return
    name_of, index_of, codec = series.namer(), series.indexer(), inventory.format_type(series)
    for name in map(name_of, stalls.ticking(range(min(series.files, series.subfolders or 1)))):
        for path in (name, *codec.companions(name)):
            owned.refuse_links(folder, path.rpartition("/")[0])
    for name in owned.irregular(folder, series.split):
        if (index := index_of(name)) is not None and index not in task.present:
            owned.refuse_foreign(folder / name, owned.any_file)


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
