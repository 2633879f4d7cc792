"""The points of `--sweep`: every combination of the swept values, each as a validated workload."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import quote

from trainmark.core import keys
from trainmark.core.errors import UsageError
from trainmark.core.result import Labels
from trainmark.core.secrets import is_secret
from trainmark.workload.names import current_names
from trainmark.workload.reading import WorkloadRequest, read_workload
from trainmark.workload.schema import Workload

MAX_POINTS = 256

_PIECE = re.compile(r""""[^"]*"|'[^']*'|.""", re.S)
_OF_THE_RUN = (
    *("workflow.", "output.folder.", "dataset.keep_files.", "profiling."),
    *("device.", "timeout.", "tolerance.", "hosts.", "host_memory."),
)
_SAME_FILES = ("data_folder", "train_files", "eval_files", "record_length_bytes_resize")
"""The keys of `dataset` that do not change what is generated."""


@dataclass(frozen=True)
class GridPoint:
    labels: Labels
    request: WorkloadRequest
    has_own_data: bool = False
    """Its data set differs from other points', and so is in a subfolder of the data folder."""

    def __str__(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.labels.items())


@dataclass(frozen=True)
class Grid:
    points: Sequence[GridPoint]
    """In the order in which they run. The last key changes fastest."""
    request: WorkloadRequest
    """What the result stores as its settings: the first point, with the most ranks of any."""

    @property
    def values(self) -> dict[str, list[int | float | str]]:
        swept = self.points[0].labels
        return {key: list(dict.fromkeys(each.labels[key] for each in self.points)) for key in swept}


def parse_sweeps(words: Iterable[str]) -> list[tuple[str, list[object]]]:
    """Parse `KEY=A,B,C` words. A comma inside brackets or quotes belongs to its value."""
    found: list[tuple[str, list[object]]] = []
    for word in words:
        key, equals, text = (part.strip() for part in word.partition("="))
        texts, depth = [""], 0
        for piece in _PIECE.findall(text):
            depth += (piece in ("[", "{")) - (piece in ("]", "}"))
            if piece == "," and not depth:
                texts.append("")
            else:
                texts[-1] += piece
        if not (key and equals and all(map(str.strip, texts))):
            raise UsageError(f"--sweep {word} is not KEY=A,B,C; write it as in reader.read_threads=1,2,4")
        values = (each.strip() for each in texts)
        found.append(
            (key, [keys.Null("null") if v.lower() == "null" else keys.parse_value(v, key) for v in values])
        )
    return found


def make_grid(
    source: str, layers: Sequence[Mapping[str, object]], sweeps: Iterable[tuple[str, object]]
) -> Grid:
    """The swept values override the workload's and those of `layers`. Raise UsageError for any bad point."""
    axes: dict[str, list[object]] = {}
    for typed, values in sweeps:
        [key] = current_names({typed: ""})
        if key in axes:
            raise UsageError(f"{key} is swept twice; give all its values at once")
        if f"{key}.".startswith(_OF_THE_RUN) or is_secret(key):
            raise UsageError(
                f"{key} cannot be swept, since it is not a setting of the I/O; give it one value"
            )
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            raise UsageError(f"the sweep of {key} needs a list of values, such as [1, 2, 4]")
        axes[key] = list(itertools.islice(values, MAX_POINTS + 1))
        if not axes[key]:
            raise UsageError(f"the sweep of {key} has no values")
    if math.prod(map(len, axes.values())) > MAX_POINTS:
        raise UsageError(f"a sweep has at most {MAX_POINTS} points; give fewer values or keys")
    points, requests = list[GridPoint](), []
    for combination in itertools.product(*axes.values()):
        given = dict(zip(axes, combination, strict=True))
        with at_point(" ".join(f"{key}={keys.show(value)}" for key, value in given.items())):
            own = [*layers, keys.flatten(given)]
            requests.append(request := read_workload(source, *own))
            point = GridPoint({key: _label(request.workload, key) for key in axes}, request)
            if folder := _own_folder(point):
                point = GridPoint(
                    point.labels, read_workload(source, *own, {"dataset.data_folder": folder}), True
                )
        if any(each.labels == point.labels for each in points):
            raise UsageError(f"the sweep has {point} twice; give each value once")
        points.append(point)
    return Grid(points, max(requests, key=lambda each: each.workload.ranks))


@contextlib.contextmanager
def at_point(point: object) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        if str(error).startswith(f"{point}:"):
            raise
        raise UsageError(f"with {point}: {error}") from None


def _label(workload: Workload, key: str) -> int | float | str:
    """The value as the workload understood it, so that 1KiB and 1024 are the same."""
    stored = workload.model_dump(mode="json")
    known = keys.flatten(stored) | keys.dotted(stored)
    key = key.replace("_stdev", ".stdev") if key.removesuffix("_stdev") in keys.TIME_KEYS else key
    if key not in known:
        raise UsageError(f"{key} has no effect, or is a whole section, and so cannot be swept")
    value = known[key]
    if isinstance(value, dict) and [name for name, each in value.items() if each and name != "type"] in (
        [],
        ["mean"],
    ):
        value = value.get("mean") or 0
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "null" if value is None else "[]" if value == [] else keys.show(value)
    return int(value) if value == int(value) else value


def _own_folder(point: GridPoint) -> str | None:
    """Generating over a data set would replace it, so each that a sweep needs gets a folder of its own."""
    dataset, workflow = point.request.workload.dataset, point.request.workload.workflow

    def changes_files(key: str) -> bool:
        section, _, name = key.partition(".")
        if key in ("train.seed", "mlperf.edition") or name.startswith(
            "num_files_"
        ):  # any such set can be read
            return workflow.generate_data
        return section == "dataset" and name not in _SAME_FILES

    changing = sorted(filter(changes_files, point.labels))
    if not changing or not (workflow.train or workflow.generate_data):
        return None
    if dataset.train_files:
        raise UsageError(f"{changing[0]} cannot be swept over your own files, which are read as they are")
    names = (f"{key.partition('.')[2]}-{quote(str(point.labels[key]), safe='')}" for key in changing)
    return f"{dataset.data_folder.rstrip('/')}/sweep/{'-'.join(names).replace('%', '_')}"
