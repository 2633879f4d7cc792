"""Every rank's steps in the Trace Event Format, which Perfetto opens. Only measured times are drawn."""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator

from trainmark.benchmarks.base import Track
from trainmark.core.result import Result, Samples, host_of_each_rank
from trainmark.core.units import plural
from trainmark.declarations import Declarations
from trainmark.report import wording

Event = dict[str, object]


def tracks(result: Result, samples: Iterable[Samples]) -> Iterator[tuple[int, Track]]:
    """Yield each rank's steps in each job, from the samples in their saved order."""
    declarations = Declarations(result)
    makers = {
        name: functools.partial(each.track, declarations.own_result(name))
        for name, each in declarations.benchmarks.items()
        if each.track
    }
    for (name, labels), group in itertools.groupby(samples, lambda each: (each.benchmark, each.labels)):
        rank = labels.get("rank")
        if name in makers and isinstance(rank, int) and (track := makers[name]({s.name: s for s in group})):
            yield rank, track


def render(result: Result, samples: Iterable[Samples]) -> Iterator[str]:
    """Yield the file in pieces, since a trace can be large."""
    about = {"compute": wording.compute(Declarations(result)), "status": result.status}
    yield f'{{"displayTimeUnit":"ms","otherData":{json.dumps(about)},"traceEvents":['
    for index, event in enumerate(_events(result, samples)):
        yield (",\n" if index else "\n") + json.dumps(event, separators=(",", ":"))
    yield "\n]}\n"


def _events(result: Result, samples: Iterable[Samples]) -> Iterator[Event]:
    """Each job or epoch becomes a process, and each rank one of its threads."""
    marks = ", EMULATED" if result.system.device == "emulated" else ""
    if result.system.shared_gpus:
        marks += ", SHARED GPU"
    if result.status != "complete":
        marks += f", run {result.status}"
    hosts = host_of_each_rank(result.system.hosts)
    processes: dict[str, int] = {}
    # A thread's number must be unique in the whole trace.
    for thread, (rank, track) in enumerate(tracks(result, samples), start=1_000_000):
        if track.job not in processes:
            processes[track.job] = len(processes) + 1
            yield _name("process_name", {"pid": processes[track.job]}, track.job + marks)
        name, place = f"rank {rank}", {"pid": processes[track.job], "tid": thread}
        if len(result.system.hosts) > 1 and rank in range(len(hosts)):
            name += f" on {hosts[rank]}"
        if track.total_steps > len(track.times_s):
            name += f" (first {len(track.times_s):,} of {plural(int(track.total_steps), 'step')})"
        yield _name("thread_name", place, name)
        yield from _steps(place, track)


def _steps(place: dict[str, int], track: Track) -> Iterator[Event]:
    """Times are whole microseconds, and never overlap, since Perfetto drops events that do."""
    reached = 0
    for step, (start_s, time_s) in enumerate(zip(track.starts_s, track.times_s, strict=False)):
        start = max(reached, round(start_s * 1e6))
        reached = max(start, round((start_s + time_s) * 1e6))
        parts = {
            f"{part}_ms": round(own[step] * 1e3, 3) for part, own in track.parts_s.items() if step < len(own)
        }
        yield {
            "ph": "X",
            "name": "step",
            **place,
            "ts": start,
            "dur": reached - start,
            "args": {"step": step + 1, **parts},
        }
        if step < len(track.waits_s):
            wait = min(round(track.waits_s[step] * 1e6), reached - start)
            yield {"ph": "X", "name": "wait for the batch", **place, "ts": start, "dur": wait}


def _name(kind: str, place: dict[str, int], name: str) -> Event:
    return {"ph": "M", "name": kind, **place, "args": {"name": wording.printable(name)}}
