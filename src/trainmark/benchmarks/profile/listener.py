"""The socket on which the ranks report. Nothing is read from a connection but its key until that is right."""

import contextlib
import hmac
import secrets
import selectors
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from trainmark.benchmarks.profile.attach.connection import greeting
from trainmark.cluster.host import facts, network

_MAX_LINE_BYTES = 64 * 2**20
_READ_BYTES = 2**20
_KEY_WITHIN_S = 30.0


@dataclass(eq=False)
class Connection:
    socket: socket.socket
    opened_s: float
    buffer: bytearray = field(default_factory=bytearray)
    has_key: bool = False

    def send(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            self.socket.send(data)


class Listener:
    def __init__(self) -> None:
        self._key = secrets.token_hex(16)
        is_dual = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if is_dual else socket.AF_INET
        self._server = socket.create_server(("", 0), family=family, backlog=4096, dualstack_ipv6=is_dual)
        self._server.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._server, selectors.EVENT_READ)
        self._connections: set[Connection] = set()

    @property
    def invitation(self) -> dict[str, object]:
        addresses = [each.address for each in network.interfaces()]
        port = self._server.getsockname()[1]
        return {"host": facts.name(), "addresses": addresses, "port": port, "key": self._key}

    def lines(self, within_s: float) -> Iterator[tuple[Connection, bytes | None]]:
        """Wait for input, and yield each whole line. None says that a connection has closed."""
        for key, _ in self._selector.select(within_s):
            if key.data is None:
                self._accept()
            else:
                yield from self._read(key.data)
        too_old_s = time.monotonic() - _KEY_WITHIN_S
        for each in [each for each in self._connections if not each.has_key and each.opened_s < too_old_s]:
            self._drop(each)

    def close(self) -> None:
        for each in list(self._connections):
            self._drop(each)
        self._selector.close()
        self._server.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection = Connection(self._server.accept()[0], time.monotonic())
                connection.socket.setblocking(False)
                self._selector.register(connection.socket, selectors.EVENT_READ, connection)
                self._connections.add(connection)
                connection.send(greeting(self._key))

    def _read(self, connection: Connection) -> Iterator[tuple[Connection, bytes | None]]:
        try:
            data = connection.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        connection.buffer += data
        if not connection.has_key and len(connection.buffer) > len(self._key):
            if not hmac.compare_digest(connection.buffer[: len(self._key)], self._key.encode()):
                return self._drop(connection)
            del connection.buffer[: len(self._key) + 1]
            connection.has_key = True
        if connection.has_key and b"\n" in data:
            *whole, connection.buffer = connection.buffer.split(b"\n")
            yield from ((connection, bytes(line)) for line in whole)
        if not data or len(connection.buffer) > _MAX_LINE_BYTES:
            self._drop(connection)
            yield connection, None

    def _drop(self, connection: Connection) -> None:
        self._selector.unregister(connection.socket)
        self._connections.remove(connection)
        connection.socket.close()
