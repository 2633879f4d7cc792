"""What saved runs measured of a cluster, as `--from` takes it."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar, cast, get_args

from trainmark.benchmarks.collectives.operations import bus_factor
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
    """The curves of one fabric, each from the largest job that timed it."""

    by_op: dict[Op, tuple[int, Curve]] = field(default_factory=dict)
    of_pairs: Curve | None = None
    paths: list[str] = field(default_factory=list)

    def fabric(self, device: Device, *, crosses_hosts: bool) -> Fabric | None:
        curves = {op: curve for op, (_, curve) in self.by_op.items()}
        ring = curves.get("all_gather") or curves.get("reduce_scatter")
        if device == "cuda" and crosses_hosts and ring:
            curves.pop("all_reduce", None)  # on few hosts, NCCL's trees beat what a large job gets
        if device != "cuda" and self.of_pairs:
            curves["send_recv"] = self.of_pairs  # a pipeline's messages go one way at a time
        usual = ring or curves.get("all_reduce") or self.of_pairs or curves.get("send_recv")
        return Fabric(usual, curves) if usual else None


@dataclass
class Evidence:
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


def gather(runs: Sequence[SavedRun], device: Device, catalogue: dict[str, Accelerator]) -> Evidence:
    """Take from each run what holds for a forecast on this device, and note each run that gives nothing."""
    evidence, gpus = Evidence(), dict[str, Accelerator | None]()
    for run in runs:
        result, system = run.result, run.result.system
        if result.forecast:
            raise UsageError(f"--from {run.path} is a forecast itself; give runs that measured something")
        is_alike = (system.device == "cuda") == (device == "cuda") and not system.shared_gpus
        # The compute of io is always emulated, but its storage is the real one.
        found = list(_take_storage(evidence, run, "io", "checkpoint_bandwidth"))
        if is_alike:
            found += [*_take_devices(evidence, run, device), *_take_fabrics(evidence, run)]
            found += [*_take_failures(evidence, run), *_take_steps(evidence, run, device)]
        if found and is_alike and device == "cuda":
            names = {gpu.name for host in system.hosts for gpu in host.gpus}
            gpus |= {name: accelerators.of_device(catalogue, name) for name in names}
        if not found:
            evidence.notes.append(f"{run.path} was not used, because {_why_unused(result, device)}.")
        elif result.status != "complete" or result.verdict == "fail":
            state = "found faults" if result.status == "complete" else "did not finish"
            evidence.notes.append(f"{run.path} {state}; the forecast takes its figures as they are.")
    if len({each.name if each else name for name, each in gpus.items()}) > 1:
        raise UsageError(f"the runs of --from had different GPUs ({name_all(sorted(gpus))}); give one kind's")
    evidence.gpu = next(iter(gpus.values()), None)
    return evidence


def _why_unused(result: Result, device: Device) -> str:
    if result.system.shared_gpus:
        return "its ranks shared a GPU"
    if device == "cuda" and result.system.device != "cuda" and "io" not in result.benchmarks:
        return (
            "it ran without GPUs, and so says nothing of GPUs or RDMA; it calibrates --device emulated or cpu"
        )
    if device != "cuda" and result.system.device == "cuda":
        return f"it ran on GPUs, and this is a forecast of --device {device}"
    return (
        "it has no rate, collective, link, checkpoint, restart or step of a language model that counts here"
    )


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


def _take_devices(evidence: Evidence, run: SavedRun, device: Device) -> Iterator[object]:
    if device == "emulated":
        return
    if found := _select(run.result, "gemm", "accept", "health"):
        evidence.gemm_flops = Measured(_median(found), run.path)
        yield found
    if found := _select(run.result, "memory_bandwidth", "accept", "health"):
        evidence.memory_bytes_per_s = Measured(_median(found), run.path)
        yield found


def _take_fabrics(evidence: Evidence, run: SavedRun) -> Iterator[object]:
    hosts = run.result.system.hosts
    if not (host_ranks := max((each.ranks for each in hosts), default=0)):
        return
    for rates in (*_take_collectives(evidence, run.result, host_ranks), *_take_pairs(evidence, run.result)):
        rates.paths += [run.path] if run.path not in rates.paths else []
        # One host need not have used all its GPUs, but a job on several has shown how it is placed.
        if len(hosts) > 1:
            evidence.gpus_per_host = Measured(host_ranks, run.path)
        yield rates


def _take_collectives(evidence: Evidence, result: Result, host_ranks: int) -> Iterator[Rates]:
    times_s: dict[tuple[Op, int], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for each in _select(result, "bus_bandwidth", "collectives", "accept"):
        op, ranks, size_bytes = each.labels["op"], int(each.labels["ranks"]), int(each.labels["size_bytes"])
        if op in get_args(Op) and ranks > 1:
            times_s[cast(Op, op), ranks][size_bytes].append(
                size_bytes * bus_factor(str(op), ranks) / each.value
            )
    on_gpus = result.system.device == "cuda"
    for (op, ranks), by_size in times_s.items():
        placement = Placement(ranks, min(ranks, host_ranks), host_ranks)
        crosses = placement.hosts > 1
        # On GPUs, such a ring uses one adapter of a host. Gloo's reduce-scatter is its all-reduce.
        if (op == "send_recv" and on_gpus and crosses) or (op == "reduce_scatter" and not on_gpus):
            continue
        points = []
        for size_bytes, own_s in sorted(by_size.items()):
            sent_bytes, steps = placement.loads(op, size_bytes)[crosses]
            if op == "all_reduce" and on_gpus and crosses:  # only this much must have crossed the network
                sent_bytes = 2 * size_bytes * (placement.hosts - 1) / placement.hosts
            points.append((sent_bytes / steps, statistics.median(own_s) / steps))
        rates = evidence.network if crosses else evidence.links
        if ranks >= rates.by_op.get(op, (0,))[0]:
            rates.by_op[op] = ranks, Curve.through(points)
            yield rates


def _take_pairs(evidence: Evidence, result: Result) -> Iterator[Rates]:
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


def _take_storage(evidence: Evidence, run: SavedRun, benchmark: str, name: str) -> Iterator[object]:
    for each in _select(run.result, name, benchmark):
        rate = Measured((each.value, max(1, len(run.result.system.hosts))), run.path)
        if each.labels == {"phase": "save"}:
            evidence.writing = rate
            yield each
        elif each.labels == {"phase": "load"}:
            evidence.reading = rate
            yield each


def _take_failures(evidence: Evidence, run: SavedRun) -> Iterator[object]:
    result = run.result
    sizes, times = (_select(result, name, "rehearsal") for name in ("checkpoint_bytes", "checkpoint_time"))
    if sizes and times:
        evidence.writing = Measured((_median(sizes) / _median(times), len(result.system.hosts)), run.path)
        yield times
    if found := _select(result, "restart_time", "rehearsal") or _select(result, "recovery_time", "recovery"):
        evidence.restart_s = Measured(_median(found), run.path)
        yield found


def _take_steps(evidence: Evidence, run: SavedRun, device: Device) -> Iterator[object]:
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
    for each in (each for each in rates if each.labels.keys() == {"ranks"}):
        ranks = int(each.labels["ranks"])
        tokens = settings.samples_per_step(ranks) * settings.sequence_length
        evidence.steps.append(Step(run, settings, ranks, tokens / each.value))
        yield each
