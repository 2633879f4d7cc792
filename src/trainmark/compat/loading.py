"""`trainmark.load`: read a run's result, or the output of nccl-tests as if it were one."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from trainmark.core import folder
from trainmark.core.errors import UsageError
from trainmark.core.result import Result
from trainmark.core.units import format_bytes

MAX_LOG_BYTES = 256 * 2**20
_JSON = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")
_LOG_MARKS = (b"algbw", b"nThread", b"Collective test starting")


def load(path: str | os.PathLike[str]) -> Result:
    """Read a run's folder, its `result.json`, or the log or JSON file of nccl-tests or rccl-tests."""
    with folder.opened(path) as (file, stream):
        data = stream.read(MAX_LOG_BYTES + 1)
        if is_json := bool(_JSON.match(data)):
            data += stream.read()
    if not data.strip():
        raise UsageError(f"{file} is empty")
    if is_json and (b'"schema"' in data or b'"nccl_version"' not in data):
        return folder.from_json(data, file)
    if len(data) > MAX_LOG_BYTES:
        raise UsageError(
            f"{file} is over {format_bytes(MAX_LOG_BYTES)}, the limit for a log of nccl-tests; "
            "remove the lines that hold 'NCCL INFO'"
        )
    if not (is_json or any(mark in data for mark in _LOG_MARKS)):
        try:
            return folder.from_json(data, file)
        except UsageError as error:
            raise UsageError(f"{error}. Nor is it a log of nccl-tests in UTF-8") from None
    return _from_log(data.decode("utf-8-sig", errors="replace"), file, is_json=is_json)


def load_each(paths: Iterable[str | os.PathLike[str]]) -> list[tuple[str, Result]]:
    """The runs of `--from`, each after its path."""
    return [(os.fspath(each), load(each)) for each in paths]


def _from_log(text: str, file: Path, *, is_json: bool) -> Result:
    # These are imported late, since every rank that uses `Trainer` imports this module.
    from trainmark.compat.nccl_tests import json_log, text_log
    from trainmark.compat.nccl_tests.result import to_result

    try:
        return to_result([json_log.read(text)] if is_json else text_log.read(text), file.name)
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None
