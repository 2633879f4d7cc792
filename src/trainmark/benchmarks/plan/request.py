"""What a user asked `plan` for, checked and turned into rows."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from trainmark.benchmarks.plan import evidence, settings, tables
from trainmark.benchmarks.plan.evidence import SavedRun
from trainmark.benchmarks.plan.measured import MeasuredStep
from trainmark.benchmarks.plan.rows import Row, RowMaker, why_no_job
from trainmark.benchmarks.plan.settings import Options
from trainmark.core import keys
from trainmark.core.errors import UsageError
from trainmark.core.fields import Duration, Section
from trainmark.core.jobs import Device
from trainmark.core.settings import Settings
from trainmark.core.units import name_all, plural
from trainmark.parallel import accelerators

MOST_MEASURED, MOST_LAYOUTS = 2000, 10_000
_STEP_TOKENS, _LEAST_RANK_TOKENS = 2**22, 1024
_MEASURED = "measured_step_time"
_BATCH_KEYS = ("global_batch", "accumulate")
_NOT_OF_A_STEP = (
    *("device", "timeout", "catalogue", "tokens", "price"),
    *("mtbf", "checkpoint_every", "checkpoint_bandwidth"),
)


class _Step(Section):
    measured_step_time: Duration


@dataclass(frozen=True)
class Request:
    given: Mapping[str, object]
    runs: Sequence[SavedRun] = ()
    measured: Path | None = None
    layouts: Path | None = None

    @property
    def files(self) -> dict[str, list[str]]:
        """The paths that it names, by the options' names."""
        named = {"measured": self.measured, "layouts": self.layouts}
        return {"from": [each.path for each in self.runs]} | {
            name: [str(path)] for name, path in named.items() if path
        }


class Reader:
    """Reads the request's runs and files."""

    def __init__(self, request: Request) -> None:
        self._request, self._given = request, request.given
        common = keys.build(
            Settings, {key: self._given[key] for key in ("device", "catalogue") if key in self._given}
        )
        self.device: Device = common.device if common.device != "auto" else "cuda"
        if common.device == "auto" and self._given.get("step_time") and not self._given.get("accelerator"):
            self.device = "emulated"  # only emulation has a compute time and no GPU
        known, host_gpus = (
            accelerators.catalogue(common.catalogue),
            keys.build(Options, self._given).gpus_per_host,
        )
        self.evidence = evidence.gather(request.runs, self.device, known, host_gpus)
        self._maker = RowMaker(self.device, self.evidence)
        self.notes = list(self.evidence.notes)

    def base(self, ranks: int | None = None) -> Row:
        """The job whose layouts a search tries, on the GPUs that were asked for or on so many."""
        given = dict(self._given) | ({"ranks": ranks} if ranks else {})
        sharded = {"strategy": "fsdp"} if given.get("parallel.shard_size") else {}  # the search may change it
        row = replace(self._maker.row(sharded | given), given=given)
        if self.device != "cuda" or any(
            given.get(key) for key in ("global_batch", "accumulate", "batch_size")
        ):
            return row
        # The batch is a power of two times the odd part of the world size, so that it can be shared out.
        odd = row.ranks // (row.ranks & -row.ranks)
        sequences = max(_STEP_TOKENS, _LEAST_RANK_TOKENS * row.ranks) / row.settings.sequence_length
        return row.changed({"global_batch": odd * 2 ** max(0, round(math.log2(sequences / odd)))})

    def layouts(self) -> list[Row]:
        rows = []
        for where, cells in self._lines(self._request.layouts, MOST_LAYOUTS):
            with _at(where):
                if (device := self._other_device(cells)) is not None:
                    raise UsageError(f"device={device} is not this forecast's; give --device {device}")
                rows.append(self._row(cells))
        return rows

    def steps(self) -> list[MeasuredStep]:
        steps = [
            MeasuredStep(each.run.path, self._maker.of_step(each), each.step_s)
            for each in self.evidence.steps
        ]
        lines, others = self._lines(self._request.measured, MOST_MEASURED), []
        if lines and not any(_MEASURED in cells for _, cells in lines):
            raise UsageError(f"{self._request.measured} has no column {_MEASURED} with the steps' times")
        for where, cells in lines:
            with _at(where):
                step_s = keys.build(_Step, cells).measured_step_time
                if (device := self._other_device(cells)) is not None:
                    others.append(device)
                else:
                    steps.append(MeasuredStep(where, self._row(cells).case, step_s))
        taken = [
            key for key in self._given if key not in _NOT_OF_A_STEP and not key.startswith("projection.")
        ]
        if taken := [key for key in taken if any(not _states(cells, key) for _, cells in lines)]:
            values = name_all([f"{key}={keys.show(self._given[key])}" for key in taken])
            self.notes.append(
                f"Rows of {self._request.measured} took {values} from the command. If those runs had other "
                "settings, give them in columns, or the calibration is wrong."
            )
        if others:
            self.notes.append(
                f"{self._request.measured} has {plural(len(others), 'row')} with device="
                f"{name_all(sorted(set(others)))}, which do not calibrate --device {self.device}."
            )
        return steps

    def _lines(self, path: Path | None, most_rows: int) -> list[tables.Line]:
        known = settings.fields()
        whole = [key for key, field in known.items() if key == "ranks" or _is_whole(field.annotation)]
        return tables.read(path, [*known, _MEASURED], whole, most_rows) if path else []

    def _other_device(self, cells: Mapping[str, str]) -> str | None:
        device = keys.build(Settings, {"device": cells["device"]}).device if "device" in cells else "auto"
        return None if device in ("auto", self.device) else device

    def _row(self, cells: Mapping[str, str]) -> Row:
        """The command's keys fill in what the row leaves open."""
        values = {key: value for key, value in self._given.items() if not _states(cells, key)}
        row = self._maker.row(values | dict(cells))
        if reason := why_no_job(row):
            raise UsageError(reason)
        return row


def _states(cells: Mapping[str, str], key: str) -> bool:
    """Whether a row settles this key, as its `accumulate` does a `global_batch`, and DDP a `shard_size`."""
    if key in _BATCH_KEYS:
        return any(each in cells for each in _BATCH_KEYS)
    return key in cells or (key == "parallel.shard_size" and cells.get("strategy", "").lower() == "ddp")


def _is_whole(annotation: object) -> bool:
    return annotation is int or any(_is_whole(each) for each in get_args(annotation))


@contextlib.contextmanager
def _at(where: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None
