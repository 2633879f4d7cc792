"""What reports show of `plan`."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from trainmark.benchmarks.base import SampleReader
from trainmark.benchmarks.breakdown.metrics import PARTS
from trainmark.benchmarks.plan import metrics
from trainmark.core.blocks import (
    Block,
    Heading,
    Headline,
    Line,
    LineChart,
    Setup,
    StackedBars,
    Table,
    Text,
    points,
)
from trainmark.core.result import Forecast, Input, Metric, Recipe, Result
from trainmark.core.units import (
    capitalized,
    format_bytes,
    format_number,
    format_rate,
    format_seconds,
    format_span,
    format_value,
    name_all,
    plural,
)
from trainmark.parallel.layout import Layout

_SHOWN_ROWS, _DRAWN_ROWS, _COMMAND_WIDTH = 30, 10, 74
_LEAST_SHARE = 0.005

Figures = Mapping[str, Metric]
"""A row's metrics by their names."""


def view(result: Result, _: SampleReader) -> Iterator[Block]:
    if not (forecast := result.forecast) or not result.metrics:
        return
    by_row: dict[object, dict[str, Metric]] = defaultdict(dict)
    for each in result.metrics:
        by_row[each.labels.get("row")][each.name] = each
    rows = [by_row[index] for index in range(len(forecast.rows))]
    is_one_job = forecast.is_search or len(rows) == 1
    yield Setup(_setup(result, forecast))
    yield Headline(_headline(forecast.rows[0], rows[0]) if is_one_job else plural(len(rows), "layout"))
    yield Heading("The best layouts" if forecast.is_search else "Layouts", "compute")
    yield _layouts(forecast, rows)
    yield from _overfull(rows)
    yield from _parts(result, is_one_job)
    if is_one_job:
        yield Heading("Time and cost", "compute")
        yield from _training(result, rows[0])
        yield from _sizes(result)
        yield from _changes(result)
    yield Heading("What it rests on", "compute")
    yield _inputs(result, forecast)
    yield Heading("Run it")
    for recipe in forecast.recipes:
        yield from _recipe(recipe)


def scope(result: Result) -> Iterator[str]:
    yield "No job ran: a model calculated this, and the ranges are its 95% intervals."
    if result.system.device != "cuda":
        yield f"It is about runs with --device {result.system.device}, and says nothing of GPUs or RDMA."


def _setup(result: Result, forecast: Forecast) -> list[str]:
    """The facts that all rows share."""
    first: dict[str, Any] = forecast.rows[0]
    facts = {"model": first["model"], "ranks": _gpus(first), "accelerator": first["accelerator"]}
    facts |= {"precision": first["precision"]}
    shared = [
        str(text)
        for key, text in facts.items()
        if text and all(row[key] == first[key] for row in forecast.rows)
    ]
    return shared + ([f"--device {result.system.device}"] if result.system.device != "cuda" else [])


def _gpus(row: Mapping[str, Any]) -> str:
    return plural(row["ranks"], "GPU" if row["accelerator"] else "rank")


def _layout(row: Mapping[str, Any]) -> Layout:
    tp, pp, cp, ep = (row[f"parallel.{axis}"] for axis in ("tp", "pp", "cp", "ep"))
    interleave, sequence = row["parallel.interleave"] if pp > 1 else 1, row["parallel.sequence"] and tp > 1
    dp = row["ranks"] // (tp * pp * cp)
    return Layout(dp, tp, pp, cp, ep, interleave, sequence, row["strategy"], row["parallel.shard_size"])


def _show(value: float, unit: str) -> str:
    if unit == "money":
        return format_number(value) if value < 1e6 else f"{format_number(value / 1e6)} million"
    return format_span(value) if unit == "seconds" else format_value(value, unit)


