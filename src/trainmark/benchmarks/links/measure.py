"""Timing every link, and naming the slow ones."""

import statistics
from collections import Counter
from collections.abc import Iterator

from trainmark.analysis import peers
from trainmark.benchmarks.base import Context, Observation
from trainmark.benchmarks.common import link_analysis, link_findings, link_survey
from trainmark.benchmarks.common.link_survey import Survey
from trainmark.benchmarks.links import metrics
from trainmark.core.result import Check
from trainmark.core.units import format_rate

_FAR_AHEAD_BY = 2.0


def run(context: Context) -> Iterator[Observation]:
    ends, is_default = link_survey.ends_of(context), "link_size" not in context.plan.given
    messages = link_survey.messages_of(context, context.options.link_size, grows_on_gpus=is_default)
    found = link_survey.survey(context, ends, range(link_analysis.round_count(len(ends))), messages)
    findings = list(link_findings.findings(found.links, found.slow, ends))
    if _is_topology(found):
        findings = []
        context.warn(
            "Each GPU has equally many slower links, as when a host's design sets some further apart."
        )
    yield from metrics.of_links(found.links, ends, findings)
    yield from findings
    if link_survey.has_real_links(context, ends):
        yield _check(context, found)
    elif context.settings.device != "cuda":
        context.warn(
            "Between the CPUs of one host, links times memory and the scheduler; none is called slow."
        )


def _is_topology(found: Survey) -> bool:
    counts = Counter(source for source, _ in found.slow)
    return not found.is_between_hosts and len(counts) == len(found.ends) and len({*counts.values()}) == 1


def _check(context: Context, found: Survey) -> Check:
    """If most links are slow, none stands out from the typical one, but the best one does."""
    check, tolerance = found.check(), context.settings.tolerance
    if len(found.ends) == 2:
        context.warn("One link has no peers, so only its two directions were compared with each other.")
    usual_s = link_analysis.typical({pair: min(each.seconds_per_byte) for pair, each in found.links.items()})
    # Every burst of the best link counts, so that one lucky burst on a busy host does not.
    best = min((each.seconds_per_byte for each in found.links.values()), key=max)
    if found.slow or peers.shortfall(ahead_by := usual_s / max(best) - 1) <= tolerance:
        return check
    rates = format_rate(1 / statistics.median(best)), format_rate(1 / usual_s)
    text = "The best link has {}, and the usual one only {}. Unless that is by design, most are slow."
    if found.is_between_hosts and ahead_by > _FAR_AHEAD_BY:
        advice = "Compare the rates with the adapters'. If they are as designed, raise tolerance."
        return peers.compared(check.reason, text.format(*rates), advice)
    context.warn(text.format(*rates))
    return check
