"""The links of a run, as a table and a sentence."""

import itertools

from trainmark.core.result import Result
from trainmark.core.units import format_link_rate, format_seconds, plural

BENCHMARK = "links"

_MAX_COLUMNS = 8


def table(result: Result) -> list[list[str]]:
    """Bandwidth from each row to each column, under a row of headings. Empty if there are too many."""
    rates = {
        (each.labels["source"], each.labels["target"]): each.value for each in result.select("link_bandwidth")
    }
    ends = [each.labels["source"] for each in result.select("median_link_latency") if each.labels]
    if not rates or len(ends) > _MAX_COLUMNS:
        return []
    names = end_names(result)
    unit, scale = ("GB/s", 1e9) if max(rates.values()) >= 1e9 else ("MB/s", 1e6)
    rows = [[f"{unit} from \\ to", *(names[end] for end in ends)]]
    for source in ends:
        values = (rates.get((source, target)) for target in ends)
        rows.append([names[source], *("-" if each is None else f"{each / scale:.2f}" for each in values)])
    return rows


def end_names(result: Result) -> dict[object, str]:
    """By the rank that stands for it: a host's name, or the rank if the links lie within one host."""
    hosts = result.system.hosts
    ends = {each.labels["source"] for each in result.select("median_link_latency") if each.labels}
    firsts = dict(zip(itertools.accumulate([0, *(each.ranks for each in hosts)]), hosts, strict=False))
    between_hosts = ends <= firsts.keys()
    return {end: firsts[int(end)].name if between_hosts else f"rank {end}" for end in ends}


def summary(result: Result) -> str | None:
    found = [result.select(f"median_link_{name}", source=None) for name in ("bandwidth", "latency")]
    if not all(found) or not (rate := found[0][0].stats) or not (latency := found[1][0].stats):
        return None
    rates = (format_link_rate(each) for each in (rate.median, rate.min, rate.max))
    latencies = (format_seconds(each) for each in (latency.median, latency.min, latency.max))
    spreads = ["{} ({} to {})".format(*each) for each in (rates, latencies)]
    return f"{plural(rate.count // 2, 'link')}: {spreads[0]}, latency {spreads[1]}."
