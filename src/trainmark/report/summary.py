"""The verdict as every format gives it: its first line, what it covers, and what was missed."""

from collections.abc import Iterator
from typing import NamedTuple

from trainmark.analysis.verdicts import PEERS
from trainmark.core.blocks import Text
from trainmark.core.result import Check, Result
from trainmark.core.units import name_all
from trainmark.report import wording
from trainmark.report.views import Views

MAX_FINDINGS = 20
"""The most findings that one list shows."""
_GRAVEST_FIRST = ("fail", "inconclusive", "skipped")


class Miss(NamedTuple):
    """A check that was asked for, and did not pass."""

    check: Check
    title: str
    lines: list[tuple[str, str]]
    """Its cause, any further findings that it failed on, and its advice, each after a label."""


class Summary:
    def __init__(self, views: Views) -> None:
        self._views, self._declarations, result = views, views.declarations, views.result
        self._is_decided = result.status == "complete" and result.verdict != "inconclusive"
        self._score = _score(result) if self._is_decided else None
        self.word = _word(result, is_forecast=self._declarations.is_forecast)
        self.tone = result.verdict if result.status == "complete" else "fail"
        """The verdict whose colour it has."""
        missed = [each for each in result.checks if each.verdict != "pass" and each.requested]
        missed.sort(key=lambda each: (not each.headline, _GRAVEST_FIRST.index(each.verdict)))
        self.misses = [self._miss(each) for each in missed]
        """Those that name a fault of the cluster come first."""
        self.faults = list(dict.fromkeys(each.headline for each in missed if each.headline))
        self.headline = [*self.faults, *self._outcome()]
        """The phrases that follow the word on the verdict's first line."""
        self.scope = list(self._scope())
        explained = {message for each in missed for message in self._slow_peers(each)}
        if any(each.heading.leads for each in views.sections.values()):  # the rows of the hosts give these
            taken_out = {host for each in missed for host in each.hosts}
            own = (each for each in result.findings if len(each.hosts) == 1 and each.hosts[0] in taken_out)
            explained |= {each.message for each in own}
        shown = (each for each in views.text_blocks(leading=True) if isinstance(each, Text))
        explained |= {"\n".join([each.text, *each.code]) for each in shown}
        self.found = [
            each.message
            for each in result.findings
            if each.message not in explained
            and not any(each.message in (miss.cause or "") for miss in missed)
        ]
        """The findings that no miss has given."""
        self.unknown = list(dict.fromkeys(each.message for each in result.unknown))

    @property
    def first_line(self) -> str:
        return f"{self.word}  {'; '.join(self.headline)}".rstrip()

    def _outcome(self) -> Iterator[str]:
        """Yield the score, or else the checks that gave the verdict. An undecided run gets no figure."""
        result, headlines = self._views.result, self._views.headlines
        if not self._is_decided:
            if result.status == "complete" and not self.faults:
                yield from (each.title for each in self.misses)
            return
        if self._score:
            yield self._score
            return
        valued = {self._declarations.owner(each) for each in result.checks if each.value is not None}
        for check in result.checks:
            owner = self._declarations.benchmarks.get(self._declarations.owner(check))
            is_in_headline = check.value is not None and self._declarations.owner(check) in headlines
            is_in_headline |= bool(owner and owner.judges_hosts and (headlines or self.faults))
            is_fault = check.headline and check.verdict != "pass"
            if check.verdict == result.verdict and check.requested and not (is_in_headline or is_fault):
                yield self._with_figure(check)
        for benchmark, text in headlines.items():
            is_judged = benchmark in valued or self._declarations.benchmarks[benchmark].judges_hosts
            yield text if is_judged or result.verdict == "skipped" else f"{text} (no target)"

    def _with_figure(self, check: Check) -> str:
        title, definition = wording.check_title(self._declarations, check), self._declarations.check(check)
        if check.value is None or not self._declarations.has_limit(check):
            return title
        side = "under " if definition and definition.comparison == "<" else ""
        return f"{title} {wording.check_value(check)} (needs {side}{wording.check_limit(check)})"

    def _scope(self) -> Iterator[str]:
        result = self._views.result
        if result.status != "complete":
            yield "This shows only the part that had finished."
        elif result.verdict == "pass" and self._score:
            passed = (each for each in result.checks if each.verdict == "pass")
            yield f"Passed: {'; '.join(wording.check_title(self._declarations, each) for each in passed)}."
        yield from result.scope
        if not result.scope and result.verdict == "pass":  # earlier releases stored no scope
            yield f"The verdict covers only the checks of {name_all(result.benchmarks or ['this run'])}."
            if all(each.value is None and each.target is None for each in result.checks):
                yield "No metric had a target."
            if self._declarations.slow_peers:
                yield "The slow hosts, links or ranks that it found were not judged."

    def _miss(self, check: Check) -> Miss:
        others = [each for each in self._slow_peers(check) if each not in (check.cause or "")]
        if len(others) > MAX_FINDINGS:
            others[MAX_FINDINGS:] = [f"{len(others) - MAX_FINDINGS:,} more, in result.json."]
        lines = [("Cause", check.cause), *(("Also", each) for each in others), ("Try", check.advice)]
        title = wording.check_title(self._declarations, check)
        return Miss(check, title, [(label, text) for label, text in lines if text])

    def _slow_peers(self, check: Check) -> list[str]:
        """The findings on which the check `peers` failed, with the worst first."""
        is_peers = check.name == PEERS.name and not check.benchmark and check.verdict == "fail"
        return [each.message for each in self._declarations.slow_peers] if is_peers else []


def _word(result: Result, *, is_forecast: bool) -> str:
    if result.status != "complete":
        return "RUN UNFINISHED" if result.status == "running" else f"RUN {result.status.upper()}"
    if is_forecast:
        return "FORECAST"
    return "DONE" if result.verdict == "skipped" else result.verdict.upper()


def _score(result: Result) -> str | None:
    """Return the score and a remark on what it lacks, if the run was asked for all its parts."""
    parts = result.score_parts
    checks = {check.name for check in result.checks if check.benchmark not in result.plug_ins}
    if not (parts and {part.name for part in parts} <= checks):
        return None
    unmeasured = sum(part.weight for part in parts if not part.measured)
    return f"Score {result.score:.1f} of 100" + (f" ({unmeasured:g} not measured)" if unmeasured else "")
