"""Inspect the checkpoints in a store: which are complete, who wrote them, and whether new ones fit.

A complete checkpoint has no marker, since its folder must hold DLIO's files and no more. Instead an
unfinished one has a marker file, from before its first file is touched until its last is in place.
"""

import functools
import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from trainmark.core.errors import UsageError
from trainmark.core.units import format_bytes, plural
from trainmark.data.checkpoints import tfbundle, torchzip
from trainmark.data.dataset.lifecycle import nearest_existing
from trainmark.data.files import File, Reader
from trainmark.data.stores.base import Store
from trainmark.workload.shards import DCP_METADATA, TF_ENDINGS, TF_STATE, Layout, Schedule, Tensor

UNFINISHED = ".trainmark-unfinished"

_FILE_NAME = re.compile(
    r"(model_states-\d+|((layer_\d+-)?model|zero_pp_rank_\d+_mp_rank)_\d+_(model|optim)_states)"
    r"(\.pt|\.pb-1\.(index|data-00000-of-00001))|__\d+_0\.distcp|\.metadata|checkpoint"
)
_FRAMING_BYTES, _FRAMING_PER_TENSOR = 8192, 2048
_CHECK_THREADS = 16


class CheckpointDirectory:
    def __init__(self, store: Store, layout: Layout) -> None:
        self.store, self._layout = store, layout

    def begin(self, folder: str) -> None:
        with self.store.stream(f"{folder}/{UNFINISHED}", 0, sync=False) as file:
            file.write(b"trainmark is writing this checkpoint, or was stopped before it was whole.\n")

    def clear_strays(self, folder: str) -> None:
        """Remove files of another sharding, which would mix two checkpoints in one folder."""
        for path in list(self.store.list(folder)):
            name = path.removeprefix(f"{folder}/")
            if _FILE_NAME.fullmatch(name) and name not in self._expected:
                self.store.remove(path)

    def finish(self, folder: str) -> None:
        self.store.remove(f"{folder}/{UNFINISHED}")

    def sweep(self, folder: str) -> None:
        self.store.sweep(folder, lambda name: bool(_FILE_NAME.fullmatch(name.removeprefix(f"{folder}/"))))

    def names(self, folder: str, rank: int) -> list[str]:
        own = [*self._layout.own_files(rank), *(self._layout.common_files if rank == 0 else ())]
        return [f"{folder}/{name}" for name in own]

    def replaced(self, schedule: Schedule) -> dict[str, list[str]]:
        """Return the files, of any sharding, of those checkpoints of `schedule` that exist already."""
        found = defaultdict(list)
        for folder, _, name in (path.partition("/") for path in sorted(self.store.list(""))):
            if (name == UNFINISHED or _FILE_NAME.fullmatch(name)) and schedule.has_folder(folder):
                found[folder].append(name)
        return found

    def is_ours(self, folder: str, names: Sequence[str]) -> bool:
        """Whether trainmark wrote the checkpoint, judged by a few of its files, which are `names`."""
        identifiable = [name for name in names if name.endswith((".pt", TF_STATE, DCP_METADATA))]
        for name in identifiable[:: math.ceil(len(identifiable) / 8) or 1]:
            with Reader(self.store).open(f"{folder}/{name}") as file:
                if not _is_ours(file):
                    return UNFINISHED in names
        return bool(identifiable) or UNFINISHED in names

    def refuse_too_large(self, count: int, replaced: dict[str, list[str]]) -> None:
        if (root := self.store.folder) is None:
            return
        system = os.statvfs(nearest_existing(root))
        freed = sum((root / folder / name).stat().st_size for folder in replaced for name in replaced[folder])
        needed, free = count * self._layout.size_bytes, system.f_bavail * system.f_frsize + freed
        if system.f_blocks and needed > free:
            raise UsageError(
                f"{plural(count, 'checkpoint')} of {format_bytes(self._layout.size_bytes)} will need "
                f"{format_bytes(needed)} and {root} has {format_bytes(free)} free; write fewer, or set "
                "checkpoint.checkpoint_folder"
            )

    def refuse_unless_whole(self, folders: Iterable[str], wanted: int) -> None:
        for whole, folder in enumerate(folders):
            if problem := self._problem(folder):
                fewer = f", or set checkpoint.num_checkpoints_read={whole}" if whole else ""
                raise UsageError(
                    f"{plural(wanted, 'checkpoint')} to read, and {self.store.location} has {whole} whole: "
                    f"{problem}; write them with checkpoint.num_checkpoints_write={wanted}{fewer}"
                )

    @functools.cached_property
    def _expected(self) -> dict[str, tuple[Tensor, ...]]:
        by_rank = (self._layout.own_files(rank).items() for rank in range(self._layout.ranks))
        return dict(itertools.chain.from_iterable(by_rank)) | dict.fromkeys(self._layout.common_files, ())

    def _problem(self, folder: str) -> str | None:
        present = {name.removeprefix(f"{folder}/") for name in self.store.list(folder)}
        if UNFINISHED in present:
            return f"{folder} was interrupted"
        if missing := [name for name in self._expected if name not in present]:
            return f"{folder} lacks {missing[0]}" if present else f"{folder} is missing"
        pool = ThreadPoolExecutor(_CHECK_THREADS)  # each check of an object is a round trip
        try:
            problems = pool.map(functools.partial(self._file_problem, folder), self._expected)
            return next(filter(None, problems), None)
        finally:
            pool.shutdown(cancel_futures=True)

    def _file_problem(self, folder: str, name: str) -> str | None:
        tensors = self._expected[name]
        size = sum(tensor.size_bytes for tensor in tensors)
        with Reader(self.store).open(f"{folder}/{name}") as file:
            if not _has_footer(file):
                return f"{folder}/{name} is cut short"
            max_size = size + _FRAMING_BYTES + _FRAMING_PER_TENSOR * len(tensors)
            if tensors and not size <= file.size <= max_size:
                return f"{folder}/{name} has {file.size:,} bytes, where this model's tensors take {size:,}"
        return None


def _is_ours(file: File) -> bool:
    if file.name.endswith(DCP_METADATA):
        return b"trainmark_seed_0" in bytes(file.read(0, min(file.size, 64 << 20)))
    return torchzip.is_ours(file) if file.name.endswith(".pt") else tfbundle.is_ours(file)


def _has_footer(file: File) -> bool:
    if file.name.endswith((".pt", ".distcp")):
        return torchzip.has_footer(file)
    return tfbundle.has_footer(file) if file.name.endswith(TF_ENDINGS[1]) else True
