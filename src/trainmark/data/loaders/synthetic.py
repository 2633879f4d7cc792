"""The loader that reads nothing."""

from collections.abc import Iterator

from trainmark.data.feed import Batch
from trainmark.data.loaders.base import Loader


class Synthetic(Loader):
    def batches(self, epoch: int) -> Iterator[Batch]:
        feed = self.feed
        per_file = feed.phase.samples_per_file
        runs = (run for index in range(feed.streams) for run in feed.runs(epoch, index))
        ids = (file * per_file + item for file, items in runs for item in items)
        for batch in zip(*[ids] * feed.phase.batch_size, strict=True):
            yield Batch(list(batch))
