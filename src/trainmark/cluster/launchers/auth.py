"""Connections between a job's processes on several hosts.

Messages are pickles, so each side proves that it holds the job's key before it is believed.
"""

import contextlib
import hmac
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any

from trainmark.cluster.channel import Channel

_GREETING = b"trainmark\n"
_NONCE_BYTES = _PROOF_BYTES = 32
_HANDSHAKE_S = 20.0
# A host that has gone sends no goodbye. These notice within a minute.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 8}


class AuthListener:
    """Listens on the first free port of `ports`, and hands each caller's first message to `admit`."""

    def __init__(
        self, address: str, ports: Sequence[int], key: bytes, admit: Callable[[Any, Channel], None]
    ) -> None:
        self._key, self._admit = key, admit
        self.strangers: set[str] = set()
        """The addresses of callers with another key."""
        for port in ports:
            try:
                self._listener = socket.create_server((address, port), backlog=65535)
                break
            except OSError:
                if port == ports[-1]:
                    raise
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, name="trainmark-door", daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                with contextlib.suppress(ConnectionError):
                    threading.Thread(target=self._greet, args=self._listener.accept(), daemon=True).start()

    def _greet(self, connection: socket.socket, caller: tuple[str, int]) -> None:
        try:
            _tune(connection)
            connection.sendall(_GREETING + (ours := secrets.token_bytes(_NONCE_BYTES)))
            theirs, proof = _read(connection, _NONCE_BYTES), _read(connection, _PROOF_BYTES)
            if not hmac.compare_digest(proof, _proof(self._key, b"caller", ours, theirs)):
                self.strangers.add(caller[0])
                raise EOFError
            connection.sendall(_proof(self._key, b"door", ours, theirs))
            channel = Channel(connection)
            message = channel.receive()
        except (EOFError, OSError):
            connection.close()
        else:
            self._admit(message, channel)


def knock(address: str, port: int, key: bytes, message: object, patience_s: float = _HANDSHAKE_S) -> Channel:
    """Raises OSError unless a door with this key lets the message in."""
    connection = socket.socket()
    try:
        _tune(connection)
        connection.settimeout(patience_s)
        connection.connect((address, port))
        if _read(connection, len(_GREETING)) != _GREETING:
            raise ConnectionError("another program holds the port")
        connection.settimeout(_HANDSHAKE_S)
        theirs, ours = _read(connection, _NONCE_BYTES), secrets.token_bytes(_NONCE_BYTES)
        connection.sendall(ours + _proof(key, b"caller", theirs, ours))
        if not hmac.compare_digest(_read(connection, _PROOF_BYTES), _proof(key, b"door", theirs, ours)):
            raise EOFError
        channel = Channel(connection)
        channel.send(message)
    except BaseException as error:
        connection.close()
        if isinstance(error, EOFError):
            raise PermissionError("it belongs to another job, or has another TRAINMARK_SECRET") from None
        raise
    connection.settimeout(None)
    return channel


def _proof(key: bytes, *parts: bytes) -> bytes:
    return hmac.digest(key, b"".join(parts), "sha256")


def _tune(connection: socket.socket) -> None:
    connection.settimeout(_HANDSHAKE_S)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _read(connection: socket.socket, size_bytes: int) -> bytes:
    """No more than was asked for, since the socket may be handed to another process."""
    data = b""
    while len(data) < size_bytes:
        if not (more := connection.recv(size_bytes - len(data))):
            raise EOFError
        data += more
    return data
