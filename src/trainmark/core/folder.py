"""A run's folder: `result.json`, and the raw samples beside it."""

import contextlib
import errno
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import ValidationError

from trainmark.core import owned, stalls
from trainmark.core.errors import RunError, UsageError, reason_for, without_os_errors
from trainmark.core.jobs import DEFAULT_TIMEOUT_S
from trainmark.core.locks import InFolder, Lock, LockedError
from trainmark.core.old_results import upgraded
from trainmark.core.result import SCHEMA, Result, Samples
from trainmark.core.secrets import redact

RUNS = Path("runs")
RESULT = "result.json"
SAMPLES = "samples.jsonl"
REPORT = "report.html"
REPORT_START = "<!DOCTYPE html>\n<!-- trainmark report -->\n"
DRAIN = "drain.txt"
DEBUG_LOG = "trainmark.log"
DEBUG_LOG_START = "trainmark debug log\n"

IS_OURS = {
    RESULT: owned.begins_with(r'\s*\{\s*"schema":\s*\d+,\s*"status":'),
    SAMPLES: owned.begins_with(r'\{"benchmark": ?"[^"]*", ?"name": ?"[^"]*", ?"unit":'),
    REPORT: owned.begins_with(REPORT_START),
    DEBUG_LOG: owned.begins_with(DEBUG_LOG_START),
}


def load(path: str | os.PathLike[str]) -> Result:
    """Read a result back from a run's folder, or from its `result.json`."""
    with opened(path) as (file, stream):
        data = stream.read()
    return from_json(data, file)


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[tuple[Path, BinaryIO]]:
    """Open a file, or a folder's `result.json`. A failure to read it becomes a UsageError."""
    file = given = Path(os.path.expanduser(path))
    try:
        file = given / RESULT if stalls.is_folder(given) else given
        with stalls.open_to_read(file, may_be_pipe=file == given) as stream:
            yield file, stream
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None


def from_json(data: bytes, file: Path) -> Result:
    """Parse the result that was read from `file`."""
    try:
        tree = json.loads(data)
        folder = stalls.Deadline("it").run(file.parent.resolve)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is damaged or is not a result: {error}") from None
    if not isinstance(tree, dict) or not isinstance(tree.get("schema"), int):
        raise UsageError(f"{file} is not a trainmark result: it has no schema number")
    if tree["schema"] > SCHEMA:
        raise UsageError(
            f"{file} has format {tree['schema']}, and this version reads up to {SCHEMA}; upgrade trainmark"
        )
    try:
        return Result.model_validate(upgraded(tree) | {"folder": folder})
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{file} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def to_json(result: Result) -> str:
    return json.dumps(result.model_dump(mode="json"), indent=1, allow_nan=False) + "\n"


def refuse_occupied(
    path: Path, overwrite: bool, timeout_s: float = DEFAULT_TIMEOUT_S, *, lists_hosts: bool = False
) -> None:
    """Raise UsageError if a run could not have this folder. This changes nothing."""
    path = Path(os.path.expanduser(path))
    with _refusing(path):
        stalls.Deadline("it", timeout_s).run(_refuse_occupied, path, overwrite)
        if lists_hosts:
            stalls.Deadline("it", timeout_s).run(owned.refuse_foreign, path / DRAIN, _is_drain_list(path))


@contextlib.contextmanager
def reopened(result: Result) -> Iterator[stalls.Deadline]:
    """Hold the folder of a run that has ended, to add files to it. Raise OSError if another run has it."""
    assert result.folder
    stated = result.settings.get("timeout")
    deadline = stalls.Deadline("it", stated if isinstance(stated, int | float) else DEFAULT_TIMEOUT_S)
    lock = Lock(InFolder(result.folder), "result")
    try:
        deadline.run(_take_back, lock, result.folder, result.started)
        yield deadline
    finally:
        lock.release()


