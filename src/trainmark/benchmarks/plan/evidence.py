"""What saved runs measured of a cluster, as `--from` takes it."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar, cast, get_args

from trainmark.benchmarks.collectives.operations import bus_factor
from trainmark.benchmarks.plan.model import hardware
from trainmark.benchmarks.plan.model.network import Curve, Fabric, Placement
from trainmark.core import keys
from trainmark.core.errors import UsageError
from trainmark.core.jobs import Device
from trainmark.core.plug_ins import BUILT_IN_PREFIX
from trainmark.core.result import Metric, Result
from trainmark.core.settings import Settings
from trainmark.core.units import name_all
from trainmark.parallel import accelerators
from trainmark.parallel.accelerators import Accelerator
from trainmark.parallel.actions import Op

T = TypeVar("T")

_LEAST_BYTES = {False: 2**18, True: 2**24}
"""On CPUs and on GPUs, the message that a sweep must reach to show a bandwidth."""
_MOST_CACHED = 0.1  # a restarted job has no page cache to read from


class SavedRun(NamedTuple):
    path: str
    result: Result


class Measured(NamedTuple, Generic[T]):
    value: T
    path: str


class Step(NamedTuple):
    """A language model's step that trainmark itself timed."""

    run: SavedRun
    settings: Settings
    ranks: int
    step_s: float


@dataclass
class Rates:
    """The curves of one fabric."""

    by_op: dict[Op, dict[int, Curve]] = field(default_factory=dict)
    of_pairs: Curve | None = None
    paths: list[str] = field(default_factory=list)

    @property
    def source(self) -> str:
        return f"{'the collectives' if self.by_op else 'the links'} of {name_all(self.paths)}"

    def fabric(self, device: Device, *, crosses_hosts: bool) -> Fabric | None:
        """An operation that was not timed takes the curve of the largest ring that was."""
        curves, largest = dict(self.by_op), {op: own[max(own)] for op, own in self.by_op.items()}
        ring = largest.get("all_gather") or (largest.get("reduce_scatter") if device == "cuda" else None)
        if device == "cuda" and crosses_hosts and ring:
            curves.pop("all_reduce", None)  # on few hosts, NCCL's trees beat what a large job gets
        if device != "cuda" and (one_way := self.of_pairs):
            # Over TCP, messages that meet slow each other. In a pipeline, about every second one does.
            both_ways = largest.get("send_recv")
            curves["send_recv"] = {1: both_ways.halfway_to(one_way) if both_ways else one_way}
        usual = ring or largest.get("all_reduce") or self.of_pairs or next(iter(largest.values()), None)
        return Fabric(usual, curves) if usual else None


@dataclass
class Measurements:
    """If several runs measured one thing, the last one counts."""

    gpu: Accelerator | None = None
    """The GPU that the rates belong to. It is None for CPUs, and for a GPU that the catalogue lacks."""
    gpus_per_host: Measured[int] | None = None
    gemm_flops: Measured[float] | None = None
    memory_bytes_per_s: Measured[float] | None = None
    links: Rates = field(default_factory=Rates)
    network: Rates = field(default_factory=Rates)
    writing: Measured[tuple[float, int]] | None = None
    """A checkpoint's bytes a second, and the hosts that reached them."""
    reading: Measured[tuple[float, int]] | None = None
    restart_s: Measured[float] | None = None
    steps: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def gather(
    runs: Sequence[SavedRun], device: Device, catalogue: dict[str, Accelerator], gpus_per_host: int
) -> Measurements:
    """Take from each run what holds for a forecast on this device, and note each run that gives nothing.

    `gpus_per_host` is for a log of nccl-tests that does not list its hosts.
    """
    evidence, gpus = Measurements(), dict[str, Accelerator | None]()
    for run in runs:
        result, system = run.result, run.result.system
        if result.forecast:
            raise UsageError(f"--from {run.path} is a forecast itself; give runs that measured something")
        is_alike = (system.device == "cuda") == (device == "cuda") and not system.shared_gpus
        own = _gpus_of(result, catalogue)
        # The compute of io is always emulated, but its storage is the real one.
        found = list(_take_storage(evidence, run))
        if is_alike:
            found += _take_devices(evidence, run, device)
            found += _take_fabrics(evidence, run, next(iter(own.values()), None), gpus_per_host)
            found += [*_take_failures(evidence, run), *_take_steps(evidence, run, device)]
        gpus |= own if found else {}
        if not found:
            evidence.notes.append(f"{run.path} was not used, because {_why_unused(result, device)}.")
        elif result.status != "complete" or result.verdict == "fail":
            state = "failed a check" if result.status == "complete" else "did not finish"
            evidence.notes.append(f"{run.path} {state}; the forecast takes its figures as they are.")
    if len({each.name if each else name for name, each in gpus.items()}) > 1:
        raise UsageError(f"the runs of --from had different GPUs ({name_all(sorted(gpus))}); give one kind's")
    evidence.gpu = next(iter(gpus.values()), None)
    if gpus and not evidence.gpu:
        evidence.notes.append(
            f"The runs of --from had the {name_all(list(gpus))}, which the catalogue lacks. Their rates are "
            "taken for those of accelerator."
        )
    return evidence


