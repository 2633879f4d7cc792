"""Why scaling efficiency missed its target."""

import statistics
from collections.abc import Iterator

from trainmark.analysis import causes, peers
from trainmark.analysis.causes import Candidate
from trainmark.analysis.targets import Evidence, Explanation
from trainmark.benchmarks.common.advice import less_communication
from trainmark.benchmarks.gradient_sync import diagnosis as gradient_sync
from trainmark.core.result import Metric
from trainmark.core.units import format_seconds, name_ranks

_SHARED = "Look at what they share: cores, memory bandwidth, power and cooling."


def explain(metric: Metric, evidence: Evidence) -> Explanation:
    step_s = evidence.value("step_time", metric, benchmark=metric.benchmark) or 1.0
    loss_s = step_s * (1 - metric.value)
    found = [
        *_slow_ranks(metric, evidence, step_s - loss_s),
        *_too_few_cores(metric, evidence, step_s - loss_s),
        *_communication(metric, evidence, step_s),
    ]
    found.append(_the_rest(metric, evidence, loss_s - sum(each.lost_s for each in found)))
    cause, advice = causes.explain(found, loss_s)
    return cause, advice or _SHARED


def _slow_ranks(metric: Metric, evidence: Evidence, ideal_s: float) -> Iterator[Candidate]:
    lags = {
        rank: each.slower_by or 0.0
        for each in evidence.findings
        if each.cause == "compute"
        for rank in each.ranks
    }
    if not lags:
        return
    settings, slow = evidence.settings, name_ranks(sorted(lags))
    check = peers.ADVICE["compute"]
    if settings.balance == "speed":  # then a slow rank costs only the samples that it does not do
        rates = (1 / (1 + lags.get(rank, 0.0)) for rank in range(int(metric.labels["ranks"])))
        cause = f"The batch is balanced, but {slow} cannot do a full share."
        yield Candidate(
            f"the smaller share of {slow}", ideal_s / statistics.fmean(rates) - ideal_s, cause, check
        )
    else:
        yield Candidate(
            f"waiting for {slow}",
            ideal_s * max(lags.values()),
            f"Every step waits for {slow}, up to {max(lags.values()):.0%} slower than the others.",
            "Remove inject.slow_rank."
            if settings.inject.slow_rank in lags
            else f"{check} Until it is mended, balance=speed gives it fewer samples.",
        )


def _too_few_cores(metric: Metric, evidence: Evidence, ideal_s: float) -> Iterator[Candidate]:
    conditions, ranks = evidence.conditions, int(metric.labels["ranks"])
    if conditions.crowded(evidence.settings, ranks):
        turns = conditions.here(ranks) * conditions.threads / conditions.cores
        yield Candidate("too few cores", ideal_s * (turns - 1), *conditions.explain(evidence.settings, ranks))


def _communication(metric: Metric, evidence: Evidence, step_s: float) -> Iterator[Candidate]:
    for overhead in evidence.select("communication_overhead", metric)[:1]:
        lost_s = max(0.0, overhead.value) * step_s
        cause, advice = (
            f"Communication takes {overhead.value:.1%} of a step.",
            less_communication(metric, evidence),
        )
        if link := causes.main_cause(gradient_sync.slow_links(overhead, evidence), lost_s):
            cause, advice = f"{cause} {link.cause}", link.advice
        yield Candidate("communication", lost_s, cause, advice)


def _the_rest(metric: Metric, evidence: Evidence, lost_s: float) -> Candidate:
    """Once communication is measured, what remains is time that a step takes even without it."""
    lost = format_seconds(max(0.0, lost_s))
    if evidence.value("communication_overhead", metric) is None:
        faults = peers.faults(evidence.findings, evidence.settings.tolerance)
        slow = [
            f"One candidate is {peers.subject(each)}." for each in faults if each.cause == "communication"
        ]
        return Candidate(
            "communication or what the ranks share",
            lost_s,
            " ".join(
                [
                    f"Together, the ranks lose {lost} a step that they do not lose alone. "
                    "This run did not measure whether that is in communication, or on what they share.",
                    *slow[:1],
                ]
            ),
            "Run gradient-sync with the same settings to tell which.",
        )
    if evidence.settings.mode == "strong" and not evidence.settings.has_fixed_step:
        batch = evidence.settings.rank_batch(int(metric.labels["ranks"]))
        cause = f"A batch of {batch} is too small to keep a rank busy, which costs {lost} a step."
        return Candidate("the small batch of a rank", lost_s, cause, "Raise batch_size.")
    cause = f"Even without communication, a step takes {lost} longer when the ranks compute side by side."
    return Candidate("computing side by side", lost_s, cause, _SHARED)
