"""HTTP/1.1 on a non-blocking socket, which reads a body straight into the caller's buffer.

A function that may wait is a generator, and yields what it waits for. `complete` runs one such generator to
its end, and the read queue runs many side by side. Both therefore share all the code of a request.
"""

import errno
import functools
import os
import random
import select
import socket
import ssl
import time
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

Steps = Generator[tuple[int, int, float], bool, T]
"""Yields a descriptor, its poll events and the most seconds to wait, and is sent whether it became ready."""
PAUSE = -1
"""The descriptor of a wait that only lets time pass."""

_RECEIVE_BYTES = 32 << 10
_MAX_HEAD_BYTES = 256 << 10
_MAX_DOCUMENT_BYTES = 16 << 20
_DNS_CACHE_S = 10


def complete(steps: Steps[T]) -> T:
    try:
        descriptor, events, seconds = next(steps)
        while True:
            poll = select.poll()
            if descriptor != PAUSE:
                poll.register(descriptor, events)
            descriptor, events, seconds = steps.send(bool(poll.poll(seconds * 1000)))
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    finally:
        steps.close()


class Proxy(NamedTuple):
    host: str
    port: int
    login: str
    """The line of its Proxy-Authorization header, or nothing."""


class Origin(NamedTuple):
    """A server, and how to reach it."""

    host: str
    port: int
    authority: str
    """The value of the Host header."""
    tls: ssl.SSLContext | None
    proxy: Proxy | None


