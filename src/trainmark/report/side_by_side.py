"""Two runs beside each other, for the terminal."""

from collections import defaultdict
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from trainmark.comparison.fairness import STORAGE_NAMES
from trainmark.comparison.side_by_side import Figure, Shown, SideBySide
from trainmark.core.units import format_value, name_all
from trainmark.report.console import labelled, plain
from trainmark.report.wording import show_labels

_MAX_ROWS = 64
_MAX_LINES = 20


def render(pair: SideBySide) -> RenderableType:
    last = "This is no verdict: the ratios take no account of noise, or of what else differs."
    if not any(each.a is not None and each.b is not None for each in pair.figures):
        last = "The runs share no figure: they ran other benchmarks, sizes or points."
    parts: list[RenderableType] = [_setups(pair), *_figures(pair), *_notes(pair), plain(last, "bold")]
    return Group(*[each for part in parts for each in (Text(), part)][1:])


def _table(*columns: Column) -> Table:
    return Table(*columns, box=None, pad_edge=False, header_style="bold underline")


def _setups(pair: SideBySide) -> Table:
    rows = [["Run", pair.a.path, pair.b.path]]
    for holds in ("data", "checkpoints"):
        (places_a, options_a), (places_b, options_b) = _storage(pair.a, holds), _storage(pair.b, holds)
        if places_a or places_b:
            rows.append([holds.capitalize(), places_a or "not recorded", places_b or "not recorded"])
        if options_a or options_b:
            rows.append(["  mount options", options_a, options_b])
    others = [each for each in pair.differences if each.name not in STORAGE_NAMES]
    rows += [[each.name, each.baseline, each.run] for each in others[:_MAX_ROWS]]
    if len(others) > _MAX_ROWS:
        rows.append([f"{len(others) - _MAX_ROWS:,} more, which --json gives", "", ""])
    table = _table(*(Column(each, overflow="fold") for each in ("", "A", "B")))
    for row in rows:
        table.add_row(*map(plain, row))
    return table


def _storage(run: Shown, holds: str) -> tuple[str, str]:
    own = [each for each in run.storage if each.holds == holds]
    places = list(dict.fromkeys(each.place for each in own))
    options = dict.fromkeys(", ".join(each.tuning) for each in own if each.tuning)
    return name_all(places) if places else "", "; or ".join(options)


def _figures(pair: SideBySide) -> Iterator[Table]:
    groups: dict[str, list[Figure]] = defaultdict(list)
    for each in pair.figures:
        remarks = ", ".join(filter(None, [each.better and f"{each.better} is better", each.caveat]))
        words = [each.benchmark, each.name, each.statistic, remarks and f"({remarks})"]
        groups[" ".join(filter(None, words))].append(each)
    numbers = (Column(each, justify="right", no_wrap=True) for each in ("A", "B", "B / A"))
    table = _table(Column(overflow="fold"), *numbers)
    for title, own in groups.items():
        table.add_row(plain(title, "bold"))
        for each in own[:_MAX_ROWS]:
            values = ("-" if value is None else format_value(value, each.unit) for value in (each.a, each.b))
            ratio = (
                "-"
                if each.ratio is None
                else f"{each.ratio:,.2f}"
                if each.ratio >= 0.1
                else f"{each.ratio:.2g}"
            )
            table.add_row(*map(plain, (f"  {show_labels(each.labels)}", *values, ratio)))
        if len(own) > _MAX_ROWS:
            table.add_row(plain(f"  {len(own) - _MAX_ROWS:,} more, which --json gives", "dim"))
    if groups:
        yield table


def _notes(pair: SideBySide) -> Iterator[Table]:
    lines = [("Both", each) for each in pair.a.notes if each in pair.b.notes][:_MAX_LINES]
    for name, own, other in (("A", pair.a, pair.b), ("B", pair.b, pair.a)):
        lines += [(name, each) for each in own.notes if each not in other.notes][:_MAX_LINES]
    if lines:
        yield labelled(lines)
