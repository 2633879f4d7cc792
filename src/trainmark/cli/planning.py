"""The `plan` command. It starts no rank, so it takes no notice of a launcher."""

from pathlib import Path
from typing import Annotated

import typer

from trainmark.cli.options import (
    Config,
    Json,
    NoReport,
    Out,
    Overwrite,
    Verbose,
    from_option,
    parse_path,
)
from trainmark.core import keys


def plan(
    context: typer.Context,
    ranks: Annotated[
        str | None, typer.Option("-n", "--ranks", metavar="N", help="The GPUs of the job.")
    ] = None,
    runs: Annotated[
        list[Path] | None, from_option("A run of this cluster to calibrate on; may be repeated.")
    ] = None,
    measured: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", parser=parse_path, help="A CSV file of settings and measured_step_time."
        ),
    ] = None,
    layouts: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", parser=parse_path, help="A CSV file of jobs to forecast, with no search."
        ),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The runs to forecast: cuda (the default), emulated or cpu."),
    ] = None,
    out: Out = None,
    overwrite: Overwrite = False,
    config: Config = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="How long a file may not answer.")
    ] = None,
    as_json: Json = False,
    no_report: NoReport = False,
    exit_zero: Annotated[bool, typer.Option("--exit-zero", hidden=True)] = False,
    verbose: Verbose = False,
) -> None:
    """Forecast a language model's best layout, its days and its cost."""
    from trainmark.benchmarks.plan.declaration import plan_forecast
    from trainmark.cli.measuring import measure
    from trainmark.compat.loading import load_each
    from trainmark.runner.debug_log import debug_log
    from trainmark.runner.recorder import Recorder

    values = keys.parse_assignments(context.args, ranks=ranks, device=device, timeout=timeout)
    with debug_log(verbose) as log:
        asked = plan_forecast(values, config, load_each(runs or ()), measured, layouts)
        output = {"as_json": as_json, "exit_zero": exit_zero, "report": not no_report}
        raise typer.Exit(measure(asked, None, Recorder(out, overwrite, log), **output))
