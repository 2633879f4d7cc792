"""Authenticated connections between a job's processes on several hosts.

Messages are pickles, so each side proves by HMAC that it holds the job's key before the other reads one.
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
# These must not change: a process of another version has to get in, to be told that the versions differ.
_CLIENT, _SERVER = b"caller", b"door"
_NONCE_BYTES = _PROOF_BYTES = 32
_HANDSHAKE_S = 20.0
# A host that crashes does not close its connections. TCP keep-alive detects that within a minute.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 8}


class PortTakenError(ConnectionError):
    """Something listens on the port, and it is not this job's rank 0."""


class AuthListener:
    """Listens on the first free port of `ports`. `on_connect` gets a client's first message and address."""

    def __init__(
        self, address: str, ports: Sequence[int], key: bytes, on_connect: Callable[[Any, str, Channel], None]
    ) -> None:
        self._key, self._on_connect = key, on_connect
        self.rejected_addresses: set[str] = set()
        for port in ports:
            try:
                self._listener = socket.create_server((address, port), backlog=65535)
                break
            except OSError:
                if port == ports[-1]:
                    raise
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, name="trainmark-listener", daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                with contextlib.suppress(ConnectionError):
                    threading.Thread(target=self._verify, args=self._listener.accept(), daemon=True).start()

    def _verify(self, connection: socket.socket, peer: tuple[str, int]) -> None:
        try:
            _set_options(connection)
            connection.sendall(_GREETING + (ours := secrets.token_bytes(_NONCE_BYTES)))
            theirs, proof = _read(connection, _NONCE_BYTES), _read(connection, _PROOF_BYTES)
            if not hmac.compare_digest(proof, _proof(self._key, _CLIENT, ours, theirs)):
                if theirs.startswith(_GREETING):  # and not a port scanner
                    self.rejected_addresses.add(peer[0])
                raise EOFError
            connection.sendall(_proof(self._key, _SERVER, ours, theirs))
            channel = Channel(connection)
            message = channel.receive()
        except (EOFError, OSError):
            connection.close()
        else:
            self._on_connect(message, peer[0], channel)


def connect(address: str, port: int, key: bytes, message: object, timeout_s: float = _HANDSHAKE_S) -> Channel:
    """Connect to an AuthListener and send it `message`. Raise OSError on failure, as for a wrong key."""
    connection = socket.socket()
    try:
        _set_options(connection)
        connection.settimeout(timeout_s)
        connection.connect((address, port))
        _expect_greeting(connection)
        connection.settimeout(_HANDSHAKE_S)
        theirs = _read(connection, _NONCE_BYTES)
        ours = _GREETING + secrets.token_bytes(_NONCE_BYTES - len(_GREETING))
        connection.sendall(ours + _proof(key, _CLIENT, theirs, ours))
        if not hmac.compare_digest(_read(connection, _PROOF_BYTES), _proof(key, _SERVER, theirs, ours)):
            raise EOFError
        channel = Channel(connection)
        channel.send(message)
    except BaseException as error:
        connection.close()
        if isinstance(error, EOFError):
            raise PortTakenError("it belongs to another job, or has another TRAINMARK_SECRET") from None
        raise
    connection.settimeout(None)
    return channel


def _expect_greeting(connection: socket.socket) -> None:
    try:
        with contextlib.suppress(TimeoutError):
            if _read(connection, len(_GREETING)) == _GREETING:
                return
    except EOFError:  # as a proxy does, such as a pod's sidecar, until rank 0 listens
        raise ConnectionError("the connection was closed") from None
    raise PortTakenError("another program holds the port; choose another MASTER_PORT")


def _proof(key: bytes, *parts: bytes) -> bytes:
    return hmac.digest(key, b"".join(parts), "sha256")


def _set_options(connection: socket.socket) -> None:
    connection.settimeout(_HANDSHAKE_S)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _read(connection: socket.socket, size_bytes: int) -> bytes:
    """Read exactly this many bytes and buffer none, since the socket may be handed to another process."""
    data = b""
    while len(data) < size_bytes:
        if not (more := connection.recv(size_bytes - len(data))):
            raise EOFError
        data += more
    return data
