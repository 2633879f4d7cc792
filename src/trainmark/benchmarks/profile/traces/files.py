"""Find trace files, and read their events a piece at a time, so that a file of any size fits in memory."""

import contextlib
import gzip
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn

import msgspec

from trainmark.core import stalls
from trainmark.core.errors import UsageError
from trainmark.core.units import format_bytes, natural_order

_SUFFIXES = (".json", ".gz", ".zip")
_KEPT_KEYS = ("distributedInfo", "deviceProperties", "host_name", "baseTimeNanoseconds")
_PIECE_CHARS, _CUT_WITHIN_CHARS = 2**20, 2**14
_MAX_VALUE_CHARS = 32 * 2**20
_BETWEEN_EVENTS = re.compile(r"\}\s*,\s*\{")
_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder(strict=False)  # Kineto does not escape control characters in names


class Event(msgspec.Struct, gc=False):
    """Decoding only these fields is several times as fast as `json` is."""

    cat: str | None = None
    name: Any = None
    ts: float | None = None
    dur: float | None = None
    pid: Any = None
    args: msgspec.Raw = msgspec.Raw(b"{}")


_EVENTS = msgspec.json.Decoder(list[Event], strict=False)


class DamagedError(Exception):
    """The message completes a sentence that begins with the file's name."""


class NoTraceError(DamagedError):
    pass


class Source(NamedTuple):
    path: Path
    member: str = ""
    """Its name within a zip archive."""
    is_named: bool = True
    """The user gave this file, and not a folder or an archive that holds it."""

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else str(self.path)

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[str]]:
        """Whatever goes wrong while it is open becomes a DamagedError."""
        try:
            with contextlib.ExitStack() as stack:
                stream: Any = stack.enter_context(stalls.open_to_read(self.path, may_be_pipe=self.is_named))
                if self.member:
                    stream = stack.enter_context(
                        stack.enter_context(zipfile.ZipFile(stream)).open(self.member)
                    )
                if stream.peek(2).startswith(b"\x1f\x8b"):
                    stream = stack.enter_context(gzip.open(stream))
                yield io.TextIOWrapper(stream, "utf-8-sig", "replace", newline="")
        except EOFError:
            raise DamagedError("is cut short") from None
        except (zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, RuntimeError) as error:
            raise DamagedError(f"is damaged: {error}") from None
        except OSError as error:
            raise DamagedError(f"cannot be read: {error.strerror}") from None


def find(paths: Sequence[Path]) -> list[Source]:
    found: dict[tuple[Path, str], Source] = {}
    for path in paths:
        try:
            own = stalls.Deadline("it").run(_sources, path)
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        if not own:
            raise UsageError(f"{path} holds no trace: no name in it ends in {', '.join(_SUFFIXES)}")
        found = own | found
    return sorted(found.values(), key=lambda each: natural_order(str(each)))


def _sources(path: Path) -> dict[tuple[Path, str], Source]:
    path.stat()
    files = (each for each in stalls.ticking(path.rglob("*")) if _may_be_trace(each.name) and each.is_file())
    sources: dict[tuple[Path, str], Source] = {}
    for file in files if path.is_dir() else [path]:
        members = [""]
        if file.suffix.lower() == ".zip":
            with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
                members = [name for name in archive.namelist() if _may_be_trace(Path(name).name)]
        sources |= {(file.resolve(), name): Source(file, name, file == path and not name) for name in members}
    return sources


def _may_be_trace(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not name.startswith(".")


def _as_events(values: list[Any]) -> list[Event]:
    try:
        return _EVENTS.decode(msgspec.json.encode(values))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise NoTraceError(
            f"is no trace: {str(error).partition(' - at')[0].lower()} among its events"
        ) from None


class Reader:
    """Parses a file of the Trace Event Format: an object with the list `traceEvents`, or that list alone."""

    def __init__(self, stream: IO[str]) -> None:
        self.header: dict[str, Any] = {}
        """What the file says of its rank and its host. Some of that follows the events."""
        self._stream, self._text = stream, ""

    def batches(self) -> Iterator[list[Event]]:
        if not self._peek():
            raise DamagedError("is empty")
        if self._text.startswith("PK\x03\x04"):
            raise DamagedError("is a zip archive that is cut short, or whose name does not end in .zip")
        if self._peek() == "[":
            yield from self._events()
        elif self._peek() == "{":
            yield from self._object()
        else:
            raise NoTraceError("is no trace: it is not JSON")
        if self._peek():
            raise DamagedError("is damaged: more text follows the end of the trace")

    def _object(self) -> Iterator[list[Event]]:
        has_events = False
        while self._take("{,}") != "}":
            if self._peek() == "}":
                continue
            key = self._value()
            self._take(":")
            if key == "traceEvents" and self._peek() == "[":
                has_events = True
                yield from self._events()
            elif (value := self._value()) and key in _KEPT_KEYS:
                self.header[key] = value
        if not has_events:
            raise NoTraceError("is no trace: it has no traceEvents")

    def _events(self) -> Iterator[list[Event]]:
        """Decode many events in one call. A cut that is not between two events never gives valid JSON."""
        self._take("[")
        while self._peek() != "]":
            if len(self._text) < _PIECE_CHARS:
                self._fill()
            cuts = list(_BETWEEN_EVENTS.finditer(self._text, max(0, len(self._text) - _CUT_WITHIN_CHARS)))
            try:
                cut = cuts[-1].start() + 1
                events = _EVENTS.decode(f"[{self._text[:cut]}]")
            except (IndexError, msgspec.DecodeError, RecursionError):
                yield _as_events(self._one_by_one())
            else:
                self._text = self._text[cuts[-1].end() - 1 :]
                yield events
        self._take("]")

    def _one_by_one(self) -> list[Any]:
        """Decode what has been read, and at least one event. This is the slow way, which finds any damage."""
        events, text, at = [], self._text, 0
        with contextlib.suppress(ValueError, RecursionError):
            while True:
                event, end = _DECODER.raw_decode(text, at)
                if not (gap := _BETWEEN_EVENTS.match(text, end - 1)):
                    break
                events.append(event)
                at = gap.end() - 1
        self._text = text[at:]
        events.append(self._value())
        if self._peek() != "]":
            self._take(",")
        return events

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text)
            except RecursionError:
                raise DamagedError("is damaged: it is nested too deeply") from None
            except ValueError as error:
                position = getattr(error, "pos", 0)
                is_cut = position > len(self._text) - 16 or "Unterminated string" in str(error)
                if not is_cut:
                    self._damaged(position)
                if not self._fill():
                    raise DamagedError("is cut short") from None
            else:
                if end < len(self._text) or not self._fill():  # a number may go on
                    self._text = self._text[end:]
                    return value

    def _take(self, expected: str) -> str:
        if not (found := self._peek()):
            raise DamagedError("is cut short")
        if found not in expected:
            self._damaged(0)
        self._text = self._text[1:]
        return found

    def _peek(self) -> str:
        """Skip white space, and return the next character, or nothing at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text)):
            self._text = ""
            if not self._fill():
                return ""
        self._text = self._text[found.start() :]
        return found[0]

    def _fill(self) -> bool:
        if len(self._text) > _MAX_VALUE_CHARS:
            raise DamagedError(
                f"has an event or a key of over {format_bytes(_MAX_VALUE_CHARS)}, which is the limit"
            )
        more = self._stream.read(max(_PIECE_CHARS, len(self._text)))
        self._text += more
        return bool(more)

    def _damaged(self, position: int) -> NoReturn:
        raise DamagedError(f"is damaged: it is not JSON at {self._text[position : position + 30]!r}")
