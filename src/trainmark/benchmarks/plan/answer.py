"""Make the forecast: calibrate, search or read the layouts, and try other sizes and better hardware."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainmark.benchmarks.base import Context
from trainmark.benchmarks.plan import inputs, measured, metrics
from trainmark.benchmarks.plan.failures import Failures
from trainmark.benchmarks.plan.outcomes import LEAST_GOODPUT, Forecaster, Outcome
from trainmark.benchmarks.plan.recipes import recipes
from trainmark.benchmarks.plan.request import Reader
from trainmark.benchmarks.plan.rows import Row
from trainmark.benchmarks.plan.search import Search
from trainmark.benchmarks.plan.settings import LAYOUT_KEYS
from trainmark.core import keys
from trainmark.core.errors import UsageError
from trainmark.core.result import Forecast, Metric, Peaks, Unknown
from trainmark.core.units import ceil_div, format_bytes, name_all, plural
from trainmark.parallel.refusals import why_not

_BEST = 5
_SIZE_FACTORS = (1 / 8, 1 / 4, 1 / 2, 2, 4)
_LARGEST_JOB = 2**17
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
        raise UsageError(_why_none(base, search, reader, forecaster))
    outcomes = list(forecaster.outcomes(rows))
    first = outcomes[0]
    found += (metric for index, each in enumerate(outcomes) for metric in each.metrics(index))
    found += _storage(first)
    if base and search:
        found += [*_other_sizes(first, search, forecaster), *_changes(first, base, forecaster)]
    if len(steps) > 1:
        found.append(metrics.FIT_ERROR.metric(measured.mean_error(steps, calibration)))

    stored, gpu = context.stored, first.row.hardware.accelerator
    stored.warnings += [*reader.notes, *notes, *_notes(rows, reader, steps)]
    stored.settings = first.row.stored_settings()
    request, files = (
        context.options,
        {"measured": context.options.measured, "layouts": context.options.layouts},
    )
    stored.forecast = Forecast(
        given={key: keys.show(value) for key, value in request.given.items()},
        files={"from": [each.path for each in request.runs]}
        | {name: [str(path)] for name, path in files.items() if path},
        rows=[each.keys() for each in rows],
        is_search=base is not None,
        inputs=list(inputs.of(first, reader.evidence, steps)),
        recipes=list(recipes(first.row, forecaster)) if base or len(rows) == 1 else [],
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


def _other_sizes(first: Outcome, search: Search, forecaster: Forecaster) -> Iterator[Metric]:
    """The same job in the best layout of each size at which it fits."""
    sizes = (first.row.ranks * factor for factor in _SIZE_FACTORS)
    rows = [row for size in sizes if size == int(size) <= 2**20 for row in search.best(int(size), 1)]
    for each in sorted([first, *forecaster.outcomes(rows)], key=lambda each: each.row.ranks):
        figures = (each.kept_tokens_per_s, *each.totals())
        definitions = (metrics.RATE_BY_SIZE, metrics.TIME_BY_SIZE, metrics.COST_BY_SIZE)
        for figure, definition in zip(figures, definitions, strict=True):
            yield from [figure.metric(definition, {"ranks": each.row.ranks})] if figure else ()


def _changes(first: Outcome, base: Row, forecaster: Forecaster) -> Iterator[Metric]:
    on, calibration = base.hardware, forecaster.calibration
    faster = replace(on, network=on.network.faster(2))
    searches = {"network": Search(replace(base, hardware=faster), calibration)}
    if on.accelerator and on.device != "cpu":
        searches["memory"] = Search(base, calibration, 2 * on.accelerator.memory_bytes)
    changed = {name: next(forecaster.outcomes(each.best(base.ranks, 1))) for name, each in searches.items()}
    failures: dict[str, Failures] = {
        "checkpoints": first.failures.faster_checkpoints(2),
        "failures": first.failures.rarer(2),
    }
    changed |= {name: replace(first, failures=each) for name, each in failures.items()}
    for name, each in changed.items() if first.goodput.value >= LEAST_GOODPUT else ():
        saved = 1 - first.kept_tokens_per_s.value / each.kept_tokens_per_s.value
        yield metrics.TIME_SAVED.metric(max(0.0, saved), {"change": name})


def _why_none(base: Row, search: Search, reader: Reader, forecaster: Forecaster) -> str:
    """Say what stands in the way, and the nearest number of GPUs on which a layout fits."""
    settings, gpus, host = base.settings, plural(base.ranks, "GPU"), base.hardware.gpus_per_host
    held = [
        f"{key}={keys.show(base.given[key])}" for key in (*LAYOUT_KEYS, "global_batch") if key in base.given
    ]
    with_held = f" with {name_all(held)}" if held else ""
    if least_bytes := search.least_bytes(base.ranks):
        problem = (
            f"no layout of model={settings.model} fits on {gpus}{with_held}: the smallest needs "
            f"{format_bytes(least_bytes)} on a rank, and {settings.accelerator} has room for "
            f"{format_bytes(search.usable_bytes)}"
        )
    else:
        # The batch is left out at first, since the degrees that are not held may yet divide it.
        reason = why_not(settings.model_copy(update={"global_batch": None, "model": "llm"}), base.ranks)
        reason = reason or "its degrees must divide the heads, the layers, the sequence and the global batch"
        problem = f"no layout of model={settings.model} divides {gpus}{with_held}: {reason}"
    larger = (size for size in _usual_sizes(host) if size > base.ranks)
    smaller = () if least_bytes else (size for size in _usual_sizes(host)[::-1] if size < base.ranks)
    works = (
        (
            size
            for size in sizes
            if next(Search(reader.base(size), forecaster.calibration).fitting(size), None)
        )
        for sizes in (smaller, larger)
    )
    if sizes := [size for each in works for size in itertools.islice(each, 1)]:
        return f"{problem}. It fits on {' or '.join(f'{size:,}' for size in sizes)} GPUs: give -n {sizes[-1]}"
    return f"{problem}. No job of up to {_LARGEST_JOB:,} GPUs works either, so change those settings"


def _usual_sizes(host: int) -> list[int]:
    """Part of a host, each number of hosts up to 8, and then four sizes for each doubling."""
    powers = [2**power for power in range(_LARGEST_JOB.bit_length())]
    sizes = {host * ceil_div(quarters * power, 4) for power in powers for quarters in range(4, 8)}
    return sorted(
        size for size in {*sizes, *(each for each in powers if each < host)} if size <= _LARGEST_JOB
    )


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
    if first.options.network and reader.evidence.network.paths:
        yield f"network replaces the rate that {name_all(reader.evidence.network.paths)} measured."


def _unknown(outcomes: Sequence[Outcome]) -> Iterator[Unknown]:
    if stuck := [index for index, each in enumerate(outcomes) if each.goodput.value < LEAST_GOODPUT]:
        yield Unknown(
            name=metrics.TRAINING_TIME.name,
            message=f"Row {name_all(stuck)} would never end, since it fails before a checkpoint is saved.",
        )
