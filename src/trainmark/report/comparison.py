"""A comparison for the terminal: the verdict and what regressed first, and what was not judged last."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from trainmark.comparison.fairness import STORAGE_NAMES
from trainmark.comparison.verdict import Change, Comparison, Outcome
from trainmark.core.units import format_change, format_value, plural
from trainmark.report.console import labelled, plain
from trainmark.report.wording import show_labels

_MAX_ROWS = 4
"""The most rows of one metric, not counting its regressions."""
_MAX_LINES = 20
_WIDEST = 1.0
"""An interval of fractions that is wider than this tells nothing about the change, and is not shown."""
WORDS: dict[Outcome, tuple[str, str]] = {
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
    changes = comparison.changes
    worse = [each for each in changes if each.verdict == "regression"]
    judged = [each for each in changes if each.better and each.verdict != "regression"]
    unjudged = [each for each in changes if not each.better and _is_notable(each, comparison.threshold)]
    parts: list[list[RenderableType]] = [
        _table("Regressed", worse, _MAX_LINES),
        remarks(comparison),
        _table("Also judged" if worse else "Judged", judged, _MAX_ROWS),
        _table("Changed, not judged", unjudged, 1),
    ]
    return framed(comparison, parts, list(_counts(comparison)))


def framed(
    comparison: Comparison, body: list[list[RenderableType]], counts: list[RenderableType]
) -> RenderableType:
    """Put the verdict first, and last too, where a terminal and a job's log leave the reader."""
    parts: list[list[RenderableType]] = [
        [_verdict(comparison), *map(plain, comparison.reasons)],
        *body,
        [*counts, _verdict(comparison)],
    ]
    return Group(*[each for part in parts if part for each in (Text(), *part)][1:])


def _is_notable(change: Change, threshold: float) -> bool:
    """A change has no ratio if its baseline is 0, and is then notable whatever its size."""
    return abs(change.change) > (threshold if change.relative or change.unit == "fraction" else 0)


def _table(title: str, changes: list[Change], most: int) -> list[RenderableType]:
    """Give `most` rows of each metric, with its worst changes."""
    if not changes:
        return []
    headings = ("Baseline", "Run", "Change", "Interval" if changes[0].better else "")
    numbers = (Column(each, justify="right", no_wrap=True) for each in headings)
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
        shown = sorted(sorted(range(len(own)), key=lambda index: -_worse_by(own[index]))[:most])
        part = f" ({len(shown)} of {len(own):,})" if len(shown) < len(own) else ""
        caveat = f" ({own[0].caveat})" if own[0].caveat else ""
        heading = plain(f"{benchmark} {name}{caveat}{part}", "bold")
        if len(own) == 1 and len(own[0].labels) <= 1:
            table.add_row(heading + plain(f" {show_labels(own[0].labels)}", "not bold"), *_cells(own[0]))
            continue
        table.add_row(heading)
        for index in shown:
            table.add_row(plain(f"  {show_labels(own[index].labels)}"), *_cells(own[index]))
    return [table]


def _worse_by(change: Change) -> float:
    return {"lower": change.change, "higher": -change.change, None: abs(change.change)}[change.better]


def _cells(change: Change) -> Iterator[Text]:
    for value in (change.baseline, change.run):
        yield plain(format_value(value, change.unit).replace(" samples/s", "/s").replace(" tokens/s", "/s"))
    yield plain(_amount(change, change.change))
    yield _interval(change) if change.better else Text()
    yield plain(*WORDS[change.verdict])


def _interval(change: Change) -> Text:
    if not change.interval:
        return plain("noise unknown" if change.verdict == "unsure" else "none", "dim")
    low, high = change.interval
    if high - low <= _WIDEST or not (change.relative or change.unit == "fraction"):
        return plain(f"{_amount(change, low)} to {_amount(change, high)}")
    if low > 0 or high < 0:  # only the end that is nearer to no change says anything
        return plain(f"at least {_amount(change, min(low, high, key=abs))}")
    return plain("too noisy", "dim")


def _amount(change: Change, value: float) -> str:
    is_unbounded = change.relative and value >= 999
    return "any" if is_unbounded else format_change(value, change.unit, relative=change.relative)


def remarks(comparison: Comparison) -> list[RenderableType]:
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
    if any(each.name in STORAGE_NAMES for each in comparison.differences):
        shown.append(("Try", "--side-by-side, which sets two stores beside each other with no verdict."))
    return [labelled(shown)] if shown else []


def _counts(comparison: Comparison) -> Iterator[Text]:
    counts = Counter(each.verdict for each in comparison.changes)
    told = [f"{counts[key]:,} {word.lower()}" for key, (word, _) in WORDS.items() if word and counts[key]]
    if counts["not_judged"]:
        told.append(f"{counts['not_judged']:,} not judged")
    if told:
        limit = f"{comparison.threshold * 100:g}%"
        yield plain(
            f"{plural(counts.total(), 'shared metric')}, at a threshold of {limit}: {', '.join(told)}."
        )
    if counts["unsure"]:
        yield plain("Unsure: the noise is unknown, or could hide a change beyond the threshold.", "dim")


def _verdict(comparison: Comparison) -> Text:
    line = plain(*_VERDICTS[comparison.verdict])
    if comparison.headlines:
        line += plain(f"  {'; '.join(comparison.headlines)}", "bold default")
    if unfair := sum(each.kind != "software" for each in comparison.differences):
        line.append(f"  Unfair: {plural(unfair, 'difference')} in settings or hardware.", "not bold yellow")
    return line
