"""A result for the terminal: one table, then what was missed and why.

Everything is built from `Text`, so that what a user typed is never read as markup.
"""

import re
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from trainmark.core.result import Check, Result
from trainmark.core.units import format_bytes, format_value, name_all, plural
from trainmark.report import collectives, links, loading, rehearsal, scorecard, tuning, wording

_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow", "skipped": "dim"}
_MAX_FINDINGS = 20
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(text: str, style: str = "") -> Text:
    """Text as it is, but for control characters, which could steer the terminal."""
    return Text(_CONTROL.sub("?", text), style)


def error_line(message: str) -> Text:
    return Text.assemble(("Error: ", "bold red"), plain(message))


def render(result: Result, width: int) -> RenderableType:
    if loading.is_workload(result):
        return Group(*_workload(result), *_notes(result))
    parts = [
        heading(result),
        *_hosts(result),
        *_scorecard(result, width),
        *_collectives(result),
        *_links(result),
        *_tuning(result),
        *_rehearsal(result),
        *_plug_in_metrics(result),
        _bottom_line(result),
    ]
    return Group(*parts, *_notes(result))


def render_errors(result: Result) -> Iterator[Text]:
    """Benchmarks that failed in the same way share one traceback."""
    shown = set()
    for error in result.errors:
        yield error_line(wording.show_failure(error))
        if error.traceback and error.message not in shown:
            yield plain(error.traceback.rstrip(), "dim")
        shown.add(error.message)


def _workload(result: Result) -> Iterator[RenderableType]:
    planned = loading.PLAN in result.benchmarks
    kind = plain("PLAN", "bold") if planned else plain("EMULATED compute", "bold yellow")
    yield Text.assemble(kind, plain(", " + loading.heading(result)))
    yield from _hosts(result)
    for titles, *rows in loading.tables(result):
        table = _table([titles, *rows], total="All")
        yield Padding(
            table, (int(any(titles) and (not planned or titles[1] == "Checkpoints")), 0, 0, 0), expand=False
        )
    if not planned:
        yield Text()
    yield from map(plain, loading.sentences(result))
    if not planned:
        line = _verdict(result)
        for check in result.checks:
            if check.value is not None and check.target is not None:
                line.append(
                    f"  {scorecard.TITLES[check.name]} {check.value:.1%} (needs {check.target * 100:g}%)"
                )
            elif check.name == "max_accelerators" and check.value is not None:
                line.append(f"  Feeds {plural(check.value, 'accelerator')} {check.reason}".rstrip(), "bold")
        yield line
    if result.rules:
        yield Text("\nMLPerf Storage's rules, as far as one run shows them", "bold")
        yield _labelled([(rule.verdict.capitalize(), rule.message) for rule in result.rules])


def heading(result: Result) -> Text:
    settings, system = result.settings, result.system
    gpus = [gpu.name for host in system.hosts for gpu in host.gpus]
    device = {"emulated": "EMULATED compute", "cpu": "CPU", "cuda": gpus[0] if gpus else "CUDA"}[
        system.device
    ]
    if not wording.has_model(result):
        return plain(f"{device if system.device == 'cuda' else 'CPU'}, {system.backend}", "bold")
    facts = [
        system.backend,
        *(str(settings[key]) for key in ("model", "strategy", "precision") if key in settings),
    ]
    if settings.get("mode") == "strong":
        facts.append("strong scaling")
    if sent := result.select("gradient_bytes", benchmark="gradient-sync"):
        facts.append(f"{sent[0].value:,.0f} gradient bytes")
    style = "bold yellow" if system.device == "emulated" else "bold"
    return Text.assemble(plain(device, style), plain(", " + ", ".join(facts)))


def _hosts(result: Result) -> Iterator[Text]:
    if len(every := result.system.hosts) > 1:
        facts = [
            plural(len(every), "host"),
            plural(sum(each.ranks for each in every), "rank"),
            f"{format_bytes(sum(each.memory_bytes or 0 for each in every))} of memory",
        ]
        interfaces = sorted({each.interface for each in every if each.interface})
        if interfaces and result.system.backend == "gloo":
            facts.append(f"over {name_all(interfaces)}")
        yield plain(", ".join(facts))


def _table(rows: list[list[str]], total: str | None = None) -> Table:
    """The first row is the headings, and the first column the names. The row named `total` is bold."""
    table = Table(box=None, pad_edge=False, header_style="bold underline", show_header=any(rows[0]))
    for index, title in enumerate(rows[0]):
        table.add_column(plain(title), justify="right" if index else "left", overflow="fold")
    for row in rows[1:]:
        table.add_row(*map(plain, row), style="bold" if row[0] == total else "")
    return table


def _links(result: Result) -> Iterator[RenderableType]:
    if rows := links.table(result):
        yield from (Text(), _table(rows))
    if sentence := links.summary(result):
        yield plain(sentence)


