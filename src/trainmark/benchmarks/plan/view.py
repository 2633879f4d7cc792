"""What reports show of `plan`."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from trainmark.benchmarks.base import SampleReader
from trainmark.benchmarks.common import time_parts
from trainmark.benchmarks.plan import metrics
from trainmark.core import keys
from trainmark.core.blocks import (
    Block,
    Heading,
    Headline,
    Line,
    LineChart,
    Point,
    Setup,
    Table,
    Text,
    points,
)
from trainmark.core.llm_settings import Parallel
from trainmark.core.result import Forecast, Input, Metric, Recipe, Result
from trainmark.core.units import (
    capitalized,
    format_number,
    format_rate,
    format_seconds,
    format_span,
    format_value,
    name_all,
    plural,
)
from trainmark.parallel.layout import Layout
from trainmark.parallel.refusals import SAFE_SHARE

_COLUMNS, _SHOWN_ROWS, _DRAWN_ROWS, _COMMAND_WIDTH = 5, 30, 10, 74
_STEP_TIME = "Step time"
_FIGURES = {
    "Tokens/s": metrics.TOKENS_PER_SECOND,
    "MFU": metrics.MFU,
    "Peak memory": metrics.PEAK_MEMORY,
    "Training time": metrics.TRAINING_TIME,
    "Cost": metrics.COST,
}
_LISTED = (
    "Ranks",
    "tp",
    "pp",
    _STEP_TIME,
    "  95% from",
    "  to",
    "MFU",
    "Peak memory",
    "Training time",
    "Cost",
)
_SPANS = (("days", 86400), ("hours", 3600), ("seconds", 1))
_LEAST_SHARE = 0.005

Figures = Mapping[str, Metric]
"""A row's metrics by their names."""
SpentS = dict[int, dict[str, float]]
"""The parts of each row's step."""


def view(result: Result, _: SampleReader) -> Iterator[Block]:
    if not (forecast := result.forecast) or not result.metrics:
        return
    by_row: dict[object, dict[str, Metric]] = defaultdict(dict)
    spent_s: SpentS = defaultdict(dict)
    for each in result.metrics:
        by_row[each.labels.get("row")][each.name] = each
        if each.name == metrics.TIME_SPENT.name:
            spent_s[int(each.labels["row"])][str(each.labels["part"])] = each.value
    rows = [by_row[index] for index in range(len(forecast.rows))]
    is_one_job = forecast.is_search or len(rows) == 1
    yield Setup(_setup(result, forecast))
    yield Headline(_headline(forecast.rows[0], rows[0]) if is_one_job else plural(len(rows), "layout"))
    yield Heading("The best layouts" if forecast.is_search else "Layouts", "compute")
    yield _side_by_side(forecast, rows, spent_s) if len(rows) <= _COLUMNS else _listing(forecast, rows)
    yield from _overfull(rows)
    drawn = {f"Row {row}": own_s for row, own_s in spent_s.items() if row < _DRAWN_ROWS}
    yield time_parts.bars("Where the time goes (forecast)", drawn, time_parts.OF_A_STEP)
    if is_one_job:
        yield Heading("Time and cost", "compute")
        yield from _training(result, rows[0])
        yield from _sizes(result)
        yield from _changes(result)
    yield Heading("What it rests on", "compute")
    yield _inputs(result, forecast)
    yield Heading("Run it")
    yield from map(_recipe, forecast.recipes)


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
    """A setting that an earlier release lacked has its default."""
    degrees = Parallel.model_construct(**keys.nested(row)["parallel"])
    return Layout.of_degrees(degrees, row["strategy"], row["ranks"])


def _show(value: float, unit: str) -> str:
    if unit in ("money", "tokens/s"):  # the heading gives the unit
        return format_number(value) if value < 1e6 else f"{format_number(value / 1e6)}M"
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
    unfit = ", which does not fit in memory" if _is_overfull(figures) else ""
    return f"{', '.join(words)}, in {str(_layout(row)).partition(' (')[0]}{unfit}"


def _is_overfull(figures: Figures) -> bool:
    share = figures.get(metrics.MEMORY_SHARE.name)
    return share is not None and share.value > SAFE_SHARE


def _cells(row: Mapping[str, Any], figures: Figures) -> dict[str, str]:
    """What the tables can show of a row. A degree of 1 is left empty."""
    layout, step = _layout(row), figures[metrics.STEP_TIME.name]
    degrees = {"tp": layout.tp, "cp": layout.cp, "pp": layout.pp, "dp": layout.dp, "ep": layout.ep}
    shown = {"Ranks": f"{layout.ranks:,}"} | {
        axis: f"{size:,}" if size > 1 else "" for axis, size in degrees.items()
    }
    shown |= {
        "interleave": str(layout.interleave) if layout.interleave > 1 else "",
        "sequence": "true" if layout.sequence else "",
        "strategy": layout.strategy,
        "shard_size": f"{layout.shard:,}" if 1 < layout.shard < layout.copies else "",
        "batch_size": str(row["batch_size"]),
        "global_batch": f"{row['global_batch']:,}",
        "recompute": "" if row["recompute"] == "none" else row["recompute"],
        _STEP_TIME: format_seconds(step.value),
        "  95% from": format_seconds(step.ci95[0]) if step.ci95 else "",
        "  to": format_seconds(step.ci95[1]) if step.ci95 else "",
    }
    found = {title: figures.get(definition.name) for title, definition in _FIGURES.items()}
    return shown | {title: _show(each.value, each.unit) if each else "" for title, each in found.items()}


