"""The end of the page: plug-ins' figures, the hosts' counters, the settings, the system and the command."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator

from trainmark.analysis import hosts
from trainmark.core import keys
from trainmark.core.result import Host, Metric, Result
from trainmark.core.units import format_bytes, format_value, name_all, plural
from trainmark.report import repeat, scorecard, wording
from trainmark.report.html.markup import Content, Html, folded, note, section, table, tag

_COUNTERS = {
    "host_cpu_busy": "CPUs busy",
    "host_memory_used": "Memory used",
    "host_receive_bandwidth": "Received",
    "host_send_bandwidth": "Sent",
    "gpu_utilization": "GPU utilization",
    "gpu_temperature": "GPU temperature",
    "gpu_throttled": "GPU throttled",
}


def plug_ins(result: Result) -> Iterator[Html | None]:
    for benchmark, metrics in wording.plug_in_metrics(result).items():
        rows = [
            [
                each.name,
                wording.show_labels(each.labels),
                scorecard.show_value(each),
                wording.show_interval(each.ci95, each.unit),
            ]
            for each in metrics
        ]
        yield section(benchmark, table([["Metric", "Labels", "Value", "95% interval"], *rows]))


def counters(result: Result) -> Iterator[Content]:
    found: dict[tuple[str, str], list[Metric]] = defaultdict(list)
    for metric in result.metrics:
        if metric.benchmark == hosts.BENCHMARK and metric.name in _COUNTERS and "during" in metric.labels:
            found[str(metric.labels["during"]), metric.name].append(metric)
    names = [name for name in _COUNTERS if any(name == key[1] for key in found)]
    stages = dict.fromkeys(during for during, _ in found)
    rows = [[during, *(_spread(found[during, name]) for name in names)] for during in stages]
    yield table([["During", *(_COUNTERS[name] for name in names)], *rows])
    if rows and len(result.system.hosts) > 1:
        yield note("The median host, and below it the lowest and the highest where they differ.")


def _spread(metrics: list[Metric]) -> Content:
    if len(metrics) < 2:
        return "".join(map(scorecard.show_value, metrics))
    values, unit = [each.value for each in metrics], metrics[0].unit
    usual, low, high = (format_value(pick(values), unit) for pick in (statistics.median, min, max))
    return [usual, tag("div.note", f"{low} to {high}") if low != high else None]


def settings(result: Result) -> Content:
    pairs = (
        tag("li", tag("span", key), " ", tag("b", _breakable(repeat.typed(value))))
        for key, value in keys.dotted(result.settings).items()
    )
    return [note("Times are in seconds, and sizes in bytes."), tag("ul.settings", pairs)]


def _breakable(text: str) -> Content:
    """A long list wraps after a comma."""
    return [[part, tag("wbr")] for part in re.split("(?<=,)", text)] if "," in text else text


def system(result: Result) -> Content:
    found, alike = result.system, defaultdict(list)
    for host in found.hosts:
        alike[_describe(host)].append(host.name)
    rows = [["Device", f"{found.device}, over {found.backend}"]]
    rows += [["Launcher", found.launcher]] if found.launcher else []
    rows += [[plural(len(names), "host"), f"{name_all(names)}: {text}"] for text, names in alike.items()]
    rows += [["Versions", ", ".join(f"{name} {each}" for name, each in found.versions.items())]]
    variables = table([["", ""], *found.environment.items()], "pairs")
    return [table([["", ""], *rows], "pairs"), folded("Environment", variables) if variables else None]


def _describe(host: Host) -> str:
    gpus = [f"{each.name} ({format_bytes(each.memory_bytes)})" for each in host.gpus]
    facts = [
        plural(host.ranks, "rank"),
        *(f"{gpus.count(each)} x {each}" for each in dict.fromkeys(gpus)),
        plural(host.cores, "core") if host.cores else None,
        host.cpu,
        f"{format_bytes(host.memory_bytes)} of memory" if host.memory_bytes else None,
        host.interface,
        host.platform,
    ]
    return ", ".join(filter(None, facts))


def command(result: Result) -> Content:
    line, remarks = repeat.command(result)
    return [tag("pre", line, id="command"), map(note, remarks)]
