"""`--plan`: the bytes that an epoch reads, which can be many times the bytes of its samples."""

import functools
import math
import random
from collections.abc import Iterator

from trainmark.core.units import ceil_div
from trainmark.data.catalog import layout_of
from trainmark.data.formats import layouts, parquet_sizes
from trainmark.data.series import Series
from trainmark.workload.listings import Listing
from trainmark.workload.phases import Phase
from trainmark.workload.schema import Workload

_MAX_STREAMS = 50_000
_PAGE_BYTES = 4096
_PARQUET_FOOTER_BYTES, _PARQUET_GROUP_ENTRY_BYTES = 150, 130
_HDF5_READS, _HDF5_BYTES = 5, 1100
"""The reads that opening an HDF5 file takes, and their bytes."""
_HDF5_CHUNK_ENTRY_BYTES, _HDF5_ENTRIES_IN_A_PAGE = 16, 1024
_NEGLIGIBLE = 1e-4


def epoch_bytes(workload: Workload, phase: Phase, series: Series) -> float:
    """Add up what each reader reads. A very large job is scaled up from a sample of its ranks."""
    if layout_of(workload.format_key).access == "none" or workload.loader_key == "synthetic":
        return 0.0
    if listing := workload.listings.get(phase.split):
        return _of_own_files(workload, phase, listing)
    reads, streams = _Reads(workload, phase, series), min(workload.readers, phase.steps)
    ranks = random.Random(0).sample(range(phase.ranks), min(phase.ranks, _MAX_STREAMS // streams))
    total = sum(reads.of_stream(share) for rank in ranks for share in reads.shares(rank, streams))
    total *= phase.ranks / len(ranks)
    stored_bytes = phase.samples * reads.sample_bytes
    # The samples' own bytes are exact, so an estimate that adds next to nothing is left out.
    return stored_bytes if math.isclose(total, stored_bytes, rel_tol=_NEGLIGIBLE) else total


def _of_own_files(workload: Workload, phase: Phase, listing: Listing) -> float:
    """Where two readers meet in a file that is read whole, both read it. Other overheads are not known."""
    files = phase.samples / listing.samples * phase.files
    if layout_of(workload.format_key).access == "whole" and listing.samples_per_file > 1:
        files = (
            phase.samples / phase.available * phase.files
            + phase.ranks * min(workload.readers, phase.steps)
            - 1
        )
    return files * listing.file_bytes


class _Reads:
    """A stream is a range of positions in the epoch's order, as `Feed.runs` cuts them."""

    def __init__(self, workload: Workload, phase: Phase, series: Series) -> None:
        self._workload, self._phase, self._series = workload, phase, series
        self._format, self._per_file = layout_of(workload.format_key), series.samples_per_file
        self._file_bytes = self._format.file_bytes(series, series.sample_bytes)
        self.sample_bytes = self._file_bytes / self._per_file
        self._is_scattered = self._format.access == "random" and workload.reader.sample_shuffle != "off"
        self._alignment = _PAGE_BYTES if workload.reader.odirect else 1
        pair = workload.loader_key, workload.format_key
        self._by_tensorflow = pair == ("tensorflow", "tfrecord") and not workload.reader.odirect

    def shares(self, rank: int, streams: int) -> Iterator[range]:
        phase = self._phase
        start = phase.first_position(rank)
        whole = range(start, start + phase.steps * phase.batch_size)
        if self._by_tensorflow and self._files(whole) >= streams:  # tf.data gives a file to one reader
            streams = 1
        for index in range(streams):
            count = len(range(index, phase.steps, streams)) * phase.batch_size
            yield range(start, start + count)
            start += count

    def of_stream(self, share: range) -> float:
        name = self._workload.format_key
        if self._format.access == "whole":
            return self._files(share) * self._file_bytes
        if name == "parquet":
            return self._of_parquet(share)
        if name == "tfrecord":
            return self._of_tfrecord(share)
        if name == "hdf5":
            return self._of_hdf5(share)
        if name in ("indexed_binary", "mmap_indexed_binary"):
            index_bytes = min(_PAGE_BYTES, 8 * self._per_file)
            return len(share) * self._aligned(self._series.sample_bytes) + self._files(share) * index_bytes
        return len(share) * self.sample_bytes

    def _of_parquet(self, share: range) -> float:
        rows, row_bytes, footer_bytes = self._parquet_layout
        opening_bytes = footer_bytes + min(self._alignment, self._file_bytes)
        return self._in_groups(share, rows) * row_bytes + self._files(share) * opening_bytes

    @functools.cached_property
    def _parquet_layout(self) -> tuple[int, float, float]:
        """The rows of a group, the bytes that are read for a row, and the size of the footer."""
        series = self._series
        if series.group_rows:
            sizes = parquet_sizes.estimate(series, series.sample_bytes, self._workload.reader.columns)
            return series.group_rows, sizes.groups_bytes / self._per_file, sizes.footer_bytes
        rows = max(1, layouts.ROW_GROUP_BYTES // series.sample_bytes)
        footer_bytes = _PARQUET_FOOTER_BYTES + _PARQUET_GROUP_ENTRY_BYTES * ceil_div(self._per_file, rows)
        return rows, self.sample_bytes, footer_bytes

    def _of_tfrecord(self, share: range) -> float:
        """Reads go past the last record, up to the end of a page or of TensorFlow's buffer."""
        block_bytes = self._alignment
        if self._by_tensorflow:
            is_small = self._series.sample_bytes < layouts.TF_BUFFER_BYTES
            block_bytes = self._workload.reader.transfer_size or (layouts.TF_BUFFER_BYTES if is_small else 1)
        in_last_file = min(len(share), (share.stop - 1) % self._per_file + 1)
        left_bytes = -share.stop % self._per_file * self.sample_bytes
        past_bytes = min(left_bytes, -in_last_file * self.sample_bytes % block_bytes)
        # To begin within a file, a reader checks two records' headers, and reads from the start of a page.
        seek_bytes = min(self._alignment, self._file_bytes) * 2.5 if share.start % self._per_file else 0
        return len(share) * self.sample_bytes + past_bytes + seek_bytes

    def _of_hdf5(self, share: range) -> float:
        series, reader = self._series, self._workload.reader
        page_bytes = min(_PAGE_BYTES, self._file_bytes)
        metadata_bytes = _HDF5_READS * page_bytes if reader.odirect else _HDF5_BYTES
        if not (series.hdf5_chunk_dims or series.hdf5_max_shape or series.compression != "none"):
            part_bytes = self._aligned(series.sample_bytes // series.hdf5_datasets, _PAGE_BYTES // 2)
            return len(share) * series.hdf5_datasets * part_bytes + self._files(share) * metadata_bytes
        rows = min(self._per_file, series.hdf5_chunk_dims[0]) if series.hdf5_chunk_dims else 1
        chunk_bytes = self._aligned(rows * series.sample_bytes, 1)
        metadata_bytes += _HDF5_CHUNK_ENTRY_BYTES * min(self._per_file // rows, _HDF5_ENTRIES_IN_A_PAGE)
        if reader.read_type == "memory" and not self._is_scattered:
            return self._in_groups(share, rows) / rows * chunk_bytes + self._files(share) * metadata_bytes
        return len(share) * (chunk_bytes + metadata_bytes)  # each sample opens its file anew

    def _files(self, share: range) -> float:
        """The number of files that a stream opens; the expected number if its samples are scattered."""
        if self._is_scattered:
            return self._phase.files * (1 - (1 - len(share) / self._phase.available) ** self._per_file)
        return ceil_div(share.stop, self._per_file) - share.start // self._per_file

    def _in_groups(self, share: range, rows: int) -> int:
        """The samples that a stream reads if each file can be read only in groups of this many."""
        start = share.start - share.start % self._per_file % rows
        last_file, within = divmod(share.stop, self._per_file)
        return last_file * self._per_file + min(self._per_file, ceil_div(within, rows) * rows) - start

    def _aligned(self, size_bytes: int, offset_bytes: int = 0) -> float:
        """The mean size of a read of one of many equal pieces, which O_DIRECT rounds to whole pages."""
        rounded = size_bytes + self._alignment - math.gcd(size_bytes, offset_bytes, self._alignment)
        return min(rounded, max(size_bytes, self._file_bytes))
