"""The commands. Each imports what it needs as it runs, so that help, refusals and plans are instant."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table
from typer.core import TyperCommand, TyperGroup

from trainmark.cli import exit_codes, help_pages, profiling
from trainmark.cli.helptext import command_with, examples
from trainmark.cli.measuring_commands import accept, run_benchmarks, run_workload
from trainmark.cli.options import ExitZero, Json, parse_out, parse_path
from trainmark.cli.planning import plan
from trainmark.cli.program import TRAINMARK
from trainmark.core.errors import without_os_errors
from trainmark.core.version import VERSION
from trainmark.report.console import plain

_FIRST_COMMANDS = ("doctor", "validate --quick", "accept --help")
_DIAGNOSTIC_STYLES = {"ok": "green", "note": "yellow", "problem": "bold red"}


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        with without_os_errors():  # typer would take a broken socket for a broken pipe, and exit with 1
            return super().invoke(ctx)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        formatter.write("\n".join(["", *examples(_FIRST_COMMANDS), ""]))


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"trainmark {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Will this cluster train well, and if not, what is in the way?"""


def _add(
    name: str, command: Callable[..., None], page: type[TyperCommand], summary: str | None = None
) -> None:
    app.command(name, help=summary, cls=page, context_settings={"allow_extra_args": True})(command)


_add("accept", accept, command_with(help_pages.accept))
_add("plan", plan, command_with(help_pages.plan))
_add("profile", profiling.profile, profiling.ProfileCommand)
_add(
    "validate",
    run_benchmarks,
    command_with(help_pages.validate),
    "Run the scorecard: five benchmarks, four targets, one score.",
)
_add(
    "run",
    run_benchmarks,
    command_with(help_pages.run),
    "Run the named benchmarks; trainmark list shows them.",
)
_add(
    "tune",
    run_benchmarks,
    command_with(help_pages.tune),
    "Search for a faster layout or DDP settings; confirm the gain.",
)
app.command("io", cls=command_with(help_pages.io))(run_workload)


@app.command(cls=command_with(lambda _: help_pages.REPORT))
def report(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", parser=parse_path, help="A run's folder, or its result.json.")
    ],
    kind: Annotated[
        str, typer.Option("--format", metavar="NAME", help="html, markdown, csv, junit, prometheus or trace.")
    ] = "html",
    out: Annotated[
        Path | None,
        typer.Option(
            "-o",
            "--out",
            metavar="FILE",
            parser=parse_out,
            help="Default: report.html in RUN; for the rest, standard output.",
        ),
    ] = None,
) -> None:
    """Write a saved run as a page, or export it for another tool."""
    from trainmark.cli.exporting import export

    export(run, kind, out)


@app.command(cls=command_with(lambda _: help_pages.COMPARE))
def compare(
    baseline: Annotated[
        Path,
        typer.Argument(
            metavar="BASELINE",
            parser=parse_path,
            help="A run's folder, its result.json, or a log of nccl-tests.",
        ),
    ],
    run: Annotated[
        Path, typer.Argument(metavar="RUN", parser=parse_path, help="The run or log to judge against it.")
    ],
    threshold: Annotated[
        str, typer.Option(metavar="FRACTION", help="How much worse a metric may get.")
    ] = "5%",
    as_json: Annotated[
        bool, typer.Option("--json", help="Put the comparison alone on standard output.")
    ] = False,
    exit_zero: ExitZero = False,
    side_by_side: Annotated[
        bool, typer.Option("--side-by-side", help="Show both runs' storage and figures, with no verdict.")
    ] = False,
) -> None:
    """Show how each metric changed, and whether one surely got worse."""
    from trainmark.cli.comparing import compare_runs, show_side_by_side

    if side_by_side:
        raise typer.Exit(show_side_by_side(baseline, run, as_json=as_json))
    raise typer.Exit(compare_runs(baseline, run, threshold, as_json=as_json, exit_zero=exit_zero))


@app.command(cls=command_with(lambda _: help_pages.HISTORY))
def history(
    runs: Annotated[
        list[Path],
        typer.Argument(
            metavar="RUN", parser=parse_path, help="Runs' folders or result.json files, in any order."
        ),
    ],
    threshold: Annotated[
        str, typer.Option(metavar="FRACTION", help="The smallest change that counts.")
    ] = "5%",
    out: Annotated[
        Path | None,
        typer.Option(
            "-o", "--out", metavar="FILE", parser=parse_out, help="The page. Default: history.html."
        ),
    ] = None,
    no_report: Annotated[bool, typer.Option("--no-report", help="Write no page.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Put the history alone on standard output.")
    ] = False,
    exit_zero: ExitZero = False,
) -> None:
    """Chart many runs, and name the run and host where a change began."""
    from trainmark.cli.history import show_history

    raise typer.Exit(
        show_history(runs, threshold, out, report=not no_report, as_json=as_json, exit_zero=exit_zero)
    )


@app.command(cls=command_with(lambda _: help_pages.DOCTOR))
def doctor(as_json: Json = False) -> None:
    """Check this installation and this host."""
    from trainmark.doctor import examine

    found, console = list(examine()), Console(highlight=False)
    if as_json:
        console.out(json.dumps([each._asdict() for each in found], indent=1), highlight=False)
    else:
        columns = (Column(no_wrap=True), Column(no_wrap=True), Column(overflow="fold"))
        table = Table.grid(*columns, padding=(0, 2))
        for subject, state, message, remedy in found:
            text = f"{message}\nTry: {remedy}" if remedy else message
            table.add_row(plain(state.upper(), _DIAGNOSTIC_STYLES[state]), subject, plain(text))
        console.print(table)
    if any(each.state == "problem" for each in found):
        raise typer.Exit(exit_codes.MISSED)


@app.command("list", cls=command_with(lambda _: help_pages.LIST))
def list_benchmarks() -> None:
    """List the benchmarks, models, accelerators and workloads."""
    from trainmark.cli.listing import print_list

    print_list()


def main() -> None:
    TRAINMARK.main(lambda: app(prog_name="trainmark"), unencodable="replace")
