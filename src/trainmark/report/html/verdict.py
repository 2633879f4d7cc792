"""The top of the page: the verdict, what is in the way, and the scorecard."""

from collections.abc import Iterator

from trainmark.core.result import Check, Result
from trainmark.core.units import format_span, plural
from trainmark.declarations import Declarations
from trainmark.report import wording
from trainmark.report.html.markup import Content, Html, folded, left_out, note, section, table, tag
from trainmark.report.views import Views

_MAX_REMARKS = 20
_SIGNS = {"pass": "✓", "fail": "✕", "inconclusive": "?", "skipped": "·"}


def word(result: Result) -> str:
    return "RUN UNFINISHED" if result.status == "running" else wording.verdict(result)


def banner(views: Views) -> Html:
    result, declarations = views.result, views.declarations
    kind = result.verdict if result.status == "complete" else "fail"
    setup = [] if declarations.standalone else [wording.device(declarations)]
    setup += [*wording.training_facts(declarations), *views.setup]
    facts = [plural(len(result.system.hosts), "host")]
    if result.started:
        facts.append(f"{result.started:%Y-%m-%d %H:%M %Z}".strip())
    if result.elapsed_s:
        facts.append(f"took {format_span(result.elapsed_s)}")
    headline = "".join(wording.score(result) or ()) or ", ".join(views.headlines)
    return tag(
        f"header.{kind}",
        tag("p.brand", tag("b", "trainmark"), " ", ", ".join(result.benchmarks)),
        tag("h1", tag("span.word", word(result)), " ", tag("span", headline)),
        _scope(declarations),
        note(f"{', '.join(setup)} · {', '.join(facts)}"),
        _caveat(declarations),
    )


def _scope(declarations: Declarations) -> Html | None:
    """Say what the verdict does not cover."""
    result = declarations.result
    if result.status != "complete":
        return tag("p", "This shows only the part that had finished.")
    if result.verdict == "pass" and all(each.value is None and each.target is None for each in result.checks):
        passed = (wording.check_title(declarations, each) for each in result.checks if each.verdict == "pass")
        return tag("p", f"The verdict covers only this: {', '.join(passed)}. No metric had a target.")
    return None


def _caveat(declarations: Declarations) -> Html | None:
    if declarations.result.system.device != "cuda" and not declarations.has_model:
        return tag("p.caveat", tag("b", "Between CPUs."), " This is no claim about GPUs or their links.")
    text = " Ranks slept in place of computing. This is no claim about GPUs or their links."
    return tag("p.caveat", tag("b", "Emulated compute."), text) if declarations.is_emulated else None


def tiles(declarations: Declarations) -> Html | None:
    shown = [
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


def obstacles(views: Views) -> Iterator[Html | None]:
    result = views.result
    misses = [check for check in result.checks if check.verdict != "pass" and check.requested]
    misses.sort(key=lambda check: ("fail", "inconclusive", "skipped").index(check.verdict))
    causes = {check.cause for check in misses}
    found = [each.message for each in result.findings if each.message not in causes]
    title = "What is in the way" if misses or result.errors else "What was found"
    explained = (_miss(wording.check_title(views.declarations, each), each) for each in misses)
    yield section(title, _errors(result), explained, _remarks(found))
    yield section("Notes", _remarks([*views.faults, *result.warnings]))


def _errors(result: Result) -> Iterator[Html]:
    for error in result.errors:
        where = tag("b", f"{error.benchmark}: ") if error.benchmark else None
        yield tag(
            "div.miss.fail",
            tag("p", tag("span.badge.fail", "ERROR"), " ", where, error.message),
            folded("Traceback", tag("pre", error.traceback.rstrip())) if error.traceback else None,
        )


def _miss(title: str, check: Check) -> Html:
    lines = (("Cause", check.cause), ("Try", check.advice))
    return tag(
        f"div.miss.{check.verdict}",
        tag(
            "p",
            badge(check.verdict),
            " ",
            tag("b", f"{title}:"),
            f" {wording.check_value(check)} {check.reason}",
        ),
        (tag("p", tag("b", f"{label}: "), text) for label, text in lines if text),
    )


def _remarks(texts: list[str]) -> Content:
    items = [tag("li", each) for each in texts[:_MAX_REMARKS]]
    return [tag("ul.remarks", items), left_out(len(texts), _MAX_REMARKS)] if items else None


def scorecard(views: Views) -> Content:
    rows = views.rows
    sizes = sorted({size for row in rows for size in row.cells}, reverse=True)
    # The verdict and the largest size come first, since a phone shows only the first columns.
    lines: list[list[Content]] = [["", "Verdict", *(plural(size, "rank") for size in sizes), "Target"]]
    lines += [
        [
            tag("span.minor", row.title.strip()) if row.title.startswith(" ") else row.title,
            badge(row.check.verdict) if row.check else "",
            *(row.cells.get(size, "") for size in sizes),
            wording.check_target(views.declarations, row.check) if row.check else "",
        ]
        for row in rows
    ]
    return table(lines if any(line[-1] for line in lines[1:]) else [line[:-1] for line in lines])


def rules(result: Result) -> Content:
    return table([["", ""], *([each.verdict.capitalize(), each.message] for each in result.rules)], "pairs")


def _target(declarations: Declarations, check: Check) -> str:
    target = f"target {wording.check_target(declarations, check).replace('>=', '≥')}"
    interval = wording.show_interval(check.ci95, check.unit or "count")
    return f"{target}\n95% interval:\n{interval}" if interval else target
