"""A result as Markdown, for an issue, a pull request or a job's summary."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from trainmark.core import keys
from trainmark.core.blocks import Table
from trainmark.core.result import Metric, Result
from trainmark.core.units import format_bytes, format_span, plural
from trainmark.declarations import Declarations
from trainmark.report import wording
from trainmark.report.settings import FOOTNOTE, shown_settings
from trainmark.report.summary import Summary
from trainmark.report.views import Views

_MAX_ROWS = 32
"""The most rows of one metric, of one table and of one list."""
# An underscore within a word is no markup. The rest would become links, mentions, emoji or formulas.
_MARKUP = re.compile(
    r"[\\`*\[\]<>|&~#@$]|(?<![^\W_])_|_(?![^\W_])|(?<!\d):(?=\S)|:(?=[^\s\d])|(?<=www)\.", re.IGNORECASE
)
_LIST_MARK = re.compile(r"^(\d*)([-+.)=])(?=\D|$)")


def render(result: Result) -> str:
    return "\n\n".join(filter(None, _blocks(result))) + "\n"


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(wording.printable(text).split()))


def _sentence(text: str) -> str:
    """Escape text that begins a line, where it could also start a list."""
    return _LIST_MARK.sub(r"\1\\\2", _text(text))


def _blocks(result: Result) -> Iterator[str]:
    views = Views(result)
    declarations, title = views.declarations, functools.partial(wording.check_title, views.declarations)
    summary = Summary(views)
    yield f"# trainmark: {_text(summary.first_line)}"
    yield _list(_facts(declarations))
    yield _sentence(" ".join(summary.scope))
    yield _list(map(wording.show_failure, result.errors), "Errors")
    checks = [each.check for each in summary.misses]
    checks += [each for each in result.checks if each not in checks]
    yield _table(
        "Checks",
        ["Check", "Verdict", "Found"],
        [[title(each), each.verdict.upper(), wording.show_check(declarations, each)] for each in checks],
    )
    explained = (
        " ".join([f"{each.title}:", *(text for _, text in each.lines)])
        for each in summary.misses
        if each.lines
    )
    yield _list([*explained, *summary.found], "Findings")
    yield _list(summary.unknown, "Unknown")
    yield _list((f"{rule.verdict.capitalize()}: {rule.message}" for rule in result.rules), "MLPerf's rules")
    yield _list([*result.warnings, *views.faults], "Notes")
    if shown := list(_views(views)):
        yield from ("## Results", *shown)
    by_benchmark: dict[str, dict[str, list[Metric]]] = defaultdict(lambda: defaultdict(list))
    for metric in result.metrics:
        if not declarations.benchmarks[metric.benchmark].background:
            by_benchmark[metric.benchmark][metric.name].append(metric)
    for benchmark, by_name in by_benchmark.items():
        rows = [row for metrics in by_name.values() for row in _rows(metrics)]
        yield _table(benchmark, wording.METRIC_HEADINGS, rows)
    yield "## Settings"
    for group, values in shown_settings(declarations).items():
        yield _text(f"{group}: {', '.join(f'{key}={keys.show(value)}' for key, value in values.items())}")
    yield FOOTNOTE


def _facts(declarations: Declarations) -> Iterator[str]:
    result, system = declarations.result, declarations.result.system
    yield f"{wording.compute(declarations)}."
    when = f", started {result.started:%Y-%m-%d %H:%M %Z}" if result.started else ""
    took = f", took {format_span(result.elapsed_s)}" if result.elapsed_s else ""
    yield f"Benchmarks: {', '.join(result.benchmarks)}{when}{took}."
    if declarations.is_forecast:
        return
    ranks = sum(each.ranks for each in system.hosts)
    count = wording.count_hosts(system.hosts)
    sizes = [plural(count, "host") if count else "unknown hosts", *([plural(ranks, "rank")] if ranks else ())]
    if memory_bytes := sum(each.memory_bytes or 0 for each in system.hosts):
        sizes.append(f"{format_bytes(memory_bytes)} of memory")
    versions = (f"{name} {version}" for name, version in system.versions.items())
    yield f"System: {', '.join([*sizes, wording.transports(system.hosts) or system.backend, *versions])}."


def _views(views: Views) -> Iterator[str]:
    for block in views.text_blocks():
        if not isinstance(block, Table):
            yield _sentence(block.text)
            yield "\n".join(
                f"    {wording.printable(line)}" for code in block.code for line in code.splitlines()
            )
        elif not block.title and len(block.rows) <= _MAX_ROWS:  # the metrics below hold what longer ones do
            yield from (_table("", block.rows[0], block.rows[1:]), _sentence(block.caption))


def _rows(metrics: list[Metric]) -> Iterator[list[str]]:
    kept = sorted(sorted(enumerate(metrics), key=lambda entry: _order_of_keeping(entry[1]))[:_MAX_ROWS])
    for each in sorted((metric for _, metric in kept), key=lambda metric: len(metric.labels)):
        yield wording.metric_row(each)
    if len(metrics) > _MAX_ROWS:
        yield [metrics[0].name, f"{len(metrics) - _MAX_ROWS:,} more, in the CSV export", "", ""]


def _order_of_keeping(metric: Metric) -> tuple[float, ...]:
    """Totals are kept before their parts, then the largest world size, then the largest messages."""
    sizes = (metric.labels.get(name) for name in ("ranks", "size_bytes"))
    return len(metric.labels), *(-each if isinstance(each, int | float) else 0 for each in sizes)


def _list(items: Iterable[str], title: str = "") -> str:
    lines = ["- " + _sentence(each) for each in items]
    if len(lines) > _MAX_ROWS:
        lines[_MAX_ROWS:] = [f"- {len(lines) - _MAX_ROWS:,} more, in result.json."]
    return _titled(title, lines) if lines else ""


def _table(title: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(map(_text, row))} |" for row in (headings, ["---"] * len(headings), *rows)]
    return _titled(_text(title), lines) if rows else ""


def _titled(title: str, lines: list[str]) -> str:
    return "\n".join([f"## {title}", "", *lines] if title else lines)
