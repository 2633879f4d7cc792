"""tf.data. It reads TFRecord files itself, and runs our streams for everything else."""

import itertools
import os
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # its errors reach us as exceptions

import tensorflow as tf

from trainmark.core.errors import DataError
from trainmark.data import pagecache
from trainmark.data.feed import Batch, Feed, Preprocessor
from trainmark.data.files import Reader, ReadStats, reading_from
from trainmark.data.formats import example, tfrecord
from trainmark.data.formats.layouts import TF_BUFFER_BYTES
from trainmark.data.loaders.base import Loader
from trainmark.data.sampler import Run


class Tensorflow(Loader):
    def __init__(self, feed: Feed) -> None:
        super().__init__(feed)
        tf.config.set_visible_devices([], "GPU")
        self._pipeline = _Records(feed) if feed.read_by_tensorflow else _Streams(feed)

    def prepare(self, epoch: int) -> None:
        reader = self.feed.workload.reader
        options = tf.data.Options()
        options.experimental_warm_start = False  # or it would read before the eviction
        options.autotune.enabled = False
        options.experimental_optimization.inject_prefetch = False
        # A Python reader keeps a thread of this pool while it waits for storage.
        options.threading.private_threadpool_size = self.feed.streams + reader.computation_threads + 1
        dataset = self._pipeline.dataset(epoch).prefetch(reader.prefetch_size or 2)
        self._iterator = iter(dataset.with_options(options))

    def batches(self, epoch: int) -> Iterator[Batch]:
        return self._pipeline.batches(self._iterator)


class _Streams:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._tokens = itertools.count()
        self._waiting: dict[int, Batch] = {}

    def dataset(self, epoch: int) -> Any:
        def stream(index: Any) -> Iterator[tuple[int, Any]]:
            for batch in self._feed.stream(epoch, int(index)):
                self._waiting[token := next(self._tokens)] = replace(batch, data=None)
                yield token, np.empty(0, np.uint8) if batch.data is None else batch.data

        signature = (tf.TensorSpec([], tf.int64), tf.TensorSpec([None], tf.uint8))

        def source(index: Any) -> Any:
            return tf.data.Dataset.from_generator(stream, output_signature=signature, args=(index,))

        count = self._feed.streams
        indexes = tf.data.Dataset.range(count)
        return indexes.interleave(_no_autograph(source), cycle_length=count, num_parallel_calls=count)

    def batches(self, iterator: Any) -> Iterator[Batch]:
        for token, data in iterator:
            batch = self._waiting.pop(int(token))
            batch.data = data
            yield batch


