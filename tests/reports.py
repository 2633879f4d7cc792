"""Stored and made-up results of every kind, for the tests of the HTML report."""

import html
import io
import re
from pathlib import Path

from rich.console import Console
from support import ROOT

import trainmark
from trainmark.analysis import stats
from trainmark.core.result import Check, Failure, Finding, Host, Metric, Samples, Unknown
from trainmark.core.units import format_rate
from trainmark.report import terminal

DATA = ROOT / "tests" / "data"
KINDS = ("validate", "network", "io", "find-max", "rehearsal", "tune")
RANKS, HOSTS, SLOW_RANK, SLOW_LINK = 4096, 512, 2345, (300, 17)
HOST_NAMES = [f"gpu-rack07-node{each:02}.cluster.example" for each in range(4)]


def stored(kind):
    return trainmark.load(DATA / "result-1.json" if kind == "validate" else DATA / "reports" / kind)


def text_of(page):
    """What a reader sees, with a space between the elements."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.partition("<body>")[2])).split())


def terminal_text(result, width=100):
    console = Console(file=io.StringIO(), width=width, highlight=False)
    console.print(terminal.render(result, width))
    return console.file.getvalue()


def large(folder=Path("large")):
    """4,096 ranks on 512 hosts, with one slow rank and one link that is slow in one direction."""
    folder.mkdir()
    base, firsts = stored("validate"), range(0, RANKS, RANKS // HOSTS)
    spread = base.metric("step_time", benchmark="scaling", ranks=2).stats

    def metric(benchmark, name, unit, value, **labels):
        return Metric(benchmark=benchmark, name=name, unit=unit, value=value, labels=labels, stats=spread)

    metrics = [metric("scaling", "throughput", "samples/s", 300 * 2**n, ranks=2**n) for n in range(13)]
    for rank in range(RANKS):
        metrics.append(
            metric("scaling", "solo_step_time", "seconds", 0.2 + 0.1 * (rank == SLOW_RANK), rank=rank)
        )
        metrics.append(metric("memory", "peak_memory", "bytes", 2**30, ranks=RANKS, rank=rank))
    metrics += [metric("links", f"median_link_{name}", "count", 1) for name in ("bandwidth", "latency")]
    metrics += [metric("links", "median_link_latency", "seconds", 1, source=rank) for rank in firsts]
    with (folder / "samples.jsonl").open("w") as file:
        for source, rank in enumerate(firsts):
            rates = [1e9 if (source, each) == SLOW_LINK else 1e10 for each in range(HOSTS) if each != source]
            row = {"name": "link_bandwidth", "unit": "bytes/s", "labels": {"source": rank}, "values": rates}
            print(Samples(benchmark="links", **row).model_dump_json(), file=file)
    hosts = [Host(name=f"node{each}.rack.cluster.example", ranks=RANKS // HOSTS) for each in range(HOSTS)]
    return base.model_copy(
        update={
            "benchmarks": ["scaling", "memory", "links"],
            "metrics": metrics,
            "findings": [Finding(kind="slow_rank", message=f"Rank {each} is slow.") for each in range(RANKS)],
            "system": base.system.model_copy(update={"hosts": hosts}),
            "folder": folder,
        }
    )


def hostile(text):
    """A failed run with `text` wherever a user or a plug-in chooses the words."""
    base = stored("network")
    hosts = [Host(name=text, ranks=1, cpu=text, interface=text)] * base.system.hosts[0].ranks
    system = {"hosts": hosts, "environment": {text: text}, "versions": {text: text}, "launcher": text}
    check = Check(
        name=text,
        verdict="fail",
        value=1,
        target=2,
        unit=text,
        reason=text,
        cause=text,
        advice=text,
        headline=text,
    )
    return base.model_copy(
        update={
            "status": "failed",
            "benchmarks": [*base.benchmarks, text],
            "settings": base.settings | {"model": text, text: {text: text}},
            "system": base.system.model_copy(update=system),
            "metrics": [
                *base.metrics,
                Metric(benchmark=text, name=text, unit=text, labels={text: text}, value=1),
            ],
            "checks": [check],
            "findings": [Finding(kind=text, message=text + "!")],
            "scope": [text],
            "unknown": [Unknown(name=text, message=text)],
            "warnings": [text],
            "errors": [Failure(benchmark=text, message=text, traceback=text)],
        }
    )


def on_hosts(result, names):
    """The same result, with its ranks spread evenly over hosts of these names."""
    [host] = result.system.hosts
    hosts = [host.model_copy(update={"name": name, "ranks": host.ranks // len(names)}) for name in names]
    return result.model_copy(update={"system": result.system.model_copy(update={"hosts": hosts})})


def slow_host(names=HOST_NAMES, slow=3, rate=12e9, slow_rate=2e7):
    """`collectives` and `links` on four hosts, all of whose links to and from one host are slow."""
    base = on_hosts(stored("network"), names)
    links = [
        each.model_copy(update={"value": slow_rate if slow in each.labels.values() else rate})
        for each in base.select("link_bandwidth")
    ]
    spread = stats.describe([each.value for each in links])
    overall = base.metric("median_link_bandwidth", source=None)
    replaced = [*base.select("link_bandwidth"), overall]
    metrics = [*(each for each in base.metrics if each not in replaced), *links]
    metrics.append(overall.model_copy(update={"value": spread.median, "stats": spread}))
    message = f"Host {names[slow]} sends {format_rate(slow_rate)}, and its peers {format_rate(rate)}."
    finding = Finding(kind="slow_host", hosts=[names[slow]], slower_by=rate / slow_rate - 1, message=message)
    check = Check(name="peers", verdict="fail", headline=f"Host {names[slow]} is slow", cause=message)
    fields = {"metrics": metrics, "findings": [finding], "checks": [*base.checks, check]}
    return base.model_copy(update=fields | {"verdict": "fail", "warnings": [], "folder": None})


def tuned(over_exact=(0.1, 0.3)):
    """A `tune` in which the same training surely gains 12%, and changed training 35%."""
    base = stored("tune")
    exact = [
        each.model_copy(update={"value": 0.12, "ci95": (0.08, 0.16)})
        if each.name == "throughput_gain"
        else each
        for each in base.metrics
    ]
    changed = []
    for each in exact:
        if each.labels.get("choice") == "exact":
            labels = each.labels | {"choice": "changed", "compression": "bf16", "accumulate": 16}
            gain = {"value": 0.35, "ci95": (0.2, 0.5)} if each.name == "throughput_gain" else {}
            changed.append(each.model_copy(update={"labels": labels, **gain}))
    changed.append(
        changed[-1].model_copy(update={"name": "gain_over_exact", "value": 0.2, "ci95": over_exact})
    )
    return base.model_copy(update={"metrics": [*exact, *changed]})
