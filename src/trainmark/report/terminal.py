"""A result for the terminal: the scorecard, the benchmarks' tables, the verdict, and what was missed.

A fault of the cluster leads the output. The verdict is also given after the tables, where a terminal or a
job's log leaves the reader.
"""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from trainmark.core import blocks
from trainmark.core.result import Result
from trainmark.core.units import format_bytes, name_all, plural
from trainmark.report import wording
from trainmark.report.console import error_line, labelled, plain
from trainmark.report.summary import MAX_FINDINGS, Miss, Summary
from trainmark.report.views import Views

_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow", "skipped": "dim"}


def render(result: Result, width: int) -> RenderableType:
    views = Views(result)
    summary = Summary(views)
    return Group(
        *_faults(views, summary, width),
        _heading(views),
        *_hosts(result),
        *_leading_blocks(views),
        *_scorecard(views, width),
        *_later_blocks(views),
        *_listed_metrics(views),
        *_verdict(views, summary, width),
        *_rules(result),
        *_notes(views, summary),
    )


def render_errors(result: Result) -> Iterator[Text]:
    """Benchmarks that failed in the same way share one traceback."""
    shown = set()
    for error in result.errors:
        yield error_line(wording.show_failure(error))
        if error.traceback and error.message not in shown:
            yield plain(error.traceback.rstrip(), "dim")
        shown.add(error.message)


def _faults(views: Views, summary: Summary, width: int) -> Iterator[RenderableType]:
    if summary.faults:
        yield _verdict_line(views, summary, width)
        yield from (line for miss in summary.misses if miss.check.headline for line in _miss(miss))
        yield Text()


def _heading(views: Views) -> Text:
    declarations = views.declarations
    is_stand_in = declarations.is_emulated or views.result.system.shared_gpus
    style = "bold yellow" if is_stand_in and not declarations.measured_nothing else "bold"
    facts = [*wording.training_facts(declarations), *views.setup]
    return Text.assemble(plain(wording.device(declarations), style), plain(", ".join(["", *facts])))


def _hosts(result: Result) -> Iterator[Text]:
    hosts, facts = result.system.hosts, []
    if (count := wording.count_hosts(hosts)) > 1:
        facts += [plural(count, "host"), plural(sum(each.ranks for each in hosts), "rank")]
        if memory_bytes := sum(each.memory_bytes or 0 for each in hosts):
            facts.append(f"{format_bytes(memory_bytes)} of memory")
        interfaces = sorted({each.interface for each in hosts if each.interface})
        if interfaces and result.system.backend == "gloo":
            facts.append(f"over {name_all(interfaces)}")
    if line := ", ".join(filter(None, [*facts, wording.transports(hosts)])):
        yield plain(line)


def _scorecard(views: Views, width: int) -> Iterator[RenderableType]:
    if not views.rows:
        return
    every_size = sorted({size for row in views.rows for size in row.cells})
    sizes = list(every_size)
    while len(sizes) > 2 and _width(_columns(views, sizes), gap=1) > width:
        del sizes[1]
    columns = _columns(views, sizes)
    gap = 2 if _width(columns, gap=2) <= width else 1
    table = Table(box=None, pad_edge=False, padding=(0, gap, 0, 0), header_style="bold underline")
    for index, column in enumerate(columns):
        is_number = 0 < index < len(columns) - 1
        table.add_column(column[0], justify="right" if is_number else "left", overflow="fold")
    for index, row in enumerate(views.rows, start=1):
        *cells, verdict = (plain(column[index]) for column in columns)
        verdict.stylize(_STYLES[row.check.verdict] if row.check else "")
        table.add_row(*cells, verdict, style="dim" if row.title.startswith(" ") else "")
    yield table
    if hidden := [str(size) for size in every_size if size not in sizes]:
        yield plain(f"Too narrow to show {', '.join(hidden)} ranks, which result.json holds.", "dim")


def _columns(views: Views, sizes: list[int]) -> list[list[str]]:
    """Return the scorecard's columns, each with its heading first."""
    rows, checks = views.rows, [row.check for row in views.rows]
    target, verdict = ("Target", "Verdict") if any(checks) else ("", "")
    return [
        ["", *(row.title for row in rows)],
        *([plural(size, "rank"), *(row.cells.get(size, "") for row in rows)] for size in sizes),
        [target, *(wording.check_target(views.declarations, each) if each else "" for each in checks)],
        [verdict, *(each.verdict.upper() if each else "" for each in checks)],
    ]