class _Records:
    """Files are interleaved, shuffled in a buffer, batched and parsed, all in TensorFlow's own threads."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._lock = threading.Lock()
        self._pending_stats = ReadStats()
        self._failure: DataError | None = None

    def dataset(self, epoch: int) -> Any:
        feed, workload = self._feed, self._feed.workload
        store, name_of = feed.open_store(), feed.files.namer()
        self._runs = [run for index in range(feed.streams) for run in feed.runs(epoch, index)]
        if len(merged := _merge_runs(self._runs)) >= feed.streams:  # else some readers would have no file
            self._runs = merged
        self._preprocessor = Preprocessor(feed, epoch, 0)
        offsets = []
        for file, items in self._runs:
            offsets.append(0)
            if items[0]:
                with reading_from(store, name_of(file)), Reader(store).open(name_of(file)) as opened:
                    offsets[-1] = tfrecord.locate(opened, items[0])
        table = (
            [os.fsencode(store.where(name_of(file))) for file, _ in self._runs],
            np.array(offsets, np.int64),
            np.array([file * feed.phase.samples_per_file + items[0] for file, items in self._runs], np.int64),
            np.array([len(items) for _, items in self._runs], np.int64),
        )
        records = tf.data.Dataset.from_tensor_slices(table).interleave(
            _no_autograph(self._file), cycle_length=feed.streams, num_parallel_calls=feed.streams
        )
        if (seed := feed.order(epoch).sample_seed) is not None and workload.reader.shuffle_size > 1:
            records = records.shuffle(workload.reader.shuffle_size, seed=(seed + feed.rank) % 2**31)
        parsers = max(1, workload.reader.computation_threads)
        batches = records.batch(feed.phase.batch_size)
        return batches.map(_no_autograph(self._parse), num_parallel_calls=parsers)

    def batches(self, iterator: Any) -> Iterator[Batch]:
        """Yield the batches. TensorFlow does not report bytes read, so they are the kernel's count."""
        per_file = self._feed.phase.samples_per_file
        remaining: Counter[int] = Counter()
        for file, items in self._runs:
            remaining[file] += len(items)
        counter = pagecache.ReadCounter()
        for step in range(self._feed.phase.steps, 0, -1):
            try:
                metadata, data = next(iterator)
            except tf.errors.OpError as error:
                fallback = DataError(f"TensorFlow failed: {' '.join(error.message.split())}")
                suspects = (run for run in self._runs if remaining[run[0]])
                raise self._feed.find_read_error(suspects) or fallback from None
            ids, lengths, latencies_s = metadata.numpy()
            with self._lock:
                stats, self._pending_stats = self._pending_stats, ReadStats()
            if self._failure:
                raise self._failure
            batch = Batch(ids.astype(np.int64).tolist(), data, stats)
            for sample in batch.ids:
                remaining[sample // per_file] -= 1
            stats.stored_bytes = float(lengths.sum()) + example.FRAME_BYTES * len(ids)
            stats.latencies_s = latencies_s.tolist()
            stats.read_s = sum(stats.latencies_s)
            stats.busy_s = stats.read_s + stats.preprocess_s + stats.verify_s
            if not counter.available:
                stats.bytes_read = int(stats.stored_bytes)
            elif step == 1:
                stats.bytes_read = counter.bytes_read()
            yield batch

    def _file(self, path: Any, offset: Any, first: Any, count: Any) -> Any:
        small = self._feed.files.sample_bytes < TF_BUFFER_BYTES  # a buffer would only copy larger records
        variant = tf.raw_ops.TFRecordDatasetV2(
            filenames=path,
            compression_type="",
            buffer_size=self._feed.workload.reader.transfer_size or (TF_BUFFER_BYTES if small else 0),
            byte_offsets=offset,
        )
        records = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string)).take(count)
        records = records.apply(tf.data.experimental.assert_cardinality(count))
        # zip pulls from its inputs in order, so the two clock readings enclose the read.
        ids = tf.data.Dataset.range(first, first + count)
        starts = ids.map(_no_autograph(lambda id_: (id_, tf.timestamp())))
        return tf.data.Dataset.zip(starts, records).map(_no_autograph(self._record))

    def _record(self, started: tuple[Any, Any], record: Any) -> tuple[Any, Any]:
        sample, start = started
        now = tf.timestamp()
        length = tf.cast(tf.strings.length(record), tf.float64)
        metadata = tf.stack([tf.cast(sample, tf.float64), length, now - start])
        if self._preprocessor.needed:
            with tf.control_dependencies([now]):
                image = _images(record) if self._feed.workload.reader.verify else tf.constant(b"")
                tf.numpy_function(self._preprocess, [sample, image], [])
        return metadata, record

    def _preprocess(self, sample: Any, image: bytes) -> None:
        stats = ReadStats()
        try:
            self._preprocessor.apply(int(sample), np.frombuffer(image, np.uint8), stats)
        except DataError as error:
            self._failure = error
        with self._lock:
            self._pending_stats.add(stats)

    def _parse(self, metadata: Any, records: Any) -> tuple[Any, Any]:
        workload, data = self._feed.workload, tf.constant(0)
        if workload.reader.decode:
            data = _images(records)
            if workload.resized_elements:
                data = tf.io.decode_raw(data, tf.uint8, fixed_length=workload.resized_elements)
                data = tf.cast(data, workload.reader.transformed_record_element_type)
        return tf.transpose(metadata), data


def _images(records: Any) -> Any:
    features = {example.IMAGE: tf.io.FixedLenFeature([], tf.string, "")}
    return tf.io.parse_example(records, features)[example.IMAGE]


def _merge_runs(runs: list[Run]) -> list[Run]:
    """Merge consecutive runs in the same file, since tf.data assigns files to its readers itself."""
    merged: list[Run] = []
    for file, items in runs:
        if merged and merged[-1][0] == file:
            items = range(merged.pop()[1][0], items[-1] + 1)
        merged.append((file, items))
    return merged


def _no_autograph(function: Any) -> Any:
    """Exempt a function from AutoGraph's rewriting, which it does not need."""
    return tf.autograph.experimental.do_not_convert(lambda *args: function(*args))
