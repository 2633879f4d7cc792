"""Timing the links, and timing those that seem slow again before any is accused."""

import statistics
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
from trainmark.core.units import format_rate, plural

_SECONDS_FOR_A_DIRECTION = 0.2
# Queueing a message on a GPU takes about 15 us, which is under 1% of this.
_GPU_MESSAGE_S, _LARGEST_GPU_BYTES = 0.002, 2**30
_PROBE_ROUNDS, _PROBE_BYTES = 7, 8 * 2**20
_MAX_SUSPECTS, _MAX_REPEATS = 24, 3
_MIN_JOBS, _MAX_JOBS, _TURNS_IN_A_JOB = 2, 5, 3
_TURN_S, _LEAST_TURN_BYTES = 0.04, 2**20
_RUN_AGAIN = "Run again when no other job uses the network."
_SEE_DESIGN = (
    "Compare the rates with the adapters' and the uplinks'. If they are as designed, raise tolerance."
)
_SEE_TOPOLOGY = "Compare the rates of `trainmark run links` with `nvidia-smi topo -m`, or raise tolerance."
_Doubt = tuple[str, str]
"""Why the slow links cannot be told from the others, and what to try."""


@dataclass
class Survey:
    """The links' times, and what they show."""

    links: dict[Pair, LinkTimes]
    findings: list[Finding] = field(default_factory=list)
    check: Check | None = None
    """It is None if the links are not real ones."""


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
    links = _time_rounds(context, schedule, messages)
    if not has_real_links(context, ends):
        return Survey(links)
    slow, doubt = _find_slow(context, schedule, links, messages)
    if not ends[0].is_host:
        past = {pair: lag for pair, lag in slow.items() if peers.exceeds(lag.slower_by, tolerance)}
        wired, is_even = link_findings.by_design(past, ends)
        slow = {pair: lag for pair, lag in slow.items() if pair not in wired}
        text = (
            f"{len(wired)} links between GPUs are slower than the others, as a host's design can make them."
        )
        if wired and is_even:
            context.warn(f"{text} Every GPU has equally many.")
        elif wired:
            doubt = f"{text} Some GPUs have more than others, so one may be faulty.", _SEE_TOPOLOGY
    findings = list(link_findings.findings(links, slow, ends, tolerance))
    if ends[0].is_host and not (doubt or peers.faults(findings, tolerance)):
        doubt = _most_are_slow(context, links, messages)
    return Survey(links, findings, peers.compared(plural(len(links) // 2, "link"), *doubt or ()))


def _find_slow(
    context: Context, schedule: RoundRobin, links: dict[Pair, LinkTimes], messages: Messages
) -> tuple[dict[Pair, Lag], _Doubt | None]:
    tolerance = context.settings.tolerance
    least = peers.least_noted(tolerance)
    suspects, healthy = link_analysis.suspects(links, least)
    # Pairs that are timed at once can collide in the fabric. Each repeat has fewer pairs, and clears some.
    for _ in range(_MAX_REPEATS):
        if len(suspects) > _MAX_SUSPECTS:
            only = frozenset(pair for each in suspects for pair in each.links)
            for pair, times in _time_rounds(context, replace(schedule, only=only), messages).items():
                links[pair] = links[pair].or_better(times)
            suspects, healthy = link_analysis.suspects(links, least)
    worst, rest = suspects[:_MAX_SUSPECTS], suspects[_MAX_SUSPECTS:]
    confirmed, doubt = _confirm(context, links, worst, healthy, messages), None
    if len(confirmed) == len(worst):  # then the rest, which were slow in every repeat, are no noise either
        confirmed += rest
    elif count := sum(peers.exceeds(each.lag.slower_by, tolerance) for each in rest):
        doubt = f"The rates vary too much to confirm {count:,} of the links that seemed slow.", _RUN_AGAIN
    return {pair: each.lag for each in sorted(confirmed) for pair in each.links}, doubt


def _most_are_slow(context: Context, links: dict[Pair, LinkTimes], messages: Messages) -> _Doubt | None:
    """If most links are slow, none stands out from the typical one, but the best one does."""
    tolerance = context.settings.tolerance
    bests = {pair: min(each.seconds_per_byte) for pair, each in links.items()}
    usual = link_analysis.typical(bests)
    best = min(links, key=lambda pair: statistics.median(links[pair].seconds_per_byte))
    ahead_by = usual / statistics.median(links[best].seconds_per_byte) - 1
    if peers.exceeds(ahead_by, tolerance):
        typical = Suspect(
            Lag(ahead_by, bests[best], False), sorted(bests, key=lambda pair: abs(bests[pair] - usual))
        )
        for lag, _ in _confirm(context, links, [typical], [best], messages):
            if not lag.is_latency and peers.exceeds(lag.slower_by, tolerance):
                rates = f"{format_rate(1 / lag.usual)}, and the usual one {format_rate(1 / lag.own)}"
                return f"The best link has {rates}. Unless that is by design, most are slow.", _SEE_DESIGN
    return None


def _time_rounds(context: Context, schedule: RoundRobin, messages: Messages) -> dict[Pair, LinkTimes]:
    by_rank = context.run(time_rounds, schedule, messages, ranks=context.settings.ranks[-1])
    return {pair: times for own in by_rank for pair, times in own.items()}


def _confirm(
    context: Context,
    links: dict[Pair, LinkTimes],
    suspects: list[Suspect],
    healthy: Sequence[Pair],
    messages: Messages,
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
        timed = list(dict.fromkeys([*healthy, *(pair for each in suspects for pair in each.sample)]))
        turns: dict[Pair, list[LinkTimes]] = defaultdict(list)
        for own in context.run(time_turns, timed * _TURNS_IN_A_JOB, short, ranks=context.settings.ranks[-1]):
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
                    links[pair] = links[pair].or_better(times)
        suspects = left
    return suspects


def find_slow_ends(context: Context) -> Iterator[Finding | Check]:
    """Find the hosts or GPUs that communicate slowly, unless `links` is in the run to do it thoroughly.

    A collective cannot tell, since all ranks wait for the slowest, but a few rounds of pairs can.
    """
    ends = ends_of(context)
    if (
        context.plan.name_of("links") in context.plan.benchmarks
        or len(ends) < 2
        or not has_real_links(context, ends)
    ):
        return
    count = link_analysis.round_count(len(ends))
    taken = min(count, _PROBE_ROUNDS) if ends[0].is_host else count
    rounds = [count * part // taken for part in range(taken)]
    found = survey(context, ends, rounds, messages_of(context, _PROBE_BYTES, grows_on_gpus=True))
    yield from found.findings
    yield from filter(None, [found.check])
    if taken < count:
        is_shared = sum(each.kind == "slow_host" for each in found.findings) > 1
        context.warn(
            f"Each host was timed with only {taken} peers. `trainmark run links` finds every slow cable"
            + (", and tells whether the slow hosts only share a slow uplink." if is_shared else ".")
        )
