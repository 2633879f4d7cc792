"""torch's DataLoader, with a worker process for each stream."""

import ctypes
import gc
import multiprocessing
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from trainmark.data.feed import Batch, Feed
from trainmark.data.loaders.base import Loader
from trainmark.data.random_bytes import Array

_BufferId = tuple[int, int]
"""A worker's ID, and the index of one of its buffers."""
_Item = tuple[Batch, _BufferId, int, torch.Tensor | None]
"""A batch, its buffer's ID, its size in bytes, and the buffer itself if that is newly allocated."""
_NO_EPOCH = 0


class _Streams(IterableDataset[_Item]):
    """Workers collate into shared memory and reuse it, since faulting in new pages is slower than reading."""

    def __init__(self, feed: Feed, pins: bool) -> None:
        self.feed, self._pins = feed, pins
        self.epoch = multiprocessing.RawValue(ctypes.c_int64, _NO_EPOCH)

    def __iter__(self) -> Iterator[_Item]:
        worker = get_worker_info()
        index = worker.id if worker else 0
        if self.epoch.value == _NO_EPOCH:
            self.feed.open_store()  # a spawned worker finds its credentials before the first epoch
            return
        buffers = self.feed.workload.reader_depth + 2 if worker else 1
        tensors: dict[int, torch.Tensor] = {}
        unsent: set[int] = set()

        def allocate(size: int, number: int) -> Array:
            storage = torch.UntypedStorage._new_shared(size) if worker else torch.UntypedStorage(size)
            tensors[number] = torch.empty(0, dtype=torch.uint8).set_(storage)
            unsent.add(number)
            return tensors[number].numpy()

        for step, batch in enumerate(self.feed.stream(self.epoch.value, index, buffers, allocate=allocate)):
            number, size = step % buffers, 0 if batch.data is None else len(batch.data)
            # The DataLoader pins only the tensors that it is sent, so pinning needs one with every batch.
            tensor = tensors[number] if number in unsent else None
            if self._pins and size:
                tensor = tensors[number][:size]
            unsent.discard(number)
            batch.data = None
            yield batch, (index, number), size, tensor


def _identity(item: Any) -> Any:
    return item


class Pytorch(Loader):
    def __init__(self, feed: Feed) -> None:
        super().__init__(feed)
        reader = feed.workload.reader
        workers = feed.streams if reader.read_threads else 0
        feed.open_store()  # forked workers inherit the credentials that it finds
        self._streams = _Streams(feed, pins := reader.pin_memory and torch.cuda.is_available())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
            self._loader = DataLoader(
                self._streams,
                batch_size=None,
                collate_fn=_identity,
                num_workers=workers,
                persistent_workers=workers > 0,
                prefetch_factor=feed.workload.reader_depth if workers else None,
                multiprocessing_context=(reader.multiprocessing_context or "fork") if workers else None,
                pin_memory=pins,
            )
            list(self._loader)  # an empty pass, so that no epoch includes the workers' start

    def batches(self, epoch: int) -> Iterator[Batch]:
        self._streams.epoch.value = epoch
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            items = iter(self._loader)
        buffers: dict[_BufferId, torch.Tensor] = {}
        for batch, (worker, number), size, tensor in items:
            if tensor is not None:
                buffers[worker, number] = tensor
            batch.data = buffers[worker, number][:size] if size else None
            yield batch

    def close(self) -> None:
        del self._loader
        gc.collect()  # ends the workers, and unlinks their semaphores
