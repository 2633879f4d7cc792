"""Keep runs from changing what another run is using, in a folder or in an object store.

A run puts a small file there whose name says who it is and what it does, and then lists the files of the
others. That needs only create, list and remove. `flock` would not do: object stores lack it, and some network
file systems either lack it or grant it on each host separately.

A holder that was killed leaves its file. On its own host that is seen at once, because the process is gone.
Another host watches the file, which a living holder rewrites every few seconds. No clocks are compared.

A folder that is copied or renamed takes the file along, where nobody rewrites it. So the name also says
which folder was locked, and a file that is found anywhere else is watched as another host's is.
"""

import contextlib
import errno
import hashlib
import logging
import os
import platform
import random
import re
import threading
import time
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Protocol

from trainmark.core import owned, stalls

Use = Literal["read", "add", "replace"]
"""What a run does with the files. Many may read while one adds, but one that replaces must be alone."""

RENEW_S = 5.0
EXPIRY_S = 30.0

_EXCLUDES = {"read": ("replace",), "add": ("add", "replace"), "replace": ("read", "add", "replace")}
_ENTRY = re.compile(
    r"\.trainmark-lock\.(?P<subject>\w+)\.(?P<use>read|add|replace)\.(?P<host>[\w-]*)\.(?P<pid>\d{1,9})"
    r"\.(?P<machine>\w+)\.(?P<started>\d+)\.(?P<token>\w+)\.(?P<folder>\w+)"
)
_NO_FOLDER = "store"
_ATTEMPTS = 6
_WATCH_S = 0.25
_LOG = logging.getLogger(__name__)


class LockedError(OSError):
    """Another run holds the lock, or has taken it over. `strerror` says which."""


class Place(Protocol):
    """Where the locks' files are kept. The methods raise OSError."""

    def names(self) -> Iterable[str]: ...

    def read(self, name: str) -> bytes: ...

    def write(self, name: str, data: bytes) -> None: ...

    def remove(self, name: str) -> None: ...


class InFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def identity(self) -> str:
        """Tell this folder from its copies. Another host, or another mount, may get another answer."""
        return _digest(os.path.realpath(self._folder), self._folder.stat().st_ino)

    def names(self) -> Iterable[str]:
        return (path.name for path in self._folder.iterdir())

    def read(self, name: str) -> bytes:
        with stalls.open_to_read(self._folder / name) as file:
            return file.read(64)

    def write(self, name: str, data: bytes) -> None:
        with contextlib.suppress(FileExistsError):
            (self._folder / name).touch(exist_ok=False)
        with owned.reopen(self._folder / name) as file:
            file.truncate(0)
            file.write(data)

    def remove(self, name: str) -> None:
        owned.remove(self._folder / name, owned.any_file)


