"""The interface of every benchmark, built-in or plug-in: what it declares, and what it is given."""

import contextlib
import importlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from pydantic import BaseModel

from trainmark.analysis.targets import Target
from trainmark.core.blocks import Block
from trainmark.core.plug_ins import BUILT_IN_PREFIX
from trainmark.core.result import (
    Check,
    CheckDef,
    Declared,
    Finding,
    Forecast,
    Metric,
    MetricDef,
    Result,
    Rule,
    Samples,
    Status,
    System,
    Unknown,
)
from trainmark.core.settings import Settings
from trainmark.parallel.accelerators import Accelerator
from trainmark.parallel.refusals import Room

if TYPE_CHECKING:
    from trainmark.cluster.base import Cluster
    from trainmark.cluster.executor import JobExecutor
    from trainmark.training.models.spec import ModelProbe, TrainingSpec

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)
Observation = Metric | Samples | Check | Finding | Unknown
Summary = Metric | Samples | Check | Finding | Rule | Unknown | str
"""What `Benchmark.summarize` yields. A string is a warning. Samples replace all that were saved before."""
SampleReader = Callable[[str], Iterable[Samples]]
"""Gives a benchmark's raw samples of one name. There are none in the terminal, or if the file is lost."""
Progress = Callable[[str, str, float | None], None]
"""Is told the stage of the run, what rank 0 is doing, and the finished share of the current job."""


@dataclass(frozen=True)
class Needs:
    """What a benchmark requires of its run."""

    ranks: int = 1
    """The least world size. With 0, the run starts no rank, and only a forecast writes a folder."""
    why_ranks: str = ""
    """The reason that a smaller run is refused with."""
    model: bool = True
    """It trains the model that the settings describe."""
    unsharded_copy: bool = False
    """Under FSDP, it keeps a whole copy of the model beside the shards. No built-in benchmark does."""
    quiet_host: bool = True
    """Other work on a host can spoil its metrics, so a miss on a busy host is inconclusive."""
    storage: bool = False
    """It measures storage too."""
    preload: Sequence[str] = ()
    """Modules for the fork server to import once, instead of every rank."""
    every_host: bool = True
    """If not, it goes on without the hosts that it loses. It then runs alone and finds its own devices."""


class Fitted:
    """Annotates an option that `fit` rewrites. The command that repeats a run leaves it to `repeat`."""


@dataclass(frozen=True)
class Lazy:
    """A function whose module is imported when it is called, so that a declaration imports no torch."""

    module: str
    name: str = "run"

    def __call__(self, *args: Any) -> Any:
        return getattr(importlib.import_module(self.module), self.name)(*args)


class Track(NamedTuple):
    """One rank's steps, for the trace export."""

    job: str
    starts_s: Sequence[float]
    times_s: Sequence[float]
    total_steps: float
    """The steps that the rank took, of which only the first may have been saved."""
    waits_s: Sequence[float] = ()
    parts_s: Mapping[str, Sequence[float]] = {}
    """What each step spent on each part. Where in the step that was is not known."""