class Connection:
    """It carries one request at a time. `status`, `headers` and `left` describe the last response."""

    def __init__(self, origin: Origin) -> None:
        self.origin, self.timeout_s = origin, 0.0
        self.status = 0
        self.headers: dict[str, str] = {}
        """By their names in lower case."""
        self.left: int | None = 0
        """The bytes of the body that are still to be read, or None until a body of unknown length ends."""
        self._socket: Any = None
        self._received = b""
        self._chunk_left: int | None = None
        self._stays_open = False

    @property
    def is_reusable(self) -> bool:
        return self._stays_open and self.left == 0 and not self._received

    def request(self, method: str, target: str, header_lines: str, body: bytes | memoryview) -> Steps[None]:
        """Send a request, and read the head of its response."""
        origin = self.origin
        if origin.proxy and not origin.tls:
            target, header_lines = f"http://{origin.authority}{target}", header_lines + origin.proxy.login
        if method in ("PUT", "POST"):
            header_lines += f"content-length:{len(body)}\r\n"
        head = f"{method} {target} HTTP/1.1\r\n{header_lines}\r\n".encode("latin-1")
        if self._socket:
            try:
                return (yield from self._exchange(method, head, body))
            except (ConnectionError, ssl.SSLEOFError):
                if self._received:
                    raise
                self.close()  # the server closed it while it was idle, which is no failure
        yield from self._connect()
        return (yield from self._exchange(method, head, body))

    def fill(self, view: memoryview) -> Steps[int]:
        """Read as much of the body as fits into `view`. A body that ends early is a ConnectionError."""
        got = 0
        while got < len(view) and self.left != 0:
            if self._chunk_left == 0:
                yield from self._next_chunk()
                continue
            rest = view[got : got + (self._chunk_left or self.left or len(view))]
            if self._received:
                more = min(len(rest), len(self._received))
                rest[:more], self._received = self._received[:more], self._received[more:]
            else:
                more = yield from self._when_ready(self._socket.recv_into, rest)
            if not more:
                if self.left or self._chunk_left:
                    raise ConnectionError("the response broke off")
                self.left = 0
            elif self._chunk_left:
                self._chunk_left -= more
            elif self.left:
                self.left -= more
            got += more
        return got

    def read(self) -> Steps[bytes]:
        """Read the rest of a body that is small."""
        body = bytearray()
        while self.left != 0:
            if len(body) > _MAX_DOCUMENT_BYTES:
                raise OSError("the response is far too long")
            piece = memoryview(bytearray(_RECEIVE_BYTES))
            body += piece[: (yield from self.fill(piece))]
        return bytes(body)

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket, self._stays_open = None, False

    def _connect(self) -> Steps[None]:
        origin = self.origin
        peer = origin.proxy or origin
        addresses = _resolve(peer.host, peer.port, int(time.monotonic() / _DNS_CACHE_S))
        for number, (family, choices) in enumerate(addresses.items(), start=1):
            try:
                yield from self._open(family, random.choice(choices))
                break
            except OSError:
                self.close()
                if number == len(addresses):
                    raise
        if origin.tls and origin.proxy:
            where = f"[{origin.host}]:{origin.port}" if ":" in origin.host else f"{origin.host}:{origin.port}"
            head = f"CONNECT {where} HTTP/1.1\r\nHost: {where}\r\n{origin.proxy.login}\r\n"
            yield from self._exchange("CONNECT", head.encode(), b"")
            self._stays_open = False
            if self.status != 200:
                raise OSError(f"the proxy answered {self.status} when asked for a tunnel")
        if origin.tls:
            self._socket = origin.tls.wrap_socket(
                self._socket, server_hostname=origin.host, do_handshake_on_connect=False
            )
            yield from self._when_ready(self._socket.do_handshake, False)

    def _open(self, family: int, address: Any) -> Steps[None]:
        self._socket = socket.socket(family)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if (code := self._socket.connect_ex(address)) == errno.EINPROGRESS:
            yield from self._wait(select.POLLOUT)
            code = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))

    def _exchange(self, method: str, head: bytes, body: bytes | memoryview) -> Steps[None]:
        self._stays_open, was_sent = False, True
        try:
            for data in (head, body):
                while data:
                    sent = yield from self._when_ready(self._socket.send, data, select.POLLOUT)
                    data = data[sent:]
        except (ConnectionError, ssl.SSLEOFError):
            was_sent = False  # a server that refuses an upload may answer and hang up before it has all of it
        yield from self._wait(select.POLLIN)
        while not self._parse_head(method, (yield from self._until(b"\r\n\r\n"))):
            pass
        self._stays_open &= was_sent

    def _parse_head(self, method: str, head: bytes) -> bool:
        """Return False for an interim response, such as 100 Continue."""
        first, *lines = head.decode("latin-1").split("\r\n")
        headers = self.headers = {}
        for line in lines:
            name, _, value = line.partition(":")
            headers[name.lower()] = value.strip()
        length = headers.get("content-length")
        if not (first.startswith("HTTP/1.") and first[9:12].isdecimal() and (length or "0").isdecimal()):
            raise OSError("the response is not HTTP")
        self.status, self._chunk_left = int(first[9:12]), None
        self._stays_open = first[7] == "1" and headers.get("connection", "").lower() != "close"
        if method in ("HEAD", "CONNECT") or self.status in (204, 304):
            self.left = 0
        elif "chunked" in headers.get("transfer-encoding", "").lower():
            self.left, self._chunk_left = None, 0
        elif length:
            self.left = int(length)
        else:
            self.left, self._stays_open = None, False
        return self.status >= 200

    def _next_chunk(self) -> Steps[None]:
        line = (yield from self._until(b"\r\n")) or (yield from self._until(b"\r\n"))
        size = line.partition(b";")[0].strip()
        if not size or size.strip(b"0123456789abcdefABCDEF"):
            raise OSError("the response is not HTTP")
        self._chunk_left = int(size, 16)
        if not self._chunk_left:
            while (yield from self._until(b"\r\n")):  # the trailers
                pass
            self.left = 0

    def _until(self, mark: bytes) -> Steps[bytes]:
        while mark not in self._received:
            if len(self._received) > _MAX_HEAD_BYTES:
                raise OSError("the response is not HTTP")
            if not (more := (yield from self._when_ready(self._socket.recv, _RECEIVE_BYTES))):
                raise ConnectionError("the server closed the connection")
            self._received += more
        before, _, self._received = self._received.partition(mark)
        return before

    def _when_ready(
        self, call: Callable[[Any], Any], argument: Any, events: int = select.POLLIN
    ) -> Steps[Any]:
        while True:
            try:
                return call(argument)
            except BlockingIOError:
                needed = events
            except ssl.SSLWantReadError:
                needed = select.POLLIN
            except ssl.SSLWantWriteError:
                needed = select.POLLOUT
            yield from self._wait(needed)

    def _wait(self, events: int) -> Steps[None]:
        if not (yield self._socket.fileno(), events, self.timeout_s):
            raise TimeoutError("timed out")


@functools.lru_cache(maxsize=64)
def _resolve(host: str, port: int, period: int) -> dict[int, list[Any]]:
    """Return a host's addresses by family. A lookup blocks a whole queue, so one serves for a `period`."""
    addresses: dict[int, list[Any]] = {}
    try:
        for family, *_, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
            addresses.setdefault(family, []).append(address)
    except UnicodeError:
        raise OSError(f"{host} is no host's name") from None
    return addresses
