"""From what the user asked for to what will run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import BaseModel

from trainmark import registry
from trainmark.benchmarks.base import Benchmark
from trainmark.benchmarks.rehearsal.workload import PREFIX, Rehearsed, read_rehearsed
from trainmark.cluster.host import facts
from trainmark.core import keys
from trainmark.core.errors import UsageError
from trainmark.core.jobs import MAX_LOCAL_RANKS, SCORECARD
from trainmark.core.settings import QUICK, Scenario, Settings, is_count
from trainmark.core.units import format_seconds, plural
from trainmark.suite.notes import notes_on


@dataclass(frozen=True)
class Plan:
    scorecard: bool
    benchmarks: dict[str, Benchmark]
    settings: Settings
    options: dict[str, BaseModel]
    """Each plug-in's own settings."""
    given: frozenset[str]
    warnings: tuple[str, ...] = ()
    skipped: Mapping[str, str] = field(default_factory=dict)
    """Benchmarks that cannot run here, with the reason."""
    io_values: Mapping[str, object] = field(default_factory=dict)
    """Overrides of the rehearsal's workload."""
    workload: Rehearsed | None = None


def read_request(
    names: Sequence[str] | None, values: Mapping[str, object], config: Path | None, *, quick: bool
) -> Plan:
    """Check all that can be checked without torch. No `names` means the scorecard."""
    if names is not None and not names:
        raise UsageError(f"name a benchmark to run: {', '.join(registry.BUILT_IN)}")
    benchmarks = {name: registry.find(name) for name in names or SCORECARD}
    models = {name: benchmark.options for name, benchmark in benchmarks.items() if benchmark.options}
    given = (keys.read_config(config) if config else {}) | dict(values)
    io_values = {key.removeprefix(PREFIX): given.pop(key) for key in list(given) if key.startswith(PREFIX)}
    if io_values and "rehearsal" not in benchmarks:
        raise UsageError(f"{PREFIX}{min(io_values)} is for rehearsal; trainmark io takes it without {PREFIX}")
    sections = {"": Settings} | {f"{name}.": model for name, model in models.items()}
    keys.refuse_unknown(
        given, (key for prefix, model in sections.items() for key, _ in keys.fields(model, prefix))
    )
    settings = keys.build(Settings, (QUICK if quick else {}) | given)
    if names is None:
        benchmarks = {name: benchmark for name, benchmark in benchmarks.items() if name not in settings.skip}
        if not benchmarks:
            raise UsageError("skip leaves out every benchmark; keep at least one")
    else:
        settings = settings.model_copy(update={"skip": ()})
    if "scaling" in benchmarks:
        sizes = _doublings(settings.ranks[0]) if is_count(given.get("ranks")) else {1, *settings.ranks}
        settings = settings.model_copy(update={"ranks": tuple(sorted(sizes))})
    options = {name: keys.build(model, given, f"{name}.") for name, model in models.items()}
    return Plan(names is None, benchmarks, settings, options, frozenset(given), io_values=io_values)


def fit_to_launcher(plan: Plan, launcher: str, size: int, restarts: int) -> Plan:
    """The sizes go up to the launcher's ranks, and each recovery scenario takes one of its restarts."""
    settings, warnings, skipped = plan.settings, [], {}
    sizes = settings.ranks if "ranks" in plan.given else tuple(sorted(_doublings(size)))
    largest, recovers = sizes[-1], "recovery" in plan.benchmarks
    own_scenarios = recovers and "scenarios" in plan.given
    losses = (Scenario(ranks=largest, failed=(victim,)) for victim in dict.fromkeys((largest - 1, 0)))
    scenarios = settings.scenarios if own_scenarios else tuple(losses)
    if (needed := max(largest, *(each.ranks for each in scenarios))) > size:
        raise UsageError(f"this needs {needed} ranks, and {launcher} has started {size}; leave out -n")
    if needed < size:
        warnings.append(f"Only {needed} of the {size} ranks that {launcher} started are used.")
    if recovers and launcher != "torchrun":
        skipped["recovery"] = "this launcher cannot restart ranks; torchrun --max-restarts 2 can"
    elif recovers and restarts < 1:
        skipped["recovery"] = "torchrun has no restarts to give; start it with --max-restarts 2"
    elif recovers and restarts < len(scenarios):
        advice = f"start it with --max-restarts {len(scenarios)}"
        if own_scenarios:
            raise UsageError(f"each scenario takes a restart, and torchrun has {restarts}; {advice}")
        scenarios = scenarios[:restarts]
        warnings.append(f"torchrun has one restart, so the loss of rank 0 is not tried; {advice}.")
    return replace(
        plan,
        settings=settings.model_copy(update={"ranks": sizes, "scenarios": scenarios}),
        given=plan.given | {"ranks", *["scenarios"] * recovers},
        warnings=tuple(warnings),
        skipped=skipped,
    )


