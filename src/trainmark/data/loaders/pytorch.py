"""torch's DataLoader, with a worker process for each stream."""

import ctypes
import gc
import multiprocessing
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from trainmark.data.feed import Batch, Feed
from trainmark.data.loaders.base import Loader

_Item = tuple[Batch, torch.Tensor | None]
_NO_EPOCH = 0


class _Streams(IterableDataset[_Item]):
    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.epoch = multiprocessing.RawValue(ctypes.c_int64, _NO_EPOCH)

    def __iter__(self) -> Iterator[_Item]:
        worker = get_worker_info()
        index = worker.id if worker else 0
        if self.epoch.value == _NO_EPOCH or index >= self.feed.streams:
            return
        for batch in self.feed.stream(self.epoch.value, index, buffers=1):
            tensor = None if batch.data is None else torch.from_numpy(batch.data)
            if worker and tensor is not None:
                tensor = default_collate([tensor])[0]  # which in a worker copies it to shared memory
            yield replace(batch, data=None), tensor


def _as_it_is(item: Any) -> Any:
    return item


class Pytorch(Loader):
    def __init__(self, feed: Feed) -> None:
        super().__init__(feed)
        reader = feed.workload.reader
        workers = reader.read_threads
        self._streams = _Streams(feed)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
            self._loader = DataLoader(
                self._streams,
                batch_size=None,
                collate_fn=_as_it_is,
                num_workers=workers,
                persistent_workers=workers > 0,
                prefetch_factor=feed.workload.reader_depth if workers else None,
                multiprocessing_context=(reader.multiprocessing_context or "fork") if workers else None,
                pin_memory=reader.pin_memory and torch.cuda.is_available(),
            )
            list(self._loader)  # an empty pass, so that no epoch includes the workers' start

    def batches(self, epoch: int) -> Iterator[Batch]:
        self._streams.epoch.value = epoch
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            items = iter(self._loader)
        for batch, tensor in items:
            batch.data = tensor
            yield batch

    def close(self) -> None:
        del self._loader
        gc.collect()  # ends the workers, and unlinks their semaphores
