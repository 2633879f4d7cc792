"""The Python function of each command, such as `trainmark.validate`."""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainmark.benchmarks.base import Plan
from trainmark.cluster.base import Cluster
from trainmark.comparison.history.record import History
from trainmark.core import keys, streams
from trainmark.core.errors import UsageError, without_os_errors
from trainmark.core.result import Result
from trainmark.core.secrets import hide_assigned, redact_text, secret_values
from trainmark.report.saving import save_report
from trainmark.runner.debug_log import debug_log
from trainmark.runner.execute import execute
from trainmark.runner.plan import plan_benchmarks, plan_command
from trainmark.runner.recorder import Recorder

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def _public() -> Iterator[None]:
    """Raise only trainmark's own errors, with no secret in them, as the commands do."""
    streams.reserve_closed()
    try:
        with without_os_errors():
            yield
    except UsageError as error:
        if (message := redact_text(hide_assigned(str(error)), secret_values(os.environ))) != str(error):
            raise UsageError(message) from None
        raise


@_public()
def validate(
    *,
    quick: bool = False,
    out: PathLike | None = None,
    overwrite: bool = False,
    config: PathLike | None = None,
    report: bool = True,
    verbose: bool = False,
    **settings: Any,
) -> Result:
    """Run the scorecard, as `trainmark validate` does.

    `settings` are those of the command, with `ranks`, `device` and `timeout`. A section is a dict, as in
    `inject={"sync_delay": "20ms"}`. Bad input raises UsageError. A run that fails does not raise: it
    returns a result whose `status` is `failed`, with what finished and the `errors`. With
    `report=False` the run's folder gets no `report.html`, and with `verbose=True` it gets a debug log.
    """
    plan = plan_benchmarks(None, keys.flatten(settings), _path(config), quick=quick)
    return _execute(plan, out, overwrite, report, verbose)


@_public()
def run(
    *benchmarks: str,
    quick: bool = False,
    out: PathLike | None = None,
    overwrite: bool = False,
    config: PathLike | None = None,
    report: bool = True,
    verbose: bool | Mapping[str, Any] = False,
    **settings: Any,
) -> Result:
    """Run the named benchmarks, as `trainmark run` does. The other arguments are those of `validate`."""
    if not all(isinstance(name, str) for name in benchmarks):
        raise UsageError('give each benchmark as its own argument, as in run("scaling", "memory")')
    if isinstance(verbose, Mapping):  # these are the settings of a plug-in with that name
        settings["verbose"], verbose = verbose, False
    plan = plan_benchmarks(benchmarks, keys.flatten(settings), _path(config), quick=quick)
    return _execute(plan, out, overwrite, report, verbose)


@_public()
def accept(
    *,
    quick: bool = False,
    out: PathLike | None = None,
    overwrite: bool = False,
    config: PathLike | None = None,
    report: bool = True,
    verbose: bool = False,
    **settings: Any,
) -> Result:
    """Test this host, as `trainmark accept` does. The arguments are those of `validate`.

    The result's `drain` lists the host if it has a fault.
    """
    plan = plan_command("accept", keys.flatten(settings), _path(config), quick=quick)
    return _execute(plan, out, overwrite, report, verbose)


@_public()
def io(
    workload: PathLike,
    /,
    *,
    plan: bool = False,
    find_max: bool = False,
    sweep: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    config: PathLike | None = None,
    report: bool = True,
    verbose: bool = False,
    **settings: Any,
) -> Result:
    """Run a preset or a workload file, as `trainmark io` does. The other arguments are those of `validate`.

    With `plan`, nothing is read or saved, and the result's metrics say what a run would do. With
    `find_max`, its metric `max_accelerators` is the most that the storage feeds. With `sweep`, such as
    `{"reader.read_threads": [1, 2, 4]}`, it runs every combination, with those keys as labels.
    """
    from trainmark.benchmarks.storage.declaration import plan_sweep, plan_workload
    from trainmark.benchmarks.storage.grid import make_grid
    from trainmark.workload.reading import read_workload

    source = workload if isinstance(workload, str) else str(Path(os.path.expanduser(workload)).absolute())
    layers = [keys.read_config(Path(config)) if config else {}, keys.flatten(settings)]
    if not isinstance(sweep, Mapping | None):
        raise UsageError('sweep must map keys to their values, as in {"reader.read_threads": [1, 2, 4]}')
    if sweep:
        if plan or find_max:
            raise UsageError(f"sweep and {'plan' if plan else 'find_max'} exclude each other; give one")
        grid = make_grid(source, layers, keys.flatten(sweep).items())
        return _execute(plan_sweep(grid), out, overwrite, report, verbose)
    request = read_workload(source, *layers)
    if plan and find_max:
        raise UsageError("plan and find_max exclude each other; give one")
    return _execute(
        plan_workload(request, only_plan=plan, searches=find_max), out, overwrite, report, verbose
    )


