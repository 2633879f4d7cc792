"""A row for each host: its verdict, its worst figure, the evidence, and its serial numbers for a ticket."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from trainmark.benchmarks.health.metrics import HOSTS
from trainmark.core.blocks import Detail, Table, Text
from trainmark.core.result import Finding, Host, Metric, MetricDef, Part, Result
from trainmark.core.units import format_value, natural_order, plural

_MAX_TEXT_ROWS, _MAX_TICKETS = 24, 12
_NOT_ITS_OWN = "A low figure of a host without a fault was not confirmed, or is the network's fault."
_STOPS_TRAINING = {
    "silent_corruption": "wrong results",
    "host_lost": "the job fails",
    "host_absent": "the job cannot start",
    "link_down": "the job hangs",
    "gpu_errors": "the job may fail",
    "missing_hardware": "a smaller or slower job",
    "wrong_accelerator": "the pace of that GPU",
}


class _Worst(NamedTuple):
    title: str
    metric: Metric
    share: float
    """Its fraction of the median of its like."""
    has_peers: bool

    def describe(self, *, with_place: bool) -> str:
        metric, labels = self.metric, self.metric.labels
        against = f" ({round(100 * (self.share - 1)):+}%)" if self.has_peers else ""
        place = f"on rail {labels['rail']}" if "rail" in labels else f"at local rank {labels['local_rank']}"
        text = f"{self.title} {format_value(metric.value, metric.unit)}{against}"
        return f"{text}\n{place}" if with_place else text


class _Row(NamedTuple):
    host: Host
    faults: Sequence[Finding]
    worst: _Worst | None
    is_decided: bool

    @property
    def cells(self) -> list[str]:
        name, node = self.host.name, self.host.node
        verdict = "TAKE OUT" if self.faults else "no fault" if self.worst and self.is_decided else "undecided"
        kinds = dict.fromkeys(each.kind for each in self.faults)
        is_slow = any(each.kind.startswith("slow_") for each in self.faults)
        worst = self.worst.describe(with_place=is_slow) if self.worst else ""
        return [
            name if node in (None, name) else f"{name}\n{node}",
            "\n".join([verdict, *kinds]),
            worst,
            self._cost,
        ]

    @property
    def _cost(self) -> str:
        stops = [_STOPS_TRAINING[each.kind] for each in self.faults if each.kind in _STOPS_TRAINING]
        costs = [each.cost for each in self.faults if each.cost is not None]
        if stops or not costs:
            return stops[0] if stops else "none measured" if self.faults else ""
        return f"up to {max(costs):.0%} slower"


def blocks(result: Result, compared: Sequence[MetricDef]) -> Iterator[Table | Text]:
    rows = _rows(result, compared)
    faulty, headings = (
        [each for each in rows if each.faults],
        ["Host", "Verdict", "Worst figure (against peers)", "Cost"],
    )
    width = len(headings) if faulty else len(headings) - 1
    more, tolerance = len(rows) - _MAX_TEXT_ROWS, float(str(result.settings["tolerance"]))
    is_low = any(
        each.is_decided and each.worst and each.worst.share < 1 - tolerance for each in rows[len(faulty) :]
    )
    remark = _NOT_ITS_OWN if is_low else ""
    yield Table(
        [headings[:width], *(each.cells[:width] for each in rows[:_MAX_TEXT_ROWS])],
        only="text",
        caption=f"report.html has the other {plural(more, 'host')}. {remark}".rstrip()
        if more > 0
        else remark,
        has_prose=True,
    )
    for row in faulty[:_MAX_TICKETS]:
        text = " ".join(each.message for each in row.faults)
        yield Text(text, _identity(row.host, row.faults), kind="text_only")
    table = [headings[:width], *(each.cells[:width] for each in rows)]
    yield Table(table, only="page", caption=remark, has_prose=True, details=list(map(_detail, rows)))


def _detail(row: _Row) -> Detail:
    identity, parts = _identity(row.host, row.faults), list(map(_part, row.host.parts))
    if not row.faults:
        return Detail([], "; ".join(identity) if row.host.serial or parts else "", parts)
    title = f"All {plural(len(parts), 'part')}" if parts else ""
    return Detail([*(each.message for each in row.faults), *identity], title, parts)


def _rows(result: Result, compared: Sequence[MetricDef]) -> list[_Row]:
    """The hosts to take out come first, and in a large cluster then those that came closest to it."""
    taken_out = {host for each in result.checks if each.name == HOSTS.name for host in each.hosts}
    faults = defaultdict(list)
    for each in result.findings:
        if len(each.hosts) == 1 and each.hosts[0] in taken_out:
            faults[each.hosts[0]].append(each)
    hosts = {name: Host(name=name, ranks=0) for name in taken_out} | {e.name: e for e in result.system.hosts}
    worst = _worst_figures(result, compared, hosts)
    is_decided = all(each.verdict in ("pass", "fail") for each in result.checks if each.requested)
    rows = [
        _Row(hosts[name], faults[name], worst.get(name), is_decided)
        for name in sorted(hosts, key=natural_order)
    ]
    is_large = len(rows) > _MAX_TEXT_ROWS
    return sorted(rows, key=lambda row: (not row.faults, row.worst.share if row.worst and is_large else 0))


def _worst_figures(
    result: Result, compared: Sequence[MetricDef], hosts: Mapping[str, Host]
) -> dict[str, _Worst]:
    titles, alike = {each.name: each.title for each in compared}, defaultdict(list)
    for each in result.metrics:
        if each.name in titles:
            host = hosts[str(each.labels["host"])]
            alike[each.name, each.labels.get("rail"), host.gpus[0].name if host.gpus else host.cpu].append(
                each
            )
    found: dict[str, _Worst] = {}
    for own in alike.values():
        usual = statistics.median_high(each.value for each in own)
        for each in own:
            name, share = str(each.labels["host"]), each.value / usual
            if name not in found or share < found[name].share:
                found[name] = _Worst(titles[each.name], each, share, len(own) > 1)
    return found


def _identity(host: Host, faults: Sequence[Finding]) -> list[str]:
    """The host's serial number, the parts that the evidence names, and every version."""
    lines = [
        f"Host serial {host.serial or 'unknown'}" + (f", on switch {host.switch}" if host.switch else "")
    ]
    words = set(re.findall(r"[\w-]+", " ".join(each.message for each in faults)))
    lines += [_part(each) for each in host.parts if words & {each.uuid, each.name}]
    versions = [f"{name} driver {version}" for name, version in host.drivers.items()]
    versions += dict.fromkeys(f"{each.kind} firmware {each.firmware}" for each in host.parts if each.firmware)
    return [*lines, ", ".join(versions)] if versions else lines


def _part(part: Part) -> str:
    serial, firmware = part.serial and f"serial {part.serial}", part.firmware and f"firmware {part.firmware}"
    return f"{part.name}: {', '.join(filter(None, [part.model, serial, firmware, part.pci_address]))}"
