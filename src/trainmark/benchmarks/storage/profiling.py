"""The hosts' counters over the timed spans alone, without the start of the ranks and the eviction."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from trainmark.analysis import stats
from trainmark.analysis.hosts import Readings
from trainmark.benchmarks.storage import metrics
from trainmark.cluster.host import monitor
from trainmark.cluster.worker.base import Worker
from trainmark.core.result import Labels, Metric, Samples, Unknown
from trainmark.workload.schema import Workload


def is_profiled(workload: Workload) -> bool:
    return workload.workflow.profiling and workload.profiling.profiler != "none"


class TimedSpan(NamedTuple):
    host_index: int
    increase: monitor.Totals
    generating: bool


class Profiler:
    """A host's first rank reads its counters at both ends of a span. Spans that overlap count as one."""

    def __init__(self, worker: Worker, workload: Workload, *, generating: bool = False) -> None:
        self._worker, self._with_disks, self._generating = worker, is_profiled(workload), generating
        self._open_spans = 0
        self._start: monitor.Totals = {}

    def begin(self) -> None:
        self._open_spans += 1
        if self._open_spans == 1 and self._worker.local_index == 0:
            self._start = monitor.read_totals(with_disks=self._with_disks)

    def end(self) -> None:
        self._open_spans -= 1
        if self._open_spans == 0 and self._worker.local_index == 0:
            increase = monitor.increase(monitor.read_totals(with_disks=self._with_disks), self._start)
            self._worker.report(TimedSpan(self._worker.host_index, increase, self._generating))


class Profile:
    """The supervisor's side. Generating the data counts only in a run that times nothing else."""

    def __init__(self) -> None:
        self._spans: dict[tuple[int, bool], list[monitor.Totals]] = defaultdict(list)

    def take(self, span: TimedSpan) -> None:
        self._spans[span.host_index, span.generating].append(span.increase)

    def means(self, host_index: int) -> dict[tuple[str, str], float]:
        """Each counter's total over the spans' total time, by name and device."""
        total: Counter[tuple[str, str]] = Counter()
        for span in self._of(host_index):
            total.update(span)
        return {(each.name, each.device): each.value for each in monitor.rates(dict(total))} if total else {}

    def observations(
        self, host_index: int, host: str, readings: Readings
    ) -> Iterator[Metric | Samples | Unknown]:
        """Yield the samples of a host's CPUs and disks over the whole run, and their means over the spans."""
        definitions, means = {each.name: each for each in metrics.PROFILING}, self.means(host_index)
        by_span = defaultdict(list)
        for sample in (sample for span in self._of(host_index) for sample in monitor.rates(span)):
            by_span[sample.name, sample.device].append(sample.value)
        for (name, unit, device), values in readings.series.items():
            labels: Labels = {"host": host, "device": device} if device else {"host": host}
            if name.startswith(("cpu_", "disk_", "sample_time")):
                yield Samples(name=name, unit=unit, labels=labels, values=values)
            if name in definitions and (name, device) in means:
                spread = stats.describe(by_span[name, device] or [means[name, device]])
                yield definitions[name].metric(means[name, device], labels, stats=spread)
        if ("cpu_idle", "") not in means:
            message = f"The CPUs' load on {host} is unknown: less was timed than one tick of their counters."
            yield Unknown(name="cpu_idle", message=message)
        if not readings.of("disk_read_bandwidth"):
            message = (
                f"The disks' traffic on {host} is unknown: no disk that was sampled had any, and the kernel "
                "keeps no such counters for a network file system or an object store."
            )
            yield Unknown(name="disk_read_bandwidth", message=message)

    def _of(self, host_index: int) -> list[monitor.Totals]:
        return self._spans[host_index, False] or self._spans[host_index, True]