@_public()
def plan(
    *,
    from_runs: PathLike | Sequence[PathLike] = (),
    measured: PathLike | None = None,
    layouts: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    config: PathLike | None = None,
    report: bool = True,
    verbose: bool = False,
    **settings: Any,
) -> Result:
    """Forecast a training, as `trainmark plan` does. `from_runs` is its `--from`, and `ranks` its `-n`.

    The other arguments are those of `validate`. The result's `forecast` has the settings of each row.
    """
    from trainmark.benchmarks.plan.declaration import plan_forecast

    runs = _loaded(from_runs)
    asked = plan_forecast(keys.flatten(settings), _path(config), runs, _path(measured), _path(layouts))
    return _execute(asked, out, overwrite, report, verbose)


@_public()
def profile(
    *command: PathLike | Sequence[PathLike],
    traces: PathLike | Sequence[PathLike] = (),
    from_runs: PathLike | Sequence[PathLike] = (),
    out: PathLike | None = None,
    overwrite: bool = False,
    config: PathLike | None = None,
    report: bool = True,
    verbose: bool = False,
    **settings: Any,
) -> Result:
    """Run a command, or read `traces`, as `trainmark profile` does. `from_runs` is its `--from`.

    The command is given word by word, or as one list. Its exit code is the result's metric `exit_code`.
    """
    from trainmark.benchmarks.profile.declaration import plan_profile

    words = [os.fspath(word) for each in command for word in _listed(each)]
    paths = [Path(os.path.expanduser(each)) for each in _listed(traces)]
    say = logging.getLogger("trainmark").warning
    asked, _ = plan_profile(words, paths, keys.flatten(settings), _path(config), _loaded(from_runs), say)
    return _execute(asked, out, overwrite, report, verbose)


@_public()
def history(*runs: PathLike, threshold: float | str = 0.05, out: PathLike | None = None) -> History:
    """Find where a step or a drift began in these saved runs, as `trainmark history` does.

    The page with the charts is written only if `out` names a file for it.
    """
    from trainmark.comparison.history import verdict
    from trainmark.report.html.history import save_page

    if not runs or not all(isinstance(each, str | os.PathLike) for each in runs):
        raise UsageError('give each run as its own argument, as in history(*Path("runs").iterdir())')
    found = verdict.history(runs, threshold)
    if out is not None:
        save_page(found, Path(os.path.expanduser(out)))
    return found


def _listed(paths: PathLike | Iterable[PathLike]) -> list[PathLike]:
    listed = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if wrong := [each for each in listed if not isinstance(each, str | os.PathLike)]:
        raise UsageError(f"{wrong[0]!r} must be a string or a path")
    return listed


def _loaded(runs: PathLike | Sequence[PathLike]) -> list[tuple[str, Result]]:
    from trainmark.compat.loading import load_each

    return load_each(_listed(runs))


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


def _execute(plan: Plan, out: PathLike | None, overwrite: bool, report: bool, verbose: bool) -> Result:
    with debug_log(verbose) as log:
        recorder = Recorder(_path(out), overwrite, log)
        try:
            return execute(plan, Cluster(), recorder)
        finally:
            if report and recorder.result:  # an interrupted run gets its report too
                # A filter can turn `warnings.warn` into an error, which would cost the result.
                save_report(recorder.result, logging.getLogger("trainmark").warning)