def _with_range(metric: Metric) -> str:
    low, high = (_show(each, metric.unit) for each in metric.ci95 or (metric.value,) * 2)
    number, _, unit = low.partition(" ")
    low = number if unit == high.partition(" ")[2] else low
    return f"{_show(metric.value, metric.unit)} ({low} to {high})"


def _headline(row: Mapping[str, Any], figures: Figures) -> str:
    step = f"a step of {_with_range(figures[metrics.STEP_TIME.name])}"
    time, cost = figures.get(metrics.TRAINING_TIME.name), figures.get(metrics.COST.name)
    words = [_with_range(time) if time else step, *([f"costing {_with_range(cost)}"] if cost else [])]
    return f"{', '.join(words)}, in {str(_layout(row)).partition(' (')[0]}"


def _layouts(forecast: Forecast, rows: list[dict[str, Metric]]) -> Table:
    def cells(index: int) -> dict[str, str]:
        row: dict[str, Any] = forecast.rows[index]
        figures, remarks = rows[index], [f"batch_size {row['batch_size']}"]
        remarks += [f"recompute {row['recompute']}"] if row["recompute"] != "none" else []
        degrees, _, details = str(_layout(row)).removesuffix(")").partition(" (")
        step, mfu = figures[metrics.STEP_TIME.name], figures.get(metrics.MFU.name)
        totals = {"Time": figures.get(metrics.TRAINING_TIME.name), "Cost": figures.get(metrics.COST.name)}
        return {
            "Row": str(index),
            "Layout": f"{degrees}\n{', '.join(filter(None, [details, *remarks]))}",
            "Step": _with_range(step).replace(" (", "\n").removesuffix(")"),
            "MFU": _show(mfu.value, mfu.unit) if mfu else "",
            "Memory": format_bytes(figures[metrics.PEAK_MEMORY.name].value),
        } | {title: _show(each.value, each.unit) if each else "" for title, each in totals.items()}

    shown = [cells(index) for index in range(min(len(rows), _SHOWN_ROWS))]
    titles = [title for title in shown[0] if any(each[title] for each in shown)]
    more = (
        f"{len(rows) - len(shown):,} more rows are in result.json and the CSV export."
        if rows[len(shown) :]
        else ""
    )
    return Table(
        [titles, *([each[title] for title in titles] for each in shown)], caption=more, has_prose=True
    )


def _overfull(rows: list[dict[str, Metric]]) -> Iterator[Text]:
    shares = (figures.get(metrics.MEMORY_SHARE.name) for figures in rows)
    if full := [index for index, each in enumerate(shares) if each and each.value > metrics.USABLE_SHARE]:
        which = f"Rows {name_all(full)} do" if len(full) > 1 else f"Row {full[0]} does"
        yield Text(f"{which} not fit, with over {metrics.USABLE_SHARE:.0%} of the GPU's memory.")


def _parts(result: Result, is_one_job: bool) -> Iterator[Block]:
    spent_s: dict[int, dict[str, float]] = defaultdict(dict)
    for each in result.select(metrics.TIME_SPENT.name):
        spent_s[int(each.labels["row"])][str(each.labels["part"])] = each.value
    drawn = dict(list(spent_s.items())[:_DRAWN_ROWS])
    shares = {row: {part: s / sum(own.values()) for part, s in own.items()} for row, own in drawn.items()}
    parts = [part for part in PARTS if any(own[part] >= _LEAST_SHARE for own in shares.values())]
    cells = [[f"Row {row}", *(f"{own[part]:.0%}" for part in parts)] for row, own in shares.items()]
    yield Table([["Where a step goes", *parts], *cells], only="text")
    bars = [(f"Row {row}", [own[part] for part in PARTS]) for row, own in drawn.items()]
    names = [title if any(own[part] for own in drawn.values()) else "" for part, title in PARTS.items()]
    yield StackedBars("Where a step goes (forecast)", bars, names, "time in a step", "seconds")


