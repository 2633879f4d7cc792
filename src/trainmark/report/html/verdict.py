"""The top of the page: the verdict, what is in the way, and the scorecard."""

from collections.abc import Iterator

from trainmark.core.result import Check, Result
from trainmark.core.units import format_span, format_value, plural
from trainmark.report import loading, scorecard, terminal, wording
from trainmark.report.html.markup import Content, Html, folded, left_out, note, section, table, tag

_MAX_REMARKS = 20
_SIGNS = {"pass": "✓", "fail": "✕", "inconclusive": "?", "skipped": "·"}


def word(result: Result) -> str:
    return "RUN UNFINISHED" if result.status == "running" else wording.verdict(result)


def banner(result: Result) -> Html:
    kind = result.verdict if result.status == "complete" else "fail"
    facts = [plural(len(result.system.hosts), "host")]
    facts += [f"{result.started:%Y-%m-%d %H:%M %Z}".strip()] if result.started else []
    facts += [f"took {format_span(result.elapsed_s)}"] if result.elapsed_s else []
    setup = loading.heading(result) if loading.is_workload(result) else terminal.heading(result).plain
    return tag(
        f"header.{kind}",
        tag("p.brand", tag("b", "trainmark"), " ", ", ".join(result.benchmarks)),
        tag("h1", tag("span.word", word(result)), " ", tag("span", _headline(result))),
        _scope(result),
        note(f"{setup} · {', '.join(facts)}"),
        _caveat(result),
    )


def _headline(result: Result) -> str:
    if score := wording.score(result):
        return "".join(score)
    for check in result.checks:
        if check.name == "max_accelerators" and check.value is not None:
            return f"Feeds {plural(check.value, 'accelerator')} {check.reason}".rstrip()
    return "".join(f"Goodput {each.value:.1%}" for each in result.select("goodput", benchmark="rehearsal"))


def _scope(result: Result) -> Html | None:
    """What the verdict does not cover."""
    if result.status != "complete":
        return tag("p", "This shows only the part that had finished.")
    if result.verdict == "pass" and all(each.value is None and each.target is None for each in result.checks):
        passed = ", ".join(_title(each) for each in result.checks if each.verdict == "pass")
        return tag("p", f"The verdict covers only this: {passed}. No figure had a target.")
    return None


def _caveat(result: Result) -> Html | None:
    if result.system.device != "cuda" and not wording.has_model(result):
        return tag("p.caveat", tag("b", "Between CPUs."), " This is no claim about GPUs or their links.")
    if result.system.device != "emulated":
        return None
    text = " Ranks slept in place of computing. This is no claim about GPUs or their links."
    return tag("p.caveat", tag("b", "Emulated compute."), text)


def tiles(result: Result) -> Html | None:
    shown = [
        tag(
            f"li.{check.verdict}",
            tag("span", _title(check)),
            tag("strong", _value(check) or "not measured"),
            tag("span.note", _target(check)),
            badge(check.verdict),
        )
        for check in result.checks
        if check.target is not None and check.name != "max_accelerators"
    ]
    return tag("ul.tiles", shown) if shown else None


def badge(verdict: str) -> Html:
    return tag(f"span.badge.{verdict}", f"{_SIGNS[verdict]} {verdict.upper()}")


def obstacles(result: Result) -> Iterator[Html | None]:
    misses = [check for check in result.checks if check.verdict != "pass" and check.requested]
    misses.sort(key=lambda check: ("fail", "inconclusive", "skipped").index(check.verdict))
    causes = {check.cause for check in misses}
    found = [each.message for each in result.findings if each.message not in causes]
    title = "What is in the way" if misses or result.errors else "What was found"
    yield section(title, _errors(result), map(_miss, misses), _remarks(found))
    yield section("Notes", _remarks(result.warnings))


def _errors(result: Result) -> Iterator[Html]:
    for error in result.errors:
        where = tag("b", f"{error.benchmark}: ") if error.benchmark else None
        yield tag(
            "div.miss.fail",
            tag("p", tag("span.badge.fail", "ERROR"), " ", where, error.message),
            folded("Traceback", tag("pre", error.traceback.rstrip())) if error.traceback else None,
        )


def _miss(check: Check) -> Html:
    lines = (("Cause", check.cause), ("Try", check.advice))
    return tag(
        f"div.miss.{check.verdict}",
        tag(
            "p", badge(check.verdict), " ", tag("b", f"{_title(check)}:"), f" {_value(check)} {check.reason}"
        ),
        (tag("p", tag("b", f"{label}: "), text) for label, text in lines if text),
    )


def _remarks(texts: list[str]) -> Content:
    items = [tag("li", each) for each in texts[:_MAX_REMARKS]]
    return [tag("ul.remarks", items), left_out(len(texts), _MAX_REMARKS)] if items else None


def card(result: Result) -> Content:
    if loading.is_workload(result) or not (rows := scorecard.rows(result)):
        return None
    sizes = sorted({size for row in rows for size in row.cells}, reverse=True)
    # The verdict and the largest size come first, since a phone shows only the first columns.
    lines: list[list[Content]] = [["", "Verdict", *(plural(size, "rank") for size in sizes), "Target"]]
    lines += [
        [
            tag("span.minor", row.title.strip()) if row.title.startswith(" ") else row.title,
            badge(row.check.verdict) if row.check else "",
            *(row.cells.get(size, "") for size in sizes),
            scorecard.show_target(row.check) if row.check else "",
        ]
        for row in rows
    ]
    return table(lines if any(line[-1] for line in lines[1:]) else [line[:-1] for line in lines])


def rules(result: Result) -> Content:
    return table([["", ""], *([each.verdict.capitalize(), each.message] for each in result.rules)], "pairs")


def _title(check: Check) -> str:
    return scorecard.TITLES.get(check.name, check.name)


def _value(check: Check) -> str:
    return "" if check.value is None else format_value(check.value, check.unit or "count")


def _target(check: Check) -> str:
    target = f"target {scorecard.show_target(check, at_least='≥')}"
    interval = wording.show_interval(check.ci95, check.unit or "count")
    return f"{target}\n95% interval:\n{interval}" if interval else target
