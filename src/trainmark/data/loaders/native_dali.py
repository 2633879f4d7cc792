"""DALI's own readers for png, jpeg, npy and tfrecord, on the CPU: a pipeline for each stream.

A DALI reader reads ahead, and at the end of its list starts over. So each list ends in a tiny filler file,
repeated, and no sample is read twice.
"""

import gc
import random
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn
from nvidia.dali import tfrecord as dali_tfrecord
from PIL import Image

from trainmark.core.errors import DataError
from trainmark.data.batching import shuffled
from trainmark.data.feed import Batch, Feed
from trainmark.data.files import Reader, reading_from
from trainmark.data.formats import example, tfrecord
from trainmark.data.formats.arrays import samples_of
from trainmark.data.formats.base import too_few
from trainmark.data.loaders.base import Loader
from trainmark.data.loaders.native import prefetch_in_threads
from trainmark.data.random_bytes import Array
from trainmark.data.records import Record
from trainmark.data.sampler import derive_seed

_FILLER_BATCHES = 8


class NativeDali(Loader):
    def __init__(self, feed: Feed) -> None:
        super().__init__(feed)
        self._scratch = tempfile.TemporaryDirectory()
        self._pipelines: list[_Pipeline] = []

    def prepare(self, epoch: int) -> None:
        self.close()
        self._scratch = tempfile.TemporaryDirectory()
        folder = Path(self._scratch.name)
        self._pipelines = [_Pipeline(self.feed, epoch, index, folder) for index in range(self.feed.streams)]

    def batches(self, epoch: int) -> Iterator[Batch]:
        depth = self.feed.workload.reader_depth
        streams = [
            self.feed.stream(epoch, index, buffers=depth + 1, records=pipeline.records)
            for index, pipeline in enumerate(self._pipelines)
        ]
        return prefetch_in_threads(streams, depth) if self.feed.workload.reader.read_threads else streams[0]

    def close(self) -> None:
        self._pipelines = []
        gc.collect()  # a file that is still mapped cannot be evicted
        self._scratch.cleanup()


