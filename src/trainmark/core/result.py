"""The result of a run: the typed form of `result.json`. Values are seconds, bytes and fractions."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from trainmark.core.jobs import Device

SCHEMA = 1
UNKNOWN_HOST = "unknown"
"""The name of the host of ranks that did not tell theirs."""
_NAMING_OPTION = re.compile(r"(\w*addr|mountport|(lower|upper|work)dir\+?|fd|pgrp|pipe_ino)=")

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
    """The distribution of a timing's samples."""

    count: int
    mean: float
    std: float
    min: float
    median: float
    p90: float
    p99: float
    max: float


class Metric(Record):
    """One measured value."""

    benchmark: str = ""
    """Filled in when the run records the metric."""
    name: str
    unit: str
    """`seconds`, `bytes`, `fraction`, `count` or a rate such as `samples/s`."""
    labels: Labels = {}
    value: float
    ci95: Interval | None = None
    stats: Stats | None = None
    caveat: str | None = None
    """What the value rests on that was not measured, such as an assumed rate. Reports show it too."""


class Samples(Record):
    """Raw measurements: one line of `samples.jsonl`."""

    benchmark: str = ""
    name: str
    unit: str
    labels: Labels = {}
    values: list[float]


class Check(Record):
    """A verdict on a target, or on whether the training was correct."""

    benchmark: str = ""
    """Filled in when the run records the check. Results of the first release lack it."""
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
    headline: str | None = None
    """A fault of the cluster in a few words, such as a slow host's name. It leads the verdict."""
    hosts: list[str] = []
    """The hosts that have that fault."""


class Finding(Record):
    """Something that a run noticed about the cluster, such as a slow rank."""

    kind: str
    subject: str | None = None
    """What it is about, such as `the link from node1 to node2`, if `ranks` and `hosts` do not say."""
    ranks: list[int] = []
    hosts: list[str] = []
    cause: Literal["compute", "loading", "communication"] | None = None
    """What a rank, a host or a link is slow at."""
    slower_by: float | None = None
    """The fraction by which it takes longer than its peers."""
    bandwidth: float | None = None
    """The bytes per second of a link or a host whose bandwidth is low."""
    direction: Literal["sending", "receiving"] | None = None
    """If only one direction is slow, which it is for the first of `ranks`."""
    shares_uplink: bool = False
    """The ranks are slow to all others but not among themselves, so they are not the ends of one link."""
    rail: int | None = None
    """The rail that it is on, which is the local rank that uses it."""
    cost: float | None = None
    """The fraction by which a training step takes longer with this fault, if that is known."""
    message: str


class Rule(Record):
    """Whether a run kept to a rule that others have set, such as MLPerf's. The verdict ignores it."""

    name: str
    verdict: Literal["met", "broken", "unknown"]
    message: str


class Unknown(Record):
    """Something that could not be measured here. It has no metric, because no value would be true."""

    benchmark: str = ""
    name: str
    """The name of the metric that is missing."""
    message: str
    """A sentence that says what is unknown, and why."""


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


class Part(Record):
    """A GPU or a network adapter, as a vendor's ticket names it."""

    kind: Literal["gpu", "adapter"]
    name: str
    """Such as `gpu3` or `mlx5_0`."""
    model: str | None = None
    serial: str | None = None
    """An adapter without a serial number has its GUID here."""
    firmware: str | None = None
    pci_address: str | None = None
    uuid: str | None = None


class Host(Record):
    name: str
    ranks: int
    cores: float | None = None
    """The cores that the run may use, after affinity and container limits."""
    memory_bytes: int | None = None
    cpu: str | None = None
    platform: str | None = None
    gpus: list[Gpu] = []
    address: str | None = None
    interface: str | None = None
    """The network interface that Gloo uses between hosts. NCCL makes its own choice."""
    rdma_ports: list[str] = []
    """The InfiniBand, RoCE or EFA ports that are up, such as `mlx5_0:1`."""
    nccl_transports: list[str] = []
    """What NCCL chose for this host's ranks, such as `P2P` and `NET/IB`. It is empty if that is unknown."""
    node: str | None = None
    """The name by which Slurm or Kubernetes knows it."""
    switch: str | None = None
    """Its leaf switch in Slurm's topology."""
    serial: str | None = None
    """This and the following fields are filled in by `health` and `accept`, as far as they can be read."""
    parts: list[Part] = []
    drivers: dict[str, str] = {}
    """The version of each driver, by its name."""


def host_of_each_rank(hosts: Iterable[Host]) -> list[str]:
    return [host.name for host in hosts for _ in range(host.ranks)]


class Peaks(Record):
    """What the catalogue said of the accelerator when the run began."""

    name: str
    memory_bytes: int
    flops: dict[str, float]
    """The dense peak in FLOP/s, by precision."""


class Mount(Record):
    """The file system, or the object store, that holds a workload's data or its checkpoints."""

    holds: Literal["data", "checkpoints"]
    kind: str
    """The file system's type as `mount` shows it, or the store's name, such as `s3`."""
    source: str | None = None
    """The device, the server's export, or the object store's endpoint."""
    mount_point: str | None = None
    options: list[str] = []
    """The mount options on the first of `hosts`, without secrets."""
    hosts: list[str] = []

    @property
    def tuning(self) -> list[str]:
        """The options without those that only name an address or a container's layers, sorted."""
        return sorted(each for each in self.options if not _NAMING_OPTION.match(each))

    @property
    def place(self) -> str:
        """Such as `nfs4 from filer:/data at /mnt/data`."""
        source = None if self.source in (None, "none", self.kind) else f"from {self.source}"
        return " ".join(filter(None, [self.kind, source, self.mount_point and f"at {self.mount_point}"]))


