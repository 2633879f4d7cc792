"""The command that repeats a run: its settings, less those that the defaults and the workload supply."""

import json
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainmark.core import keys
from trainmark.core.errors import UsageError
from trainmark.core.jobs import SCORECARD
from trainmark.core.keys import dotted
from trainmark.core.result import Result
from trainmark.core.secrets import REDACTED
from trainmark.core.units import plural
from trainmark.report import loading, rehearsal, tuning

_BARE = re.compile(r"[\w.+-]+")
_MAX_ROUNDS = 3

Values = dict[str, Any]


def command(result: Result) -> tuple[str, list[str]]:
    """The line for a shell, and what else it takes to repeat the run."""
    remarks: list[str] = []
    words, values = (_workload if loading.is_workload(result) else _training)(result, remarks)
    line = shlex.join(["trainmark", *words, *(f"{key}={typed(value)}" for key, value in values.items())])
    if launcher := result.system.launcher:
        hosts = result.system.hosts
        ranks = plural(sum(each.ranks for each in hosts), "rank")
        remarks.append(f"Start it under {launcher}, with {ranks} on {plural(len(hosts), 'host')}.")
    if REDACTED in line:
        remarks.append(f"Put the secrets back in place of {REDACTED}.")
    return line, remarks


def typed(value: object) -> str:
    """As it follows the `=`, without losing a digit."""
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, list) and all(_BARE.fullmatch(str(each)) for each in value):
        return f"[{','.join(map(typed, value))}]"
    if isinstance(value, list | dict) or (
        isinstance(value, str) and (value != value.strip() or value[:1] in ("", *"[{'\""))
    ):
        return json.dumps(value, ensure_ascii=False)
    return keys.show(value)


def _training(result: Result, remarks: list[str]) -> tuple[list[str], Values]:
    from trainmark.core.settings import Settings

    stored, names = dotted(result.settings), result.benchmarks
    defaults = dotted(Settings().model_dump(mode="json"))
    values = {
        key: value
        for key, value in stored.items()
        if (value != defaults.get(key) or key in result.held) and not key.startswith("io.")
    }
    sizes = (defaults | stored)["ranks"]
    for key in ("ranks", "device", "scenarios"):
        values.pop(key, None)
    if "recovery" in names and "scenarios" in stored:
        staged = sorted({int(each.partition(":")[0]) for each in stored["scenarios"].split(",")})
        # Left out, the default ones shrink to the sizes. Given to recovery alone, they set the sizes.
        by_default = stored["scenarios"] == defaults["scenarios"] and sizes[-1] >= staged[-1]
        if not by_default and (names != ["recovery"] or staged == sizes):
            values["scenarios"] = stored["scenarios"]
    if rehearsal.BENCHMARK in names and "io" in result.settings:
        values |= _rehearsed(result, values, remarks)
    words = ["run", *names]
    if names == [each for each in SCORECARD if each not in stored.get("skip", ())]:
        words = ["validate"]
    elif names == [tuning.BENCHMARK]:
        words = ["tune"]
    return [*words, "-n", ",".join(map(str, sizes)), "--device", result.system.device], values


def _rehearsed(result: Result, values: Values, remarks: list[str]) -> Values:
    from trainmark.benchmarks.rehearsal.workload import PREFIX, read_rehearsed
    from trainmark.core.settings import Settings

    stored: Values = result.settings
    settings = Settings.model_validate({key: stored[key] for key in Settings.model_fields if key in stored})
    own: Values = {}
    if settings.workload and not _can_read(settings.workload, remarks):
        own["workload"] = "default"
        settings = settings.model_copy(update=own)
    if result.benchmarks == [rehearsal.BENCHMARK]:
        # The workload decides these unless they are given, even at their default values.
        own |= {"step_time": settings.step_time} if stored["io"]["train"]["computation_time"] else {}
        own |= {"batch_size": settings.batch_size} if settings.workload else {}
    given = {*values, *own}
    changes = _changes(stored["io"], lambda each: read_rehearsed(settings, given, each).request.workload)
    return own | {PREFIX + key: value for key, value in changes.items()}


def _workload(result: Result, remarks: list[str]) -> tuple[list[str], Values]:
    from trainmark.workload.reading import read_workload

    stored: Values = result.settings
    source = str(stored["workload"]) if _can_read(str(stored["workload"]), remarks) else "default"
    values = _changes(stored, lambda each: read_workload(source, each).workload)
    values.pop("ranks", None)
    words = ["io", source, *["--plan"] * (loading.PLAN in result.benchmarks)]
    if stored.get("find_max"):
        words.append("--find-max")
    # To a search, -n is a ceiling, and the ranks are 1 where there was none.
    if (
        "--find-max" not in words
        or stored["ranks"] > 1
        or any(f.kind == "asked_limit" for f in result.findings)
    ):
        words += ["-n", str(stored["ranks"])]
    if stored["output"]["folder"]:
        remarks.append("Add --out with a new folder, since output.folder holds this run.")
    return words, values


def _can_read(source: str, remarks: list[str]) -> bool:
    from trainmark.workload.reading import read_workload

    try:
        if Path(source).is_file() or not Path(source).exists():  # a pipe has been read, and would block
            read_workload(source)
            return True
    except (UsageError, OSError, ValueError):
        pass
    remarks.append(f"The workload {source} could not be read again, so its settings are spelled out.")
    return False


def _changes(stored: Values, build: Callable[[Values], Any]) -> Values:
    """The keys that make `build` give the stored workload. One key can move another's default."""
    wanted, changes = dotted(stored), Values()
    for _ in range(_MAX_ROUNDS):
        try:
            built = dotted(build(keys.flatten(changes)).model_dump(mode="json"))
        except UsageError:  # a redacted value need not be a valid one
            break
        if not (more := {key: wanted[key] for key in built if wanted.get(key, built[key]) != built[key]}):
            break
        changes |= more
        if "inject.slow_rank" in changes:
            changes["inject.slow_by"] = wanted["inject.slow_by"]
    return changes
