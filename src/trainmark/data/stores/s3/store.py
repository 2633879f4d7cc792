"""The store of a bucket."""

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import BinaryIO, cast
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from trainmark.data.stores.base import Store
from trainmark.data.stores.s3.client import Client, Request, headers_of
from trainmark.data.stores.s3.connection import complete
from trainmark.data.stores.s3.errors import FatalError
from trainmark.data.stores.s3.queue import ObjectQueue
from trainmark.data.stores.s3.reading import Object, open_whole, size_of
from trainmark.data.stores.s3.upload import Upload, abort, find_part_bytes
from trainmark.workload.schema import Workload

_SPOOLED_BYTES = 64 << 20
_MAX_CACHED_SIZES = 65536
_LOG = logging.getLogger(__name__)


class S3(Store):
    scan_bytes = 8 << 20

    def __init__(self, workload: Workload) -> None:
        self._client = Client(workload)
        self._prefix = self._client.prefix
        self.location = f"s3://{self._client.bucket}/{self._prefix}".removesuffix("/")
        self.endpoint = ", ".join(each.name for each in self._client.endpoints)
        self._part_bytes = find_part_bytes(workload.storage.storage_options)
        self._sizes: dict[str, int] = {}

    @property
    def retries(self) -> int:
        return self._client.retries

    def reach(self) -> None:
        endpoints = self._client.endpoints
        for _ in endpoints:  # requests take them in turn
            self._page({"max-keys": "1", "prefix": self._prefix})
        for each in endpoints:
            if each.origin.proxy:
                _LOG.warning("Measuring %s; to leave the proxy out, add the host to no_proxy", each.name)
            if each.failure and len(endpoints) > 1:
                _LOG.warning(
                    "%s failed, so the other endpoints may get its share: %s", each.name, each.failure
                )

    def open(self, name: str) -> Object:
        if (size := self._sizes.get(name)) is None:
            size = complete(size_of(self._client, self._prefix + name))
            if len(self._sizes) >= _MAX_CACHED_SIZES:
                self._sizes.clear()
            self._sizes[name] = size
        return Object(self._client, self._prefix + name, size)

    def open_whole(self, name: str) -> Object:
        return open_whole(self._client, self._prefix + name) or self.open(name)

    @classmethod
    def open_queue(cls, workload: Workload, depth: int) -> ObjectQueue:
        return ObjectQueue(Client(workload))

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
        with Upload(self._client, self._prefix + name, size_bytes, self._part_bytes) as upload:
            yield cast(BinaryIO, upload)
            upload.commit()

    def list(self, folder: str) -> Iterator[str]:
        # XML cannot hold every character that a key can, so the keys are asked for in URL encoding.
        query = {"encoding-type": "url", "prefix": self._prefix + (folder and f"{folder}/")}
        while True:
            page = self._page(query)
            keys = (entry.findtext("Key", "") for entry in page.iterfind("Contents"))
            if page.findtext("EncodingType") == "url":
                keys = (unquote_plus(key, errors="surrogateescape") for key in keys)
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
            self._client.call(Request("DELETE", self._prefix + name), headers_of)

    def sweep(self, folder: str, is_ours: Callable[[str], bool]) -> None:
        """Abort our unfinished uploads. One page of them is enough, as a rank has only a few at a time."""
        request = Request("GET", query={"uploads": "", "prefix": f"{self._prefix}{folder}/"})
        for upload in self._client.call_once(request, self._client.xml).iterfind("Upload"):
            key = upload.findtext("Key", "")
            if key.startswith(self._prefix) and is_ours(key.removeprefix(self._prefix)):
                abort(self._client, key, upload.findtext("UploadId", ""))

    def _page(self, query: dict[str, str]) -> ElementTree.Element:
        try:
            page = self._client.call(Request("GET", query={"list-type": "2"} | query), self._client.xml)
        except FileNotFoundError:
            raise FatalError(f"{self.endpoint} has no such bucket") from None
        if page.tag != "ListBucketResult":
            raise FatalError(f"{self.endpoint} does not answer as S3 does")
        return page
