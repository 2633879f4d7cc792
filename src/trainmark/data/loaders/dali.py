"""DALI's parallel external source, on the CPU: a pipeline and a Python worker for each stream."""

import functools
import gc
import multiprocessing
import pickle
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing import connection
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn

from trainmark.core.errors import DataError
from trainmark.data.feed import Batch, Feed
from trainmark.data.loaders.base import Loader
from trainmark.data.loaders.native import prefetch_in_threads
from trainmark.data.random_bytes import Array


class _Source:
    """One stream as a DALI source with two outputs: the samples, and the pickled rest of the Batch."""

    def __init__(self, feed: Feed, epoch: int, index: int) -> None:
        self._stream = functools.partial(feed.stream, epoch, index, buffers=1)
        self._batch_size = feed.phase.batch_size

    def __iter__(self) -> Iterator[tuple[list[Array], list[Array]]]:
        empty = np.empty(0, np.uint8)
        for batch in self._stream():
            metadata = np.frombuffer(pickle.dumps(replace(batch, data=None)), np.uint8)
            samples = np.array_split(empty if batch.data is None else batch.data, self._batch_size)
            yield samples, [metadata] + [empty] * (self._batch_size - 1)


class Dali(Loader):
    """Pipelines last for one epoch, because one that is reset reads ahead before the eviction."""

    def prepare(self, epoch: int) -> None:
        self.close()
        self._pipelines = [self._pipeline(epoch, index) for index in range(self.feed.streams)]
        earlier = multiprocessing.active_children()
        for pipeline in self._pipelines:  # all workers are forked before any pipeline has threads
            pipeline.start_py_workers()
        self._workers = [each for each in multiprocessing.active_children() if each not in earlier]
        for pipeline in self._pipelines:
            pipeline.build()

    def batches(self, epoch: int) -> Iterator[Batch]:
        streams = [_outputs(each, self.feed.steps_of(index)) for index, each in enumerate(self._pipelines)]
        threaded = self.feed.workload.reader.read_threads
        return prefetch_in_threads(streams, 1, self._check_workers) if threaded else streams[0]

    def _check_workers(self) -> None:
        """Raise if a worker has died, because DALI can wait for ever on a lock that the worker held."""
        if connection.wait([worker.sentinel for worker in self._workers], 0):
            raise DataError("a worker of DALI has ended; if nobody killed it, the host ran out of memory")

    def close(self) -> None:
        self._pipelines, self._workers = [], []
        gc.collect()

    def _pipeline(self, epoch: int, index: int) -> Any:
        reader = self.feed.workload.reader
        pipeline = Pipeline(
            batch_size=self.feed.phase.batch_size,
            num_threads=max(1, reader.computation_threads),
            device_id=None,
            prefetch_queue_depth=1,
            py_num_workers=1,
            py_start_method="fork" if reader.multiprocessing_context in ("fork", None) else "spawn",
        )
        depth = self.feed.workload.reader_depth
        parallel: dict[str, Any] = {"parallel": True, "prefetch_queue_depth": depth}
        options = parallel if reader.read_threads else {}
        with pipeline:
            source = _Source(self.feed, epoch, index)
            pipeline.set_outputs(*fn.external_source(source, num_outputs=2, batch=True, **options))
        return pipeline


def _outputs(pipeline: Any, steps: int) -> Iterator[Batch]:
    for _ in range(steps):
        samples, metadata = pipeline.run()
        batch: Batch = pickle.loads(np.asarray(metadata[0]).data)
        batch.data = samples
        yield batch
        if batch.failure:
            return
