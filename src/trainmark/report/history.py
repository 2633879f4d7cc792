"""A history in words, for the terminal and for its page."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from trainmark.comparison.history.record import ChangePoint, History, Outcome, Run, Trend
from trainmark.core.units import format_change, format_value, name_all, plural
from trainmark.report.console import labelled, plain
from trainmark.report.wording import show_labels

VERDICTS = {"pass": "NO REGRESSION", "regression": "REGRESSION", "inconclusive": "INCONCLUSIVE"}
OUTCOMES: dict[Outcome, str] = {
    "regression": "Worse",
    "recovered": "Recovered",
    "improvement": "Better",
    "not_judged": "Changed",
}
MAX_NAMED_HOSTS = 8
_STYLES = {"pass": "bold green", "regression": "bold red", "inconclusive": "bold yellow"}
_MAX_LINES = 20
_MAX_OF_METRIC = 3
_MAX_IN_HEADLINE = 3


def render(history: History) -> RenderableType:
    verdict = plain(VERDICTS[history.verdict], _STYLES[history.verdict])
    verdict += plain(f"  {' '.join(headline(history))}".rstrip(), "bold default")
    shown = foremost(history.changes, _MAX_LINES)
    changes = [(OUTCOMES[each.verdict], sentence(history, each)) for each in shown]
    parts: list[list[RenderableType]] = [
        [verdict, *map(plain, history.reasons), plain(extent(history))],
        _listing(changes, len(history.changes)),
        _listing([("Left out", each) for each in left_out(history)]),
        _listing([("Note", each) for each in history.notes]),
    ]
    if len(changes) > _MAX_OF_METRIC:  # a terminal and a job's log leave the reader at the end
        parts.append([verdict])
    return Group(*[each for part in parts if part for each in (Text(), *part)][1:])


def _listing(lines: list[tuple[str, str]], count: int = 0) -> list[RenderableType]:
    shown = lines[:_MAX_LINES]
    if more := max(count, len(lines)) - len(shown):
        shown.append(("", f"{more:,} more, which --json gives."))
    return [labelled(shown)] if shown else []


def foremost(changes: Sequence[ChangePoint], most: int) -> list[ChangePoint]:
    """The first changes, with only a few for one metric and place, since a fault can move a whole sweep."""
    counts: dict[object, int] = defaultdict(int)
    kept = []
    for each in changes:
        counts[key := (each.benchmark, each.name, each.verdict, *each.hosts)] += 1
        if counts[key] <= _MAX_OF_METRIC:
            kept.append(each)
    return kept[:most]


def headline(history: History) -> list[str]:
    """A phrase for each place that got worse, with the first run that shows it."""
    first: dict[str, int] = {}
    for each in history.changes:
        if each.verdict == "regression":
            where = plural(len(each.hosts), "host") if len(each.hosts) > _MAX_IN_HEADLINE else _hosts(each)
            first[where] = min(each.run, first.get(where, each.run))
    phrases = [f"{where} since {history.runs[run].started:%Y-%m-%d}" for where, run in first.items()]
    if len(phrases) > _MAX_IN_HEADLINE:
        phrases[_MAX_IN_HEADLINE:] = [f"and {len(phrases) - _MAX_IN_HEADLINE:,} more"]
    phrases = [*(f"{each};" for each in phrases[:-1]), *phrases[-1:]]
    return [*(f"Worse on {each}" for each in phrases[:1]), *phrases[1:]]


def extent(history: History) -> str:
    if not (runs := history.runs):
        return "No run is left to judge."
    return (
        f"{plural(len(runs), 'run')} from {runs[0].started:%Y-%m-%d} to {runs[-1].started:%Y-%m-%d}; "
        f"{history.series:,} series tested at a threshold of {history.threshold * 100:g}%."
    )


def title(metric: ChangePoint | Trend) -> str:
    return f"{metric.benchmark} {metric.name} {show_labels(metric.labels)}".rstrip()


def place(change: ChangePoint) -> str:
    if len(change.hosts) == 1 and (parts := change.parts.get(change.hosts[0])):
        return f"{change.hosts[0]} {name_all(list(map(show_labels, parts)))}"
    return _hosts(change)


def _hosts(change: ChangePoint) -> str:
    if (count := len(change.hosts)) > MAX_NAMED_HOSTS:
        return f"{count:,} hosts, among them {name_all(change.hosts[:_MAX_IN_HEADLINE])}"
    return name_all(change.hosts) if change.hosts else "the whole cluster"


def amount(metric: ChangePoint | Trend, value: float) -> str:
    return format_change(value, metric.unit, relative=metric.relative)


def sentence(history: History, change: ChangePoint) -> str:
    return f"{title(change)} on {place(change)}: {details(history, change)}"


def details(history: History, change: ChangePoint) -> str:
    return " ".join(_details(history.runs, change))


def _details(runs: Sequence[Run], change: ChangePoint) -> Iterator[str]:
    before, after = (format_value(each, change.unit) for each in (change.before, change.after))
    whose = f" on {change.hosts[0]}" if len(change.hosts) > 1 else ""
    yield (
        f"a {change.kind} of {amount(change, change.change)}{whose}, from {before} to {after}, "
        f"began with {_run(runs, change.run)}."
    )
    first, last = change.run_range
    if first != last:
        yield f"It may have begun with any of runs {first + 1} to {last + 1}."
    if change.recovered is not None:
        yield f"It went back with {_run(runs, change.recovered)}."
    if found := [each for run in runs[first : last + 1] for each in run.differences]:
        facts = name_all([f"{each.name} changed from {each.baseline} to {each.run}" for each in found])
        yield f"At that time, {facts}."
    if change.values[-1] is None:
        seen = max(index for index, value in enumerate(change.values) if value is not None)
        yield f"It was last measured in run {seen + 1}."


def _run(runs: Sequence[Run], index: int) -> str:
    return f"run {index + 1} ({runs[index].path}, {runs[index].started:%Y-%m-%d %H:%M %Z})"


def left_out(history: History) -> list[str]:
    """A sentence for each reason, with the runs that it applies to."""
    paths = defaultdict(list)
    for each in history.left_out:
        paths[each.reason].append(each.path)
    return [f"{name_all(own)}. {reason}" for reason, own in paths.items()]
