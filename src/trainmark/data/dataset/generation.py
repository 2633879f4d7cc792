"""Write one rank's share of a data set, and tell a generated file from another of the same name."""

import contextlib
import io
import itertools
import math
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import BinaryIO, cast

import numpy as np

from trainmark.core.errors import DataError
from trainmark.data.content import Content
from trainmark.data.files import Reader, writing_to
from trainmark.data.formats.base import Format
from trainmark.data.formats.indexed import IndexedBinary
from trainmark.data.series import Series
from trainmark.data.stores.base import Store
from trainmark.workload.schema import Workload

_STREAMED_ABOVE_BYTES = 64 << 20
_HEAD_BYTES = 4096
_MARK_BYTES = 16
_STAMP_BYTES = 16


@dataclass(frozen=True)
class Generation:
    workload: Workload
    format_type: type[Format]
    store_type: type[Store]
    series: Sequence[Series]
    resumes: bool
    """Whether files exist already. The complete ones are kept."""
    threads: int


@dataclass
class Written:
    started: float
    ended: float = 0.0
    files: int = 0
    size_bytes: int = 0
    retries: int = 0


def write_share(
    generation: Generation, rank: int, on_progress: Callable[[float], None], clock: Callable[[], float]
) -> Written:
    """Write a rank's files. As in DLIO, they are numbered through both splits, and dealt out in turn."""
    writer = _Writer(generation, rank, on_progress, written := Written(clock()))
    with ThreadPoolExecutor(generation.threads) as pool:
        futures = [pool.submit(writer.work) for _ in range(generation.threads)]
    for future in futures:
        future.result()
    written.ended = clock()
    return written


class _Writer:
    def __init__(
        self, generation: Generation, rank: int, on_progress: Callable[[float], None], written: Written
    ) -> None:
        self._generation, self._on_progress, self._written = generation, on_progress, written
        self._lock = threading.Lock()
        ranks, before, shares = generation.workload.ranks, 0, []
        for series in generation.series:
            shares.append((series, range((rank - before) % ranks, series.files, ranks)))
            before += series.files
        self._queue: Iterator[tuple[Series, int]] = ((each, i) for each, indexes in shares for i in indexes)
        self._total = sum(len(indexes) for _, indexes in shares)
        self._done = 0.0

    def work(self) -> None:
        store = self._generation.store_type(self._generation.workload)
        reader = Reader(store)
        try:
            while task := self._next():
                series, index = task
                if self._generation.resumes and self._is_complete(reader, series, index):
                    self._advance(1)
                else:
                    self._write(store, series, index)
        except BaseException:
            self._queue = iter(())
            raise
        with self._lock:
            self._written.retries += store.retries or 0

    def _next(self) -> tuple[Series, int] | None:
        with self._lock:
            return next(self._queue, None)

    def _advance(self, files: float) -> None:
        with self._lock:
            self._done += files
            self._on_progress(self._done / self._total)

    def _is_complete(self, reader: Reader, series: Series, index: int) -> bool:
        codec, name = self._generation.format_type(series), series.namer()(index)
        reader.cost.latencies_s.clear()
        with contextlib.suppress(Exception), reader.open(name) as file:
            least_bytes = math.prod(series.shape(index)) if series.raw else 1
            if file.size >= least_bytes and codec.probe(file).samples == series.samples_per_file:
                for companion in codec.companions(name):
                    with reader.open(companion) as other:
                        other.read(0, 1)
                return True
        store = reader.store
        with writing_to(store, name):
            foreign = foreign_companions(store, codec, index) if is_ours(store, codec, index) else [name]
        if foreign:
            raise DataError(f"{store.where(foreign[0])} is not the file that trainmark generated; remove it")
        return False

    def _write(self, store: Store, series: Series, index: int) -> None:
        codec, name = self._generation.format_type(series), series.namer()(index)
        if isinstance(codec, IndexedBinary):
            codec.write_bytes = self._generation.workload.dataset.generation_buffer_size
        content = Content(
            series, index, lambda size: self._advance(size / (content.count * content.sample_bytes))
        )
        size_bytes, expected = 0, int(codec.file_bytes(series, content.sample_bytes))
        streams = store.folder is None and not codec.seeks and expected > _STREAMED_ABOVE_BYTES
        # The file comes last, so that it never exists without its indexes.
        for which, path in enumerate((*codec.companions(name), name)):
            with (
                writing_to(store, path),
                store.stream(path, expected, sync=True) if streams else store.create(path) as file,
            ):
                if path == name:
                    codec.write(file, content)
                else:
                    codec.write_companion(file, which, content)
                size_bytes += file.tell() if streams else file.seek(0, 2)
        self._advance(1 if codec.access == "none" else 0)  # other formats advance as their content is made
        with self._lock:
            self._written.files += 1
            self._written.size_bytes += size_bytes


def is_ours(store: Store, codec: Format, index: int) -> bool:
    """Whether the file begins with its generated content. A missing or empty one counts: nothing is lost."""
    content, name = Content(codec.series, index), codec.series.namer()(index)
    head = _head(store, name)
    if not head or codec.access == "none":
        return head in (b"", str(content.number).encode())
    mark = next(content.chunks(_MARK_BYTES)).tobytes()
    if len(mark) == _MARK_BYTES and mark in head:  # most formats then need no decoding
        return True
    with contextlib.suppress(Exception), Reader(store).open(name) as file:
        expected = codec.as_stored(content.block(0, 1)[0])
        return np.asarray(next(iter(codec.read(file, (0,), True)))).tobytes() == expected.tobytes()
    # It cannot be decoded. If it is ours and was cut short, it begins as a new one does, but for time stamps.
    with tempfile.SpooledTemporaryFile(_STREAMED_ABOVE_BYTES) as new:
        codec.write(cast(BinaryIO, new), Content(codec.series, index))
        new.seek(0)
        differing = sum(a != b for a, b in itertools.zip_longest(head, new.read(len(head))))
    return differing <= min(_STAMP_BYTES, len(head) // _STAMP_BYTES)


def foreign_companions(store: Store, codec: Format, index: int) -> list[str]:
    """Return the index files of a file that exist, and do not begin as generated ones do."""
    foreign = []
    for which, path in enumerate(codec.companions(codec.series.namer()(index))):
        if head := _head(store, path):
            codec.write_companion(new := io.BytesIO(), which, Content(codec.series, index))
            foreign += [] if new.getvalue().startswith(head) else [path]
    return foreign


def _head(store: Store, name: str) -> bytes:
    if store.folder and not (store.folder / name).is_file():  # the store refuses to replace anything else
        return b""
    with contextlib.suppress(FileNotFoundError), Reader(store).open(name) as file:
        return bytes(file.read(0, min(file.size, _HEAD_BYTES)))
    return b""


def space_needed(codec: Format, indexes: Sequence[int], block_bytes: int) -> int:
    """Estimate the disk space of these files and their index files, rounded up to whole blocks."""
    series = codec.series
    if not indexes:
        return 0
    sampled = indexes[:: math.ceil(len(indexes) / 10_000)] if series.record_stdev else indexes[:1]
    per_element = series.sample_bytes / math.prod(series.mean_shape)
    sizes = [codec.file_bytes(series, per_element * math.prod(series.shape(index))) for index in sampled]
    blocks = sum(math.ceil(size / block_bytes) for size in sizes) / len(sizes)
    blocks += len(codec.companions("train/x")) * math.ceil(12 * series.samples_per_file / block_bytes)
    return math.ceil(blocks * len(indexes)) * block_bytes
