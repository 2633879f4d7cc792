"""Objects under a prefix in a bucket, on S3 or anything that speaks its protocol."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import BinaryIO, cast

from trainmark.data.stores.base import Store
from trainmark.data.stores.s3client import BROKEN, Answer, Client, Refusal, Request
from trainmark.data.stores.s3upload import Upload, abort
from trainmark.workload.locations import bucket_and_prefix, store_name
from trainmark.workload.schema import Workload

_SPOOLED_BYTES = 64 << 20
_REMEMBERED_SIZES = 65536


class _Object:
    """Each read asks for its range, unless it goes on where an answer that is still open left off."""

    def __init__(self, client: Client, key: str, size: int, answer: Answer | None = None) -> None:
        self.size = size
        self._client, self._key, self._answer, self._position = client, key, answer, 0

    def read_into(self, offset: int, view: memoryview) -> int:
        if not (view := view[: max(0, self.size - offset)]):
            return 0
        if self._answer and offset == self._position:
            try:
                self._position += (got := self._answer.fill(view))
                return got
            except BROKEN:
                self._client.count_retry()
        self.close()

        def take(answer: Answer) -> int:
            span, _, total = answer.response.getheader("Content-Range", "").partition("/")
            if not span.startswith(f"bytes {offset}-") and (offset or answer.response.status != 200):
                raise Refusal("the server does not answer with the range that was asked for")
            if total.isdigit() and int(total) != self.size:
                raise Refusal(f"its size changed from {self.size:,} to {int(total):,} bytes")
            return answer.fill(view)

        span = {"Range": f"bytes={offset}-{offset + len(view) - 1}"}
        return self._client.call(Request("GET", self._key, headers=span), take)

    def close(self) -> None:
        answer, self._answer = self._answer, None
        if answer:
            answer.close()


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
            page = self._client.call(Request("GET", query=query), Answer.page)
        except FileNotFoundError:
            raise Refusal(f"{self._client.endpoint} has no such bucket") from None
        if page.tag != "ListBucketResult":
            raise Refusal(f"{self._client.endpoint} does not answer as S3 does")

    def open(self, name: str) -> _Object:
        if (size := self._sizes.get(name)) is None:
            size = self._client.call(Request("HEAD", self._prefix + name), _length)
            if len(self._sizes) >= _REMEMBERED_SIZES:
                self._sizes.clear()
            self._sizes[name] = size
        return _Object(self._client, self._prefix + name, size)

    def open_whole(self, name: str) -> _Object:
        answer = self._client.open(Request("GET", self._prefix + name))
        if (size := answer.response.length) is None:
            answer.close()
            return self.open(name)
        return _Object(self._client, self._prefix + name, size, answer)

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        with tempfile.SpooledTemporaryFile(_SPOOLED_BYTES) as spool:
            yield cast(BinaryIO, spool)
            with self.stream(name, spool.seek(0, 2), sync=True) as upload:
                spool.seek(0)
                shutil.copyfileobj(spool, upload, 1 << 20)

    @contextlib.contextmanager
    def stream(self, name: str, size_bytes: int, *, sync: bool) -> Iterator[BinaryIO]:
        """An object is durable once the server has answered, so there is nothing to sync."""
        self._sizes.pop(name, None)
        with Upload(self._client, self._prefix + name, size_bytes) as upload:
            yield cast(BinaryIO, upload)
            upload.commit()

    def list(self, folder: str) -> Iterator[str]:
        query = {"list-type": "2", "prefix": self._prefix + (folder and f"{folder}/")}
        while True:
            page = self._client.call(Request("GET", query=query), Answer.page)
            keys = (entry.findtext("Key", "") for entry in page.iterfind("Contents"))
            yield from (key.removeprefix(self._prefix) for key in keys if not key.endswith("/"))
            if page.findtext("IsTruncated") != "true":
                return
            token = page.findtext("NextContinuationToken")
            if not token or token == query.get("continuation-token"):
                raise Refusal("the server's listing does not go on to its next page")
            query["continuation-token"] = token

    def remove(self, name: str) -> None:
        self._sizes.pop(name, None)
        with contextlib.suppress(FileNotFoundError):
            self._client.call(Request("DELETE", self._prefix + name), lambda answer: None)

    def sweep(self, folder: str, is_ours: Callable[[str], bool]) -> None:
        """One page of unfinished uploads is enough, as a rank has only a few at a time."""
        request = Request("GET", query={"uploads": "", "prefix": f"{self._prefix}{folder}/"})
        for upload in self._client.call(request, Answer.page, patient=False).iterfind("Upload"):
            key = upload.findtext("Key", "")
            if key.startswith(self._prefix) and is_ours(key.removeprefix(self._prefix)):
                abort(self._client, key, upload.findtext("UploadId", ""))


def _length(answer: Answer) -> int:
    if not (length := answer.response.getheader("Content-Length", "")).isdigit():
        raise Refusal("the server does not say how large it is")
    return int(length)
