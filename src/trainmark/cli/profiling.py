"""The `profile` command. With a job, it leaves standard output and the exit code to that job."""

import contextlib
import os
import resource
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from trainmark.cli import help_pages, helptext
from trainmark.cli.exit_codes import FAILED
from trainmark.cli.options import Json, NoReport, Out, Overwrite, Verbose, from_option, parse_path
from trainmark.core import keys
from trainmark.core.errors import TrainmarkError, one_line
from trainmark.report.console import error_line, plain

if TYPE_CHECKING:
    from trainmark.benchmarks.base import Plan
    from trainmark.benchmarks.profile.settings import Request
    from trainmark.runner.recorder import Recorder

_COMMAND = "trainmark.command"


class ProfileCommand(helptext.Command):
    make_page = staticmethod(help_pages.profile)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Keep the job's words away from the parser, which would take its options for ours."""
        end = args.index("--") if "--" in args else len(args)
        own = [
            word
            for each in args[:end]
            for word in (each.split("=", 1) if each.startswith("--traces=") else [each])
        ]
        if "--traces" in own:
            return super().parse_args(ctx, own + args[end:])
        ctx.allow_interspersed_args = "--" in args
        rest = super().parse_args(ctx, own)
        ctx.meta[_COMMAND], ctx.args = (args[end + 1 :], ctx.args) if "--" in args else (ctx.args, [])
        return rest


def profile(
    context: typer.Context,
    traces: Annotated[
        bool, typer.Option("--traces", help="Read the PyTorch profiler's files, or folders of them.")
    ] = False,
    runs: Annotated[
        list[Path] | None,
        from_option("A run of accept or collectives to hold the job's communication against."),
    ] = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="How long the job may stand still. Default: 2min.")
    ] = None,
    kill_on_hang: Annotated[bool, typer.Option("--kill-on-hang", help="End a job that hangs.")] = False,
    profiler_steps: Annotated[
        str | None,
        typer.Option(
            metavar="N", help="Run the torch profiler for N steps. Default: 3; on GPUs only with --from."
        ),
    ] = None,
    out: Out = None,
    overwrite: Overwrite = False,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", parser=parse_path, help="YAML with timeout, kill_on_hang or profiler_steps."
        ),
    ] = None,
    as_json: Json = False,
    no_report: NoReport = False,
    exit_zero: Annotated[bool, typer.Option("--exit-zero", hidden=True)] = False,
    verbose: Verbose = False,
) -> None:
    """Find out why your own job is slow, without changing its script."""
    from trainmark.benchmarks.profile.declaration import plan_profile
    from trainmark.cli.measuring import measure
    from trainmark.compat.loading import load_each
    from trainmark.runner.debug_log import debug_log
    from trainmark.runner.recorder import Recorder

    words, paths = ([], list(map(parse_path, context.args))) if traces else (context.args, [])
    kill = "true" if kill_on_hang else None
    values = keys.parse_assignments(words, timeout=timeout, kill_on_hang=kill, profiler_steps=profiler_steps)
    with debug_log(verbose) as log:
        saved = load_each(runs or ())
        plan, request = plan_profile(context.meta.get(_COMMAND, []), paths, values, config, saved, _say)
        recorder = Recorder(out, overwrite, log)
        if traces:
            raise typer.Exit(
                measure(plan, None, recorder, as_json=as_json, exit_zero=exit_zero, report=not no_report)
            )
        code = _watch(plan, request, recorder, as_json=as_json, report=not no_report)
    if code < 0:
        _die_of(-code)
    raise typer.Exit(code if code >= 0 else 128 - code)


def _say(text: str) -> None:
    Console(stderr=True, highlight=False).print(plain(f"trainmark: {text}", "yellow"), soft_wrap=True)


def _watch(plan: "Plan", request: "Request", recorder: "Recorder", *, as_json: bool, report: bool) -> int:
    """Once the job has started, no failure of ours changes the exit code."""
    from trainmark.benchmarks.profile.settings import ReportedElsewhere
    from trainmark.cli.measuring import save_page, show
    from trainmark.cluster.base import Cluster
    from trainmark.runner.execute import execute

    request.job_stdout = sys.stderr.fileno() if as_json else None
    errors = Console(stderr=True, highlight=False)
    try:
        try:
            execute(plan, Cluster(), recorder)
        except KeyboardInterrupt:
            if request.exit_code is None:
                raise
        if recorder.result:
            errors.print()
            show(recorder.result, as_json, on_stderr=True)
            if report:
                save_page(recorder.result, on_stderr=True)
    except ReportedElsewhere as elsewhere:
        _say(str(elsewhere))
    except Exception as error:
        if request.exit_code is None:
            raise
        reason = error if isinstance(error, TrainmarkError) else one_line(error)
        errors.print(error_line(f"the job was not profiled: {reason}"), soft_wrap=True)
    return FAILED if request.exit_code is None else request.exit_code


def _die_of(number: int) -> None:
    """End as the job did, so that the caller sees a signal and not an exit code."""
    sys.stdout.flush()
    sys.stderr.flush()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError, ValueError):  # SIGKILL has no handler to reset
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