class System(Record):
    device: Device
    backend: str
    hosts: list[Host]
    """The hosts, in the order of their ranks."""
    launcher: str | None = None
    versions: dict[str, str] = {}
    environment: dict[str, str] = {}
    """The environment variables that configure torch, NCCL, Gloo and threading."""
    batch_scheduling: bool = False
    """Whether jobs with more ranks than cores ran under SCHED_BATCH."""
    shared_gpus: bool = False
    """Whether ranks shared a GPU and met over sockets. Such a run makes no claim about links."""
    accelerator: Peaks | None = None
    """The accelerator that MFU and emulation assumed."""
    storage: list[Mount] = []
    """What `io` read from and wrote to. Hosts that mount it differently have a record each."""


class Input(Record):
    """Something that a forecast rests on."""

    name: str
    value: float
    unit: str
    origin: Literal["measured", "given", "assumed"]
    source: str
    """The run, the setting or the assumption that it comes from."""


class Recipe(Record):
    """How to run a forecast's first row with one program."""

    title: str
    words: list[str]
    """The parts of a command line, already quoted for a shell."""
    remarks: list[str] = []


class Forecast(Record):
    """What `plan` adds to a result. No metric of a result that has this was measured."""

    rows: list[dict[str, JsonValue]]
    """For each value of the label `row`, the settings of its job."""
    given: dict[str, str]
    """The keys of the command, as they were typed."""
    files: dict[str, list[str]]
    """The paths of `--from`, `--measured` and `--layouts`, by the option's name."""
    is_search: bool
    """Whether the rows are the best layouts of a search, and not those of a file."""
    inputs: list[Input]
    """Those of the first row."""
    recipes: list[Recipe] = []


@dataclass(frozen=True)
class MetricDef:
    """The declaration of a metric. Targets, `compare`, the reports and the reference docs all read it."""

    name: str
    unit: str
    definition: str = ""
    title: str = ""
    """What reports call it, if not by its name."""
    better: Literal["higher", "lower"] | None = None
    """The direction that a target and `compare` judge it in. Without one, it is only shown."""
    noise: Literal["interval", "job", "spread", "steps", "job_samples", "exact", "unknown"] | None = (
        "interval"
    )
    """Where `compare` finds its noise (see comparison/noise.py). With None, `compare` does not judge it."""
    min_change: float = 0.0
    """A smaller change than this, in its own unit, is never a regression."""
    near_zero: bool = False
    """It can double by chance and cost nothing, so `compare` takes differences instead of ratios."""
    judged_labels: dict[str, str | None] = field(default_factory=dict)
    """Only metrics with these labels are judged. A label given as None must be absent."""
    optional: bool = False
    """A run may lack it although its baseline has it."""
    source: str | None = None
    """The timing with the same labels that it is calculated from, and whose noise it shares."""
    count_from: tuple[str, int] | None = None
    """The metric that counts the samples behind its interval, and what that count is divided by."""
    side_by_side: bool = False
    """`compare --side-by-side` shows it although it has no direction: its median and p99, if it has stats."""

    def metric(
        self,
        value: float,
        labels: Labels | None = None,
        ci95: Interval | None = None,
        stats: Stats | None = None,
    ) -> Metric:
        return Metric(
            name=self.name, unit=self.unit, value=value, labels=labels or {}, ci95=ci95, stats=stats
        )

    def samples(self, values: Iterable[float], labels: Labels | None = None) -> Samples:
        return Samples(name=self.name, unit=self.unit, values=list(values), labels=labels or {})

    def is_judged(self, metric: Metric) -> bool:
        return all(metric.labels.get(label) == value for label, value in self.judged_labels.items())


@dataclass(frozen=True)
class CheckDef:
    """The declaration of a check."""

    name: str
    title: str
    definition: str = ""
    comparison: Literal["", "<", ">", ">="] = ""
    """How the check's value must compare with its target, if it has one."""


@dataclass(frozen=True)
class Declared:
    """What a benchmark declares. A result keeps a plug-in's, so that it can be read without the plug-in."""

    metrics: tuple[MetricDef, ...] = ()
    checks: tuple[CheckDef, ...] = ()
    targets: tuple[str, ...] = ()
    """The metrics that have a target."""
    has_model: bool = True
    has_options: bool = True


class Result(Record):
    """Everything that a run measured and concluded."""

    schema_version: Literal[1] = Field(default=1, alias="schema")
    status: Status
    verdict: Verdict
    """`skipped` when the run had nothing to judge."""
    scope: list[str] = []
    """Sentences that say what the verdict proves, and what the run did not cover."""
    score: float
    score_parts: list[ScorePart] = []
    benchmarks: list[str] = []
    plug_ins: dict[str, Declared] = {}
    """Those of `benchmarks` that are plug-ins. A built-in with the name of one is called `trainmark:NAME`."""
    started: datetime | None = None
    elapsed_s: float | None = None
    settings: dict[str, JsonValue]
    held: list[str] = []
    """The settings that `tune` was told not to search."""
    system: System
    metrics: list[Metric] = []
    checks: list[Check] = []
    findings: list[Finding] = []
    drain: list[str] | None = None
    """The hosts that `accept` says to take out, as the scheduler names them. `drain.txt` lists them too."""
    forecast: Forecast | None = None
    rules: list[Rule] = []
    unknown: list[Unknown] = []
    warnings: list[str] = []
    errors: list[Failure] = []
    folder: Path | None = Field(default=None, exclude=True)
    """The folder that holds the result. It is not stored."""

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
