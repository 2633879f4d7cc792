"""What a forecast rests on, and for each whether it was measured, given or assumed."""

from collections.abc import Iterable, Iterator, Sequence

from trainmark.benchmarks.plan.evidence import Measurements
from trainmark.benchmarks.plan.failures import Origin
from trainmark.benchmarks.plan.measured import MeasuredStep, Verified
from trainmark.benchmarks.plan.model import hardware
from trainmark.benchmarks.plan.outcomes import Outcome
from trainmark.benchmarks.plan.rows import Row
from trainmark.core.result import Input
from trainmark.core.units import format_rate, format_seconds, name_all, plural

Source = tuple[Origin, str]


def of(
    outcome: Outcome, evidence: Measurements, steps: Sequence[MeasuredStep], verified: Iterable[Verified]
) -> Iterator[Input]:
    row, job = outcome.row, outcome.row.case.job
    batch: Source = "assumed", "about 4M tokens; set global_batch"
    if named := [key for key in ("global_batch", "accumulate", "batch_size") if row.given.get(key)]:
        batch = "given", named[0]
    elif not row.settings.global_batch:
        batch = "assumed", "one micro-batch for each data-parallel rank"
    yield _input("Sequences in a step", job.tokens_per_step // job.sequence_length, "count", batch)
    length: Source = (
        ("given", "sequence_length") if "sequence_length" in row.given else ("assumed", "the model's default")
    )
    yield _input("Tokens in a sequence", job.sequence_length, "count", length)
    yield from _compute(row, evidence)
    yield from _fabrics(row, evidence)
    files = list(dict.fromkeys(each.where.partition(", line ")[0] for each in steps))
    unfitted = "the parameters are those of published runs" if row.hardware.device == "cuda" else "none"
    yield _input(
        "Calibrating steps",
        len(steps),
        "count",
        ("measured", name_all(files)) if steps else ("assumed", unfitted),
    )
    for step, forecast_s, _ in verified:
        text, ranks = f"{step.where}, forecast at {format_seconds(forecast_s)}", step.case.job.layout.ranks
        yield _input(f"Step time on {plural(ranks, 'rank')}", step.step_s, "seconds", ("measured", text))
    yield from outcome.failures.inputs


def _compute(row: Row, evidence: Measurements) -> Iterator[Input]:
    on, case = row.hardware, row.case
    if on.device == "emulated":
        source: Source = (
            ("given", "step_time") if "step_time" in row.given else ("assumed", "as run emulates it")
        )
        yield _input(
            "Emulated compute", 1 / case.job.flop_s(case.step_time, case.peak_flops), "FLOP/s", source
        )
        return
    usual: Source = "assumed", f"the catalogue's {on.name}" if on.device == "cuda" else "a usual core"
    gemm, copies = evidence.gemm_flops, evidence.memory_bytes_per_s
    source = ("measured", gemm.path) if gemm and "matmul" in on.measured else usual
    yield _input("Matrix products", on.gemm_flops[case.precision], "FLOP/s", source)
    if on.gpu and not on.gpu.memory_bytes_per_s:
        usual = "assumed", "a guess, as the catalogue has no memory_bandwidth"
    source = ("measured", copies.path) if copies and copies.value == on.memory_bytes_per_s else usual
    yield _input("Memory bandwidth", on.memory_bytes_per_s, "bytes/s", source)


def _fabrics(row: Row, evidence: Measurements) -> Iterator[Input]:
    on = row.hardware
    source: Source = "assumed", "the default"
    if "gpus_per_host" in row.given:
        source = "given", "gpus_per_host"
    elif evidence.gpus_per_host:
        source = "measured", evidence.gpus_per_host.path
    yield _input(
        "GPUs in a host" if on.device == "cuda" else "Ranks on a host", on.gpus_per_host, "count", source
    )
    source = "assumed", f"the catalogue's {on.name}" if on.device == "cuda" else "a usual loopback"
    if on.gpu and not on.gpu.link_bytes_per_s:
        source = "assumed", "PCIe, as the catalogue has no link_bandwidth"
    if "links" in on.measured:
        source = "measured", evidence.links.source
    if (linked := on.linked_ranks(row.ranks)) > 1:
        title = "Links inside a host" if linked == on.gpus_per_host else "Links inside a rack"
        yield _input(title, on.links.usual.bytes_per_s, "bytes/s", source)
    share = f"{hardware.NETWORK_SHARE:.0%} of"
    line_rate = format_rate(hardware.line_rate(on.device, on.accelerator, on.gpus_per_host))
    source = "assumed", f"{share} {line_rate}; set network"
    if row.options.network:
        source = "given", f"{share} network"
    elif "network" in on.measured:
        source = "measured", evidence.network.source
    yield _input("Network out of a host", on.network.usual.bytes_per_s, "bytes/s", source)


def _input(name: str, value: float, unit: str, source: Source) -> Input:
    return Input(name=name, value=value, unit=unit, origin=source[0], source=source[1])