def _gpus_of(result: Result, catalogue: dict[str, Accelerator]) -> dict[str, Accelerator | None]:
    """The catalogue's entry for each kind of GPU that the run had, or else that which the run assumed."""
    assumed = catalogue.get(result.system.accelerator.name) if result.system.accelerator else None
    names = {gpu.name for host in result.system.hosts for gpu in host.gpus}
    return {name: accelerators.of_device(catalogue, name) or assumed for name in sorted(names)}


def _why_unused(result: Result, device: Device) -> str:
    if result.system.shared_gpus:
        return "its ranks shared a GPU"
    if device == "cuda" and result.system.device != "cuda" and "io" not in result.benchmarks:
        return "it ran without GPUs, and so says nothing of GPUs or RDMA; it needs --device cpu or emulated"
    if device != "cuda" and result.system.device == "cuda":
        return f"it ran on GPUs, and this is a forecast of --device {device}"
    return "it timed no device, large message, checkpoint, restart or language model's step on such a device"


def _select(result: Result, name: str, *benchmarks: str) -> list[Metric]:
    """The metrics of this name from these built-ins, but for those of hosts that are to be drained."""
    drained = {*(result.drain or ())}
    drained |= {host.name for host in result.system.hosts if host.node in drained}
    return [
        each
        for each in result.select(name)
        if each.benchmark not in result.plug_ins
        and each.benchmark.removeprefix(BUILT_IN_PREFIX) in benchmarks
        and each.labels.get("host") not in drained
        and each.value > 0
    ]


def _median(metrics: Sequence[Metric]) -> float:
    return statistics.median(each.value for each in metrics)


def _take_devices(evidence: Measurements, run: SavedRun, device: Device) -> Iterator[object]:
    if device == "emulated":
        return
    if found := _select(run.result, "gemm", "accept", "health"):
        evidence.gemm_flops = Measured(_median(found), run.path)
        yield found
    if found := _select(run.result, "memory_bandwidth", "accept", "health"):
        evidence.memory_bytes_per_s = Measured(_median(found), run.path)
        yield found


def _take_fabrics(
    evidence: Measurements, run: SavedRun, gpu: Accelerator | None, gpus_per_host: int
) -> Iterator[object]:
    hosts = run.result.system.hosts
    host_ranks = max((each.ranks for each in hosts), default=gpus_per_host)
    taken = list(_take_collectives(evidence, run.result, gpu, host_ranks))
    if taken and not hosts:
        evidence.notes.append(
            f"{run.path} lists no hosts, so each is taken to have had {gpus_per_host} GPUs."
        )
    if not (gpu and gpu.rack_gpus):  # two hosts of a rack may have met over either fabric
        taken += _take_pairs(evidence, run.result)
    for rates in taken:
        rates.paths += [run.path] if run.path not in rates.paths else []
        # One host need not have used all its GPUs, but a job on several has shown how it is placed.
        if len(hosts) > 1:
            evidence.gpus_per_host = Measured(host_ranks, run.path)
        yield rates


