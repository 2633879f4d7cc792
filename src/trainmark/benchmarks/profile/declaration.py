"""The declaration of `profile`, and the plan of a run of it."""

import importlib
import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainmark.benchmarks.base import Benchmark, Command, Context, Needs, Observation, Plan, metrics_in
from trainmark.benchmarks.profile import metrics, view
from trainmark.benchmarks.profile.settings import Options, Request
from trainmark.core import keys
from trainmark.core.errors import UsageError
from trainmark.core.result import Result
from trainmark.core.settings import Settings

NAME = "profile"


def _prepare(context: Context) -> object:
    """Read the traces or start the job. Either can still be refused here, before a folder is made."""
    from trainmark.benchmarks.profile import transfers, watch  # these import NumPy, which reports do not need

    request: Request = context.options
    context.stored.warnings.clear()  # they are about ranks of trainmark's own
    transfers.refuse_useless(request.runs)
    if request.traces:
        from trainmark.benchmarks.profile.traces.study import Study

        return Study(context)
    return watch.Watch(context)


def _run(context: Context) -> Iterator[Observation]:
    context.prepared.run()
    return iter(())


def _repeat(result: Result, command: Command) -> None:
    stored: dict[str, Any] = result.settings
    command.words = [NAME, *(word for path in stored.get("from", ()) for word in ("--from", path))]
    changed = (key for key, field in keys.fields(Options) if stored.get(key, field.default) != field.default)
    command.words += (f"{key}={keys.show(stored[key])}" for key in changed)
    if "traces" in stored:
        command.words += ["--traces", *stored["traces"]]
    else:
        command.words += ["--", *shlex.split(stored.get("command", ""))]


benchmark = Benchmark(
    summary="Where the time of your own job goes, and what to do about it",
    prepare=_prepare,
    run=_run,
    summarize=lambda context, status: context.prepared.summarize(status),
    standalone=True,
    judges_hosts=True,
    needs=Needs(quiet_host=False),
    metrics=metrics_in(metrics),
    view=view.view,
    scope=view.scope,
    track=view.track,
    repeat=_repeat,
    under_test=("command", "traces"),  # a command names other ports and folders from night to night
    shown_settings=lambda result: {"Given": result.settings},
)


def plan_profile(
    command: Sequence[str],
    traces: Sequence[Path],
    values: Mapping[str, object],
    config: Path | None,
    runs: Sequence[tuple[str, Result]],
    say: Callable[[str], object],
) -> tuple[Plan, Request]:
    """`runs` are the results of `--from`, each after its path."""
    if bool(command) == bool(traces):
        raise UsageError(
            "give either a command, as in profile -- torchrun train.py, or --traces and their paths"
        )
    typed = keys.overlay(keys.read_config(config) if config else {}, values)
    keys.refuse_unknown(typed, Options.model_fields)
    options = keys.build(Options, typed)
    importlib.import_module(f"{__package__}.watch")  # now, so that the run's clock starts with the job
    request = Request(options, command, traces, runs, say)
    stored: dict[str, object] = {"traces": [_text(str(each)) for each in traces]}
    if command:
        stored = {"command": _text(shlex.join(command)), **options.model_dump(mode="json")}
    stored |= {"from": [path for path, _ in runs]} if runs else {}
    settings = keys.build(Settings, {"ranks": 1, "device": "cpu"})
    return Plan(NAME, {NAME: benchmark}, settings, stored_settings=stored, options={NAME: request}), request


def _text(words: str) -> str:
    """A word of a command may hold any bytes, and a result only text."""
    return os.fsencode(words).decode(errors="replace")
