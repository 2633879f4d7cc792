"""The tables of collectives, with the columns of nccl-tests and two percentiles."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from trainmark.core.messages import shares
from trainmark.core.result import Metric, Result
from trainmark.core.units import WIDTHS, plural

BENCHMARK = "collectives"

_HEADING = [
    ["size", "count", "type", "time", "p50", "p99", "algbw", "busbw", "#wrong"],
    ["(B)", "(elements)", "", "(us)", "(us)", "(us)", "(GB/s)", "(GB/s)", ""],
]


def tables(result: Result) -> Iterator[tuple[str, list[list[str]], str]]:
    """For each sweep a title, the rows under two of headings, and a closing remark."""
    sweeps: dict[tuple[str, int, str], dict[object, dict[str, Metric]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for metric in (each for each in result.metrics if each.benchmark == BENCHMARK):
        key = str(metric.labels["op"]), int(metric.labels["ranks"]), str(metric.labels["dtype"])
        sweeps[key][metric.labels.get("size_bytes")][metric.name] = metric
    for (operation, ranks, datatype), by_size in sweeps.items():
        fitted = by_size.pop(None, {})
        rows = [
            _row(each, shares(operation, ranks) * WIDTHS[datatype], datatype) for each in by_size.values()
        ]
        rates = [each["bus_bandwidth"].value for each in by_size.values() if "bus_bandwidth" in each]
        remarks = [f"Avg bus bandwidth: {statistics.fmean(rates) / 1e9:.3g} GB/s."] if rates else []
        if len(fitted) == 2:
            latency_s, rate = (fitted[name].value for name in ("fitted_latency", "fitted_bandwidth"))
            remarks.append(f"Fit: {latency_s * 1e6:,.1f} us + size / {rate / 1e9:.3g} GB/s.")
        yield f"{operation}, {plural(ranks, 'rank')}", _HEADING + rows, " ".join(remarks)


def _row(metrics: dict[str, Metric], bytes_per_count: int, datatype: str) -> list[str]:
    latency = metrics["latency"]
    assert latency.stats
    size_bytes = int(latency.labels["size_bytes"])
    return [
        str(size_bytes),
        str(size_bytes // bytes_per_count),
        datatype if size_bytes else "",
        *(f"{seconds * 1e6:.1f}" for seconds in (latency.value, latency.stats.median, latency.stats.p99)),
        *(
            f"{metrics[name].value / 1e9:.2f}" if name in metrics else ""
            for name in ("algorithm_bandwidth", "bus_bandwidth")
        ),
        f"{metrics['wrong_values'].value:.0f}" if "wrong_values" in metrics else "N/A",
    ]
