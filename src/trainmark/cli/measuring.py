"""Run the plan of `validate`, `run`, `tune`, `accept` or `io`, print its result, and pick the exit code."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from trainmark.benchmarks import base
from trainmark.benchmarks.base import Plan
from trainmark.cli.exit_codes import FAILED, MET, MISSED, UNDECIDED
from trainmark.cli.signals import interruptions
from trainmark.cluster.base import Cluster
from trainmark.core.folder import RESULT, to_json
from trainmark.core.result import Result
from trainmark.report import terminal
from trainmark.report.console import plain
from trainmark.report.saving import save_report
from trainmark.runner.execute import execute
from trainmark.runner.recorder import Recorder

_REDRAW_S = 0.5  # drawing takes CPU time from the ranks, so it is rare
_LOG_EVERY_S = 15.0


def measure(
    plan: Plan,
    cluster: Cluster | None,
    recorder: Recorder,
    *,
    as_json: bool,
    exit_zero: bool,
    report: bool,
    is_prolog: bool = False,
) -> int:
    """With `is_prolog`, one host exits with 0 unless a check fails. Slurm drains a node on any other code."""
    errors = Console(stderr=True, highlight=False)
    with interruptions() as received, _stdout_to_stderr():
        try:
            with _show_progress(errors, list(plan.benchmarks)) as progress:
                execute(plan, cluster or Cluster(), recorder, progress)
        except BaseException:
            # An interrupt that lands in an import can come out as any error.
            if not received:
                raise
    result = recorder.result
    if result is None:
        errors.print("Interrupted before anything ran.")
    else:
        show(result, as_json)
    if result and report:
        save_page(result, on_stderr=as_json)
    if received or result is None:
        return 128 + received[0]
    if is_prolog and len(result.system.hosts) == 1 and not (cluster and cluster.join_error):
        return MISSED if result.verdict == "fail" and not exit_zero else MET
    if result.status != "complete":
        return FAILED
    if exit_zero or result.meets_requirements:
        return MET
    return MISSED if result.verdict == "fail" else UNDECIDED


def show(result: Result, as_json: bool, *, on_stderr: bool = False) -> None:
    errors = Console(stderr=True, highlight=False)
    for line in terminal.render_errors(result):
        errors.print(line, soft_wrap=True)
    console = errors if as_json or on_stderr else Console(highlight=False)
    console.print(terminal.render(result, console.width), crop=False)
    if result.folder:
        _say_saved(console, result.folder / RESULT)
    if as_json:
        Console().out(to_json(result), end="", highlight=False)


def save_page(result: Result, *, on_stderr: bool) -> None:
    """Write the page after the result is shown, so that nobody waits for the charts."""
    errors = Console(stderr=True, highlight=False)
    if path := save_report(result, lambda text: errors.print(plain(text), soft_wrap=True)):
        _say_saved(errors if on_stderr else Console(highlight=False), path)


def _say_saved(console: Console, path: Path) -> None:
    shown = path
    with contextlib.suppress(OSError, ValueError):  # the working folder is gone, or the path is outside it
        shown = path.relative_to(Path.cwd())
    console.print(plain(f"Saved {shown}", "dim"), soft_wrap=True)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep standard output for the result, even if a plug-in or a library prints."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextlib.contextmanager
def _show_progress(console: Console, names: Sequence[str]) -> Iterator[base.Progress]:
    """Show a live line on a terminal, and in a log a line for each benchmark and a few more a minute."""
    columns = (TimeElapsedColumn(), BarColumn(bar_width=16), TextColumn("{task.description}", markup=False))
    display = Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    task = display.add_task("", total=1)
    current, drawn_at, started_at = "", 0.0, time.monotonic()

    def update(name: str, phase: str, done: float | None) -> None:
        nonlocal current, drawn_at
        title = f"[{names.index(name) + 1}/{len(names)}] {name}" if name in names else name
        description = plain(title if phase == name else f"{title}: {phase}")
        waited_s = time.monotonic() - drawn_at
        if name != current or waited_s > (_REDRAW_S if console.is_interactive else _LOG_EVERY_S):
            drawn_at += waited_s
            if console.is_interactive:
                display.update(task, description=description.plain, completed=min(done or 0, 0.999))
                display.refresh()
            elif name != current:
                console.print(plain(title))
            else:
                share = "" if done is None else f", {min(done, 0.99):.0%}"
                elapsed = timedelta(seconds=round(drawn_at - started_at))
                console.print(description + f"{share} ({elapsed})", soft_wrap=True)
        current = name

    with display if console.is_interactive else contextlib.nullcontext():
        yield update
