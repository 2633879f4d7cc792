"""Objects under a prefix in a bucket, on S3 or anything that speaks its protocol."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import BinaryIO, cast

from trainmark.data.stores.base import Store
from trainmark.data.stores.s3client import CONNECTION_ERRORS, Client, FatalError, Request, Response
from trainmark.data.stores.s3upload import Upload, abort
from trainmark.workload.locations import bucket_and_prefix, store_name
from trainmark.workload.schema import Workload

_SPOOLED_BYTES = 64 << 20
_MAX_CACHED_SIZES = 65536


class _Object:
    """An open object. A read is a range request, unless it continues a response that is still open."""

    def __init__(self, client: Client, key: str, size: int, response: Response | None = None) -> None:
        self.size = size
        self._client, self._key, self._response, self._position = client, key, response, 0

    def read_into(self, offset: int, view: memoryview) -> int:
        if not (view := view[: max(0, self.size - offset)]):
            return 0
        if self._response and offset == self._position:
            try:
                self._position += (got := self._response.fill(view))
                return got
            except CONNECTION_ERRORS:
                self._client.count_retry()
        self.close()

        def read_range(response: Response) -> int:
            span, _, total = response.raw.getheader("Content-Range", "").partition("/")
            if not span.startswith(f"bytes {offset}-") and (offset or response.raw.status != 200):
                raise FatalError("the server does not answer with the range that was asked for")
            if total.isdigit() and int(total) != self.size:
                raise FatalError(f"its size changed from {self.size:,} to {int(total):,} bytes")
            return response.fill(view)

        span = {"Range": f"bytes={offset}-{offset + len(view) - 1}"}
        return self._client.call(Request("GET", self._key, headers=span), read_range)

    def close(self) -> None:
        response, self._response = self._response, None
        if response:
            response.close()


class S3(Store):
    scan_bytes = 8 << 20

    def __init__(self, workload: Workload) -> None:
        bucket, self._prefix = bucket_and_prefix(workload)
        self.location = f"s3://{bucket}/{self._prefix}".removesuffix("/")
        self._client = Client(workload, bucket, aistore=store_name(workload) == "aistore")
        self._sizes: dict[str, int] = {}

    @property
    def retries(self) -> int:
        return self._client.retries

    def reach(self) -> None:
        query = {"list-type": "2", "max-keys": "1", "prefix": self._prefix}
        try:
            page = self._client.call(Request("GET", query=query), Response.xml)
        except FileNotFoundError:
            raise FatalError(f"{self._client.endpoint} has no such bucket") from None
        if page.tag != "ListBucketResult":
            raise FatalError(f"{self._client.endpoint} does not answer as S3 does")

    def open(self, name: str) -> _Object:
        if (size := self._sizes.get(name)) is None:
            size = self._client.call(Request("HEAD", self._prefix + name), _length)
            if len(self._sizes) >= _MAX_CACHED_SIZES:
                self._sizes.clear()
            self._sizes[name] = size
        return _Object(self._client, self._prefix + name, size)

    def open_whole(self, name: str) -> _Object:
        response = self._client.open(Request("GET", self._prefix + name))
        if (size := response.raw.length) is None:
            response.close()
            return self.open(name)
        return _Object(self._client, self._prefix + name, size, response)

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        with tempfile.SpooledTemporaryFile(_SPOOLED_BYTES) as spool:
            yield cast(BinaryIO, spool)
            with self.stream(name, spool.seek(0, 2), sync=True) as upload:
                spool.seek(0)
                shutil.copyfileobj(spool, upload, 1 << 20)

    @contextlib.contextmanager
    def stream(self, name: str, size_bytes: int, *, sync: bool) -> Iterator[BinaryIO]:
        """Upload an object. It is durable once the server has responded, so `sync` has no effect."""
        self._sizes.pop(name, None)
        with Upload(self._client, self._prefix + name, size_bytes) as upload:
            yield cast(BinaryIO, upload)
            upload.commit()

    def list(self, folder: str) -> Iterator[str]:
        query = {"list-type": "2", "prefix": self._prefix + (folder and f"{folder}/")}
        while True:
            page = self._client.call(Request("GET", query=query), Response.xml)
            keys = (entry.findtext("Key", "") for entry in page.iterfind("Contents"))
            yield from (key.removeprefix(self._prefix) for key in keys if not key.endswith("/"))
            if page.findtext("IsTruncated") != "true":
                return
            token = page.findtext("NextContinuationToken")
            if not token or token == query.get("continuation-token"):
                raise FatalError("the server's listing does not go on to its next page")
            query["continuation-token"] = token

    def remove(self, name: str) -> None:
        self._sizes.pop(name, None)
        with contextlib.suppress(FileNotFoundError):
            self._client.call(Request("DELETE", self._prefix + name), lambda response: None)

    def sweep(self, folder: str, is_ours: Callable[[str], bool]) -> None:
        """Abort our unfinished uploads. One page of them is enough, as a rank has only a few at a time."""
        request = Request("GET", query={"uploads": "", "prefix": f"{self._prefix}{folder}/"})
        for upload in self._client.call(request, Response.xml, retry=False).iterfind("Upload"):
            key = upload.findtext("Key", "")
            if key.startswith(self._prefix) and is_ours(key.removeprefix(self._prefix)):
                abort(self._client, key, upload.findtext("UploadId", ""))


def _length(response: Response) -> int:
    if not (length := response.raw.getheader("Content-Length", "")).isdigit():
        raise FatalError("the server does not say how large it is")
    return int(length)