@dataclass
class Command:
    """The command that repeats a run: `trainmark WORDS OPTIONS KEY=VALUE ...`."""

    words: list[str]
    options: list[str] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """The declaration of a benchmark. The registry, or a plug-in's entry point, gives it its name.

    docs/plugins.md describes the first group of fields, which every later release keeps.
    """

    summary: str
    run: Callable[["Context"], Iterable[Observation]]
    """Measures, and yields metrics, samples, checks and findings."""
    options: type[BaseModel] | None = None
    """Its own settings, which users give as `NAME.KEY=VALUE`."""
    reads: Collection[str] | None = None
    """The shared settings that it uses, beside the model's. With None, it may use any."""
    needs: Needs = Needs()
    prepare: Callable[["Context"], object] | None = None
    """Runs before anything is written, and may raise UsageError. Its value becomes `Context.prepared`."""
    metrics: Sequence[MetricDef] = ()
    checks: Sequence[CheckDef] = ()
    targets: Sequence[Target] = ()
    view: Callable[[Result, SampleReader], Iterable[Block]] | None = None
    """Yields the blocks that reports show. The result that it gets has only this benchmark's metrics."""

    example: str = ""
    """The command that its help page shows, after `trainmark`."""
    usual: Sequence[str] = ()
    """The settings that its help page lists first and that reports show, if not all that it names."""
    summarize: Callable[["Context", Status], Iterable[Summary]] | None = None
    """Yields the totals so far, at each save, so that an interrupted run has them too."""
    scope: Callable[[Result], Iterable[str]] | None = None
    """Yields sentences on what its verdicts prove and what they leave out, for `Result.scope`."""
    fit: Callable[["Plan", str, "Cluster"], "Plan"] | None = None
    """Given its own name, changes the plan's world sizes or settings before the device is chosen."""
    diagnose: Callable[["Context"], Iterable[Finding | Check]] | None = None
    """Runs after it, untimed. Of the benchmarks in a run that have one, only the first's is used."""
    floors: type[BaseModel] | None = None
    """Settings under `targets.` that have no default, and which it judges itself."""
    quick: Mapping[str, object] = field(default_factory=dict)
    """What `--quick` sets its own top-level keys to."""
    judges_hosts: bool = False
    """Its own checks judge its findings, and it says itself what it did not cover."""
    top_level_keys: bool = False
    """Its options have no `NAME.` prefix. Every result stores them, so `fit` is called in every run."""
    open_section: str | None = None
    """A section of keys that it parses itself, from `Plan.given`."""
    standalone: bool = False
    """It has a command and settings of its own, uses no device, and samples the hosts' counters itself."""
    forecasts: bool = False
    """It calculates its metrics in place of measuring them, and gives the result a `Forecast`."""
    shown_settings: Callable[[Result], Mapping[str, Mapping[str, Any]]] | None = None
    """Gives the groups of settings that reports list, by their titles, if not those of `run` or of `io`."""
    under_test: Collection[str] = ()
    """The settings that say what it measures. Runs that differ in them are no less fair to compare."""
    background: bool = False
    """It is recorded beside every benchmark, and is never run on its own."""
    series: Callable[[Metric, SampleReader], list[float]] | None = None
    """Gives the samples from which `compare` takes the noise of a metric that is declared to need them."""
    comparable: Callable[[Result, Result], list[Metric]] | None = None
    """Gives the first result's metrics that `compare` sets against the second's, if not all as they are."""
    track: Callable[[Result, Mapping[str, Samples]], Track | None] | None = None
    """Makes a track of the trace from the series that share one rank's labels, given by name."""
    repeat: Callable[[Result, Command], None] | None = None
    """Amends the command that repeats a run."""

    @property
    def declared(self) -> Declared:
        return Declared(
            metrics=tuple(self.metrics),
            checks=(*(target.check for target in self.targets), *self.checks),
            targets=tuple(target.metric.name for target in self.targets),
            has_model=self.needs.model,
            has_options=self.options is not None,
        )


