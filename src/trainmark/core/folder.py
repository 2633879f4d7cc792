"""A run's folder: `result.json`, and the raw samples beside it."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import TextIO

from pydantic import ValidationError

from trainmark.core.errors import RunError, UsageError
from trainmark.core.old_results import upgraded
from trainmark.core.result import SCHEMA, Result, Samples
from trainmark.core.secrets import redact_text

RESULT = "result.json"
SAMPLES = "samples.jsonl"
REPORT = "report.html"
REPORT_START = "<!DOCTYPE html>\n<!-- trainmark report -->\n"
DEBUG_LOG = "trainmark.log"
DEBUG_LOG_START = "trainmark debug log\n"


def load(path: str | os.PathLike[str]) -> Result:
    """Read a result back from a run's folder, or from its `result.json`."""
    file = Path(path) / RESULT if Path(path).is_dir() else Path(path)
    try:
        tree = json.loads(file.read_bytes())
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
        return Result.model_validate(upgraded(tree) | {"folder": file.parent.resolve()})
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{file} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def to_json(result: Result) -> str:
    return json.dumps(result.model_dump(mode="json"), indent=1, allow_nan=False) + "\n"


def refuse_occupied(path: Path, overwrite: bool) -> None:
    if os.path.exists(path) and not os.path.isdir(path):  # noqa: PTH110, PTH112 (these never raise)
        raise UsageError(f"{path} is a file; give --out a folder")
    for name in (RESULT, SAMPLES, REPORT):
        if not overwrite and os.path.lexists(path / name):
            raise UsageError(f"{path} already holds {name}; choose another --out, or add --overwrite")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """Open a text file that replaces `path` atomically, unless the block raises."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class RunFolder:
    """Writes a run's result and samples. It also removes an earlier run's report and debug log."""

    def __init__(self, path: Path | None, name: str, overwrite: bool) -> None:
        self._samples_bytes = 0
        try:
            self.path = (_new_folder(name) if path is None else path).resolve()
            self.path.mkdir(parents=True, exist_ok=True)
            refuse_occupied(self.path, overwrite)
            # Exclusive, so that of two runs that race for a folder only one gets it.
            (self.path / SAMPLES).open("w" if overwrite else "x").close()
            _remove_if_ours(self.path / REPORT, REPORT_START)
            _remove_if_ours(self.path / DEBUG_LOG, DEBUG_LOG_START)
        except OSError as error:
            raise UsageError(
                f"cannot write to {error.filename or path}: {error.strerror}; choose another output folder"
            ) from None

    def add(self, samples: Samples, secrets: list[str]) -> None:
        with self._writing(), (self.path / SAMPLES).open("a", encoding="utf-8") as file:
            file.write(redact_text(samples.model_dump_json(), secrets) + "\n")
            self._samples_bytes = file.tell()

    def close(self) -> None:
        """The run has ended."""

    def rewind(self) -> None:
        """Drop the samples that were added to the file after this object was pickled for a restart."""
        with self._writing():
            os.truncate(self.path / SAMPLES, self._samples_bytes)

    def save(self, result: Result) -> None:
        """Replace `result.json` atomically."""
        with self._writing(), replacing(self.path / RESULT) as file:
            file.write(to_json(result))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"cannot save to {self.path}: {error.strerror}") from None


def _remove_if_ours(path: Path, start: str) -> None:
    """An earlier run's file would be taken for this run's, if this run writes none."""
    if path.is_file():
        with path.open("rb") as file:
            is_ours = file.read(len(start)) == start.encode()
        if is_ours:
            path.unlink()


def _new_folder(name: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{name}"
    attempts = itertools.count(2)
    path = Path("runs", stem)
    while True:
        try:
            path.mkdir()
        except FileExistsError:
            path = Path("runs", f"{stem}-{next(attempts)}")
        else:
            return path
