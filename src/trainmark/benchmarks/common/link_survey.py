"""Timing the links, and timing those that seem slow again before any is accused."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from trainmark.analysis import peers
from trainmark.benchmarks.base import Context
from trainmark.benchmarks.common import link_analysis, link_findings
from trainmark.benchmarks.common.link_analysis import Lag, LinkTimes, Pair, Suspect
from trainmark.benchmarks.common.link_findings import End
from trainmark.benchmarks.common.link_timing import Messages, RoundRobin, time_rounds, time_turns
from trainmark.core.result import Check, Finding
from trainmark.core.units import plural

_SECONDS_FOR_A_DIRECTION = 0.2
# Queueing a message on a GPU takes about 15 us, which is under 1% of this.
_GPU_MESSAGE_S, _LARGEST_GPU_BYTES = 0.002, 2**30
_PROBE_ROUNDS, _PROBE_BYTES = 4, 8 * 2**20
_MAX_SUSPECTS, _MAX_REPEATS = 24, 3
_MIN_JOBS, _MAX_JOBS, _TURNS_IN_A_JOB = 2, 5, 3
_TURN_S, _LEAST_TURN_BYTES = 0.04, 2**20


@dataclass
class Survey:
    """The links' times, and what they show."""

    ends: Mapping[int, End]
    links: dict[Pair, LinkTimes]
    slow: dict[Pair, Lag] = field(default_factory=dict)
    """The links that are confirmed to be slow."""
    unconfirmed: int = 0
    """The suspects past the tolerance that there was no time to time on their own."""

    @property
    def is_between_hosts(self) -> bool:
        return self.ends[0].is_host

    def check(self) -> Check:
        what = plural(len(self.links) // 2, "link")
        if self.unconfirmed:
            doubt = f"The rates vary too much to confirm {self.unconfirmed:,} of the links that seemed slow."
            return peers.compared(what, doubt, "Run again when no other job uses the network.")
        return peers.compared(what)


def ends_of(context: Context) -> dict[int, End]:
    """The first rank of each host, or every rank if there is one host."""
    cluster, ranks = context.cluster, context.settings.ranks[-1]
    if len(hosts := cluster.hosts(ranks)) == 1:
        return {rank: End(hosts[0].name, [rank], is_host=False) for rank in range(ranks)}
    return {
        first: End(host.name, range(first, first + host.ranks), is_host=True)
        for first, host in zip(cluster.first_ranks(ranks), hosts, strict=True)
    }


def has_real_links(context: Context, ends: Mapping[int, End]) -> bool:
    """Between one host's CPUs, or ranks that share a GPU, a link would only time the scheduler."""
    has_own_gpus = context.settings.device == "cuda" and not context.executor.shares_gpus(len(ends))
    return ends[0].is_host or has_own_gpus


def messages_of(context: Context, size_bytes: int, *, grows_on_gpus: bool) -> Messages:
    most_bytes = size_bytes
    if grows_on_gpus and context.settings.device == "cuda":
        most_bytes = max(size_bytes, min(_LARGEST_GPU_BYTES, context.probe().spare_bytes // 8))
    return Messages(size_bytes, most_bytes, _GPU_MESSAGE_S, _SECONDS_FOR_A_DIRECTION)


def survey(context: Context, ends: Mapping[int, End], rounds: Sequence[int], messages: Messages) -> Survey:
    schedule, tolerance = RoundRobin(list(ends), rounds), context.settings.tolerance
    found = Survey(ends, _time_rounds(context, schedule, messages))
    if not has_real_links(context, ends):
        return found
    least = peers.least_noted(tolerance)
    suspects, healthy = link_analysis.suspects(found.links, least)
    # Pairs that are timed at once can collide in the fabric. Each repeat has fewer pairs, and clears some.
    for _ in range(_MAX_REPEATS):
        if len(suspects) > _MAX_SUSPECTS:
            only = frozenset(pair for each in suspects for pair in each.links)
            for pair, times in _time_rounds(context, replace(schedule, only=only), messages).items():
                found.links[pair] = found.links[pair].or_better(times)
            suspects, healthy = link_analysis.suspects(found.links, least)
    worst, rest = suspects[:_MAX_SUSPECTS], suspects[_MAX_SUSPECTS:]
    confirmed = _confirm(context, found, worst, healthy, messages)
    if len(confirmed) == len(worst):  # then the rest, which were slow in every repeat, are no noise either
        confirmed += rest
    else:
        found.unconfirmed = sum(peers.shortfall(each.lag.slower_by) > tolerance for each in rest)
    found.slow = {pair: each.lag for each in reversed(confirmed) for pair in each.links}
    return found


def _time_rounds(context: Context, schedule: RoundRobin, messages: Messages) -> dict[Pair, LinkTimes]:
    by_rank = context.run(time_rounds, schedule, messages, ranks=context.settings.ranks[-1])
    return {pair: times for own in by_rank for pair, times in own.items()}


def _confirm(
    context: Context, found: Survey, suspects: list[Suspect], healthy: Sequence[Pair], messages: Messages
) -> list[Suspect]:
    """Keep the suspects that are slow in every turn of several jobs, each with its smallest lag.

    A job keeps the cores and the routes that it got, so more turns in one job would prove less. If even
    the healthy links' times vary, it takes more jobs.
    """
    least = peers.least_noted(context.settings.tolerance)
    short = Messages(min(_LEAST_TURN_BYTES, messages.least_bytes), messages.most_bytes, _TURN_S, _TURN_S)
    is_steady = True
    for job in range(_MAX_JOBS):
        if not suspects or (is_steady and job >= _MIN_JOBS):
            break
        links = list(dict.fromkeys([*healthy, *(pair for each in suspects for pair in each.sample)]))
        turns: dict[Pair, list[LinkTimes]] = defaultdict(list)
        for own in context.run(time_turns, links * _TURNS_IN_A_JOB, short, ranks=context.settings.ranks[-1]):
            for pair, times in own:
                turns[pair].append(times)
        usual, left = [times for pair in healthy for times in turns[pair]], []
        is_steady = is_steady and link_analysis.are_steady(usual)
        for each in suspects:
            if lag := link_analysis.confirmed([turns[pair] for pair in each.sample], usual, least):
                left.append(each._replace(lag=min(lag, each.lag) if job else lag))
                continue
            for pair in each.sample:  # or the result would show a slow link that it does not name
                for times in turns[pair]:
                    found.links[pair] = found.links[pair].or_better(times)
        suspects = left
    return suspects


def find_slow_ends(context: Context) -> Iterator[Finding | Check]:
    """Find the hosts or GPUs that communicate slowly, unless `links` is in the run to do it thoroughly.

    A collective cannot tell, since all ranks wait for the slowest, but a few rounds of pairs can.
    """
    ends = ends_of(context)
    if context.plan.name_of("links") in context.plan.benchmarks or len(ends) < 2:
        return
    if has_real_links(context, ends):
        count = link_analysis.round_count(len(ends))
        rounds = sorted({count * part // _PROBE_ROUNDS for part in range(_PROBE_ROUNDS)})
        found = survey(context, ends, rounds, messages_of(context, _PROBE_BYTES, grows_on_gpus=True))
        # Within a host, some pairs of GPUs are further apart by design.
        findings = link_findings.findings(found.links, found.slow, ends)
        yield from (each for each in findings if found.is_between_hosts or each.kind == "slow_rank")
        yield found.check()
