"""The top of the page: the verdict, what is in the way, and the scorecard."""

from collections.abc import Iterator

from trainmark.core.result import Check, Result
from trainmark.core.units import format_span, plural
from trainmark.declarations import Declarations
from trainmark.report import wording
from trainmark.report.html.markup import Content, Html, folded, left_out, note, section, table, tag
from trainmark.report.summary import MAX_FINDINGS, Miss, Summary
from trainmark.report.views import Views

_SIGNS = {"pass": "✓", "fail": "✕", "inconclusive": "?", "skipped": "·"}


def banner(views: Views, summary: Summary) -> Html:
    result, declarations = views.result, views.declarations
    setup = [] if declarations.standalone else [wording.device(declarations)]
    setup += [*wording.training_facts(declarations), *views.setup]
    count = wording.count_hosts(result.system.hosts)
    facts = [plural(count, "host") if count else "unknown hosts"]
    facts = [] if declarations.is_forecast else facts
    if transports := wording.transports(result.system.hosts):
        facts.append(transports)
    if result.started:
        facts.append(f"{result.started:%Y-%m-%d %H:%M %Z}".strip())
    if result.elapsed_s:
        facts.append(f"took {format_span(result.elapsed_s)}")
    # A line breaks between the phrases before it breaks within one.
    phrases: list[Content] = [(tag("span", f"{each};"), " ") for each in summary.headline[:-1]]
    phrases.append(tag("span", summary.headline[-1:]))
    return tag(
        f"header.{summary.tone}",
        tag("p.brand", tag("b", "trainmark"), " ", ", ".join(result.benchmarks)),
        tag("h1", tag("span.word", summary.word), " ", phrases),
        tag("p", " ".join(summary.scope)) if summary.scope else None,
        note(f"{', '.join(setup)} · {', '.join(facts)}"),
        _caveat(declarations),
    )


def _caveat(declarations: Declarations) -> Html | None:
    if not (caveat := wording.caveat(declarations)):
        return None
    text = f"{caveat.explanation} This is no claim about {caveat.no_claim}.".lstrip()
    return tag("p.caveat", tag("b", f"{caveat.title}."), " ", text)


def tiles(views: Views) -> Html | None:
    declarations = views.declarations
    shown = [
        tag(
            "li",
            tag("span", title),
            tag("strong", cells[size]),
            tag("span.note", f"at {plural(size, 'rank')}"),
        )
        for title, cells, _ in views.leading.values()
        if (size := max(cells, default=0))
    ]
    shown += [
        tag(
            f"li.{check.verdict}",
            tag("span", wording.check_title(declarations, check)),
            tag("strong", wording.check_value(check) or "not measured"),
            tag("span.note", _target(declarations, check)),
            badge(check.verdict),
        )
        for check in filter(declarations.has_limit, declarations.result.checks)
    ]
    return tag("ul.tiles", shown) if shown else None


def badge(verdict: str) -> Html:
    return tag(f"span.badge.{verdict}", f"{_SIGNS[verdict]} {verdict.upper()}")


def obstacles(views: Views, summary: Summary) -> Iterator[Html | None]:
    result = views.result
    title = "What is in the way" if summary.misses or result.errors else "What was found"
    yield section(title, _errors(result), map(_miss, summary.misses), _remarks(summary.found))
    yield section("What is unknown", _remarks(summary.unknown))
    yield section("Notes", _remarks([*views.faults, *result.warnings]))


def _errors(result: Result) -> Iterator[Html]:
    for error in result.errors:
        where = tag("b", f"{error.benchmark}: ") if error.benchmark else None
        yield tag(
            "div.miss.fail",
            tag("p", tag("span.badge.fail", "ERROR"), " ", where, error.message),
            folded("Traceback", tag("pre", error.traceback.rstrip())) if error.traceback else None,
        )


def _miss(miss: Miss) -> Html:
    check, title, lines = miss
    return tag(
        f"div.miss.{check.verdict}",
        tag(
            "p",
            badge(check.verdict),
            " ",
            tag("b", f"{title}:"),
            f" {wording.check_value(check)} {check.reason}",
        ),
        (tag("p", tag("b", f"{label}: "), text) for label, text in lines),
    )


def _remarks(texts: list[str]) -> Content:
    items = [tag("li", each) for each in texts[:MAX_FINDINGS]]
    return [tag("ul.remarks", items), left_out(len(texts), MAX_FINDINGS)] if items else None


def scorecard(views: Views) -> Content:
    rows = views.rows
    sizes = sorted({size for row in rows for size in row.cells})
    lines: list[list[Content]] = [["", *(plural(size, "rank") for size in sizes), "Target", "Verdict"]]
    lines += [
        [
            tag("span.minor", row.title.strip()) if row.title.startswith(" ") else row.title,
            *(row.cells.get(size, "") for size in sizes),
            wording.check_target(views.declarations, row.check) if row.check else "",
            badge(row.check.verdict) if row.check else "",
        ]
        for row in rows
    ]
    used = [column for column in zip(*lines, strict=True) if any(column[1:])]
    return table(list(zip(*used, strict=True)))


def rules(result: Result) -> Content:
    return table([["", ""], *([each.verdict.capitalize(), each.message] for each in result.rules)], "pairs")


def _target(declarations: Declarations, check: Check) -> str:
    target = f"target {wording.check_target(declarations, check).replace('>=', '≥')}"
    interval = wording.show_interval(check.ci95, check.unit or "count")
    return f"{target}\n95% interval:\n{interval}" if interval else target
