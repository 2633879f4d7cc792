"""The same training on other numbers of GPUs, and on a better cluster."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainmark.benchmarks.plan import metrics
from trainmark.benchmarks.plan.failures import Failures
from trainmark.benchmarks.plan.outcomes import LEAST_GOODPUT, Forecaster, Outcome
from trainmark.benchmarks.plan.request import Reader
from trainmark.benchmarks.plan.rows import Row
from trainmark.benchmarks.plan.search import Search
from trainmark.core import keys
from trainmark.core.result import Metric
from trainmark.core.units import ceil_div, format_bytes, name_all, plural
from trainmark.parallel.nearest import LARGEST_JOB
from trainmark.parallel.refusals import why_not

_SIZE_FACTORS = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4)


def other_sizes(first: Outcome, search: Search, reader: Reader, forecaster: Forecaster) -> list[Outcome]:
    """The best layout of each size at which the job fits, in ascending order and with `first` among them.

    An odd size may divide badly, so the sizes are doublings of the largest power of two of hosts within it.
    """
    asked, host = first.row.ranks, first.row.hardware.gpus_per_host
    unit = host if asked >= host else 1
    middle = unit << ((asked // unit).bit_length() - 1)
    if middle != asked:  # an assumed global batch follows the size
        search = Search(reader.base(middle), forecaster.calibration)
    sizes = (middle * factor for factor in _SIZE_FACTORS)
    rows = [row for size in sizes if asked != size == int(size) <= 2**20 for row in search.best(int(size), 1)]
    if mtbf_s := first.row.options.mtbf:  # it was given for the size that was asked for
        rows = [
            replace(row, options=row.options.model_copy(update={"mtbf": mtbf_s * asked / row.ranks}))
            for row in rows
        ]
    return sorted([first, *forecaster.outcomes(rows)], key=lambda each: each.row.ranks)


def size_metrics(sizes: Sequence[Outcome]) -> Iterator[Metric]:
    definitions = (metrics.RATE_BY_SIZE, metrics.TIME_BY_SIZE, metrics.COST_BY_SIZE)
    for each in sizes:
        for figure, definition in zip((each.kept_tokens_per_s, *each.totals()), definitions, strict=True):
            yield from [figure.metric(definition, {"ranks": each.row.ranks})] if figure else ()


def faster_on_fewer(first: Outcome, sizes: Sequence[Outcome]) -> Iterator[str]:
    """Yield a note if it would be better to leave some of the GPUs idle."""
    fewer = (each for each in sizes if each.row.ranks <= first.row.ranks)
    if (best := max(fewer, key=lambda each: each.kept_tokens_per_s.value)) is not first:
        saved = 1 - first.kept_tokens_per_s.value / best.kept_tokens_per_s.value
        yield (
            f"Using only {best.row.ranks:,} of the {first.row.ranks:,} GPUs would save {saved:.0%} of the "
            f"time; plan that with -n {best.row.ranks}."
        )


def changes(first: Outcome, base: Row, search: Search, forecaster: Forecaster) -> Iterator[Metric]:
    """The time that each improvement of the cluster would save."""
    if first.goodput.value < LEAST_GOODPUT:
        return
    on, calibration = base.hardware, forecaster.calibration
    faster = replace(on, network=on.network.faster(2))
    searches = {"network": Search(replace(base, hardware=faster), calibration)}
    if on.accelerator and on.device != "cpu":
        searches["memory"] = search.with_more_memory(2)
    changed = {name: next(forecaster.outcomes(each.best(base.ranks, 1))) for name, each in searches.items()}
    failures: dict[str, Failures] = {
        "checkpoints": first.failures.faster_checkpoints(2),
        "failures": first.failures.rarer(2),
    }
    changed |= {name: replace(first, failures=each) for name, each in failures.items()}
    for name, each in changed.items():
        saved = 1 - first.kept_tokens_per_s.value / each.kept_tokens_per_s.value
        yield metrics.TIME_SAVED.metric(max(0.0, saved), {"change": name})


def why_none(base: Row, search: Search, reader: Reader, forecaster: Forecaster) -> str:
    """Say what stands in the way, and the nearest number of GPUs on which a layout fits."""
    settings, gpus, host = base.settings, plural(base.ranks, "GPU"), base.hardware.gpus_per_host
    held = [f"{key}={keys.show(value)}" for key, value in search.held.items()]
    held += [f"global_batch={settings.global_batch}"] if base.given.get("global_batch") else []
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
        reason = reason or "no degrees divide both the model and global_batch / batch_size"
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
    return f"{problem}. No job of up to {LARGEST_JOB:,} GPUs works either, so change those settings"


def _usual_sizes(host: int) -> list[int]:
    """Part of a host, each number of hosts up to 8, and then four sizes for each doubling."""
    powers = [2**power for power in range(LARGEST_JOB.bit_length())]
    sizes = {host * ceil_div(quarters * power, 4) for power in powers for quarters in range(4, 8)}
    return sorted(size for size in {*sizes, *(each for each in powers if each < host)} if size <= LARGEST_JOB)
