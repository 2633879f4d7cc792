"""Inspect the checkpoints in a store: which are complete, who wrote them, and whether new ones fit.

A complete checkpoint has no marker, since its folder must hold DLIO's files and no more. Instead an
unfinished one has a marker file, from before its first file is touched until its last is in place.
"""

import functools
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from trainmark.core import owned, stalls
from trainmark.core.errors import UsageError
from trainmark.core.units import format_bytes, plural
from trainmark.data.checkpoints import tfbundle, torchzip
from trainmark.data.checkpoints.backend import size_problem
from trainmark.data.checkpoints.recognition import Recognizer
from trainmark.data.dataset.lifecycle import nearest_existing
from trainmark.data.files import File, Reader
from trainmark.data.stores.base import Store
from trainmark.workload.shards import TF_ENDINGS, CheckpointLayout, Schedule, Tensor

UNFINISHED = ".trainmark-unfinished"

_FILE_NAME = re.compile(
    r"(model_states-\d+|((layer_\d+-)?model|zero_pp_rank_\d+_mp_rank)_\d+_(model|optim)_states)"
    r"(\.pt|\.pb-1\.(index|data-00000-of-00001))|__\d+_0\.distcp|\.metadata|checkpoint"
)
_CHECK_THREADS = 16


class CheckpointDirectory:
    def __init__(self, store: Store, layout: CheckpointLayout, *, replaces_dlio: bool = False) -> None:
        self.store, self._layout, self._replaces_dlio = store, layout, replaces_dlio

    def begin(self, folder: str) -> None:
        with self.store.stream(f"{folder}/{UNFINISHED}", 0, sync=False) as file:
            file.write(b"trainmark is writing this checkpoint, or was stopped before it was whole.\n")

    def clear_strays(self, folder: str) -> None:
        """Remove files of another sharding, which would mix two checkpoints in one folder."""
        names = (path.removeprefix(f"{folder}/") for path in self.store.list(folder))
        self.clear(
            folder, [name for name in names if _FILE_NAME.fullmatch(name) and name not in self._expected]
        )

    def clear(self, folder: str, names: Sequence[str], tick: Callable[[], None] = lambda: None) -> None:
        """Remove files of a checkpoint that has been begun. They may have changed since the run's start."""
        recognizer = Recognizer(self.store, folder, is_unfinished=True, or_dlio=self._replaces_dlio)
        for name in sorted(names):  # TensorFlow's data file comes before the index that identifies it
            recognizer.refuse_foreign(name)
            self.store.remove(f"{folder}/{name}")
            tick()

    def finish(self, folder: str) -> None:
        self.store.remove(f"{folder}/{UNFINISHED}")

    def sweep(self, folder: str) -> None:
        self.store.sweep(folder, lambda name: bool(_FILE_NAME.fullmatch(name.removeprefix(f"{folder}/"))))

    def names(self, rank: int) -> list[str]:
        return [*self._layout.own_files(rank), *(self._layout.common_files if rank == 0 else ())]

    def replaced(self, schedule: Schedule) -> dict[str, list[str]]:
        """Return the files, of any sharding, of those checkpoints of `schedule` that exist already.

        Raise ForeignFileError if a checkpoint's folder is a link.
        """
        found, paths = defaultdict(list), {*stalls.ticking(self.store.list(""))}
        if (root := self.store.folder) and root.is_dir():
            for folder in filter(schedule.has_folder, (each.name for each in root.iterdir())):
                if not (root / folder).is_dir() or (root / folder).is_symlink():
                    owned.refuse_foreign(root / folder, owned.any_file)
                    raise owned.ForeignFileError(root / folder)
                paths.update(owned.irregular(root, folder))
        for folder, _, name in (path.partition("/") for path in sorted(paths)):
            if (name == UNFINISHED or _FILE_NAME.fullmatch(name)) and schedule.has_folder(folder):
                found[folder].append(name)
        return found

    def refuse_foreign(self, folder: str, names: Sequence[str]) -> None:
        """Raise ForeignFileError unless trainmark wrote each of these files of a checkpoint."""
        is_unfinished = UNFINISHED in names
        recognizer = Recognizer(self.store, folder, is_unfinished=is_unfinished, or_dlio=self._replaces_dlio)
        if is_unfinished and self.store.folder:
            owned.refuse_foreign(self.store.folder / folder / UNFINISHED, owned.any_file)
        files = [name for name in names if name != UNFINISHED]
        list(stalls.in_threads(recognizer.refuse_foreign, files, _CHECK_THREADS))

    def refuse_too_large(self, count: int, replaced: dict[str, list[str]]) -> None:
        if (root := self.store.folder) is None:
            return
        system = os.statvfs(nearest_existing(root))
        paths = (root / folder / name for folder in replaced for name in replaced[folder])
        freed = sum(path.stat().st_size for path in stalls.ticking(paths))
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
        check = functools.partial(self._file_problem, folder)  # each check of an object is a round trip
        return next(filter(None, stalls.in_threads(check, self._expected, _CHECK_THREADS)), None)

    def _file_problem(self, folder: str, name: str) -> str | None:
        with Reader(self.store).open(f"{folder}/{name}") as file:
            problem = size_problem(file.size, self._expected[name]) if _has_footer(file) else "is cut short"
        return problem and f"{folder}/{name} {problem}"


def _has_footer(file: File) -> bool:
    if file.name.endswith((".pt", ".distcp")):
        return torchzip.has_footer(file)
    return tfbundle.has_footer(file) if file.name.endswith(TF_ENDINGS[1]) else True
