"""Writing an object as a stream: in one request if it is small, else in parts that travel side by side."""

import contextlib
import io
import mmap
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING
from xml.sax.saxutils import escape

from trainmark.data.stores.s3client import Answer, Client, Refusal, Request

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_PART_BYTES = 16 << 20
_BUFFERS = 5
_MAX_BUFFERED_BYTES = 384 << 20
_PLANNED_PARTS = 9000
"""S3 takes 10,000, and a size is only an estimate."""


class Upload(io.RawIOBase):
    """The object appears at `commit`. Closing it without one leaves nothing on the server."""

    def __init__(self, client: Client, key: str, size_bytes: int) -> None:
        self._client, self._key = client, key
        self._part_bytes = max(_PART_BYTES, -(-size_bytes // (_PLANNED_PARTS << 20)) << 20)
        self._buffers = max(1, min(_BUFFERS, _MAX_BUFFERED_BYTES // self._part_bytes))
        self._pool = ThreadPoolExecutor(self._buffers)
        self._buffer, self._used, self._size = self._new_buffer(), 0, 0
        self._id: str | None = None
        self._travelling: deque[tuple[Future[str], memoryview]] = deque()
        self._tags: list[str] = []

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: "ReadableBuffer", /) -> int:
        view = whole = memoryview(data).cast("B")
        while view:
            if self._used == self._part_bytes:
                self._send_part()
                self._buffer = self._new_buffer() if len(self._travelling) < self._buffers else self._land()
            size = min(len(view), self._part_bytes - self._used)
            self._buffer[self._used : self._used + size] = view[:size]
            self._used, view = self._used + size, view[size:]
        self._size += len(whole)
        return len(whole)

    def commit(self) -> None:
        if self._id is None:
            self._client.call(Request("PUT", self._key, body=self._buffer[: self._used]), _tag)
            return
        self._send_part()
        while self._travelling:
            self._land()
        parts = "".join(
            f"<Part><PartNumber>{number}</PartNumber><ETag>{escape(tag)}</ETag></Part>"
            for number, tag in enumerate(self._tags, start=1)
        )
        body = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode()
        retries = self._client.retries
        try:
            self._client.call(Request("POST", self._key, {"uploadId": self._id}, body=body), Answer.page)
        except Refusal as refusal:
            # The first attempt may have done it, with only its answer lost.
            if refusal.code != "NoSuchUpload" or retries == self._client.retries or not self._has_arrived():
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
            page = self._client.call(Request("POST", self._key, {"uploads": ""}), Answer.page)
            self._id = page.findtext("UploadId", "")
        query = {"partNumber": str(len(self._tags) + len(self._travelling) + 1), "uploadId": self._id}
        request = Request("PUT", self._key, query, body=self._buffer[: self._used])
        self._travelling.append((self._pool.submit(self._client.call, request, _tag), self._buffer))
        self._used = 0

    def _land(self) -> memoryview:
        """Wait for the oldest part, and take its buffer back."""
        future, buffer = self._travelling.popleft()
        self._tags.append(future.result())
        return buffer

    def _has_arrived(self) -> bool:
        size = self._client.call(Request("HEAD", self._key), lambda a: a.response.getheader("Content-Length"))
        return size == str(self._size)


def abort(client: Client, key: str, upload: str) -> None:
    with contextlib.suppress(OSError):
        client.call(Request("DELETE", key, {"uploadId": upload}), _tag, patient=False)


def _tag(answer: Answer) -> str:
    return answer.response.getheader("ETag", "")