def _take_collectives(
    evidence: Measurements, result: Result, gpu: Accelerator | None, host_ranks: int
) -> Iterator[Rates]:
    times_s: dict[tuple[Op, int], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for each in _select(result, "bus_bandwidth", "collectives", "accept"):
        op, ranks, size_bytes = each.labels["op"], int(each.labels["ranks"]), int(each.labels["size_bytes"])
        if op in get_args(Op) and ranks > 1:
            time_s = size_bytes * bus_factor(str(op), ranks) / each.value
            times_s[cast(Op, op), ranks][size_bytes].append(time_s)
    on_gpus = result.system.device == "cuda"
    # Of the groups with equally many steps the smallest counts, since two stages of a pipeline are a pair.
    for (op, ranks), by_size in sorted(times_s.items(), reverse=True):
        linked = hardware.linked_ranks(gpu, host_ranks, ranks)
        placement = Placement(ranks, min(ranks, linked), linked)
        crosses = placement.hosts > 1
        # On GPUs, a ring of sends uses only one adapter of a host.
        if max(by_size) < _LEAST_BYTES[on_gpus] or (op == "send_recv" and on_gpus and crosses):
            continue
        points = []
        for size_bytes, own_s in sorted(by_size.items()):
            sent_bytes, steps = hardware.loads(gpu, host_ranks, placement, op, size_bytes)[crosses]
            if op == "all_reduce" and on_gpus and crosses:  # with a tree, only this much crossed the network
                sent_bytes *= (1 - 1 / placement.hosts) / (1 - 1 / ranks)
            points.append((sent_bytes / steps, statistics.median(own_s) / steps))
        rates = evidence.network if crosses else evidence.links
        rates.by_op.setdefault(op, {})[steps] = Curve.through(points)
        yield rates


def _take_pairs(evidence: Measurements, result: Result) -> Iterator[Rates]:
    """On GPUs each rank has a rail of its own, and `links` times only one of them."""
    hosts, on_gpus = result.system.hosts, result.system.device == "cuda"
    latencies = _select(result, "median_link_latency", "links")
    latency_s = _median(latencies) if latencies else 0.0
    pairs = _select(result, "median_link_bandwidth", "links") or _select(result, "rail_bandwidth", "accept")
    if pairs and len(hosts) > 1:
        rails = min(hosts[0].ranks, len(hosts[0].rdma_ports) or 1) if on_gpus else 1
        evidence.network.of_pairs = Curve.of_rate(rails * _median(pairs), latency_s)
        yield evidence.network
    if pairs := _select(result, "host_link_bandwidth", "accept") or (pairs if len(hosts) == 1 else []):
        evidence.links.of_pairs = Curve.of_rate(_median(pairs), latency_s)
        yield evidence.links


def _take_storage(evidence: Measurements, run: SavedRun) -> Iterator[object]:
    cached = run.result.select("cached_fraction", phase="load")
    for each in _select(run.result, "checkpoint_bandwidth", "io"):
        rate = Measured((each.value, max(1, len(run.result.system.hosts))), run.path)
        if each.labels == {"phase": "save"}:
            evidence.writing = rate
            yield each
        elif each.labels == {"phase": "load"} and not any(own.value > _MOST_CACHED for own in cached):
            evidence.reading = rate
            yield each


def _take_failures(evidence: Measurements, run: SavedRun) -> Iterator[object]:
    result = run.result
    sizes, times = (_select(result, name, "rehearsal") for name in ("checkpoint_bytes", "checkpoint_time"))
    if sizes and times:
        evidence.writing = Measured((_median(sizes) / _median(times), len(result.system.hosts)), run.path)
        yield times
    if found := _select(result, "restart_time", "rehearsal") or _select(result, "recovery_time", "recovery"):
        evidence.restart_s = Measured(_median(found), run.path)
        yield found


def _take_steps(evidence: Measurements, run: SavedRun, device: Device) -> Iterator[object]:
    """Only benchmarks that time nothing but whole steps count, and only if nothing was injected."""
    result = run.result
    rates = _select(result, "tokens_per_second", "breakdown") or _select(
        result, "tokens_per_second", "scaling"
    )
    if not rates or result.system.device != device or "llm" not in result.settings:
        return
    settings = keys.build(Settings, keys.dotted(result.settings) | {"device": device})
    if not settings.is_llm or settings.inject.slow_by or settings.inject.sync_delay:
        return
    evidence.notes += (f"{run.path}, whose steps calibrate this, notes: {each}" for each in result.warnings)
    for each in (each for each in rates if each.labels.keys() == {"ranks"}):
        ranks = int(each.labels["ranks"])
        tokens = settings.samples_per_step(ranks) * settings.sequence_length
        evidence.steps.append(Step(run, settings, ranks, tokens / each.value))
        yield each
