"""A comparison for the terminal: the changes, what makes it unfair, and last the verdict."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from trainmark.comparison.verdict import Change, Comparison, Outcome
from trainmark.core.units import format_number, format_value, plural
from trainmark.report.console import labelled, plain
from trainmark.report.wording import show_labels

_MAX_ROWS = 4
"""The most rows of one metric, not counting its regressions."""
_MAX_LINES = 20
_WORDS: dict[Outcome, tuple[str, str]] = {
    "regression": ("WORSE", "bold red"),
    "unsure": ("unsure", "yellow"),
    "improvement": ("better", "green"),
    "within_threshold": ("ok", ""),
    "not_judged": ("", ""),
}
_VERDICTS = {
    "pass": ("NO REGRESSION", "bold green"),
    "regression": ("REGRESSION", "bold red"),
    "inconclusive": ("INCONCLUSIVE", "bold yellow"),
    "unfinished": ("RUN UNFINISHED", "bold red"),
}


def render(comparison: Comparison) -> RenderableType:
    parts: list[RenderableType] = []
    # What matters most comes last, where a terminal and a job's log leave the reader.
    for title, judged in (("Changed, not judged", False), ("Judged", True)):
        changes = [each for each in comparison.changes if bool(each.better) == judged]
        if (table := _table(title, changes, _MAX_ROWS if judged else 1)).row_count:
            parts += [table, Text()]
    return Group(*parts, *_remarks(comparison), *_bottom_lines(comparison))


def _table(title: str, changes: list[Change], most: int) -> Table:
    numbers = (
        Column(each, justify="right", no_wrap=True) for each in ("Baseline", "Run", "Change", "Interval")
    )
    table = Table(
        Column(title, overflow="fold"),
        *numbers,
        Column(no_wrap=True),
        box=None,
        pad_edge=False,
        padding=(0, 1, 0, 0),
        header_style="bold underline",
    )
    by_metric = defaultdict(list)
    for each in changes:
        by_metric[each.benchmark, each.name].append(each)
    for (benchmark, name), own in by_metric.items():
        if not any(each.better or each.change for each in own):
            continue
        worse = sum(each.verdict == "regression" for each in own)
        ranked = sorted(range(len(own)), key=lambda index: _urgency(own[index]))
        shown = sorted(ranked[: max(most, min(worse, _MAX_LINES))])
        part = f" ({len(shown)} of {len(own):,})" if len(shown) < len(own) else ""
        heading = plain(f"{benchmark} {name}{part}", "bold")
        if len(own) == 1 and len(own[0].labels) <= 1:
            table.add_row(heading + plain(f" {show_labels(own[0].labels)}", "not bold"), *_cells(own[0]))
            continue
        table.add_row(heading)
        for index in shown:
            table.add_row(plain(f"  {show_labels(own[index].labels)}"), *_cells(own[index]))
    return table


def _urgency(change: Change) -> tuple[bool, float]:
    worse_by = {"lower": change.change, "higher": -change.change, None: abs(change.change)}[change.better]
    return change.verdict != "regression", -worse_by


def _cells(change: Change) -> Iterator[Text]:
    for value in (change.baseline, change.run):
        yield plain(format_value(value, change.unit).replace(" samples/s", "/s"))
    yield plain(_amount(change, change.change))
    if change.interval:
        yield plain(" to ".join(_amount(change, each) for each in change.interval))
    else:
        yield plain("noise unknown" if change.verdict == "unsure" else "none", "dim")
    yield plain(*_WORDS[change.verdict])


def _amount(change: Change, value: float) -> str:
    if change.relative:
        return f"{value:+.1%}" if value < 9 else f"x{format_number(value + 1)}" if value < 999 else "any"
    if change.unit == "fraction":
        return f"{value * 100:+.1f} pt"
    return ("+" if value >= 0 else "") + format_value(value, change.unit)


def _remarks(comparison: Comparison) -> Iterator[RenderableType]:
    lines = [
        (
            "Changed" if each.kind == "software" else "UNFAIR",
            f"{each.name} was {each.baseline}, and is {each.run}.",
        )
        for each in comparison.differences
    ]
    shown: list[tuple[str, str]] = []
    for group in (lines, [("Note", each) for each in comparison.notes]):
        shown += group[:_MAX_LINES]
        if len(group) > _MAX_LINES:
            shown.append(("", f"{len(group) - _MAX_LINES:,} more, which --json gives."))
    if shown:
        yield from (labelled(shown), Text())


def _bottom_lines(comparison: Comparison) -> Iterator[Text]:
    counts = Counter(each.verdict for each in comparison.changes)
    told = [f"{counts[key]:,} {word.lower()}" for key, (word, _) in _WORDS.items() if word and counts[key]]
    if counts["not_judged"]:
        told.append(f"{counts['not_judged']:,} not judged")
    if told:
        limit = f"{comparison.threshold * 100:g}%"
        yield plain(
            f"{plural(counts.total(), 'shared metric')}, at a threshold of {limit}: {', '.join(told)}."
        )
    if counts["unsure"]:
        yield plain("Unsure: the noise is unknown, or could hide a change beyond the threshold.", "dim")
    line = plain(*_VERDICTS[comparison.verdict])
    if unfair := sum(each.kind != "software" for each in comparison.differences):
        line.append(f"  Unfair: {plural(unfair, 'difference')} in settings or hardware.", "not bold yellow")
    yield line
    yield from map(plain, comparison.reasons)
