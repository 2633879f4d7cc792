"""Reading an output folder: ours, DLIO's, or that of an older DLIO."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from trainmark.core import keys
from trainmark.core.errors import UsageError
from trainmark.core.folder import RESULT, load
from trainmark.core.units import parse_count, parse_mean_bytes
from trainmark.core.yamlfile import read_yaml
from trainmark.workload.names import RENAMED

_IOSTAT_TIMES = ("%m/%d/%y %H:%M:%S", "%m/%d/%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%m/%d/%y %I:%M:%S %p")


@dataclass
class Description:
    """What the options say, unless the saved configuration says otherwise."""

    name: str
    batch_size: int
    batch_size_eval: int
    sample_bytes: float | None = None
    is_measured: bool = False
    """Whether `sample_bytes` is what was read for a sample, and not the workload's word."""


@dataclass(frozen=True)
class Part:
    """An epoch, or a block, an evaluation or a checkpoint in one."""

    name: str
    start: datetime
    end: datetime
    loads_s: list[list[float]] = field(default_factory=list)
    """For each rank, of each step."""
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
    ranks = [_read_json(path) for path in outputs]
    timelines = [
        path
        for name in ("0_per_epoch_stats.json", "per_epoch_stats.json")
        if (path := folder / name).exists()
    ]
    timeline = timelines[0] if timelines else folder / "0_per_epoch_stats.json"
    with _as_laid_out(f"{timeline}, or a RANK_output.json beside it,"):
        epochs = [_epoch(number, entry, ranks) for number, entry in _read_json(timeline).items()]
        epochs.sort(key=lambda epoch: int(epoch.name))
        if not epochs:
            raise ValueError("no epoch")
    _describe(described, folder, config_folder)
    return SavedRun(described, len(ranks), epochs, _counters(folder / "iostat.json"))


def _epoch(number: str, entry: dict[str, Any], ranks: list[Any]) -> Part:
    parts = []
    for name, times in entry.items():
        if isinstance(times, dict) and "start" in times and "end" in times:
            loads_s, procs_s = (
                [
                    list(map(float, each))
                    for rank in ranks
                    if (each := rank.get(number, {}).get(kind, {}).get(name))
                ]
                for kind in ("load", "proc")
            )
            parts.append(Part(name, *_span(times), loads_s, procs_s))
    parts.sort(key=lambda part: part.start)
    start = datetime.fromisoformat(entry["start"]) if "start" in entry else parts[0].start
    ends = [part.end for part in parts] + [
        datetime.fromisoformat(entry[key]) for key in ("end",) if key in entry
    ]
    return Part(number, start, max(ends), parts=parts)


def _span(times: dict[str, Any]) -> tuple[datetime, datetime]:
    return datetime.fromisoformat(times["start"]), datetime.fromisoformat(times["end"])


def _describe(described: Description, folder: Path, config_folder: str) -> None:
    candidates = (folder / config_folder / "config.yaml", *sorted(folder.glob("*/config.yaml")))
    if path := next(filter(Path.exists, candidates), None):
        with _as_laid_out(str(path)):
            tree: Any = read_yaml(path)
            flat = keys.flatten(tree.get("workload") or {})
            given = {
                RENAMED.get(key, key.removeprefix("data_")): each
                for key, each in flat.items()
                if each is not None
            }
            described.name = str(given.get("model.name", described.name))
            described.batch_size = parse_count(given.get("reader.batch_size", described.batch_size))
            described.batch_size_eval = parse_count(
                given.get("reader.batch_size_eval", described.batch_size_eval)
            )
            if stated := given.get("dataset.record_length_bytes"):
                described.sample_bytes = parse_mean_bytes(stated)
    if (folder / RESULT).exists():
        result = load(folder)
        with contextlib.suppress(KeyError):
            size, samples = (
                result.metric(name, phase="train", epoch=None).value for name in ("bytes_read", "samples")
            )
            settings: Any = result.settings["reader"]
            described.batch_size, described.batch_size_eval = (
                settings["batch_size"],
                settings["batch_size_eval"],
            )
            described.sample_bytes, described.is_measured = size / samples, True


def _counters(path: Path) -> list[tuple[datetime, dict[str, Any]]] | None:
    if not path.exists():
        return None
    with _as_laid_out(str(path)):
        samples = _read_json(path)["sysstat"]["hosts"][0]["statistics"]
        return [(_sampled_at(each["timestamp"]), each) for each in samples]


def _sampled_at(text: str) -> datetime:
    for layout in _IOSTAT_TIMES:
        with contextlib.suppress(ValueError):
            return datetime.strptime(text, layout)
    return datetime.fromisoformat(text).replace(tzinfo=None)


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {error}") from None


@contextlib.contextmanager
def _as_laid_out(what: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UsageError(
            f"{what} is not laid out as DLIO writes it ({type(error).__name__}: {error})"
        ) from None