class Lock:
    """One run's hold on a `subject` in a place, which may hold a result, data and checkpoints at once.

    `hold` and `check` touch the file system, so the supervisor calls them under a `stalls.Deadline`.
    """

    def __init__(self, place: Place, subject: str) -> None:
        self._place, self._subject, self._token = place, subject, uuid.uuid4().hex[:12]
        self._name: str | None = None
        self._mutex, self._released = threading.Lock(), threading.Event()
        self._renewed_at = 0.0
        self._dead: set[str] = set()
        self._folder = _NO_FOLDER

    def hold(self, use: Use) -> None:
        """Take the lock, or change its use. If that raises LockedError, the earlier use still holds."""
        host = re.sub(r"[^\w-]", "_", platform.node().partition(".")[0], flags=re.ASCII)[:63]
        who = f"{host}.{os.getpid()}.{_machine()}.{_started(os.getpid())}.{self._token}"
        self.check()
        if self._name and self._name.startswith(f".trainmark-lock.{self._subject}.{use}."):
            return
        try:
            self._folder = self._place.identity() if isinstance(self._place, InFolder) else _NO_FOLDER
            self._take(use, f".trainmark-lock.{self._subject}.{use}.{who}.{self._folder}")
        except OSError as error:
            if use != "read" or isinstance(error, LockedError | stalls.StalledError):
                raise
            self._drop()  # a user who may only read the data goes without a lock

    def check(self) -> None:
        """Raise LockedError if the lock was lost, as it can be while this process is suspended."""
        with self._mutex:
            if self._name and time.monotonic() - self._renewed_at >= RENEW_S:
                if self._name not in self._place.names():
                    raise LockedError(errno.EBUSY, "this run's lock is gone, so another may have been there")
                with contextlib.suppress(OSError):  # a full disk must not keep a run from cleaning up
                    self._place.write(self._name, uuid.uuid4().hex.encode())
                self._renewed_at = time.monotonic()

    def release(self) -> None:
        """This never raises, and waits only briefly for a file system that has stalled."""
        self._released.set()
        if self._name:
            with contextlib.suppress(stalls.StalledError):
                stalls.Deadline("it", stalls.SHORTEST_S).run(self._drop)

    def _drop(self) -> None:
        self._released.set()
        with self._mutex:
            name, self._name = self._name, None
            if name:
                self._discard(name)

    def _take(self, use: Use, name: str) -> None:
        # Two runs that come at once see each other. Both step back, for different times.
        for attempt in range(_ATTEMPTS):
            if rival := self._living_rival(use):
                break
            try:
                self._place.write(name, b"")
                names = list(self._place.names())
                if not (rival := next(iter(self._rivals(use, names)), None)):
                    if name in names:  # a plug-in's store that keeps nothing cannot be locked
                        self._keep(name)
                    return
            finally:
                if self._name != name:
                    self._discard(name)
            time.sleep(random.SystemRandom().uniform(0, 0.05 * 2**attempt))
        assert rival
        doing = {"read": "reading", "add": "generating", "replace": "writing"}[rival["use"]]
        raise LockedError(
            errno.EBUSY, f"another run is {doing} there (process {rival['pid']} on {rival['host']})"
        )

    def _keep(self, name: str) -> None:
        stalls.tick()  # a caller that has given up would never release the lock
        self._drop()
        self._name, self._renewed_at, self._released = name, time.monotonic(), threading.Event()
        threading.Thread(target=self._renew, args=(self._released,), daemon=True).start()

    def _renew(self, released: threading.Event) -> None:
        while not released.wait(RENEW_S):
            with contextlib.suppress(OSError):
                self.check()

    def _rivals(self, use: Use, names: Iterable[str]) -> list[re.Match[str]]:
        """Return the locks that exclude this use. Remove those that are known to have no holder."""
        rivals, machine = [], _machine()
        for entry in filter(None, map(_ENTRY.fullmatch, list(stalls.ticking(names)))):
            pid = int(entry["pid"])
            is_other = entry["subject"] == self._subject and entry["token"] != self._token
            is_own_copy = is_other and pid == os.getpid() and entry["folder"] != self._folder
            if entry["machine"] == machine and (is_own_copy or _started(pid) != int(entry["started"])):
                self._remove_dead(entry[0])
            elif is_other:
                rivals += [entry] if entry["use"] in _EXCLUDES[use] else []
        return [each for each in rivals if each[0] not in self._dead]

    def _living_rival(self, use: Use) -> re.Match[str] | None:
        first_seen: dict[str, tuple[bytes, float]] = {}
        while rivals := self._rivals(use, self._place.names()):
            for rival in rivals:
                name = rival[0]
                try:
                    data = self._place.read(name)
                except FileNotFoundError:
                    continue
                is_alive = rival["machine"] == _machine() and rival["folder"] == self._folder != _NO_FOLDER
                if not first_seen and not is_alive:
                    _LOG.warning(
                        "Waiting up to %d s to see if a run on %s still holds its lock",
                        EXPIRY_S,
                        rival["host"],
                    )
                before, since = first_seen.setdefault(name, (data, time.monotonic()))
                # A rival that is known to be alive gets a moment in case it is about to step back.
                if data != before or (is_alive and time.monotonic() > since + _WATCH_S):
                    return rival
                if time.monotonic() > since + EXPIRY_S:
                    self._remove_dead(name)
            time.sleep(_WATCH_S)
        return None

    def _remove_dead(self, name: str) -> None:
        self._dead.add(name)
        self._discard(name)

    def _discard(self, name: str) -> None:
        with contextlib.suppress(OSError):  # a file that stays, such as another user's, expires
            self._place.remove(name)


def _machine() -> str:
    """Identify the processes whose ids this process can look up: one user's, in one boot of one container."""
    parts = [platform.node(), os.getuid()]
    with contextlib.suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), Path("/proc/self/ns/pid").readlink()]
    return _digest(*parts)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _started(pid: int) -> int | None:
    """Return when a process started, which tells it from a later one with its id. None if it has ended."""
    import psutil  # not at the top, since the reports import this module

    try:
        process = psutil.Process(pid)
        is_alive = process.status() != psutil.STATUS_ZOMBIE
        return abs(round(100 * (process.create_time() - psutil.boot_time()))) if is_alive else None
    except psutil.Error:
        return None
