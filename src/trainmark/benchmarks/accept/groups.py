"""Collectives over growing groups: each host, then 2, 8, 32, ... hosts, and then all of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from trainmark.analysis import retests
from trainmark.analysis.verdicts import TRANSPORT
from trainmark.benchmarks.accept import schedule
from trainmark.benchmarks.accept.group_timing import Step, Timed, time_groups
from trainmark.benchmarks.accept.metrics import BUS_BANDWIDTH, COLLECTIVES
from trainmark.benchmarks.accept.rails import Rails
from trainmark.benchmarks.collectives.metrics import CORRECT
from trainmark.benchmarks.collectives.operations import bus_factor
from trainmark.benchmarks.common.host_pool import UnfinishedError
from trainmark.benchmarks.health import rates
from trainmark.benchmarks.health.inspection import Inspection
from trainmark.cluster import transport
from trainmark.core.result import Check, Finding, Labels
from trainmark.core.units import capitalized, name_all, plural
from trainmark.parallel.accelerators import Floor

# With NVLink SHARP an all-reduce exceeds the links' rate, so it alone would flatter FSDP.
_OPERATIONS = ("all_reduce", "all_gather")
_GROWTH, _GPUS_OF_HOST_FLOOR = 4, 8
_RETEST_S = 5.0


class _Group(NamedTuple):
    operation: str
    level: int
    hosts: tuple[str, ...]


class _Measured(NamedTuple):
    rate: float
    size_bytes: int
    ranks: list[int]
    wrong: int


def examine(rails: Rails, seconds: float) -> None:
    inspection, pool = rails.inspection, rails.inspection.pool
    first = pool.retrying(lambda: _measure(rails, list(_groups(rails)), {}, schedule.FIRST_PASS * seconds))
    if not first:
        _skip(inspection)
        return
    wrong = {group for group, own in first.items() if own.wrong}

    def retest(suspects: Sequence[_Group], healthy: Sequence[_Group]) -> dict[_Group, float]:
        def measure() -> dict[_Group, _Measured]:
            whole = [each for each in {*suspects, *healthy} if pool.ranks_of.keys() >= {*each.hosts}]
            return _measure(rails, whole, first, _RETEST_S)

        try:
            again = pool.retrying(measure)
        except UnfinishedError:
            return {}
        wrong.update(group for group, own in again.items() if own.wrong)
        return {group: own.rate for group, own in again.items()}

    largest = max(len(each.hosts) for each in first)
    floors = {each: floor for each in first if (floor := _floor(rails, each, first[each].ranks, largest))}
    standings = retests.judge(
        {group: own.rate for group, own in first.items()},
        {group: _kind(rails, group, own.ranks) for group, own in first.items()},
        {group: floor.value for group, floor in floors.items()},
        inspection.settings.tolerance,
        retest,
        2 if inspection.cuda else 4,
    )
    figures = {}
    for group, (_, size_bytes, ranks, _) in first.items():
        labels: Labels = {
            "op": group.operation,
            "ranks": len(ranks),
            "dtype": "fp32",
            "size_bytes": size_bytes,
        }
        if len(group.hosts) < largest:
            labels["host" if len(group.hosts) == 1 else "first_host"] = group.hosts[0]
        inspection.context.record(BUS_BANDWIDTH.metric(standings[group].value, labels))
        subject = f"the {group.operation} on {_name(group)}"
        figures[group] = rates.Figure(subject, ranks, standings[group], floors.get(group), group[:2])
    doubts = []
    if inspection.given_floor(BUS_BANDWIDTH.name) and not _spans_cluster(inspection, largest):
        doubts.append("targets.bus_bandwidth cannot be judged, because only one host was left.")
    _name_slow(inspection, figures, doubts)
    if floors and largest > 1 and all(len(each.hosts) == 1 for each in floors):
        inspection.without_floor.append(f"{BUS_BANDWIDTH.title} across hosts")
    _name_wrong(inspection, wrong, len(first))


def _groups(rails: Rails) -> Iterator[_Group]:
    """A group has hosts that follow each other in the job, where Slurm puts those of one switch."""
    hosts, pool = rails.inspection.sound_hosts(), rails.inspection.pool
    sizes = [1, *(size for power in range(10) if 2 * (size := 2 * _GROWTH**power) <= len(hosts)), len(hosts)]
    for level, size in enumerate(dict.fromkeys(filter(None, sizes))):
        starts = range(0, len(hosts) - size + 1, size)
        for start, end in zip(starts, [*starts[1:], len(hosts)], strict=False):
            if len(pool.ranks(hosts[start:end])) > 1:
                yield from (_Group(operation, level, tuple(hosts[start:end])) for operation in _OPERATIONS)


def _measure(
    rails: Rails, groups: Iterable[_Group], earlier: Mapping[_Group, _Measured], seconds: float
) -> dict[_Group, _Measured]:
    inspection, pool = rails.inspection, rails.inspection.pool
    members = {group: pool.ranks(group.hosts) for group in groups}
    if not (ranks := sorted({rank for own in members.values() for rank in own})):
        return {}
    index_of = {rank: index for index, rank in enumerate(ranks)}
    by_step = defaultdict(list)
    for group in sorted(members, key=lambda each: (each.level, members[each][0])):
        by_step[group.level, group.operation].append(group)
    steps = [
        Step(
            operation,
            [range(index_of[members[each][0]], index_of[members[each][-1]] + 1) for each in own],
            earlier[own[0]].size_bytes if earlier else None,
        )
        for (_, operation), own in by_step.items()
    ]
    most_bytes = 2**24
    if inspection.cuda:
        most_bytes = min(2**31, *(inspection.gpus[rank].memory_bytes // 32 for rank in ranks))
    logs = inspection.cuda and not earlier
    args = dict.fromkeys(ranks, (steps, most_bytes, seconds))
    by_rank = pool.run(time_groups, args, rails.variables(ranks), captures_nccl_log=logs)
    if logs:
        _judge_transports(inspection, {rank: own[1] for rank, own in by_rank.items()})
    found = {}
    for number, own in enumerate(by_step.values()):
        for group in own:
            timed: list[Timed] = [each for rank in members[group] if (each := by_rank[rank][0][number])]
            size_bytes, slowest_s = timed[0].size_bytes, max(each.median_s for each in timed)
            rate = timed[0].sent_bytes / slowest_s * bus_factor(group.operation, len(timed))
            found[group] = _Measured(rate, size_bytes, members[group], sum(each.wrong for each in timed))
    return found


def _kind(rails: Rails, group: _Group, ranks: Sequence[int]) -> object:
    """Ranks that share cores, or a host's CPUs among themselves, time the scheduler, and so have no peers."""
    inspection = rails.inspection
    if rails.is_crowded or (not inspection.cuda and len(group.hosts) == 1):
        return group
    gpus = frozenset(inspection.gpus[rank].name for rank in ranks if inspection.cuda)
    switches = len({inspection.hosts[host].switch for host in group.hosts})
    return group.operation, group.level, len(group.hosts), len(ranks), gpus, switches > 1