class _Pipeline:
    def __init__(self, feed: Feed, epoch: int, index: int, scratch: Path) -> None:
        self._feed, self._store, self._format = feed, feed.open_store(), feed.open_format()
        self._runs = list(feed.runs(epoch, index))
        self._names = list(map(feed.files.namer(), (file for file, _ in self._runs)))
        self._sizes = []
        for name in self._names:
            with reading_from(self._store, name):
                self._sizes.append(Path(self._store.where(name)).stat().st_size)
        self._read_bytes = list(self._sizes)
        self._kind, reader = feed.workload.format_key, feed.workload.reader
        self._batch_size = 1 if self._kind == "npy" else feed.phase.batch_size
        self._scratch = scratch / str(index)
        self._scratch.mkdir()
        seed = feed.order(epoch).sample_seed
        self._shuffler = None if seed is None else random.Random(derive_seed(seed, feed.rank, index))
        self._pipeline = Pipeline(
            batch_size=self._batch_size, num_threads=max(1, reader.computation_threads), device_id=None
        )
        options = {"dont_use_mmap": reader.dont_use_mmap or reader.odirect}
        options |= {"use_o_direct": True} if reader.odirect else {}
        with self._pipeline:
            build = {"npy": self._numpy, "tfrecord": self._tfrecord}.get(self._kind, self._images)
            self._pipeline.set_outputs(*build([self._store.where(name) for name in self._names], options))
        try:
            self._pipeline.build()
        except (RuntimeError, ValueError) as error:
            raise self._read_error(0, error) from None

    def records(self, reader: Reader) -> Iterator[Record]:
        feed = self._feed
        outputs, per_file = self._outputs(reader), feed.phase.samples_per_file
        held = feed.files.counter()
        for run, (file, items) in enumerate(self._runs):
            reader.cost.bytes_read += self._read_bytes[run]
            reader.cost.stored_bytes += self._sizes[run] * len(items) / held(file)
            try:
                for item, sample in zip(items, self._samples(outputs, items), strict=True):
                    yield file * per_file + item, sample
            except (RuntimeError, ValueError, OSError) as error:
                raise self._read_error(run, error) from None

    def _samples(self, outputs: Iterator[list[Array]], items: Sequence[int]) -> Iterator[Array | None]:
        settings = self._feed.workload.reader
        if self._kind == "tfrecord":
            samples: Any = (next(outputs)[0] for _ in items)
        elif self._kind == "npy":
            array = next(outputs)[0]
            array = samples_of(array) if self._feed.files.series.samples_per_file > 1 else array[None]
            if len(array) <= max(items):
                raise too_few(len(array), max(items) + 1)
            if not settings.decode:
                array.reshape(-1, order="A").view(np.uint8)[::4096].sum()  # pages in what DALI only mapped
            samples = (array[item] for item in items)
        else:
            raw, *decoded = next(outputs)
            self._format.check(raw.data)
            # Decoders round differently, so verification uses our own decoder.
            samples = self._format.decode(raw.data) if settings.verify else decoded or [raw[::4096].sum()]
        return (sample if settings.decode or settings.verify else None for sample in samples)

    def _outputs(self, reader: Reader) -> Iterator[list[Array]]:
        while True:
            start = perf_counter()
            lists = self._pipeline.run()
            reader.cost.read_s += perf_counter() - start
            for index in range(self._batch_size):
                yield [np.asarray(each[index]) for each in lists]

    def _read_error(self, run: int, error: Exception) -> DataError:
        message = " ".join(str(error).split())[:400]
        return self._feed.find_read_error(self._runs[run:]) or DataError(f"DALI failed: {message}")

    def _padded(self, paths: list[str], filler: Path) -> list[str]:
        return paths + [str(filler)] * self._batch_size * _FILLER_BATCHES

    def _numpy(self, paths: list[str], options: dict[str, Any]) -> list[Any]:
        np.save(filler := self._scratch / "filler.npy", np.zeros(1, np.uint8))
        return [fn.readers.numpy(files=self._padded(paths, filler), **options)]

    def _images(self, paths: list[str], options: dict[str, Any]) -> list[Any]:
        Image.new("L", (1, 1)).save(filler := self._scratch / "filler.png")
        raw, _ = fn.readers.file(files=self._padded(paths, filler), **options)
        if not self._feed.workload.reader.decode:
            return [raw]
        # To RGB, DALI's default: asked to keep a grey JPEG grey, DALI 2.4 crashes.
        return [raw, fn.decoders.image(raw, device="cpu")]

    def _tfrecord(self, paths: list[str], options: dict[str, Any]) -> list[Any]:
        with (filler := self._scratch / "filler.tfrecord").open("wb") as file:
            tfrecord.write_records(file, iter([np.zeros(1, np.uint8)]), 1)
        lines = f"0 {filler.stat().st_size}\n" * self._batch_size * _FILLER_BATCHES
        (filler_index := self._scratch / "filler.idx").write_text(lines)
        features = {example.IMAGE: dali_tfrecord.FixedLenFeature([], dali_tfrecord.string, "")}
        indexes = [*map(self._index, range(len(paths))), str(filler_index)]
        parsed: Any = fn.readers.tfrecord(
            path=[*paths, str(filler)], index_path=indexes, features=features, **options
        )
        return [parsed[example.IMAGE]]

    def _index(self, run: int) -> str:
        """Write an index of only the records that this stream reads, in the order in which it reads them."""
        (file, items), name, feed = self._runs[run], self._names[run], self._feed
        stored = Path(self._store.where(self._format.companions(name)[0]))
        with reading_from(self._store, name):
            if stored.is_file():
                frames = [tuple(map(int, line.split())) for line in stored.read_bytes().splitlines()]
            if not stored.is_file() or sum(length for _, length in frames) != self._sizes[run]:
                with Reader(self._store).open(name) as opened:
                    frames = list(tfrecord.frames(opened))
            if len(frames) <= items[-1]:
                raise too_few(len(frames), items[-1] + 1)
        if self._shuffler:
            items = list(shuffled(iter(items), feed.shuffle_size, self._shuffler))
            self._runs[run] = file, items
        self._read_bytes[run] = sum(frames[item][1] for item in items)
        index = self._scratch / f"{run}.idx"
        index.write_text("".join(f"{frames[item][0]} {frames[item][1]}\n" for item in items))
        return str(index)