def _width(columns: list[list[str]], gap: int) -> int:
    return sum(max(map(len, column)) for column in columns) + gap * (len(columns) - 1)


def _leading_blocks(views: Views) -> list[RenderableType]:
    shown = list(_blocks(views, leading=True))
    return [*shown, Text()] if shown else []


def _later_blocks(views: Views) -> list[RenderableType]:
    shown = list(_blocks(views, leading=False))
    follows_blank_line = not views.rows and any(views.text_blocks(leading=True))
    return shown[1:] if follows_blank_line and shown[:1] == [Text()] else shown


def _blocks(views: Views, *, leading: bool) -> Iterator[RenderableType]:
    """A blank line sets off each table that has headings, each conclusion, and the text after a table."""
    after_table = False
    for block in views.text_blocks(leading=leading):
        if isinstance(block, blocks.Table):
            if any(block.rows[0]):
                yield Text()
            yield from _table(block)
        else:
            if after_table or block.kind in ("conclusion", "text_only"):
                yield Text()
            yield plain(block.text)
            yield from map(_code, block.code)
        after_table = isinstance(block, blocks.Table)


def _code(line: str) -> Text:
    """Only the terminal may wrap it, so that it can be pasted."""
    text = plain(f"  {line}", "cyan")
    text.no_wrap, text.overflow = True, "ignore"
    return text


def _table(block: blocks.Table) -> Iterator[RenderableType]:
    headings, *rows = block.rows
    table = Table(box=None, pad_edge=False, header_style="bold underline", show_header=any(headings))
    if block.title:  # a long listing is packed closer
        table.padding, table.header_style = (0, 1, 0, 0), "bold"
        yield plain(block.title, "bold underline")
    for index, heading in enumerate(headings):
        is_figure = (index or block.title) and not block.has_prose
        table.add_column(plain(heading), justify="right" if is_figure else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row), style="bold" if row[0] == block.total else "")
    yield table
    if block.caption:
        yield plain(block.caption, "dim")


def _listed_metrics(views: Views) -> Iterator[Table]:
    for benchmark, metrics in views.listed.items():
        table = Table(Column(plain(benchmark)), "", Column(justify="right"), box=None, pad_edge=False)
        for metric in metrics:
            table.add_row(*map(plain, wording.metric_row(metric)[:3]))
        yield table


def _verdict_line(views: Views, summary: Summary, width: int) -> Text:
    line = Text.assemble((summary.word, _STYLES[summary.tone]))
    if summary.headline:
        line += plain(f"  {'; '.join(summary.headline)}", "bold")
    # A benchmark with a command of its own always emulates compute, which its heading says.
    if (caveat := wording.caveat(views.declarations)) and not views.declarations.standalone:
        text = f"{caveat.label}: no claim about {caveat.no_claim}."
        line.append("  " if len(line) + 2 + len(text) <= width else "\n").append(text, "yellow")
    return line


def _verdict(views: Views, summary: Summary, width: int) -> Iterator[Text]:
    if views.declarations.is_forecast or not views.declarations.measured_nothing:
        if any(views.text_blocks()) or views.listed:  # it follows a scorecard directly
            yield Text()
        yield _verdict_line(views, summary, width)
        if summary.scope:
            yield plain(" ".join(summary.scope))


def _rules(result: Result) -> Iterator[RenderableType]:
    if result.rules:
        yield Text(f"\n{wording.RULES_TITLE}", "bold")
        yield labelled((rule.verdict.capitalize(), rule.message) for rule in result.rules)


def _notes(views: Views, summary: Summary) -> Iterator[RenderableType]:
    result = views.result
    yield from (line for miss in summary.misses if not miss.check.headline for line in _miss(miss))
    remarks = [("Found", text) for text in summary.found]
    if len(remarks) > MAX_FINDINGS:
        remarks[MAX_FINDINGS:] = [("Found", f"{len(remarks) - MAX_FINDINGS:,} more, in result.json.")]
    remarks += [("Unknown", text) for text in summary.unknown]
    remarks += [("Note", text) for text in (*result.warnings, *views.faults)]
    if remarks:
        yield from (Text(), labelled(remarks))


def _miss(miss: Miss) -> Iterator[RenderableType]:
    check = miss.check
    words = " ".join(filter(None, [f"{miss.title}:", wording.check_value(check), check.reason]))
    if check.verdict != "skipped":
        yield Text()
    yield Text.assemble((check.verdict.upper(), _STYLES[check.verdict]), " ", plain(words))
    if miss.lines:
        yield Padding(labelled(miss.lines), (0, 0, 0, 2), expand=False)
