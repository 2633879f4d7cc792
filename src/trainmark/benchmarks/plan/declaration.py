"""The declaration of `plan`, and the plan of a run of it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainmark.benchmarks.base import Benchmark, Command, Lazy, Needs, Plan, metrics_in
from trainmark.benchmarks.plan import metrics, settings, view
from trainmark.core import keys
from trainmark.core.errors import UsageError
from trainmark.core.result import Result
from trainmark.core.settings import Settings

_FILES = ("from", "measured", "layouts")


def _given(result: Result) -> dict[str, Any]:
    return {key: value for key, value in keys.dotted(result.settings).items() if key not in _FILES}


def _repeat(result: Result, command: Command) -> None:
    command.words, command.values = ["plan"], _given(result)
    stored: dict[str, Any] = result.settings
    if "ranks" in command.values:
        command.options += ["-n", keys.show(command.values.pop("ranks"))]
    command.options += (word for name in _FILES for path in stored[name] for word in (f"--{name}", path))


benchmark = Benchmark(
    summary="A forecast of a language model's best layout, its time and its cost",
    run=lambda context: context.prepared,
    prepare=Lazy(f"{__package__}.answer", "calculate"),
    standalone=True,
    forecasts=True,
    needs=Needs(ranks=0),
    metrics=metrics_in(metrics),
    view=view.view,
    scope=view.scope,
    repeat=_repeat,
    shown_settings=lambda result: {"Given": _given(result)},
)


def plan_forecast(
    values: Mapping[str, object],
    config: Path | None,
    runs: Sequence[tuple[str, Result]],
    measured: Path | None,
    layouts: Path | None,
) -> Plan:
    """`runs` are the results of `--from`, each after its path."""
    from trainmark.benchmarks.plan.evidence import SavedRun  # these import NumPy, which reports do not need
    from trainmark.benchmarks.plan.request import Request

    typed, known = keys.overlay(keys.read_config(config) if config else {}, values), settings.fields()
    if "parallel.dp" in typed:
        raise UsageError("parallel.dp is not a setting: it is the ranks / (tp x pp x cp), so set it with -n")
    # A config file that `run` reads too may have keys that say how to measure, and not what.
    unread = [key for key in typed if key not in known and key in settings.OF_MEASURING]
    keys.refuse_unknown({key: value for key, value in typed.items() if key not in unread}, known)
    given = keys.without_nulls({key: value for key, value in typed.items() if key in known}, known)
    given = {key: value for key, value in given.items() if value is not None or key in settings.MAY_BE_NONE}
    files = {"measured": measured, "layouts": layouts}
    stored = keys.nested({key: keys.show(value) for key, value in given.items()})
    stored |= {"from": [path for path, _ in runs]} | {
        name: [str(p)] if p else [] for name, p in files.items()
    }
    return Plan(
        "plan",
        {"plan": benchmark},
        keys.build(Settings, {"ranks": 1} | {key: given[key] for key in ("timeout",) if key in given}),
        stored_settings=stored,
        options={"plan": Request(given, [SavedRun(*each) for each in runs], measured, layouts)},
        warnings=tuple(f"{key} has no effect on a forecast." for key in unread),
    )
