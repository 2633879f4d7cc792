"""Put the traces of a job's ranks together."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from pydantic import ValidationError

from trainmark.benchmarks.base import Context, Summary
from trainmark.benchmarks.profile import metrics, summary
from trainmark.benchmarks.profile.account import Account
from trainmark.benchmarks.profile.job import ProfiledJob, ProfiledRank
from trainmark.benchmarks.profile.messages import Identity, State, Window
from trainmark.benchmarks.profile.settings import Request
from trainmark.benchmarks.profile.traces import files, trace
from trainmark.benchmarks.profile.traces.trace import Trace
from trainmark.core.errors import RunError, UsageError
from trainmark.core.result import Gpu, Status, Unknown
from trainmark.core.units import name_all, name_ranks, plural

_Found = tuple[Identity, State, Trace]


class Study:
    """Making one reads all the traces, and refuses them if none can be used."""

    def __init__(self, context: Context) -> None:
        self._request: Request = context.options
        self._damaged: list[str] = []
        self._notes: list[str] = []
        found = list(self._read(context))
        if not found:
            raise UsageError(_listed(self._damaged or self._notes))
        self._job = _job_of(found := self._numbered(found))
        processes = {(who.rank, str(own.pid)) for who, _, own in found}
        self._has_several_processes = len(processes) > len(self._job.ranks)
        context.stored.system = summary.system(self._job, context.stored.system)

    def run(self) -> None:
        if self._damaged:
            raise RunError(f"{_listed(self._damaged)}. The result has the other traces")

    def summarize(self, _: Status) -> Iterator[Summary]:
        job = self._job
        yield from (f"{each}, so it is left out." for each in self._notes)
        if job.missing:
            message = (
                f"Of {plural(job.account.size, 'rank')}, there is no trace of {name_ranks(job.missing)}, "
                f"{job.cost_of_missing}"
            )
            yield Unknown(name=metrics.TIME_SPENT.name, message=message)
        if self._has_several_processes:
            yield "A rank's traces come from several processes. They are added up, as after a restart."
        if not job.on_gpus:
            yield Unknown(name=metrics.GPU_TIME.name, message="The traces have no kernel of a GPU.")
        if not job.account.steps.any():
            yield "The traces mark no step. Give the profiler a schedule, and call its step() in each one."
        yield from summary.observations(job, job.account.whole.charged, self._request.runs)

    def _read(self, context: Context) -> Iterator[_Found]:
        sources = files.find(self._request.traces)
        for index, source in enumerate(sources):
            context.progress("profile", f"reading {source}", index / len(sources))
            try:
                own = trace.read(source)
                yield *_describe(own), own
            except files.DamagedError as error:
                is_stray = isinstance(error, files.NoTraceError) and not source.is_named
                (self._notes if is_stray else self._damaged).append(f"{source} {error}")

    def _numbered(self, found: list[_Found]) -> list[_Found]:
        """Traces that do not give their rank are numbered by their processes, in the order of their names."""
        sizes = {who.size if "distributedInfo" in own.header else 0: own.source for who, _, own in found}
        if len(sizes) > 1:
            kinds = [
                f"{source} has {plural(size, 'rank') if size else 'no rank'}"
                for size, source in sizes.items()
            ]
            raise UsageError(f"the traces are of different jobs: {name_all(kinds)}; give one job's")
        if 0 not in sizes:
            return found
        processes = list(dict.fromkeys((who.host, str(own.pid)) for who, _, own in found))
        numbers = (
            {"rank": processes.index((who.host, str(own.pid))), "size": len(processes)}
            for who, _, own in found
        )
        return [
            (who.model_copy(update=update), state, own)
            for (who, state, own), update in zip(found, numbers, strict=True)
        ]


def _listed(problems: Sequence[str]) -> str:
    shown = problems[:10]
    return "; ".join([*shown, *([f"and {len(problems) - 10:,} more"] if len(problems) > 10 else [])])


def _describe(own: Trace) -> tuple[Identity, State]:
    header = own.header
    try:
        group = header.get("distributedInfo", {})
        rank = group.get("rank", 0)
        size = group.get("world_size", rank + 1)
        who = Identity(
            rank=rank, size=size, backend=group.get("backend", ""), host=header.get("host_name", "")
        )
        devices = (each for each in header.get("deviceProperties", ()) if each["id"] == own.device)
        gpus = [
            Gpu(index=each["id"], name=each["name"], memory_bytes=each["totalGlobalMem"]) for each in devices
        ]
        has_subgroups = any(each.get("pg_size", size) not in (1, size) for each in group.get("pg_config", ()))
        own.start_us += header.get("baseTimeNanoseconds", 0) / 1e3
        own.end_us += header.get("baseTimeNanoseconds", 0) / 1e3
    except (AttributeError, KeyError, TypeError, ValidationError):
        raise files.DamagedError(
            "is damaged: its distributedInfo or deviceProperties cannot be right"
        ) from None
    device = "cuda" if own.window.gpu_s else "cpu"
    return who, State(device=device, gpu=next(iter(gpus), None), has_subgroups=has_subgroups)


def _job_of(found: list[_Found]) -> ProfiledJob:
    """A rank has several traces if the profiler's schedule repeats."""
    job, by_rank = ProfiledJob(Account(found[0][0].size), is_from_traces=True), defaultdict(list)
    for who, state, own in sorted(found, key=lambda each: (each[0].rank, each[2].start_us)):
        job.ranks.setdefault(who.rank, ProfiledRank(who, state))
        by_rank[who.rank].append(own)
    for rank, traces in by_rank.items():
        for earlier, later in itertools.pairwise(traces):
            if later.start_us < (earlier.start_us + earlier.end_us) / 2:
                raise UsageError(
                    f"{earlier.source} and {later.source} both trace rank {rank} at one time; give one"
                )
        seen: Counter[str] = Counter()
        for name, row in (step for own in traces for step in own.steps):
            seen[name] += 1
            job.account.add_step(rank, (name, seen[name]), [row.tolist()], is_first=False)
        job.account.tails[rank] = [np.sum([own.outside_steps for own in traces], axis=0).tolist()]
        job.ranks[rank].window = _sum([own.window for own in traces])
    job.account.settle(everything=True)
    return job


def _sum(windows: list[Window]) -> Window:
    messages: Counter[tuple[str, int]] = Counter()
    for op, size_bytes, count in (message for each in windows for message in each.messages):
        messages[op, size_bytes] += count
    on_gpu = [each.gpu_s for each in windows if each.gpu_s]
    return Window(
        steps=sum(each.steps for each in windows),
        messages=[(op, size_bytes, count) for (op, size_bytes), count in messages.items()],
        transfer_s=sum(each.transfer_s for each in windows),
        exposed_s=sum(each.exposed_s or 0.0 for each in windows),
        gpu_s=tuple(np.sum(on_gpu, axis=0).tolist()) if on_gpu else None,
    )