def _training(result: Result, figures: Figures) -> Iterator[Text]:
    text = f"With failures, checkpoints and restarts, goodput is {_with_range(figures[metrics.GOODPUT.name])}"
    needs = {
        each.labels["use"]: format_rate(each.value) for each in result.select(metrics.STORAGE_BANDWIDTH.name)
    }
    storage = f"The storage must read {needs['data']} of tokens"
    for interval in result.select(metrics.CHECKPOINT_INTERVAL.name):
        text += f", with a checkpoint every {format_span(interval.value)}"
        storage += f", and should write checkpoints at {needs['checkpoint']}"
    yield Text(f"{text}. {storage}.", kind="conclusion")


def _sizes(result: Result) -> Iterator[Block]:
    titles = {metrics.TIME_BY_SIZE.name: "Training time", metrics.COST_BY_SIZE.name: "Cost"}
    found = {title: own for name, title in titles.items() if (own := result.select(name))}
    found = found or {"Tokens/s, after failures": result.select(metrics.RATE_BY_SIZE.name)}
    if len(first := next(iter(found.values()))) < 2:
        return
    rows = [
        [title, *(_show(each.value, each.unit).removesuffix(" tokens/s") for each in own)]
        for title, own in found.items()
    ]
    yield Table([["GPUs", *(f"{each.labels['ranks']:,}" for each in first)], *rows], only="text")
    caption = "Each size is in its own best layout. The bars are 95% intervals."
    for title, own in found.items():
        unit, line = own[0].unit, points(own, "ranks")
        if unit == "seconds" and own[0].value > 86400:
            unit, line = (
                "days",
                [
                    p._replace(
                        y=p.y / 86400, interval=p.interval and (p.interval[0] / 86400, p.interval[1] / 86400)
                    )
                    for p in line
                ],
            )
        yield LineChart(
            f"{title} by GPUs (forecast)", [Line("", line)], "GPUs", unit, log_x=True, caption=caption
        )


def _changes(result: Result) -> Iterator[Text]:
    saved = sorted(result.select(metrics.TIME_SAVED.name), key=lambda each: -each.value)
    gains = [f"{metrics.CHANGES[str(each.labels['change'])]} {each.value:.1%}" for each in saved]
    if saved and saved[0].value >= _LEAST_SHARE:
        best = metrics.CHANGES[str(saved[0].labels["change"])]
        text = f"{capitalized(best)} would help most, and save {saved[0].value:.1%} of the time."
        yield Text(f"{text} The others would save: {'; '.join(gains[1:])}.", kind="conclusion")
    elif saved:
        changes = name_all([metrics.CHANGES[str(each.labels["change"])] for each in saved])
        yield Text(f"None of these would save {_LEAST_SHARE:.1%} of the time: {changes}.", kind="conclusion")


def _inputs(result: Result, forecast: Forecast) -> Table:
    def cells(each: Input) -> list[str]:
        return [each.name, _show(each.value, each.unit), each.origin, each.source]

    errors = result.select(metrics.FIT_ERROR.name)
    caption = [
        f"Forecast from the others alone, the measured steps are off by {each.value:.1%} on average."
        for each in errors
    ]
    caption += ["These are the inputs of row 0."] if len(forecast.rows) > 1 and not forecast.is_search else []
    rows = [["Input", "Value", "Origin", "From"], *map(cells, forecast.inputs)]
    return Table(rows, caption=" ".join(caption), has_prose=True)


def _recipe(recipe: Recipe) -> Iterator[Text]:
    """A line breaks only between options, so that the command can be pasted."""
    joined = " ".join(word.replace(" ", "\0") for word in recipe.words)
    lines = textwrap.wrap(joined, _COMMAND_WIDTH, break_long_words=False, break_on_hyphens=False)
    code = [
        line.replace("\0", " ") + (" \\" if index < len(lines) - 1 else "")
        for index, line in enumerate(lines)
    ]
    yield Text(" ".join([f"{recipe.title}.", *recipe.remarks]), code, kind="conclusion")