def _side_by_side(forecast: Forecast, rows: list[dict[str, Metric]], spent_s: SpentS) -> Table:
    """A few rows each get a column, with all their settings and the parts of their step."""
    columns = [_cells(row, figures) for row, figures in zip(forecast.rows, rows, strict=True)]
    for column, own_s in zip(columns, spent_s.values(), strict=True):
        shares = {time_parts.OF_A_STEP[part]: each / sum(own_s.values()) for part, each in own_s.items()}
        column |= {title: f"{share:.0%}" if share >= _LEAST_SHARE else "" for title, share in shares.items()}
    lines = [
        [title, *(column[title] or "-" for column in columns)]
        for title in columns[0]
        if any(column[title] for column in columns)
    ]
    headings, caption = (
        ["Row", *map(str, range(len(rows)))],
        "The last lines give each part's share of a step.",
    )
    return Table([headings, *lines[forecast.is_search :]], total=_STEP_TIME, caption=caption)


def _listing(forecast: Forecast, rows: list[dict[str, Metric]]) -> Table:
    shown = [_cells(row, figures) for row, figures in zip(forecast.rows[:_SHOWN_ROWS], rows, strict=False)]
    titles = [title for title in shown[0] if title in _LISTED and any(each[title] for each in shown)]
    lines = [[str(index), *(each[title] or "-" for title in titles)] for index, each in enumerate(shown)]
    more = f"{len(rows) - len(shown):,} more rows are in result.json and the CSV export."
    return Table([["Row", *map(str.strip, titles)], *lines], caption=more if rows[len(shown) :] else "")


def _overfull(rows: list[dict[str, Metric]]) -> Iterator[Text]:
    if full := [index for index, figures in enumerate(rows) if _is_overfull(figures)]:
        which = f"Rows {name_all(full)} do" if len(full) > 1 else f"Row {full[0]} does"
        yield Text(f"{which} not fit, with over {SAFE_SHARE:.0%} of the GPU's memory.")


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
    found = found or {"Tokens/s after failures": result.select(metrics.RATE_BY_SIZE.name)}
    if len(next(iter(found.values()))) < 2:
        return
    lines = [
        [f"{sizes[0].labels['ranks']:,}", *(_show(each.value, each.unit) for each in sizes)]
        for sizes in zip(*found.values(), strict=True)
    ]
    noun = "GPUs" if result.system.device == "cuda" else "ranks"
    yield Table([[capitalized(noun), *found], *lines], only="text")
    caption = "Each size is in its own best layout, with its 95% interval."
    for title, own in found.items():
        unit, length = next((each for each in _SPANS if own[-1].value > each[1]), _SPANS[-1])
        unit, length = (unit, length) if own[0].unit == "seconds" else (own[0].unit.replace("money", ""), 1)
        line = [
            Point(x, y / length, ends and (ends[0] / length, ends[1] / length))
            for x, y, ends in points(own, "ranks")
        ]
        chart = f"{title} by {noun} (forecast)"
        yield LineChart(
            chart, [Line("", line)], noun, unit, y_title=title.lower(), log_x=True, caption=caption
        )


def _changes(result: Result) -> Iterator[Text]:
    saved = sorted(result.select(metrics.TIME_SAVED.name), key=lambda each: -each.value)
    if worthy := [each for each in saved if each.value >= _LEAST_SHARE]:
        best, *others = (
            (metrics.CHANGES[str(each.labels["change"])], f"{each.value:.1%}") for each in worthy
        )
        text = f"{capitalized(best[0])} would help most, and save {best[1]} of the time."
        text += "".join(f" {capitalized(change)} would save {share}." for change, share in others)
        text += " That includes any gain from another layout."
        yield Text(text, kind="conclusion")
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


def _recipe(recipe: Recipe) -> Text:
    """A whole command stays on one line. Options to add to one are broken so that they can be pasted."""
    text = " ".join([f"{recipe.title}.", *recipe.remarks])
    if not recipe.words[0].startswith("--"):
        return Text(text, [" ".join(recipe.words)], kind="conclusion")
    joined = " ".join(word.replace(" ", "\0") for word in recipe.words)
    lines = textwrap.wrap(joined, _COMMAND_WIDTH, break_long_words=False, break_on_hyphens=False)
    code = [
        line.replace("\0", " ") + (" \\" if index < len(lines) - 1 else "")
        for index, line in enumerate(lines)
    ]
    return Text(text, code, kind="conclusion")
