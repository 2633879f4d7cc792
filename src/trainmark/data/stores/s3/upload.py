"""Upload an object as a stream: in one request if it is small, and otherwise in concurrent parts."""

import contextlib
import io
import mmap
import uuid
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING
from xml.sax.saxutils import escape

from trainmark.core.errors import UsageError
from trainmark.core.units import ceil_div
from trainmark.data.stores.s3 import checksums
from trainmark.data.stores.s3.account import getenv
from trainmark.data.stores.s3.client import Client, Request, headers_of
from trainmark.data.stores.s3.errors import FatalError
from trainmark.workload.storage_options import MAX_PART_MIB, MIN_PART_MIB, StorageOptions

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_PART_BYTES = 16 << 20
_BUFFERS = 5
_MAX_BUFFERED_BYTES = 384 << 20
_PLANNED_PARTS = 9000
"""S3 allows 10,000 parts. This leaves a margin, because an object's size is only an estimate."""
_MARK_HEADER = "x-amz-meta-trainmark-upload"


def find_part_bytes(options: StorageOptions) -> int:
    if options.s3_part_size or not (text := getenv("S3DLIO_MULTIPART_PART_SIZE_MB")):
        return options.s3_part_size or _PART_BYTES
    if not (text.isdecimal() and len(text) < 9 and MIN_PART_MIB <= int(text) <= MAX_PART_MIB):
        raise UsageError(
            f"S3DLIO_MULTIPART_PART_SIZE_MB={text[:80]} must be from {MIN_PART_MIB} to {MAX_PART_MIB}"
        )
    return int(text) << 20


class Upload(io.RawIOBase):
    """The object appears at `commit`. Closing it without one leaves nothing on the server."""

    def __init__(self, client: Client, key: str, size_bytes: int, part_bytes: int) -> None:
        self._client, self._key = client, key
        self._part_bytes = max(part_bytes, ceil_div(size_bytes, _PLANNED_PARTS << 20) << 20)
        self._buffers = max(1, min(_BUFFERS, _MAX_BUFFERED_BYTES // self._part_bytes))
        self._pool = ThreadPoolExecutor(self._buffers)
        self._buffer, self._used, self._size = self._new_buffer(), 0, 0
        self._id: str | None = None
        self._in_flight: deque[tuple[Future[str], memoryview]] = deque()
        self._parts: list[str] = []
        self._mark = uuid.uuid4().hex
        """It tells this upload's object from an older one of the same name and size."""

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: "ReadableBuffer", /) -> int:
        view = whole = memoryview(data).cast("B")
        while view:
            if self._used == self._part_bytes:
                self._send_part()
                all_in_use = len(self._in_flight) >= self._buffers
                self._buffer = self._wait_for_part() if all_in_use else self._new_buffer()
            size = min(len(view), self._part_bytes - self._used)
            self._buffer[self._used : self._used + size] = view[:size]
            self._used, view = self._used + size, view[size:]
        self._size += len(whole)
        return len(whole)

    def commit(self) -> None:
        if self._id is None:
            self._put({}, self._buffer[: self._used])
            return
        self._send_part()
        while self._in_flight:
            self._wait_for_part()
        body = f"<CompleteMultipartUpload>{''.join(self._parts)}</CompleteMultipartUpload>".encode()
        try:
            self._client.call(Request("POST", self._key, {"uploadId": self._id}, body=body), self._client.xml)
        except (FatalError, FileNotFoundError):
            # An earlier attempt may have succeeded, with only its response lost.
            if not self._is_stored():
                raise
        self._id = None

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        upload, self._id = self._id, None
        if upload is not None:
            abort(self._client, self._key, upload)
        self._buffer = memoryview(b"")
        super().close()

    def _new_buffer(self) -> memoryview:
        return memoryview(mmap.mmap(-1, self._part_bytes, mmap.MAP_PRIVATE))  # only what is used takes memory

    def _send_part(self) -> None:
        if self._id is None:
            headers = {_MARK_HEADER: self._mark}
            if self._client.checksum in ("auto", "crc32"):
                headers["x-amz-checksum-algorithm"] = "CRC32"
            page = self._client.call(Request("POST", self._key, {"uploads": ""}, headers), self._client.xml)
            if not (upload := page.findtext("UploadId")):
                raise FatalError("the server does not start a multipart upload")
            self._id = upload
        number = len(self._parts) + len(self._in_flight) + 1
        sent = self._pool.submit(self._put_part, self._id, number, self._buffer[: self._used])
        self._in_flight.append((sent, self._buffer))
        self._used = 0

    def _put(self, query: dict[str, str], body: memoryview) -> dict[str, str]:
        checksum = checksums.for_upload(self._client.checksum, body)
        headers = self._client.call(Request("PUT", self._key, query, checksum, body), headers_of)
        if self._client.checksum == "auto" and checksums.CRC32_HEADER in headers:
            self._client.checksum = "crc32"
        return headers

    def _put_part(self, upload: str, number: int, body: memoryview) -> str:
        """Return the part's entry in the request that completes the upload."""
        headers = self._put({"partNumber": str(number), "uploadId": upload}, body)
        entry = f"<PartNumber>{number}</PartNumber><ETag>{escape(headers.get('etag', ''))}</ETag>"
        if self._client.checksum == "crc32" and (crc := headers.get(checksums.CRC32_HEADER)):
            entry += f"<ChecksumCRC32>{escape(crc)}</ChecksumCRC32>"
        return f"<Part>{entry}</Part>"

    def _wait_for_part(self) -> memoryview:
        """Wait for the oldest part, and take its buffer back."""
        future, buffer = self._in_flight.popleft()
        self._parts.append(future.result())
        return buffer

    def _is_stored(self) -> bool:
        try:
            headers = self._client.call(Request("HEAD", self._key), headers_of)
        except OSError:
            return False
        return headers.get(_MARK_HEADER) == self._mark and headers.get("content-length") == str(self._size)


def abort(client: Client, key: str, upload: str) -> None:
    with contextlib.suppress(OSError):
        client.call_once(Request("DELETE", key, {"uploadId": upload}), headers_of)