def _scorecard(result: Result, width: int) -> Iterator[RenderableType]:
    if not (rows := scorecard.rows(result)):
        return
    every_size = sorted({size for row in rows for size in row.cells})
    sizes = list(every_size)
    while len(sizes) > 2 and sum(max(map(len, column)) + 1 for column in _columns(rows, sizes)) > width + 1:
        del sizes[1]
    titles, *others = _columns(rows, sizes)
    roomy = sum(max(map(len, column)) + 2 for column in (titles, *others)) <= width + 2
    table = Table(
        box=None, pad_edge=False, padding=(0, 2 if roomy else 1, 0, 0), header_style="bold underline"
    )
    for column in (titles, *others):
        table.add_column(
            column[0], justify="left" if column in (titles, others[-1]) else "right", overflow="fold"
        )
    for index, row in enumerate(rows, start=1):
        *cells, verdict = (plain(column[index]) for column in (titles, *others))
        verdict.stylize(_STYLES[row.check.verdict] if row.check else "")
        table.add_row(*cells, verdict, style="dim" if row.title.startswith(" ") else "")
    yield table
    if hidden := [str(size) for size in every_size if size not in sizes]:
        yield plain(f"Too narrow to show {', '.join(hidden)} ranks, which result.json holds.", "dim")


def _columns(rows: list[scorecard.Row], sizes: list[int]) -> list[list[str]]:
    """Each with its heading first."""
    judged = any(row.check for row in rows)
    return [
        ["", *(row.title for row in rows)],
        *([plural(size, "rank"), *(row.cells.get(size, "") for row in rows)] for size in sizes),
        ["Target" * judged, *(scorecard.show_target(row.check) if row.check else "" for row in rows)],
        ["Verdict" * judged, *(row.check.verdict.upper() if row.check else "" for row in rows)],
    ]


def _collectives(result: Result) -> Iterator[RenderableType]:
    for title, (names, units, *rows), remark in collectives.tables(result):
        table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="bold")
        for name, unit in zip(names, units, strict=True):
            table.add_column(f"{name}\n{unit}", justify="right", overflow="fold")
        for row in rows:
            table.add_row(*row)
        yield from (Text(), plain(title, "bold underline"), table, plain(remark, "dim"))


def _rehearsal(result: Result) -> Iterator[RenderableType]:
    if rows := rehearsal.table(result):
        yield from (Text(), _table(rows), Text())
        yield from map(plain, rehearsal.sentences(result))


def _tuning(result: Result) -> Iterator[RenderableType]:
    if rows := tuning.table(result):
        yield _table(rows)
    for sentence, code in tuning.advice(result):
        yield from (Text(), plain(sentence), *(plain(f"  {line}", "cyan") for line in code))


def _plug_in_metrics(result: Result) -> Iterator[Table]:
    for benchmark, metrics in wording.plug_in_metrics(result).items():
        table = Table(Column(plain(benchmark)), "", Column(justify="right"), box=None, pad_edge=False)
        for metric in metrics:
            cells = metric.name, wording.show_labels(metric.labels), scorecard.show_value(metric)
            table.add_row(*map(plain, cells))
        yield table


def _verdict(result: Result) -> Text:
    style = _STYLES[result.verdict if result.status == "complete" else "fail"]
    return Text.assemble((wording.verdict(result), style))


def _bottom_line(result: Result) -> Text:
    line = _verdict(result)
    if score := wording.score(result):
        points, lack = score
        line.append(f"  {points}", "bold").append(lack)
    if result.system.device != "cuda" and not wording.has_model(result):
        line.append("  Between CPUs: no claim about GPUs or their links.", "yellow")
    elif result.system.device == "emulated":
        line.append("  Emulated: no claim about GPUs or their links.", "yellow")
    return line


def _notes(result: Result) -> Iterator[RenderableType]:
    for check in result.checks:
        if check.verdict != "pass" and check.requested:
            yield from _miss(check)
    causes = {check.cause for check in result.checks if check.verdict != "pass"}
    remarks = [("Found", finding.message) for finding in result.findings if finding.message not in causes]
    if len(remarks) > _MAX_FINDINGS:
        remarks[_MAX_FINDINGS:] = [("Found", f"{len(remarks) - _MAX_FINDINGS:,} more, in result.json.")]
    remarks += [("Note", warning) for warning in result.warnings]
    if remarks:
        yield Text()
        yield _labelled(remarks)


def _miss(check: Check) -> Iterator[RenderableType]:
    words = [scorecard.TITLES.get(check.name, check.name) + ":"]
    if check.value is not None:
        words.append(format_value(check.value, check.unit or "count"))
    if check.verdict != "skipped":
        yield Text()
    yield Text.assemble(
        (check.verdict.upper(), _STYLES[check.verdict]), " ", plain(" ".join([*words, check.reason]))
    )
    if lines := [(label, text) for label, text in (("Cause", check.cause), ("Try", check.advice)) if text]:
        yield Padding(_labelled(lines), (0, 0, 0, 2), expand=False)


def _labelled(lines: list[tuple[str, str]]) -> Table:
    table = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 1))
    for label, text in lines:
        table.add_row(label + ":", plain(text))
    return table