def _floor(rails: Rails, group: _Group, ranks: Sequence[int], largest: int) -> Floor | None:
    inspection, name = rails.inspection, BUS_BANDWIDTH.name
    if group.operation != "all_reduce":
        return None
    if (
        len(group.hosts) == largest
        and _spans_cluster(inspection, largest)
        and (given := inspection.given_floor(name))
    ):
        return given
    if len(ranks) != _GPUS_OF_HOST_FLOOR * len(group.hosts) or rails.is_crowded:
        return None
    if len(group.hosts) == 1:
        return inspection.catalogue_floor("host_bus_bandwidth", ranks[0])
    return rails.floor(name, ranks) if len(group.hosts) == largest else None


def _spans_cluster(inspection: Inspection, hosts: int) -> bool:
    """The links inside the last host of several say nothing about the floor for all."""
    return hosts > 1 or len(inspection.hosts) == 1


def _name(group: _Group) -> str:
    hosts = group.hosts
    return name_all(hosts) if len(hosts) <= 3 else f"the {len(hosts):,} hosts from {hosts[0]} to {hosts[-1]}"


def _name_slow(inspection: Inspection, figures: Mapping[_Group, rates.Figure], doubts: Sequence[str]) -> None:
    """Only the smallest slow group is named, since it makes every group that holds it slow."""
    explained, at_fault = inspection.slow_hosts(), set(inspection.faulty_hosts)
    whole = figures[max(figures, key=lambda each: (each.level, each.operation == "all_reduce"))]
    missed = rates.judge(inspection, BUS_BANDWIDTH, [*figures.values()], "collective", doubts, whole)
    named = {*map(id, missed)}
    of_fabric = []
    for group, figure in figures.items():
        is_own, standing = len(group.hosts) == 1, figure.standing
        if id(figure) not in named or (at_fault if is_own else explained).intersection(group.hosts):
            continue
        explained.update(group.hosts)
        at_fault.update(group.hosts)
        where = (
            "the links between its GPUs"
            if is_own
            else "the switches between these hosts, and NCCL's settings"
        )
        finding = Finding(
            kind="slow_collective",
            subject=figure.subject,
            hosts=list(group.hosts),
            cause="communication",
            slower_by=standing.slower_by if standing.is_slow(inspection.settings.tolerance) else None,
            bandwidth=standing.value,
            message=(
                f"{capitalized(figure.subject)} is slow, also when measured again: "
                f"{rates.describe(inspection, BUS_BANDWIDTH, figure)}. Check {where}."
            ),
        )
        (inspection.faults if is_own else inspection.other_findings).append(finding)
        of_fabric += [] if is_own else [figure.subject]
    if of_fabric and not (check := inspection.checks[COLLECTIVES.name]).headline:
        more = f", and so are {len(of_fabric) - 1:,} more" if of_fabric[1:] else ""
        headline = f"{capitalized(of_fabric[0])} is slow{more}"
        inspection.checks[COLLECTIVES.name] = check.model_copy(update={"headline": headline})


