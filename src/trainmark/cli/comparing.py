"""The `compare` command."""

from pathlib import Path

from trainmark.cli.exit_codes import FAILED, MET, MISSED, UNDECIDED
from trainmark.cli.saved import samples_folder, write_verdict
from trainmark.comparison.noise import Side
from trainmark.comparison.side_by_side import side_by_side
from trainmark.comparison.verdict import Comparison, compare, parse_threshold
from trainmark.compat.loading import load
from trainmark.compat.nccl_tests import comparing as with_log
from trainmark.compat.nccl_tests import table
from trainmark.compat.nccl_tests.result import is_log
from trainmark.core.errors import UsageError
from trainmark.core.result import Result
from trainmark.core.samples import SampleIndex
from trainmark.core.units import name_all
from trainmark.report.comparison import render
from trainmark.report.side_by_side import render as render_side_by_side

_EXITS = {"pass": MET, "regression": MISSED, "unfinished": FAILED, "inconclusive": UNDECIDED}


def compare_runs(baseline: Path, run: Path, threshold: str, *, as_json: bool, exit_zero: bool) -> int:
    limit = parse_threshold(threshold, "--threshold")
    old, new = load(baseline), load(run)
    for path, result in ((baseline, old), (run, new)):
        if result.forecast:
            raise UsageError(
                f"{path} is a forecast, and only measured runs get a verdict; to set a run against the "
                "model, give it to trainmark plan --from"
            )
    if is_log(old) or is_log(new):
        comparison = with_log.compare(old, new, limit)
        shown = table.render(comparison)
    else:
        comparison = _compare_results(baseline, old, run, new, limit)
        shown = render(comparison)
    write_verdict(shown, comparison, as_json=as_json)
    code = _EXITS[comparison.verdict]
    return MET if exit_zero and code != FAILED else code


def show_side_by_side(first: Path, second: Path, *, as_json: bool) -> int:
    pair = side_by_side((str(first), str(second)), load(first), load(second))
    write_verdict(render_side_by_side(pair), pair, as_json=as_json)
    return MET


def _compare_results(baseline: Path, old: Result, run: Path, new: Result, limit: float) -> Comparison:
    before, after = _side(baseline, old), _side(run, new)
    comparison = compare(before, after, limit)
    # Any two runs on one host share the counters that are recorded in the background.
    shared = (before.declarations.benchmarks[each.benchmark] for each in comparison.changes)
    if comparison.verdict != "unfinished" and all(each.background for each in shared):
        ran = [name_all(each.result.benchmarks or ["nothing"]) for each in (before, after)]
        raise UsageError(
            f"{baseline} ({ran[0]}, {before.result.status}) and {run} ({ran[1]}) share no metric; "
            "compare runs of the same benchmarks and sizes"
        )
    return comparison


def _side(run: Path, result: Result) -> Side:
    return Side(result, lambda: SampleIndex(samples_folder(run)))
