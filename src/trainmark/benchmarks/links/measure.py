"""Timing every link, and naming the slow ones."""

from collections.abc import Iterator

from trainmark.benchmarks.base import Context, Observation
from trainmark.benchmarks.common import link_analysis
from trainmark.benchmarks.common.link_timing import RoundRobin, ends_of, time_links
from trainmark.benchmarks.links import metrics


def run(context: Context) -> Iterator[Observation]:
    ranks, size_bytes = context.settings.ranks[-1], context.options.link_size
    ends = ends_of(context, ranks)
    timed = time_links(
        context, RoundRobin(list(ends), range(link_analysis.round_count(len(ends))), size_bytes), ranks
    )
    findings = list(link_analysis.findings(timed, size_bytes, ends))
    if not ends[0].is_host and context.settings.device != "cuda":
        findings = []
        context.warn(
            "Between the CPUs of one host, links times memory and the scheduler; none is called slow."
        )
    elif len(ends) == 2:
        context.warn("One link has no peers to be compared with; compare its rate with the adapters'.")
    elif note := link_analysis.unevenness(timed, size_bytes):
        context.warn(note)
    yield from metrics.of_links(timed, size_bytes, findings)
    yield from findings
