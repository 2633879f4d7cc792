"""The declaration of `plan`, and the plan of a run of it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainmark.benchmarks.base import Benchmark, Command, Lazy, Needs, Plan, metrics_in
from trainmark.benchmarks.plan import metrics, settings, view
from trainmark.core import keys
from trainmark.core.llm_settings import refuse_dp
from trainmark.core.result import Result
from trainmark.core.settings import Settings


def _repeat(result: Result, command: Command) -> None:
    command.words = ["plan"]
    if forecast := result.forecast:
        command.values = dict(forecast.given)
        command.options += ["-n", command.values.pop("ranks")] if "ranks" in command.values else []
        for name, paths in forecast.files.items():
            command.options += (word for path in paths for word in (f"--{name}", path))


def _shown_settings(result: Result) -> dict[str, dict[str, Any]]:
    given, used = result.forecast.given if result.forecast else {}, keys.dotted(result.settings)
    others = {key: value for key, value in used.items() if key not in given and value is not None}
    return {"Given": given, "The others, in the first row": others}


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
    shown_settings=_shown_settings,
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
    refuse_dp(typed)
    # A config file that `run` reads too may have keys that say how to measure, and not what.
    unread = [key for key in typed if key not in known and key in settings.OF_MEASURING]
    keys.refuse_unknown({key: value for key, value in typed.items() if key not in unread}, known)
    given = keys.without_nulls({key: value for key, value in typed.items() if key in known}, known)
    given = {key: value for key, value in given.items() if value is not None or key in settings.MAY_BE_NONE}
    return Plan(
        "plan",
        {"plan": benchmark},
        keys.build(Settings, {"ranks": 1} | {key: given[key] for key in ("timeout",) if key in given}),
        options={"plan": Request(given, [SavedRun(*each) for each in runs], measured, layouts)},
        warnings=tuple(f"{key} has no effect on a forecast." for key in unread),
    )
