"""`trainmark.validate`, `trainmark.run` and `trainmark.io`."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainmark.core import keys
from trainmark.core.errors import UsageError
from trainmark.core.result import Result
from trainmark.report.saving import save_report
from trainmark.suite.execution import Execution
from trainmark.suite.plan import read_request
from trainmark.suite.runner import Runner
from trainmark.suite.workload import plan_workload
from trainmark.workload.reading import read_workload

PathLike = str | os.PathLike[str]


def validate(
    *,
    quick: bool = False,
    out: PathLike | None = None,
    overwrite: bool = False,
    config: PathLike | None = None,
    report: bool = True,
    **settings: Any,
) -> Result:
    """Run the scorecard, as `trainmark validate` does.

    `settings` are those of the command, with `ranks`, `device` and `timeout`. A section is a dict, as in
    `inject={"sync_delay": "20ms"}`. Bad input raises UsageError. A run that fails does not raise: it
    returns a result whose `status` is `failed`, with what finished and the `errors`. With
    `report=False` the run's folder gets no `report.html`.
    """
    return _execute(None, settings, quick, out, overwrite, config, report)


def run(
    *benchmarks: str,
    quick: bool = False,
    out: PathLike | None = None,
    overwrite: bool = False,
    config: PathLike | None = None,
    report: bool = True,
    **settings: Any,
) -> Result:
    """Run the named benchmarks, as `trainmark run` does. The other arguments are those of `validate`."""
    if not all(isinstance(name, str) for name in benchmarks):
        raise UsageError('give each benchmark as its own argument, as in run("scaling", "memory")')
    return _execute(benchmarks, settings, quick, out, overwrite, config, report)


def io(
    workload: PathLike,
    /,
    *,
    plan: bool = False,
    find_max: bool = False,
    out: PathLike | None = None,
    overwrite: bool = False,
    config: PathLike | None = None,
    report: bool = True,
    **settings: Any,
) -> Result:
    """Run a preset or a workload file, as `trainmark io` does. The other arguments are those of `validate`.

    With `plan`, nothing is read or saved, and the result's metrics say what a run would do. With
    `find_max`, its metric `max_accelerators` is the most that the storage feeds.
    """
    source = workload if isinstance(workload, str) else str(Path(workload).absolute())
    request = read_workload(source, keys.read_config(Path(config)) if config else {}, keys.flatten(settings))
    if plan and find_max:
        raise UsageError("plan and find_max exclude each other; give one")
    if plan:
        return plan_workload(request)
    from trainmark.suite.loading import WorkloadRun
    from trainmark.suite.search import Search

    kind = Search if find_max else WorkloadRun
    return _finish(kind(request, None if out is None else Path(out), overwrite), report)


def _execute(
    names: Sequence[str] | None,
    settings: dict[str, Any],
    quick: bool,
    out: PathLike | None,
    overwrite: bool,
    config: PathLike | None,
    report: bool,
) -> Result:
    plan = read_request(names, keys.flatten(settings), None if config is None else Path(config), quick=quick)
    return _finish(Execution(plan, None if out is None else Path(out), overwrite), report)


def _finish(runner: Runner, report: bool) -> Result:
    """An interrupted run gets its report too."""
    try:
        return runner.run()
    finally:
        if report and runner.result:
            # Not `warnings.warn`, which a filter can turn into an error that would cost the result.
            save_report(runner.result, logging.getLogger("trainmark").warning)
