"""The commands that start ranks: `validate`, `run`, `tune`, `accept` and `io`."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from trainmark.cli.launched import run_on_first_process
from trainmark.cli.options import (
    Config,
    Device,
    ExitZero,
    Json,
    NoReport,
    Out,
    Overwrite,
    Quick,
    Ranks,
    Timeout,
    Verbose,
)
from trainmark.cli.program import TRAINMARK
from trainmark.core import keys, stalls
from trainmark.core.errors import UsageError

if TYPE_CHECKING:
    from trainmark.benchmarks.base import Plan
    from trainmark.cluster.base import Cluster

_FIXED_BENCHMARKS = {"validate": None, "tune": ["trainmark:tune"]}
"""The benchmarks of the commands that take no names. None stands for the scorecard."""


def _stated_timeout(option: str | None, words: list[str], config: Path | None) -> object:
    return _stated(words, config, timeout=option).get("timeout")


def _stated(words: list[str], config: Path | None, **options: str | None) -> dict[str, object]:
    # A pipe can be read only once, so it is left for the plan.
    is_file = config and stalls.Deadline(config).run(os.path.isfile, config)
    from_file = keys.read_config(config) if config and is_file else {}
    return from_file | keys.parse_assignments(words, **options)


def _measure(
    make_plan: Callable[["Cluster | None"], "Plan"],
    stated_timeout: Callable[[], object],
    out: Path | None,
    overwrite: bool,
    verbose: bool,
    needs_all: bool = True,
    **output: bool,
) -> NoReturn:
    """Run a plan. Under a launcher only the first process does, and the others start its ranks."""
    from trainmark.cli.measuring import measure
    from trainmark.runner.debug_log import debug_log
    from trainmark.runner.recorder import Recorder

    def supervise(cluster: "Cluster | None") -> int:
        with contextlib.redirect_stdout(sys.stderr):  # a plug-in may print as it is imported
            plan = make_plan(cluster)
        return measure(plan, cluster, Recorder(out, overwrite, log), **output)

    with debug_log(verbose) as log:
        raise typer.Exit(
            run_on_first_process(supervise, TRAINMARK.guarded, stated_timeout, needs_all=needs_all)
        )


def run_benchmarks(
    context: typer.Context,
    ranks: Ranks = None,
    device: Device = None,
    out: Out = None,
    overwrite: Overwrite = False,
    config: Config = None,
    timeout: Timeout = None,
    quick: Quick = False,
    as_json: Json = False,
    no_report: NoReport = False,
    exit_zero: ExitZero = False,
    verbose: Verbose = False,
) -> None:
    """Serve `validate`, `run` and `tune`, which differ only in the benchmarks that they choose."""
    names, words = _FIXED_BENCHMARKS.get(str(context.command.name)), context.args
    if context.command.name not in _FIXED_BENCHMARKS:
        names = [word for word in context.args if "=" not in word]
        words = [word for word in context.args if "=" in word]

    def make_plan(_: object) -> "Plan":
        from trainmark.runner.plan import plan_benchmarks

        values = keys.parse_assignments(words, ranks=ranks, device=device, timeout=timeout)
        return plan_benchmarks(names, values, config, quick=quick)

    stated_timeout = functools.partial(_stated_timeout, timeout, words, config)
    output = {"as_json": as_json, "exit_zero": exit_zero, "report": not no_report}
    _measure(make_plan, stated_timeout, out, overwrite, verbose, **output)


def accept(
    context: typer.Context,
    ranks: Annotated[
        str | None, typer.Option("-n", "--ranks", metavar="N", help="Default: a rank for each GPU.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="cuda, cpu, or auto: cuda if there is a GPU, else cpu.")
    ] = None,
    out: Out = None,
    overwrite: Overwrite = False,
    config: Config = None,
    timeout: Timeout = None,
    quick: Annotated[
        bool,
        typer.Option("--quick", help="Take under a minute. On one host, exit with 0 unless it has a fault."),
    ] = False,
    as_json: Json = False,
    no_report: NoReport = False,
    exit_zero: ExitZero = False,
    verbose: Verbose = False,
) -> None:
    """Say whether to sign for a cluster, and which hosts go back."""

    def make_plan(_: object) -> "Plan":
        from trainmark.runner.plan import plan_command

        values = keys.parse_assignments(context.args, ranks=ranks, device=device, timeout=timeout)
        return plan_command("accept", values, config, quick=quick)

    def joining_timeout() -> object:
        from trainmark.benchmarks.accept import schedule
        from trainmark.cluster.host import facts

        stated = _stated(context.args, config, timeout=timeout)
        return schedule.joining_timeout(stated, quick=quick, has_gpus=facts.has_gpu_driver())

    output = {"as_json": as_json, "exit_zero": exit_zero, "report": not no_report, "is_prolog": quick}
    _measure(make_plan, joining_timeout, out, overwrite, verbose, needs_all=False, **output)


def run_workload(
    workload: Annotated[
        str,
        typer.Argument(
            metavar="WORKLOAD", help="A preset that trainmark list shows, or a DLIO workload file."
        ),
    ],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE")] = None,
    ranks: Annotated[
        str | None, typer.Option("-n", "--ranks", metavar="N", help="Emulated accelerators.")
    ] = None,
    plan: Annotated[bool, typer.Option("--plan", help="Touch no data; say what a run would need.")] = False,
    find_max: Annotated[
        bool, typer.Option("--find-max", help="Search for the most accelerators that are fed, up to -n.")
    ] = False,
    sweep: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B,C", help="Run at each value. Repeat it for a grid; KEY may be ranks."),
    ] = None,
    device: Annotated[str | None, typer.Option(metavar="NAME", hidden=True)] = None,
    out: Out = None,
    overwrite: Overwrite = False,
    config: Config = None,
    timeout: Timeout = None,
    as_json: Json = False,
    no_report: NoReport = False,
    exit_zero: ExitZero = False,
    verbose: Verbose = False,
) -> None:
    """Test whether the storage keeps up with loading and checkpoints."""

    def make_plan(cluster: "Cluster | None") -> "Plan":
        from trainmark.benchmarks.storage.declaration import plan_sweep, plan_workload
        from trainmark.benchmarks.storage.grid import make_grid, parse_sweeps
        from trainmark.workload.reading import read_workload

        values = keys.parse_assignments(overrides or [], ranks=ranks, device=device, timeout=timeout)
        size = cluster.size if cluster else None
        launched = {"ranks": size, "hosts": len(cluster.layout(size))} if cluster and size else {}
        layers: list[Mapping[str, object]] = [launched, keys.read_config(config) if config else {}, values]
        if sweep:
            if plan or find_max:
                other = "--plan" if plan else "--find-max"
                raise UsageError(f"--sweep and {other} exclude each other; give one")
            grid = make_grid(workload, layers, parse_sweeps(sweep))
            most, sweeps_ranks = grid.request.workload.ranks, "ranks" in grid.values
            if size and (most > size or (most < size and not sweeps_ranks)):
                advice = f"sweep up to {size}, or start more" if sweeps_ranks else "leave out -n"
                raise UsageError(f"the launcher has fixed the ranks at {size}; {advice}")
            return plan_sweep(grid)
        request = read_workload(workload, *layers)
        if plan and find_max:
            raise UsageError("--plan and --find-max exclude each other; give one")
        if size and not plan and request.workload.ranks not in range(1 if find_max else size, size + 1):
            raise UsageError(f"the launcher has fixed the ranks at {size}; leave out -n")
        return plan_workload(request, only_plan=plan, searches=find_max)

    stated_timeout = functools.partial(_stated_timeout, timeout, overrides or [], config)
    output = {"as_json": as_json, "exit_zero": exit_zero, "report": not no_report}
    _measure(make_plan, stated_timeout, out, overwrite, verbose, **output)
