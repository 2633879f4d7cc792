"""Every rank's steps in the Trace Event Format, which Perfetto opens. Only measured times are drawn."""

import itertools
import json
from collections.abc import Iterable, Iterator

from trainmark.benchmarks.common.timeline import STARTS, TIMES
from trainmark.core.result import Result, Samples
from trainmark.core.units import plural
from trainmark.report import wording

Event = dict[str, object]


def is_drawn(series: Samples) -> bool:
    if not isinstance(series.labels.get("rank"), int):
        return False
    return series.name in (("step_time", "batch_wait") if series.benchmark == "io" else (STARTS, TIMES))


def render(result: Result, samples: Iterable[Samples]) -> Iterator[str]:
    """In pieces, since a trace can be large. `samples` are those that are drawn, in their saved order."""
    about = {"compute": wording.compute(result), "status": result.status}
    yield f'{{"displayTimeUnit":"ms","otherData":{json.dumps(about)},"traceEvents":['
    for index, event in enumerate(_events(result, samples)):
        yield "," * bool(index) + "\n" + json.dumps(event, separators=(",", ":"))
    yield "\n]}\n"


def _events(result: Result, samples: Iterable[Samples]) -> Iterator[Event]:
    """A job, or an epoch, is a process, and each rank one of its threads."""
    marks = ["EMULATED"] * (result.system.device == "emulated")
    marks += [f"run {result.status}"] * (result.status != "complete")
    hosts = [host.name for host in result.system.hosts for _ in range(host.ranks)]
    taken = {
        (each.labels.get("phase"), each.labels.get("epoch")): each.value for each in result.select("steps")
    }
    processes: dict[str, int] = {}
    threads = itertools.count(1_000_000)  # a thread's number must be unique in the whole trace
    for _, group in itertools.groupby(samples, lambda each: (each.benchmark, each.labels)):
        own = list(group)
        values, labels = {each.name: each.values for each in own}, own[0].labels
        if "step_time" in values:
            times_s = values["step_time"]
            starts_s = list(itertools.accumulate(times_s, initial=0.0))
            title = f"io {labels.get('phase')}, epoch {labels.get('epoch')} (own clock, without checkpoints)"
            total: object = taken.get((labels.get("phase"), labels.get("epoch")))
        elif STARTS in values and TIMES in values:
            starts_s, times_s, total = values[STARTS], values[TIMES], labels.get("steps", 0)
            size = labels.get("ranks")
            alone = size == 1 and own[0].benchmark == "scaling"
            title = (
                f"{own[0].benchmark}, {'each rank alone' if alone else f'{size} rank' + 's' * (size != 1)}"
            )
        else:
            continue
        if title not in processes:
            processes[title] = len(processes) + 1
            yield _name("process_name", {"pid": processes[title]}, ", ".join([title, *marks]))
        rank, place = int(labels["rank"]), {"pid": processes[title], "tid": next(threads)}
        host = f" on {hosts[rank]}" if len(result.system.hosts) > 1 and rank in range(len(hosts)) else ""
        part = ""
        if isinstance(total, int | float) and total > len(times_s):
            part = f" (first {len(times_s):,} of {plural(int(total), 'step')})"
        yield _name("thread_name", place, f"rank {rank}{host}{part}")
        yield from _steps(place, starts_s, times_s, values.get("batch_wait", []))


def _steps(
    place: dict[str, int], starts_s: list[float], times_s: list[float], waits_s: list[float]
) -> Iterator[Event]:
    """In whole microseconds, so that rounding cannot make neighbours overlap, which Perfetto would drop."""
    reached = 0
    for step, (start_s, time_s) in enumerate(zip(starts_s, times_s, strict=False)):
        start = max(reached, round(start_s * 1e6))
        reached = max(start, round((start_s + time_s) * 1e6))
        yield {
            "ph": "X",
            "name": "step",
            **place,
            "ts": start,
            "dur": reached - start,
            "args": {"step": step + 1},
        }
        if step < len(waits_s):
            wait = min(round(waits_s[step] * 1e6), reached - start)
            yield {"ph": "X", "name": "wait for the batch", **place, "ts": start, "dur": wait}


def _name(kind: str, place: dict[str, int], name: str) -> Event:
    return {"ph": "M", "name": kind, **place, "args": {"name": wording.printable(name)}}
