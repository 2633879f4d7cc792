"""Tell how the images or parquet files that were found are laid out, and say if the workload differs.

The editions of MLPerf Storage lay out both differently under the same names, and so read other amounts.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from trainmark.core.errors import UsageError
from trainmark.core.units import format_bytes, name_all
from trainmark.data import pagecache
from trainmark.data.dataset.inventory import Files, Inventory
from trainmark.data.files import File, Reader
from trainmark.data.series import Series
from trainmark.workload.schema import Workload

T = TypeVar("T")

_IMAGE_STARTS = (b"\x89PNG", b"\xff\xd8\xff")


def as_found(inventory: Inventory, workload: Workload, wanted: Series, files: Files) -> Files:
    """Return the files with a series that their format can read them by."""
    if workload.format_key in ("png", "jpeg"):
        files = files if files.listed is None else _recognize_images(inventory, wanted, files)
        _compare_images(inventory, workload, wanted, files)
    elif workload.format_key == "parquet":
        files = _compare_parquet(inventory, workload, wanted, files)
    return files


def _look_at(inventory: Inventory, files: Files, count: int, look: Callable[[File], T]) -> list[T]:
    """Look at the first, the middle and the last file. Skip a damaged one, which the run will report."""
    store, found = inventory.store, []
    for name in map(files.namer(), sorted({0, count // 2, count - 1})):
        with (
            contextlib.suppress(Exception),
            pagecache.keep_uncached(store.folder and store.folder / name),
            Reader(store).open(name) as file,
        ):
            found.append(look(file))
    return found


def _recognize_images(inventory: Inventory, wanted: Series, files: Files) -> Files:
    def look(file: File) -> tuple[int, bool]:
        return file.size, bytes(file.read(0, min(file.size, 4))).startswith(_IMAGE_STARTS)

    if not (found := _look_at(inventory, files, len(files.listed or ()), look)):
        return files
    size_bytes = sum(size for size, _ in found) / len(found)
    # In edition 2.0, a file that is no image is damaged, unless it has the size of a raw one.
    may_be_raw = wanted.raw or inventory.is_of_size(size_bytes, wanted, probed=True)
    if not may_be_raw or any(is_image for _, is_image in found):
        return replace(files, series=files.series.model_copy(update={"raw": False}))
    # Another tool's files may have any size, so only an empty one counts as cut short.
    return replace(
        files, series=files.series.model_copy(update={"raw": True, "dims": (1,)}), sample_bytes=size_bytes
    )


def _compare_images(inventory: Inventory, workload: Workload, wanted: Series, files: Files) -> None:
    where, series = inventory.store.where(wanted.split), files.series
    if series.raw and workload.loader_key == "native_dali":
        raise UsageError(
            f"the files in {where} hold raw bytes, which DALI's own readers cannot decode; choose another "
            "loader, or generate the data with reader.data_loader=native_dali"
        )
    if series.raw == wanted.raw:
        if series.raw and workload.reader.decode:
            inventory.warn(f"The files in {where} hold raw bytes, so decoding only copies them.")
        return
    if files.surveyed and not series.raw:  # a user's own images, whose sizes have been reported
        return
    is_decoded_size = not (wanted.raw and files.listed is not None)
    found_bytes = files.sample_bytes
    found_bytes = inventory.format_type.file_bytes(series, found_bytes) if is_decoded_size else found_bytes
    share = found_bytes / inventory.format_type.file_bytes(wanted, wanted.sample_bytes)
    kinds = {True: "raw bytes, as in MLPerf Storage v3.0", False: "encoded images, as in MLPerf Storage v2.0"}
    inventory.warn(
        f"The files in {where} are {kinds[series.raw]}, and the workload means {kinds[wanted.raw]}. They "
        f"have about {format_bytes(found_bytes)} each, so the run reads {share:.0%} of the workload's bytes. "
        f"Generate the data anew, or set mlperf.edition={'3.0' if series.raw else '2.0'}."
    )


def _compare_parquet(inventory: Inventory, workload: Workload, wanted: Series, files: Files) -> Files:
    from trainmark.data.formats.parquet import Parquet

    where, series = inventory.store.where(wanted.split), files.series
    layouts = [(each.columns, each.group_rows) for each in (series, wanted)]
    is_described = workload.dataset.parquet.is_stated or files.listed is None
    if files.listed is None and layouts[0] == layouts[1] and not workload.reader.columns:
        return files
    count = wanted.files if files.listed is None else len(files.listed)
    if not (described := _look_at(inventory, files, count, Parquet(wanted).describe)):
        return files
    found = described[0]
    if missing := [name for name in workload.reader.columns if name.partition(".")[0] not in found.names]:
        raise UsageError(
            f"reader.columns names {name_all(missing)}, and the files in {where} have {name_all(found.names)}"
        )
    usual = ["data"] if wanted.group_rows else ["image", "label"]
    same_columns = found.has_stated_columns if wanted.columns else found.names == usual
    if not same_columns and (wanted.columns or files.listed is None):
        inventory.warn(
            f"The files in {where} have other columns than the workload means: {name_all(found.names)}. They "
            "are read as they are; generate the data anew, or check mlperf.edition."
        )
    elif is_described and wanted.group_rows not in (0, found.group_rows):
        inventory.warn(
            f"The files in {where} have row groups of {found.group_rows:,} rows, and the workload says "
            f"{wanted.group_rows:,}. They are read as they are."
        )
    if files.listed is None:
        return files
    is_forks = same_columns and wanted.group_rows
    layout = {"group_rows": found.group_rows} if is_forks else {"group_rows": 0, "columns": ()}
    return replace(files, series=series.model_copy(update=layout | {"batch_rows": 0}))
