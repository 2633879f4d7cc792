"""tfrecord: framed `tf.train.Example` messages, written and parsed without TensorFlow."""

import struct
from array import array
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import google_crc32c
import numpy as np

from trainmark.data.content import Content
from trainmark.data.files import File, cut_short
from trainmark.data.formats import layouts
from trainmark.data.formats.base import FileInfo, WalkedInfo, too_few
from trainmark.data.formats.example import FRAME_BYTES, example_envelope, framed_bytes, image_of
from trainmark.data.random_bytes import Array
from trainmark.data.scans import HeaderReader, scan_from

_HEAD = struct.Struct("<QI")
_CRC = struct.Struct("<I")


class TfRecord(layouts.TfRecord):
    def suffixes(self) -> tuple[str, ...]:
        return ".tfrecord", ".tfrecords"

    def is_read_whole(self) -> bool:
        return self.series.samples_per_file == 1

    def write(self, file: BinaryIO, content: Content) -> None:
        write_records(file, content.samples(), content.sample_bytes)

    def companions(self, name: str) -> tuple[str, ...]:
        return (f"index/{name.partition('/')[0]}/{name.rpartition('/')[2]}.idx",)

    def write_companion(self, file: BinaryIO, which: int, content: Content) -> None:
        framed = framed_bytes(content.sample_bytes)
        file.writelines(f"{item * framed} {framed}\n".encode() for item in range(content.count))

    def read(self, file: File, items: Sequence[int], decode: bool) -> Iterator[Array | None]:
        scan = scan_from(
            file, locate(file, items[0], *self.mark_before(file, items[0])), self.likely_end(file, items)
        )
        for item in items:
            if scan.position == file.size:
                raise too_few(item, item + 1)
            length = _length(scan.take(_HEAD.size))
            record = scan.take(length + _CRC.size)
            if not decode:
                yield None
                continue
            payload = record[:length]
            if masked_crc(google_crc32c.value(np.frombuffer(payload, np.uint8))) != record[length:]:
                raise ValueError(f"it is damaged: the checksum of record {item} is wrong")
            yield np.frombuffer(image_of(payload), np.uint8)

    def probe(self, file: File) -> FileInfo:
        if not file.size:
            return FileInfo(0, 0)
        length = _length(file.read(0, _HEAD.size))
        overhead = framed_bytes(length) - length
        if count := _uniform_count(file, length + FRAME_BYTES):
            return FileInfo(count, max(0, file.size / count - overhead))
        starts = array("q", (offset for offset, _ in frames(file)))
        return WalkedInfo.of(starts, max(0, file.size - overhead * len(starts)))


def write_records(file: BinaryIO, samples: Iterator[Array], sample_bytes: int) -> None:
    before, after = example_envelope(sample_bytes)
    length = struct.pack("<Q", len(before) + sample_bytes + len(after))
    head, crc_before = length + masked_crc(google_crc32c.value(length)) + before, google_crc32c.value(before)
    for sample in samples:
        data = sample.reshape(-1).view(np.uint8)
        file.write(head)
        file.write(data.data)
        file.write(after + masked_crc(google_crc32c.extend(google_crc32c.extend(crc_before, data), after)))


def frames(file: File, offset: int = 0) -> Iterator[tuple[int, int]]:
    """Yield the offset and the framed length of each record."""
    headers = HeaderReader(file)
    while offset < file.size:
        framed = _length(headers.read(offset, _HEAD.size)) + FRAME_BYTES
        if offset + framed > file.size:
            raise cut_short(file.size, offset + framed)
        yield offset, framed
        offset += framed


def locate(file: File, item: int, known_item: int = 0, known_offset: int = 0) -> int:
    """Return a record's offset. Compute it if the records have one size, and otherwise walk their headers."""
    if item == known_item:
        return known_offset
    framed = _length(file.read(0, _HEAD.size)) + FRAME_BYTES
    if item < _uniform_count(file, framed, item):
        return item * framed
    count = known_item
    for count, (offset, _) in enumerate(frames(file, known_offset), known_item + 1):
        if count > item:
            return offset
    raise too_few(count, item + 1)


def _uniform_count(file: File, framed: int, item: int = -1) -> int:
    """Return the record count if the first record, record `item` and the file size fit one length, else 0."""
    count, rest = divmod(file.size, framed)
    if rest or not count:
        return 0
    length = struct.pack("<Q", framed - FRAME_BYTES)
    head = length + masked_crc(google_crc32c.value(length))
    return count if file.read(item % count * framed, _HEAD.size) == head else 0


def _length(head: memoryview) -> int:
    if masked_crc(google_crc32c.value(bytes(head[:8]))) != head[8:]:
        raise ValueError("it is damaged, compressed or not a TFRecord file: a record's length is wrong")
    return int.from_bytes(head[:8], "little")


def masked_crc(crc: int) -> bytes:
    return _CRC.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
