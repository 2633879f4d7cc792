"""What `validate`, `run` and `io` do: measure, print, and pick the exit code."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from trainmark.benchmarks.base import Plan
from trainmark.cli.exit_codes import FAILED, MET, MISSED, UNDECIDED
from trainmark.cli.progress import show_progress
from trainmark.cli.signals import interruptions
from trainmark.cluster.base import Cluster
from trainmark.core.folder import RESULT, to_json
from trainmark.core.result import Result
from trainmark.report import terminal
from trainmark.report.console import plain
from trainmark.report.saving import save_report
from trainmark.runner.execute import execute
from trainmark.runner.recorder import Recorder


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader that has gone, as after `| head`, must not change the exit code."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def measure(
    plan: Plan, cluster: Cluster | None, recorder: Recorder, *, as_json: bool, exit_zero: bool, report: bool
) -> int:
    errors = _Console(stderr=True, highlight=False)
    with interruptions() as received, _stdout_to_stderr():
        try:
            with show_progress(errors, list(plan.benchmarks)) as progress:
                execute(plan, cluster or Cluster(), recorder, progress)
        except BaseException:
            # An interrupt that lands in an import can come out as any error.
            if not received:
                raise
    result = recorder.result
    # A hang-up has taken the terminal away.
    with contextlib.suppress(OSError) if received else contextlib.nullcontext():
        if result is None:
            errors.print("Interrupted before anything ran.")
        else:
            show(result, as_json)
    if result and report:
        _report(result, errors, as_json)
    if received or result is None:
        return 128 + received[0]
    if result.status != "complete":
        return FAILED
    if exit_zero or result.meets_requirements:
        return MET
    return MISSED if result.verdict == "fail" else UNDECIDED


def show(result: Result, as_json: bool) -> None:
    errors = _Console(stderr=True, highlight=False)
    for line in terminal.render_errors(result):
        errors.print(line, soft_wrap=True)
    console = errors if as_json else _Console(highlight=False)
    console.print(terminal.render(result, console.width))
    if result.folder:
        _say_saved(console, result.folder / RESULT)
    if as_json:
        _Console().out(to_json(result), end="", highlight=False)


def _report(result: Result, errors: Console, as_json: bool) -> None:
    """Write the page after the result is shown, so that nobody waits for the charts."""
    with contextlib.suppress(OSError):  # the terminal may be gone
        if path := save_report(result, lambda text: errors.print(plain(text), soft_wrap=True)):
            _say_saved(errors if as_json else _Console(highlight=False), path)


def _say_saved(console: Console, path: Path) -> None:
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    console.print(plain(f"Saved {shown}", "dim"), soft_wrap=True)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Standard output is for the result, whatever a plug-in or a library prints."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