def fit_to_host(plan: Plan, gpus: int, most_ranks: int = MAX_LOCAL_RANKS) -> Plan:
    """Choose the device, fit the default sizes and scenarios to it, and refuse what cannot work."""
    settings, warnings = plan.settings, list(plan.warnings)
    device = ("cuda" if gpus else "emulated") if settings.device == "auto" else settings.device
    sizes = settings.ranks
    if device == "cuda" and "ranks" not in plan.given and gpus and gpus != sizes[-1]:
        sizes = tuple(sorted(_doublings(gpus)))
        warnings.append(f"With {plural(gpus, 'GPU')} found, the sizes are {', '.join(map(str, sizes))}.")
    scenarios = settings.scenarios
    if "scenarios" not in plan.given or "recovery" not in plan.benchmarks:
        scenarios = tuple(dict.fromkeys(_shrink(scenario, sizes[-1]) for scenario in scenarios))
        if scenarios != settings.scenarios and "recovery" in plan.benchmarks:
            listed = ", ".join(map(str, scenarios))
            warnings.append(f"The recovery scenarios shrank to fit {plural(sizes[-1], 'rank')}: {listed}.")
    elif list(plan.benchmarks) == ["recovery"]:
        sizes = tuple(sorted({scenario.ranks for scenario in scenarios}))
    settings = settings.model_copy(update={"device": device, "ranks": sizes, "scenarios": scenarios})
    if settings.largest_job > most_ranks:
        raise UsageError(f"ranks={settings.largest_job}: must be at most {most_ranks} without a launcher")
    if "links" in plan.benchmarks and sizes[-1] < 2:
        raise UsageError("1 rank has no link to measure; use -n 2 or more")
    _refuse_impossible(settings, "recovery" in plan.benchmarks)
    if "collectives" in plan.benchmarks:
        _refuse_idle_collectives(settings)
    if "tune" in plan.benchmarks and sizes[-1] == 1:
        raise UsageError("1 rank sends no gradients, so there is nothing to tune; use -n 2 or more")
    if device == "cuda":
        facts.require_gpus(settings.largest_job, gpus)
    warnings += notes_on(settings, plan.given, list(plan.benchmarks), scorecard=plan.scorecard)
    workload = (
        read_rehearsed(settings, plan.given, plan.io_values) if "rehearsal" in plan.benchmarks else None
    )
    return replace(plan, settings=settings, warnings=tuple(warnings), workload=workload)


def _doublings(largest: int) -> set[int]:
    return {2**power for power in range(largest.bit_length())} | {largest}


def _shrink(scenario: Scenario, largest: int) -> Scenario:
    """The victims wrap around, and one rank survives if there is more than one."""
    if scenario.ranks <= largest:
        return scenario
    failed = sorted({victim % largest for victim in scenario.failed})
    return Scenario(ranks=largest, failed=tuple(failed[-max(1, largest - 1) :]))


def _refuse_idle_collectives(settings: Settings) -> None:
    if not (jobs := [size for size in settings.ranks if size > 1]):
        raise UsageError("a collective on 1 rank has no bandwidth to measure; use -n 2 or more")
    if not any(settings.message_sizes(op, jobs[0], datatype) for op, datatype in settings.collectives):
        raise UsageError(f"max_size={settings.max_size} is too small for these collectives; raise it")


def _refuse_impossible(settings: Settings, recovers: bool) -> None:
    largest = settings.ranks[-1]
    for key in ("slow_rank", "ballast_rank"):
        if (rank := getattr(settings.inject, key)) is not None and rank >= largest:
            raise UsageError(
                f"inject.{key}={rank}: must be at most {largest - 1}, with {plural(largest, 'rank')}"
            )
    if recovers and settings.on_failure == "shrink":
        for scenario in settings.scenarios:
            if len(scenario.failed) == scenario.ranks:
                raise UsageError(
                    f"on_failure=shrink needs a survivor, and the scenario {scenario} leaves none"
                )
    for size in sorted({*settings.ranks, *(scenario.ranks for scenario in settings.scenarios if recovers)}):
        if settings.mode == "strong" and settings.batch_size % size:
            raise UsageError(
                f"mode=strong shares batch_size={settings.batch_size} among {size} ranks; "
                f"make it a multiple of {size}"
            )
        step_s = (settings.fixed_step_s(size) if settings.paced else 0) + (settings.inject.sync_delay or 0)
        if step_s >= settings.timeout:
            raise UsageError(
                f"a step would take {format_seconds(step_s)}, and a rank is taken for hung after "
                f"{format_seconds(settings.timeout)}; lower step_time (a bare number is seconds), "
                "or raise --timeout"
            )
