"""webdataset: a tar file. Neighbouring members whose names agree up to their first dot are one sample.

The headers are parsed here, because `tarfile` copies every byte and takes longer for a header than a fast
store takes for a small sample.
"""

import itertools
import re
import tarfile
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from trainmark.data.content import Content
from trainmark.data.files import File, cut_short
from trainmark.data.formats import layouts
from trainmark.data.formats.base import FileInfo, WalkedInfo, too_few
from trainmark.data.formats.layouts import TAR_BLOCK_BYTES as _BLOCK
from trainmark.data.random_bytes import Array
from trainmark.data.scans import HeaderReader, scan_from

_END = bytes(_BLOCK)
_KEY = re.compile(rb"(?!__[^/]*__(?:/|$))((?:.*/)?[^./]+)\.[^/]*", re.DOTALL)
"""A member's name, with its sample's key. WebDataset skips names such as `__meta__`, and hidden files."""
_PAX_RECORD = re.compile(rb"(?:^|\n)\d+ (path|size)=([^\n]*)")
_MAX_EXTENSION_BYTES = 1 << 20


class _Member(NamedTuple):
    key: bytes
    start: int
    """The offset of its first header."""
    offset: int
    size: int


class WebDataset(layouts.WebDataset):
    """Decoding takes a sample's largest member as it is stored. It does not decompress an image."""

    def suffixes(self) -> tuple[str, ...]:
        return (".tar",)

    def write(self, file: BinaryIO, content: Content) -> None:
        """The image is random bytes, so that it has exactly the record's size."""
        for item, sample in enumerate(content.samples()):
            caption = f"sample {item}".encode()[: content.sample_bytes]
            for suffix, data in (("jpg", sample.reshape(-1).view(np.uint8).data), ("txt", caption)):
                header = tarfile.TarInfo(f"{item:09}.{suffix}")
                header.size = len(data)
                file.write(header.tobuf(tarfile.GNU_FORMAT))
                file.write(data)
                file.write(bytes(-len(data) % _BLOCK))
        file.write(2 * _END)

    def read(self, file: File, items: Sequence[int], decode: bool) -> Iterator[Array | None]:
        start = _locate(file, items[0], *self.mark_before(file, items[0]))
        scan = scan_from(file, start, self.likely_end(file, items))

        def take(offset: int, length: int) -> memoryview:
            if offset > scan.position:
                scan.take(offset - scan.position)
            return scan.take(length)

        samples = itertools.groupby(_members(take, start, file.size), _key_of)
        for item in items:
            if (sample := next(samples, None)) is None:
                raise too_few(item, item + 1)
            largest = None
            for member in sample[1]:
                if decode and (largest is None or member.size > len(largest)):
                    largest = np.frombuffer(take(member.offset, member.size), np.uint8).copy()
            yield largest

    def probe(self, file: File) -> FileInfo:
        starts, total_bytes = array("q"), 0
        for start, size in _samples(file, 0):
            starts.append(start)
            total_bytes += size
        return WalkedInfo.of(starts, total_bytes)


def _locate(file: File, item: int, known_item: int, known_start: int) -> int:
    """Return the offset of a sample. A tar file has no index, so this walks the headers before it."""
    if item == known_item:
        return known_start
    count = known_item
    for count, (start, _) in enumerate(_samples(file, known_start), known_item + 1):
        if count > item:
            return start
        if count == 2 and _is_generated_sample(file, item, item * start):
            return item * start
    raise too_few(count, item + 1)


def _is_generated_sample(file: File, item: int, start: int) -> bool:
    """Generated samples have one size, and their numbers as names."""
    name = f"{item:09}.jpg\0".encode()
    return start + _BLOCK <= file.size and file.read(start, len(name)) == name


def _samples(file: File, position: int) -> Iterator[tuple[int, int]]:
    """Yield each sample's offset, and the bytes of its members."""
    for _, group in itertools.groupby(_members(HeaderReader(file).read, position, file.size), _key_of):
        members = list(group)
        yield members[0].start, sum(each.size for each in members)


def _key_of(member: _Member) -> bytes:
    return member.key


def _members(read: Callable[[int, int], memoryview], position: int, file_bytes: int) -> Iterator[_Member]:
    """Yield the members that belong to samples. `read` is asked for headers, at offsets that only grow."""
    start, extended = position, dict[bytes, bytes]()
    while True:
        if position + _BLOCK > file_bytes:
            raise cut_short(file_bytes) if position else _not_a_header(position)
        if (header := bytes(read(position, _BLOCK))) == _END:
            return
        kind, size, offset = header[156:157], _size(header, position), position + _BLOCK
        describes_next = kind in (tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)
        if not describes_next and extended.get(b"size", b"").isdigit():
            size = int(extended[b"size"])
        if (position := offset + size + -size % _BLOCK) > file_bytes:
            raise cut_short(file_bytes, position)
        if describes_next:
            text = bytes(read(offset, min(size, _MAX_EXTENSION_BYTES)))
            is_name = kind == tarfile.GNUTYPE_LONGNAME
            extended.update([(b"path", text.rstrip(b"\0"))] if is_name else _PAX_RECORD.findall(text))
            continue
        is_file = kind in (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE)
        if is_file and (name := _KEY.fullmatch(extended.get(b"path") or _name(header))):
            yield _Member(name[1], start, offset, size)
        start, extended = position, {}


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    has_folder = header[345] and header[257:265] == tarfile.POSIX_MAGIC
    return header[345:500].partition(b"\0")[0] + b"/" + name if has_folder else name


def _size(header: bytes, position: int) -> int:
    field = header[124:136]
    if header[257:262] == b"ustar" and field[0] == 0x80:  # GNU tar's way to write 8 GiB or more
        return int.from_bytes(field[1:])
    if header[257:262] != b"ustar" or (digits := field.strip(b" \0")).strip(b"01234567"):
        raise _not_a_header(position)
    return int(digits or b"0", 8)


def _not_a_header(position: int) -> ValueError:
    if position:
        return ValueError(f"it is damaged: there is no tar header at byte {position:,}")
    return ValueError("it is not a tar file, or it is compressed; only plain tar files can be read")
