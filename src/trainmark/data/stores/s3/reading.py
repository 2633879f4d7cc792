"""Read an object: by range, or as one response from its start to its end."""

import re

from trainmark.data.stores.s3 import checksums
from trainmark.data.stores.s3.client import Client, Request, headers_of
from trainmark.data.stores.s3.connection import Connection, Steps, complete
from trainmark.data.stores.s3.errors import FatalError

_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+|\*)", re.A)
_RANGE_NOT_SATISFIABLE = 416


class Object:
    """An open object. A read is a range request, unless it continues a response that is still open."""

    def __init__(self, client: Client, key: str, size: int, response: Connection | None = None) -> None:
        self.size = size
        self._client, self._key, self._response, self._position = client, key, response, 0
        self._check = _check(client, response, size) if response else None

    def read_into(self, offset: int, view: memoryview) -> int:
        if not (view := view[: max(0, self.size - offset)]):
            return 0
        if self._response and offset == self._position:
            try:
                self._position += complete(self._response.fill(view))
                if self._check:
                    self._check.add(view)
                return len(view)
            except OSError as error:
                if offset and isinstance(error, checksums.DamagedError):
                    raise  # the caller has the earlier pieces already, and the damage may be in one of those
                self._client.count_retry()
        self.close()
        got, size = complete(read_range(self._client, self._key, offset, view, self.size))
        _require_same(self.size, size)
        return got

    def close(self) -> None:
        response, self._response = self._response, None
        if response:
            self._client.release(response)


def open_whole(client: Client, key: str) -> Object | None:
    """Start a GET of the whole object. Return None if the response does not say how large that is."""
    response = client.call(Request("GET", key, headers=_asking(client)), _unread)
    if response.left is None or response.status != 200:
        response.close()
        return None
    return Object(client, key, response.left, response)


def size_of(client: Client, key: str) -> Steps[int]:
    headers = yield from client.steps(Request("HEAD", key), headers_of)
    if not (length := headers.get("content-length")):
        raise FatalError("the server does not say how large it is")
    return int(length)


def read_range(
    client: Client, key: str, offset: int, view: memoryview, known_size: int | None = None
) -> Steps[tuple[int, int]]:
    """Read from `offset` into `view` with one GET. Return the bytes read, and the object's size."""

    def receive(response: Connection) -> Steps[tuple[int, int]]:
        if response.status == 206:
            span = _CONTENT_RANGE.fullmatch(response.headers.get("content-range", ""))
            size = None if not span else known_size if span[3] == "*" else int(span[3])
            if not span or size is None or not offset == int(span[1]) <= int(span[2]) < size:
                raise FatalError("the server does not answer with the range that was asked for")
            wanted = view[: int(span[2]) + 1 - offset]
            if (got := (yield from response.fill(wanted))) < len(wanted):
                raise ConnectionError("the response broke off")
            if response.left is None:
                yield from response.read()  # the last chunk, without which the connection cannot be reused
        elif offset and response.left != 0:
            raise FatalError("the server does not answer with the range that was asked for")
        else:
            size = response.left
            got = yield from response.fill(view)
            if size is None:  # a body without a length may have ended only because it was cut
                size = yield from size_of(client, key)
            if got < min(len(view), size):
                raise ConnectionError("the response broke off")
        if got == size and (check := _check(client, response, size)):
            check.add(view[:got])
        return got, size

    if not view:
        return 0, (yield from size_of(client, key))
    headers = {} if offset else _asking(client)
    if offset or len(view) != known_size:  # a server may offer its checksum only if no range is asked for
        headers["range"] = f"bytes={offset}-{offset + len(view) - 1}"
    try:
        got, size = yield from client.steps(Request("GET", key, headers=headers), receive)
    except FatalError as error:
        if error.status != _RANGE_NOT_SATISFIABLE:
            raise
        size = (yield from size_of(client, key)) if offset else 0
        if size > offset:
            raise
        return 0, size
    return got, size


def fill_range(client: Client, key: str, offset: int, view: memoryview) -> Steps[tuple[int, int]]:
    """Like `read_range`, but ask for the rest if the server sends less than the range."""
    got, size = yield from read_range(client, key, offset, view)
    while got < min(len(view), size - offset):
        more, size_now = yield from read_range(client, key, offset + got, view[got:], size)
        _require_same(size, size_now)
        got += more
    return got, size


def _require_same(size: int, size_now: int) -> None:
    if size_now != size:
        raise FatalError(f"its size changed from {size:,} to {size_now:,} bytes")


def _asking(client: Client) -> dict[str, str]:
    return {"x-amz-checksum-mode": "ENABLED"} if client.checksum in ("auto", "crc32") else {}


def _check(client: Client, response: Connection, size: int) -> checksums.Check | None:
    return None if client.checksum == "off" else checksums.offered(response.headers, size)


def _unread(response: Connection) -> Steps[Connection]:
    yield from ()
    return response
