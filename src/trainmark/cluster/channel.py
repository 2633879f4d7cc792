"""Messages between the supervisor and the processes that it starts, over sockets that only they hold."""

import pickle
import socket
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

_LENGTH = struct.Struct("!Q")
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Heartbeat:
    """A rank's state, which it sends at intervals. `worker/heartbeat.py` says how it is measured."""

    phase: str = "starting"
    done: float | None = None
    """The fraction of its work that the rank has finished, if it reports one."""
    activity: int = 0
    """This number changes whenever the rank has made progress."""
    ticks: int = 0
    """The steps and phases begun. Of ranks that run the same code, the one with the fewest is behind."""
    in_collective: bool = False
    idle: bool = False
    """Whether the rank is idle on purpose while other ranks work."""
    stack: str = ""
    timeout_s: float | None = None
    """The deadline for the next heartbeat, if that is shorter than the job's timeout."""


@dataclass(frozen=True)
class Reported:
    """A partial result, which a rank sends before it returns."""

    value: object


@dataclass(frozen=True)
class Logged:
    at: float  # on the supervisor's monotonic clock
    logger: str
    level: int
    text: str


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
    """Length-prefixed pickles. `poll` never waits for the rest of one, so a frozen peer cannot block it."""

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
        """Read once, and return the messages that are now complete. Raise EOFError if the peer is gone."""
        self._read()
        return self.pending()

    def pending(self) -> list[Any]:
        """Return the complete messages that are already in the buffer."""
        messages = []
        while self._has_message():
            messages.append(self._take())
        return messages

    def receive(self) -> Any:
        while not self._has_message():
            self._read()
        return self._take()

    def is_closed(self) -> bool:
        """Check, without blocking, whether the peer has closed the connection."""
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

    def _message_end(self) -> int:
        return _LENGTH.size + int(_LENGTH.unpack_from(self._buffer)[0])

    def _has_message(self) -> bool:
        return len(self._buffer) >= _LENGTH.size and len(self._buffer) >= self._message_end()

    def _take(self) -> Any:
        end = self._message_end()
        with memoryview(self._buffer) as view:
            message = pickle.loads(view[_LENGTH.size : end])
        del self._buffer[:end]
        return message


class RankChannels(NamedTuple):
    to_server: Channel
    """The fork server reports the rank's start and exit here, and kills the rank when this is shut down."""
    to_rank: Channel
