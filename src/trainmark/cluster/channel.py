"""Messages between the supervisor and the processes that it starts, over sockets that only they hold."""

import pickle
import socket
import struct
from dataclasses import dataclass
from typing import Any

_LENGTH = struct.Struct("!Q")
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Heartbeat:
    """Where a rank is. `activity` changes whenever its work moves on."""

    phase: str = "starting"
    done: float | None = None
    """The finished share of the rank's work, if it says."""
    activity: int = 0
    updates: int = 0
    """Steps and phases begun. Of ranks that run the same code, the one with the fewest is behind."""
    waiting: bool = False
    """It is inside a collective, so it is held up by another rank."""
    parked: bool = False
    """It is idle on purpose while other ranks work."""
    stack: str = ""
    limit_s: float | None = None
    """A shorter deadline for the next heartbeat than the job's."""


@dataclass(frozen=True)
class Reported:
    """Something that a rank has finished, sent ahead of its value."""

    value: object


@dataclass(frozen=True)
class Returned:
    value: bytes


@dataclass(frozen=True)
class Raised:
    at: float
    phase: str
    reason: str
    traceback: str


class Channel:
    """Length-prefixed messages. `poll` never waits for the rest of one, so a frozen peer cannot block it."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._buffer = bytearray()

    def send(self, message: object) -> None:
        data = pickle.dumps(message, protocol=pickle.HIGHEST_PROTOCOL)
        self.socket.sendall(_LENGTH.pack(len(data)))
        view = memoryview(data)
        # A socket's timeout covers a whole sendall, and a large message may rightly take longer.
        for start in range(0, len(view), _CHUNK_BYTES):
            self.socket.sendall(view[start : start + _CHUNK_BYTES])

    def poll(self) -> list[Any]:
        """Read once, and return the messages that are now whole. Raises EOFError when the peer is gone."""
        self._read()
        return self.pending()

    def pending(self) -> list[Any]:
        """The whole messages that have been read and not yet taken."""
        messages = []
        while self._has_message():
            messages.append(self._take())
        return messages

    def receive(self) -> Any:
        while not self._has_message():
            self._read()
        return self._take()

    def is_closed(self) -> bool:
        """Whether the peer has gone. It does not wait."""
        self.socket.settimeout(0)
        try:
            return not self.socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def _read(self) -> None:
        try:
            data = self.socket.recv(_CHUNK_BYTES)
        except OSError as error:
            if error.errno is None:  # the socket's own timeout, as opposed to a connection that broke
                raise
            data = b""
        if not data:
            raise EOFError
        self._buffer += data

    def _end(self) -> int:
        return _LENGTH.size + int(_LENGTH.unpack_from(self._buffer)[0])

    def _has_message(self) -> bool:
        return len(self._buffer) >= _LENGTH.size and len(self._buffer) >= self._end()

    def _take(self) -> Any:
        end = self._end()
        with memoryview(self._buffer) as view:
            message = pickle.loads(view[_LENGTH.size : end])
        del self._buffer[:end]
        return message
