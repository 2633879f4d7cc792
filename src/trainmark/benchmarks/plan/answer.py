"""Make the forecast: calibrate, search or read the layouts, and try other sizes and better hardware."""

from collections.abc import Iterator, Sequence

from trainmark.benchmarks.base import Context
from trainmark.benchmarks.plan import alternatives, inputs, measured, metrics
from trainmark.benchmarks.plan.outcomes import LEAST_GOODPUT, Forecaster, Outcome
from trainmark.benchmarks.plan.recipes import recipes
from trainmark.benchmarks.plan.request import Reader
from trainmark.benchmarks.plan.rows import Row
from trainmark.benchmarks.plan.search import Search
from trainmark.core import keys
from trainmark.core.errors import UsageError
from trainmark.core.result import Forecast, Metric, Peaks, Unknown
from trainmark.core.units import name_all

_BEST = 5
_TOKEN_BYTES = 4


def calculate(context: Context) -> list[Metric | Unknown]:
    """This is the benchmark's `prepare`, so that bad input is refused before a folder is made."""
    reader = Reader(context.options)
    rows = reader.layouts()
    base = None if rows else reader.base()
    steps = reader.steps()
    calibration, notes = measured.calibrate(steps, reader.device)
    forecaster, found = Forecaster(calibration, reader.evidence), list[Metric]()
    search = base and Search(base, calibration)
    if base and search and not (rows := search.best(base.ranks, _BEST)):
        raise UsageError(alternatives.why_none(base, search, reader, forecaster))
    outcomes = list(forecaster.outcomes(rows))
    first = outcomes[0]
    found += (metric for index, each in enumerate(outcomes) for metric in each.metrics(index))
    found += _storage(first)
    if base and search:
        sizes = alternatives.other_sizes(first, search, reader, forecaster)
        found += [*alternatives.size_metrics(sizes), *alternatives.changes(first, base, search, forecaster)]
        notes += alternatives.faster_on_fewer(first, sizes)
        if reader.device == "cuda" and not base.settings.global_batch:
            notes.append(
                "Without global_batch, the batch of a step differs between layouts and sizes, and a pipeline "
                "has only accumulate micro-batches. Give global_batch to compare them on one training."
            )
    if len(steps) > 1:
        found.append(metrics.FIT_ERROR.metric(measured.mean_error(steps, calibration)))

    verified = list(measured.verified(steps, len(reader.evidence.steps), reader.device))
    notes += (note for each in verified for note in each.notes())
    stored, gpu = context.stored, first.row.hardware.accelerator
    stored.warnings += [*reader.notes, *notes, *_notes(rows, reader, steps)]
    stored.settings = first.row.stored_settings()
    stored.forecast = Forecast(
        given={key: keys.show(value) for key, value in context.options.given.items()},
        files=context.options.files,
        rows=[each.keys() for each in rows],
        is_search=base is not None,
        inputs=list(inputs.of(first, reader.evidence, steps, verified)),
        recipes=list(recipes(first.row, forecaster, verified)) if base or len(rows) == 1 else [],
    )
    peaks = gpu and Peaks.model_validate(gpu, from_attributes=True)
    system = {"device": reader.device, "backend": "nccl" if reader.device == "cuda" else "gloo"}
    stored.system = stored.system.model_copy(
        update=system | {"hosts": [], "environment": {}, "accelerator": peaks}
    )
    return [*(each.model_copy(update={"caveat": metrics.CAVEAT}) for each in found), *_unknown(outcomes)]


def _storage(outcome: Outcome) -> Iterator[Metric]:
    yield outcome.tokens_per_s.scaled(_TOKEN_BYTES).metric(metrics.STORAGE_BANDWIDTH, {"use": "data"})
    if interval_s := outcome.failures.interval_s(outcome.step_s.value):
        yield metrics.CHECKPOINT_INTERVAL.metric(interval_s)
        yield metrics.STORAGE_BANDWIDTH.metric(outcome.failures.needed_bytes_per_s, {"use": "checkpoint"})


def _notes(rows: Sequence[Row], reader: Reader, steps: Sequence[measured.MeasuredStep]) -> Iterator[str]:
    first, measured_gpu = rows[0], reader.evidence.gpu
    if first.options.price is not None and not first.options.tokens:
        yield "price has no effect without tokens, the length of the training."
    if reader.device != "emulated" and "step_time" in first.given:
        yield "step_time has no effect: it is for --device emulated."
    names = {each.hardware.name for each in rows}
    if measured_gpu and (others := sorted(names - {measured_gpu.name})):
        yield f"The rates of --from are those of {measured_gpu.name}, and not used for {name_all(others)}."
    if steps and (others := sorted(names - {each.case.hardware.name for each in steps})):
        yield f"No step was measured on {name_all(others)}, so the measured ones calibrate it only in part."
    if empty := [
        index for index, each in enumerate(rows) if each.case.job.layout.stages > each.settings.llm.layers
    ]:
        yield f"Some pipeline stages of row {name_all(empty)} have no layer."
    gpu, is_measured = first.hardware.gpu, "links" in first.hardware.measured
    if gpu and not (gpu.link_bytes_per_s or is_measured):
        yield (
            f"The catalogue has no link_bandwidth for {gpu.name}, so PCIe is assumed, and the interval "
            "leaves out that doubt. Run collectives on one host, and give that run to --from."
        )
    if first.options.network and reader.evidence.network.paths:
        yield f"network replaces the rate that {name_all(reader.evidence.network.paths)} measured."


def _unknown(outcomes: Sequence[Outcome]) -> Iterator[Unknown]:
    if stuck := [index for index, each in enumerate(outcomes) if each.goodput.value < LEAST_GOODPUT]:
        yield Unknown(
            name=metrics.TRAINING_TIME.name,
            message=f"Row {name_all(stuck)} would never end, since it fails before a checkpoint is saved.",
        )
