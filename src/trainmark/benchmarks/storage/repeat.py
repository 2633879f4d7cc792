"""The command that repeats a workload's run: its keys, less those that the preset or the file supplies."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainmark.benchmarks.base import Command
from trainmark.core import keys
from trainmark.core.errors import UsageError
from trainmark.core.result import Result
from trainmark.workload.reading import read_workload
from trainmark.workload.schema import Workload

_MAX_ROUNDS = 3


def repeat(result: Result, command: Command) -> None:
    stored: dict[str, Any] = result.settings
    source = str(stored["workload"]) if can_read(str(stored["workload"]), command) else "default"
    command.words = ["io", source]
    command.values = changed_keys(stored, lambda each: read_workload(source, each).workload)
    command.values.pop("ranks", None)
    if result.benchmarks == ["io-plan"]:
        command.options.append("--plan")
    if stored.get("find_max"):
        command.options.append("--find-max")
    swept = stored.get("sweep") or {}
    for key, values in swept.items():
        command.values.pop(key, None)
        command.options += ["--sweep", f"{key}={','.join(map(_typed, values))}"]
    # To a search, -n is a ceiling, and the stored ranks are 1 where it had none.
    if "ranks" not in swept and (
        not stored.get("find_max")
        or stored["ranks"] > 1
        or any(f.kind == "asked_limit" for f in result.findings)
    ):
        command.options += ["-n", str(stored["ranks"])]
    if stored["output"]["folder"]:
        command.remarks.append("Add --out with a new folder, since output.folder holds this run.")


def _typed(value: object) -> str:
    is_split = isinstance(value, str) and "," in value and not value.startswith(("[", "{"))
    return json.dumps(value) if is_split else str(value)


def can_read(source: str, command: Command) -> bool:
    try:
        if Path(source).is_file() or not Path(source).exists():  # a pipe has been read, and would block
            read_workload(source)
            return True
    except (UsageError, OSError, ValueError):
        pass
    command.remarks.append(f"The workload {source} could not be read again, so its settings are spelled out.")
    return False


def changed_keys(stored: dict[str, Any], build: Callable[[dict[str, Any]], Workload]) -> dict[str, Any]:
    """Find the keys that make `build` give the stored workload. One key can change another's default."""
    wanted, changes = keys.dotted(stored), dict[str, Any]()
    for _ in range(_MAX_ROUNDS):
        try:
            built = keys.dotted(build(keys.flatten(changes)).model_dump(mode="json"))
        except UsageError:  # a redacted value need not be a valid one
            break
        if not (more := {key: wanted[key] for key in built if wanted.get(key, built[key]) != built[key]}):
            break
        changes |= more
        if "inject.slow_rank" in changes:
            changes["inject.slow_by"] = wanted["inject.slow_by"]
    return changes