def _name_wrong(inspection: Inspection, wrong: Iterable[_Group], count: int) -> None:
    explained, headline = set[str](), None
    for group in sorted(wrong, key=lambda each: each.level):
        if explained.isdisjoint(group.hosts):
            explained.update(group.hosts)
            subject = f"the {group.operation} on {_name(group)}"
            message = f"{capitalized(subject)} delivered wrong values. Do not train there."
            finding = Finding(
                kind="silent_corruption", subject=subject, hosts=[*group.hosts], message=message
            )
            (inspection.faults if len(group.hosts) == 1 else inspection.other_findings).append(finding)
            headline = headline or (None if len(group.hosts) == 1 else "Collectives deliver wrong values")
    reason = f"{'some' if explained else 'none'} of {plural(count, 'collective')} delivered a wrong value"
    inspection.conclude(CORRECT, reason, failed=explained, headline=headline)


def _judge_transports(inspection: Inspection, by_rank: Mapping[int, set[str]]) -> None:
    by_host: dict[str, set[str]] = defaultdict(set)
    for rank, own in by_rank.items():
        by_host[inspection.pool.host_of(rank)] |= own
    for host, own in by_host.items():
        inspection.update_host(host, nccl_transports=sorted(own))
    inspection.update_system()
    system = inspection.context.stored.system.model_copy(
        update={"hosts": [inspection.hosts[h] for h in by_host]}
    )
    inspection.does_not_apply(TRANSPORT, "NCCL's transport between hosts is not known")
    for each in transport.judge(system):
        if isinstance(each, Check):
            inspection.checks[each.name] = each.model_copy(update={"hosts": []})
        elif len(by_host) > 1 and any(host.rdma_ports for host in system.hosts):
            inspection.conclude(TRANSPORT, "it is not known whether NCCL uses RDMA", doubts=[each.message])
        else:
            inspection.context.record(each)


def _skip(inspection: Inspection) -> None:
    if not inspection.pool.ranks_of:
        raise UnfinishedError("no host is left")
    for check in (COLLECTIVES, CORRECT, TRANSPORT):
        inspection.does_not_apply(check, "it needs two ranks")
    if inspection.given_floor(BUS_BANDWIDTH.name):
        doubt = "targets.bus_bandwidth cannot be judged, because a collective needs two ranks."
        inspection.conclude(COLLECTIVES, "it needs two ranks", doubts=[doubt])