@dataclass(frozen=True)
class Plan:
    """What a command is going to run."""

    name: str
    """It ends the name of a new folder."""
    benchmarks: Mapping[str, Benchmark]
    """In the order in which they run, by the names that the result gives them."""
    settings: Settings
    stored_settings: Mapping[str, Any] = field(default_factory=dict)
    """What the result stores in place of `settings`, if the benchmark has a command of its own."""
    out: str | None = None
    """The folder that the settings name, which `--out` overrides."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Each benchmark's own settings, unless they are top-level keys, which `settings` holds."""
    given: Mapping[str, object] = field(default_factory=dict)
    """The built-in keys that the user set, with their values as typed."""
    plug_in_limits: Mapping[str, float] = field(default_factory=dict)
    """The limit of each plug-in's target, by the name of its metric."""
    plug_ins: Collection[str] = ()
    scored: Mapping[str, Benchmark] = field(default_factory=dict)
    """The benchmarks whose targets make up the score, whether or not they run."""
    turned_off: Collection[str] = ()
    """Those of `scored` that the user left out of `validate`."""
    skipped: Mapping[str, str] = field(default_factory=dict)
    """The benchmarks that cannot run on this cluster, with the reason."""
    other_sizes: Collection[int] = ()
    """The world sizes of jobs that `settings.ranks` does not list."""
    room: Room = field(default_factory=Room)
    """The memory that the jobs have, for `why_not` to tell whether the model fits a world size."""
    catalogue: Mapping[str, Accelerator] = field(default_factory=dict)
    accelerator: Accelerator | None = None
    """The one that the settings name. A benchmark takes `spec.accelerator`, which may be the GPU found."""
    preload: Sequence[str] = ()
    """Modules that every rank needs, for the fork server to import."""
    packages: Sequence[str] = ()
    """The packages whose versions the result records."""
    warnings: tuple[str, ...] = ()

    @property
    def world_sizes(self) -> list[int]:
        return sorted({*self.settings.ranks, *self.other_sizes})

    @property
    def starts_ranks(self) -> bool:
        return any(each.needs.ranks for each in self.benchmarks.values())

    @property
    def writes_folder(self) -> bool:
        return self.starts_ranks or any(each.forecasts for each in self.benchmarks.values())

    @property
    def trains(self) -> bool:
        """Whether a benchmark trains the model, so that the world sizes must suit it."""
        return not self.standalone and any(each.needs.model for each in self.benchmarks.values())

    @property
    def keeps_copy(self) -> bool:
        return any(each.needs.unsharded_copy for each in self.benchmarks.values())

    @property
    def standalone(self) -> bool:
        return any(each.standalone for each in self.benchmarks.values())

    @property
    def needs_every_host(self) -> bool:
        return all(each.needs.every_host for each in self.benchmarks.values())

    def name_of(self, built_in: str) -> str:
        """The name of a built-in in this run. A plug-in of the run keeps the plain one."""
        return BUILT_IN_PREFIX + built_in if built_in in self.plug_ins else built_in

    def top_level(self, options: type[Model]) -> Model:
        """Gather a built-in's top-level keys from the settings."""
        return options.model_construct(**{key: getattr(self.settings, key) for key in options.model_fields})

    def warned(self, *warnings: str) -> "Plan":
        return replace(self, warnings=(*self.warnings, *warnings))


@dataclass
class Stored:
    """The parts of the result that a benchmark may add to directly."""

    settings: dict[str, Any]
    warnings: list[str]
    system: System
    held: list[str] = field(default_factory=list)
    scope: list[str] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)
    drain: list[str] | None = None
    forecast: Forecast | None = None


@dataclass
class Context:
    """What a benchmark is given. Plug-ins may use `settings`, `options`, `prepared`, `run` and `warn`."""

    plan: Plan
    options: Any
    """The benchmark's own settings, if it has any."""
    executor: "JobExecutor"
    stored: Stored
    probe: Callable[[], "ModelProbe"]
    """Gives what one rank found out about the model and the devices. The first call starts that rank."""
    record: Callable[[Observation], None]
    """Does the same as yielding, for code that is called back while a job runs."""
    save: Callable[[], object]
    progress: Progress
    resources: contextlib.ExitStack
    """Is closed when the run ends, and releases what `prepare` took."""
    elapsed_s: Callable[[], float]
    """Gives the time since the runner took the plan."""
    prepared: Any = None
    folder: Path | None = None
    """The run's folder, which does not exist yet during `prepare`."""
    out: Path | None = None
    """Where the run's folder or its parent is going to be. After a restart it is None."""
    resumed: Any = None
    """The state that the benchmark raised `Restart` with, if a launcher has restarted the command."""

    @property
    def settings(self) -> Settings:
        return self.plan.settings

    @property
    def cluster(self) -> "Cluster":
        return self.executor.cluster

    @property
    def spec(self) -> "TrainingSpec":
        return self.probe().spec

    def warn(self, message: str) -> None:
        self.stored.warnings.append(str(message))

    def store_setting(self, key: str, value: object) -> None:
        """Add a built-in setting to the result, such as one that was chosen at random."""
        self.stored.settings[self.plan.name_of(key) if key in self.plan.options else key] = value

    def run(self, function: Callable[..., T], *args: object, ranks: int) -> list[T]:
        """Call `function(rank, *args)` on new ranks, and return their values in rank order."""
        return self.executor.run(function, *args, ranks=ranks)


FIND_SLOW_ENDS = Lazy("trainmark.benchmarks.common.link_survey", "find_slow_ends")
"""The `diagnose` of a benchmark whose timings depend on the network."""


def metrics_in(module: ModuleType) -> list[MetricDef]:
    """The metrics that a module declares or imports, so that a declaration cannot leave one out."""
    return [each for each in vars(module).values() if isinstance(each, MetricDef)]
