"""Upload an object as a stream: in one request if it is small, and otherwise in concurrent parts."""

import contextlib
import io
import mmap
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING
from xml.sax.saxutils import escape

from trainmark.core.units import ceil_div
from trainmark.data.stores.s3client import Client, FatalError, Request, Response

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_PART_BYTES = 16 << 20
_BUFFERS = 5
_MAX_BUFFERED_BYTES = 384 << 20
_PLANNED_PARTS = 9000
"""S3 allows 10,000 parts. This leaves a margin, because an object's size is only an estimate."""


class Upload(io.RawIOBase):
    """The object appears at `commit`. Closing it without one leaves nothing on the server."""

    def __init__(self, client: Client, key: str, size_bytes: int) -> None:
        self._client, self._key = client, key
        self._part_bytes = max(_PART_BYTES, ceil_div(size_bytes, _PLANNED_PARTS << 20) << 20)
        self._buffers = max(1, min(_BUFFERS, _MAX_BUFFERED_BYTES // self._part_bytes))
        self._pool = ThreadPoolExecutor(self._buffers)
        self._buffer, self._used, self._size = self._new_buffer(), 0, 0
        self._id: str | None = None
        self._in_flight: deque[tuple[Future[str], memoryview]] = deque()
        self._etags: list[str] = []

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
            self._client.call(Request("PUT", self._key, body=self._buffer[: self._used]), _etag)
            return
        self._send_part()
        while self._in_flight:
            self._wait_for_part()
        parts = "".join(
            f"<Part><PartNumber>{number}</PartNumber><ETag>{escape(etag)}</ETag></Part>"
            for number, etag in enumerate(self._etags, start=1)
        )
        body = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode()
        retries = self._client.retries
        try:
            self._client.call(Request("POST", self._key, {"uploadId": self._id}, body=body), Response.xml)
        except FatalError as error:
            # The first attempt may have succeeded, with only its response lost.
            if error.code != "NoSuchUpload" or retries == self._client.retries or not self._is_stored():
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
            page = self._client.call(Request("POST", self._key, {"uploads": ""}), Response.xml)
            self._id = page.findtext("UploadId", "")
        query = {"partNumber": str(len(self._etags) + len(self._in_flight) + 1), "uploadId": self._id}
        request = Request("PUT", self._key, query, body=self._buffer[: self._used])
        self._in_flight.append((self._pool.submit(self._client.call, request, _etag), self._buffer))
        self._used = 0

    def _wait_for_part(self) -> memoryview:
        """Wait for the oldest part, and take its buffer back."""
        future, buffer = self._in_flight.popleft()
        self._etags.append(future.result())
        return buffer

    def _is_stored(self) -> bool:
        size = self._client.call(Request("HEAD", self._key), lambda r: r.raw.getheader("Content-Length"))
        return size == str(self._size)


def abort(client: Client, key: str, upload: str) -> None:
    with contextlib.suppress(OSError):
        client.call(Request("DELETE", key, {"uploadId": upload}), _etag, retry=False)


def _etag(response: Response) -> str:
    return response.raw.getheader("ETag", "")
