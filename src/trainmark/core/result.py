"""The result of a run: the typed form of `result.json`. Values are seconds, bytes and fractions."""

from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from trainmark.core.jobs import Device

SCHEMA = 1

Verdict = Literal["pass", "fail", "inconclusive", "skipped"]
Status = Literal["running", "complete", "failed", "interrupted"]
Interval = tuple[float, float]
Labels = dict[str, int | float | str]


class Record(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        validate_by_name=True,
        serialize_by_alias=True,
        defer_build=True,
    )


class Stats(Record):
    """The spread of a timing."""

    count: int
    mean: float
    std: float
    min: float
    median: float
    p90: float
    p99: float
    max: float


class Metric(Record):
    """One measured figure."""

    benchmark: str = ""
    """Filled in when the run records the metric."""
    name: str
    unit: str
    """`seconds`, `bytes`, `fraction`, `count` or a rate such as `samples/s`."""
    labels: Labels = {}
    value: float
    ci95: Interval | None = None
    stats: Stats | None = None


class Samples(Record):
    """Raw measurements: one line of `samples.jsonl`."""

    benchmark: str = ""
    name: str
    unit: str
    labels: Labels = {}
    values: list[float]


class Check(Record):
    """A verdict on a target, or on whether the training was correct."""

    name: str
    verdict: Verdict
    value: float | None = None
    ci95: Interval | None = None
    target: float | None = None
    unit: str | None = None
    reason: str = ""
    cause: str | None = None
    """The likely cause of a miss."""
    advice: str | None = None
    """What to try after a miss."""
    requested: bool = True
    """False when the user turned the check off."""


class Finding(Record):
    """Something noticed about the cluster, such as a slow rank."""

    kind: str
    ranks: list[int] = []
    hosts: list[str] = []
    cause: Literal["compute", "loading", "communication"] | None = None
    """What a rank, a host or a link is slow at."""
    slower_by: float | None = None
    """It takes this fraction longer than its peers."""
    message: str


class Rule(Record):
    """Whether a run kept to a rule that others have set, such as MLPerf's. It does not sway the verdict."""

    name: str
    verdict: Literal["met", "broken"]
    message: str


class Failure(Record):
    """Why a benchmark did not finish."""

    benchmark: str | None = None
    message: str
    rank: int | None = None
    host: str | None = None
    phase: str | None = None
    traceback: str | None = None


class ScorePart(Record):
    name: str
    points: float
    weight: float
    measured: bool


class Gpu(Record):
    index: int
    name: str
    memory_bytes: int
    uuid: str | None = None


class Host(Record):
    name: str
    ranks: int
    cores: float | None = None
    """Those that the run may use, after affinity and container limits."""
    memory_bytes: int | None = None
    cpu: str | None = None
    platform: str | None = None
    gpus: list[Gpu] = []
    address: str | None = None
    interface: str | None = None
    """What Gloo talks to the other hosts over. NCCL makes its own choice."""


class System(Record):
    device: Device
    backend: str
    hosts: list[Host]
    """In the order of their ranks."""
    launcher: str | None = None
    versions: dict[str, str] = {}
    environment: dict[str, str] = {}
    """Variables that steer torch, NCCL, Gloo and threading."""
    batch_scheduling: bool = False
    """Whether jobs with more ranks than cores ran under SCHED_BATCH."""


class Result(Record):
    """Everything that a run measured and concluded."""

    schema_version: Literal[1] = Field(default=1, alias="schema")
    status: Status
    verdict: Verdict
    """`skipped` when the run had nothing to judge."""
    score: float
    score_parts: list[ScorePart] = []
    benchmarks: list[str] = []
    started: datetime | None = None
    elapsed_s: float | None = None
    settings: dict[str, JsonValue]
    held: list[str] = []
    """The settings that `tune` was told not to search."""
    system: System
    metrics: list[Metric] = []
    checks: list[Check] = []
    findings: list[Finding] = []
    rules: list[Rule] = []
    warnings: list[str] = []
    errors: list[Failure] = []
    folder: Path | None = Field(default=None, exclude=True)
    """Where the result lies. It is not stored."""

    @property
    def meets_requirements(self) -> bool:
        """Whether the run finished and met every target that it was asked for: exit code 0."""
        return self.status == "complete" and self.verdict in ("pass", "skipped")

    def select(self, name: str, /, *, benchmark: str | None = None, **labels: object) -> list[Metric]:
        """The metrics of this name that carry these labels. A label given as None must be absent."""
        return [
            metric
            for metric in self.metrics
            if metric.name == name
            and benchmark in (None, metric.benchmark)
            and all(metric.labels.get(label) == value for label, value in labels.items())
        ]

    def metric(self, name: str, /, *, benchmark: str | None = None, **labels: object) -> Metric:
        """The one metric of this name that carries these labels."""
        found = self.select(name, benchmark=benchmark, **labels)
        if len(found) != 1:
            choices = [(metric.benchmark, metric.labels) for metric in self.select(name)]
            raise KeyError(f"{len(found)} metrics match {name} {labels}; those of that name are {choices}")
        return found[0]

    def check(self, name: str) -> Check:
        for check in self.checks:
            if check.name == name:
                return check
        raise KeyError(f"no check {name}; there are {[check.name for check in self.checks]}")
