"""Read an output folder that trainmark, DLIO or an older DLIO wrote."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from trainmark.core import keys, stalls
from trainmark.core.errors import UsageError
from trainmark.core.folder import RESULT, load
from trainmark.core.units import parse_count, parse_mean_bytes
from trainmark.core.yamlfile import read_yaml
from trainmark.workload.names import current_name

_IOSTAT_TIMES = ("%m/%d/%y %H:%M:%S", "%m/%d/%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%m/%d/%y %I:%M:%S %p")


@dataclass
class Description:
    """A run's name and sizes. The saved configuration overrides what the command's options say."""

    name: str
    batch_size: int
    batch_size_eval: int
    sample_bytes: float | None = None
    is_measured: bool = False
    """Whether `sample_bytes` was measured, as opposed to taken from the workload."""


@dataclass(frozen=True)
class Part:
    """An epoch, or a block, an evaluation or a checkpoint in one."""

    name: str
    start: datetime
    end: datetime
    loads_s: list[list[float]] = field(default_factory=list)
    """The loading time of each step, for each rank."""
    procs_s: list[list[float]] = field(default_factory=list)
    parts: list["Part"] = field(default_factory=list)


@dataclass(frozen=True)
class SavedRun:
    description: Description
    ranks: int
    epochs: list[Part]
    counters: list[tuple[datetime, dict[str, Any]]] | None
    """The samples of `iostat.json`, if there is one."""


def read_run(folder: Path, config_folder: str, described: Description) -> SavedRun:
    outputs = [path for path in folder.glob("*_output.json") if re.fullmatch(r"\d+_output\.json", path.name)]
    if not outputs:
        raise UsageError(f"{folder} holds no RANK_output.json; give a run's folder as --output-folder")
    ranks = [_read_json(path) for path in stalls.ticking(outputs)]
    current, older = folder / "0_per_epoch_stats.json", folder / "per_epoch_stats.json"
    timeline = older if older.exists() and not current.exists() else current
    with _expecting_dlio_layout(f"{timeline}, or a RANK_output.json beside it,"):
        epochs = [_epoch(number, entry, ranks) for number, entry in _read_json(timeline).items()]
        epochs.sort(key=lambda epoch: int(epoch.name))
        if not epochs:
            raise ValueError("no epoch")
    _update_description(described, folder, config_folder)
    return SavedRun(described, len(ranks), epochs, _counters(folder / "iostat.json"))


def _epoch(number: str, entry: dict[str, Any], ranks: list[Any]) -> Part:
    parts = []
    for name, times in entry.items():
        if isinstance(times, dict) and "start" in times and "end" in times:
            start, end = (datetime.fromisoformat(times[key]) for key in ("start", "end"))
            loads_s, procs_s = (_step_times(ranks, number, kind, name) for kind in ("load", "proc"))
            parts.append(Part(name, start, end, loads_s, procs_s))
    parts.sort(key=lambda part: part.start)
    start = datetime.fromisoformat(entry["start"]) if "start" in entry else parts[0].start
    ends = [datetime.fromisoformat(entry["end"])] if "end" in entry else []
    return Part(number, start, max(ends + [part.end for part in parts]), parts=parts)


def _step_times(ranks: list[Any], epoch: str, kind: str, part: str) -> list[list[float]]:
    by_rank = (rank.get(epoch, {}).get(kind, {}).get(part) for rank in ranks)
    return [list(map(float, times)) for times in by_rank if times]


def _update_description(described: Description, folder: Path, config_folder: str) -> None:
    candidates = (folder / config_folder / "config.yaml", *sorted(folder.glob("*/config.yaml")))
    if path := next(filter(Path.exists, candidates), None):
        with _expecting_dlio_layout(str(path)):
            tree: Any = read_yaml(path)
            flat = keys.flatten(tree.get("workload") or {})
            given = {current_name(key): value for key, value in flat.items() if value is not None}
            described.name = str(given.get("model.name", described.name))
            described.batch_size = parse_count(given.get("reader.batch_size", described.batch_size))
            eval_batch = given.get("reader.batch_size_eval", described.batch_size_eval)
            described.batch_size_eval = parse_count(eval_batch)
            if stated := given.get("dataset.record_length_bytes"):
                described.sample_bytes = parse_mean_bytes(stated)
    if (folder / RESULT).exists():
        result = load(folder)
        with contextlib.suppress(KeyError):
            size, samples = (
                result.metric(name, phase="train", epoch=None).value for name in ("bytes_read", "samples")
            )
            reader: Any = result.settings["reader"]
            described.batch_size, described.batch_size_eval = reader["batch_size"], reader["batch_size_eval"]
            described.sample_bytes, described.is_measured = size / samples, True


def _counters(path: Path) -> list[tuple[datetime, dict[str, Any]]] | None:
    if not path.exists():
        return None
    with _expecting_dlio_layout(str(path)):
        samples = _read_json(path)["sysstat"]["hosts"][0]["statistics"]
        return [(_sampled_at(each["timestamp"]), each) for each in samples]


def _sampled_at(text: str) -> datetime:
    for layout in _IOSTAT_TIMES:
        with contextlib.suppress(ValueError):
            return datetime.strptime(text, layout)
    return datetime.fromisoformat(text).replace(tzinfo=None)


def _read_json(path: Path) -> Any:
    try:
        with stalls.open_to_read(path) as file:
            return json.loads(file.read())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {error}") from None


@contextlib.contextmanager
def _expecting_dlio_layout(what: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UsageError(
            f"{what} is not laid out as DLIO writes it ({type(error).__name__}: {error})"
        ) from None