class RunFolder:
    """Writes a run's result and samples, and keeps other runs out until it is closed.

    It also removes an earlier run's report, debug log and `drain.txt`, which would be taken for this run's.
    """

    def __init__(
        self, path: Path | None, name: str, overwrite: bool, timeout_s: float = DEFAULT_TIMEOUT_S
    ) -> None:
        self._samples_bytes, self._deadline = 0, stalls.Deadline("it", timeout_s)
        self._started: datetime | None = None
        self._drain_text = ""
        self._lock: Lock | None = None
        path = path and Path(os.path.expanduser(path))
        try:
            with _refusing(path or RUNS):
                self._deadline.run(self._open, path, name, overwrite)
        except BaseException:
            self.close()
            raise

    def __getstate__(self) -> dict[str, Any]:
        """A lock belongs to one process. After a restart, `rewind` takes a new one."""
        return self.__dict__ | {"_lock": None}

    def add(self, samples: Samples, secrets: list[str]) -> None:
        line = _line(samples, secrets)

        def append() -> None:
            with owned.reopen(self.path / SAMPLES) as file:
                file.write(line.encode())
                self._samples_bytes = file.tell()

        self._change(append)

    def replace_samples(self, samples: Iterable[Samples], secrets: list[str]) -> None:
        """Replace `samples.jsonl` atomically, for a run that keeps its samples to a fixed amount."""
        text = "".join(_line(each, secrets) for each in samples)
        self._change(lambda: owned.write_text(self.path / SAMPLES, text, IS_OURS[SAMPLES]))

    def close(self) -> None:
        """Let other runs have the folder."""
        if self._lock:
            self._lock.release()

    def rewind(self) -> None:
        """Take the folder back after a restart, and drop the samples added since this object was pickled."""
        self._lock = lock = Lock(InFolder(self.path), "result")

        def truncate() -> None:
            _take_back(lock, self.path, self._started)
            with owned.reopen(self.path / SAMPLES) as file:
                file.truncate(self._samples_bytes)

        self._change(truncate)

    def save(self, result: Result) -> None:
        """Replace `result.json` atomically."""
        text, self._started = to_json(result), result.started
        self._change(lambda: owned.write_text(self.path / RESULT, text, IS_OURS[RESULT]))
        if result.drain is not None:
            earlier, lines = self._drain_text.encode(), _drain_text(result.drain)
            self._change(lambda: owned.write_text(self.path / DRAIN, lines, lambda f: f.read() == earlier))
            self._drain_text = lines

    def _open(self, path: Path | None, name: str, overwrite: bool) -> None:
        self.path = Path(os.path.realpath(path or _new_folder(name)))
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = Lock(InFolder(self.path), "result")
        self._lock.hold("replace")
        _refuse_occupied(self.path, overwrite)
        owned.remove(self.path / DRAIN, _is_drain_list(self.path))
        owned.write_text(self.path / SAMPLES, "", IS_OURS[SAMPLES])
        for earlier in (REPORT, DEBUG_LOG):
            owned.remove(self.path / earlier, IS_OURS[earlier])

    def _change(self, work: Callable[[], None]) -> None:
        def checked() -> None:  # in one call, since each call starts a thread
            assert self._lock
            self._lock.check()
            stalls.tick()
            work()

        with without_os_errors(f"save to {self.path}", RunError):
            self._deadline.run(checked)


def _line(samples: Samples, secrets: list[str]) -> str:
    return (
        samples.model_copy(update={"labels": redact(dict(samples.labels), secrets)}).model_dump_json() + "\n"
    )


def _refuse_occupied(path: Path, overwrite: bool) -> None:
    if path.exists() and not path.is_dir():
        raise UsageError(f"{path} is a file; give --out a folder")
    for name in (RESULT, SAMPLES, REPORT):
        if not overwrite and os.path.lexists(path / name):
            raise UsageError(f"{path} already holds {name}; choose another --out, or add --overwrite")
    for name in (RESULT, SAMPLES):
        owned.refuse_foreign(path / name, IS_OURS[name])


def _drain_text(hosts: list[str]) -> str:
    return "".join(f"{name}\n" for name in hosts)


def _is_drain_list(folder: Path) -> owned.IsOurs:
    """The file has no room for a mark, so it is ours only if it lists what the result beside it does."""

    def is_ours(file: BinaryIO) -> bool:
        try:
            expected = _drain_text(load(folder).drain or []).encode()
        except UsageError:
            return False
        return file.read(len(expected) + 1) == expected

    return is_ours


def _take_back(lock: Lock, folder: Path, started: datetime | None) -> None:
    lock.hold("replace")
    try:
        is_same_run = load(folder).started == started
    except UsageError:
        is_same_run = False
    if not is_same_run:
        raise LockedError(errno.EBUSY, "the result there is no longer this run's")


@contextlib.contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"cannot write to {path}: {reason_for(error)}; choose another output folder"
        ) from None


def _new_folder(name: str) -> Path:
    RUNS.mkdir(exist_ok=True)
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{name}"
    attempts = itertools.count(2)
    path = RUNS / stem
    while True:
        try:
            path.mkdir()
        except FileExistsError:
            path = RUNS / f"{stem}-{next(attempts)}"
        else:
            return path
