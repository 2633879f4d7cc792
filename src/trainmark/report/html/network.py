"""The pictures of the network: bandwidth by message size, and the heat maps of links."""

import base64
import bisect
import math
import statistics
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

from trainmark.core.result import Metric, Result
from trainmark.core.units import format_link_rate, format_seconds, plural
from trainmark.report import collectives, links
from trainmark.report.html import axes, charts
from trainmark.report.html.charts import Line
from trainmark.report.html.markup import Content, Html, figure, folded, side_by_side, table, tag
from trainmark.report.html.series import Series
from trainmark.report.html.training import points

_MAX_CELLS = 64
_MAX_NAMES = 16
_LONGEST_NAME = 12
_SLOWER = (1.15, 1.4, 2.0, 4.0)
"""The limits of the shades, in times the median link's. They are fixed, so that an even network is pale."""
_SHADES = ("ffffff", "dbe7f3", "f5c26b", "e07b39", "a8322d", "3d0c11")
"""The first is for what was not measured. They darken in turn, and so keep their order in grey."""


def sweeps(result: Result) -> Iterator[Content]:
    rates: dict[str, dict[int, list[Metric]]] = defaultdict(lambda: defaultdict(list))
    for each in result.select("bus_bandwidth", benchmark=collectives.BENCHMARK):
        rates[f"{each.labels['op']}, {each.labels['dtype']}"][int(each.labels["ranks"])].append(each)
    yield side_by_side(_sweep(title, by_ranks) for title, by_ranks in rates.items())
    for title, (names, units, *rows), remark in collectives.tables(result):
        titles = [f"{name} {unit}".strip() for name, unit in zip(names, units, strict=True)]
        yield folded(f"{title}. {remark}", table([titles, *rows]))


def _sweep(title: str, by_ranks: dict[int, list[Metric]]) -> Html:
    shown = sorted(by_ranks, reverse=True)[: charts.STYLES]
    lines = [Line(plural(ranks, "rank"), points(by_ranks[ranks], "size_bytes")) for ranks in shown]
    x = axes.sizes((each.x for line in lines for each in line.points), "message size")
    best = max(each.y for each in lines[0].points)
    caption = f"The peak on {lines[0].name} is {format_link_rate(best)}."
    caption += " Smaller jobs are in the tables." * (len(by_ranks) > len(shown))
    return figure(
        title, charts.lines(x, axes.linear(charts.heights(lines), "link", "bus bandwidth"), lines), caption
    )


def heat_maps(result: Result, series: Series) -> Iterator[Content]:
    if not (summary := links.summary(result)):
        return
    yield tag("p", summary)
    names = {int(str(end)): name for end, name in links.end_names(result).items()}
    ends = sorted(names)
    maps = [
        _heat_map(rows, [names[end] for end in ends], rates=name == "link_bandwidth")
        for name in ("link_bandwidth", "link_latency")
        if (rows := _matrix(result, series, name, ends))
    ]
    yield side_by_side(maps)
    yield table(links.table(result))


def _matrix(result: Result, series: Series, name: str, ends: list[int]) -> list[list[float]]:
    """A row for each source, without its own place. Empty unless every link is known."""
    rows = {int(each.labels["source"]): each.values for each in series.rows[name]}
    if len(rows) < len(ends):
        rows = defaultdict(list)
        for each in sorted(
            result.select(name, benchmark=links.BENCHMARK), key=lambda m: int(m.labels["target"])
        ):
            rows[int(each.labels["source"])].append(each.value)
    whole = all(len(rows.get(end, ())) == len(ends) - 1 for end in ends)
    return [rows[end] for end in ends] if whole else []


def _heat_map(rows: list[list[float]], names: list[str], *, rates: bool) -> Html:
    median = statistics.median(value for row in rows for value in row)
    group = math.ceil(len(rows) / _MAX_CELLS)
    cells = [bytearray(math.ceil(len(rows) / group)) for _ in range(0, len(rows), group)]
    for source, row in enumerate(rows):
        line = cells[source // group]
        for index, value in enumerate(row):
            shade = 1 + bisect.bisect(_SLOWER, median / value if rates else value / median)
            cell = (index + (index >= source)) // group
            line[cell] = max(line[cell], shade)
    limits = [format_link_rate(median / each) if rates else format_seconds(median * each) for each in _SLOWER]
    better, worse = ("over", "under") if rates else ("under", "over")
    words = [f"{better} {limits[0]}", *(f"{worse} {each}" for each in limits)]
    keys = [
        (tag("rect.bar", width=24, height=12, fill=f"#{shade}"), text)
        for shade, text in zip(_SHADES[1:], words, strict=True)
    ]
    image = tag("image", href=_png(cells), width="100%", height="100%", preserveAspectRatio="none")
    picture = tag("svg", image, _labels(names, len(cells) * group), width="100%", height="100%")
    caption = "From each row to each column; darker is slower. The median is "
    caption += f"{format_link_rate(median) if rates else format_seconds(median)}."
    if group > 1:
        caption += f" A cell shows the slowest link between {group} sources and {group} targets."
    title = "Bandwidth" if rates else "Latency"
    return figure(
        title, [tag("div.heat", picture, role="img", aria_label=title), charts.legend(keys)], caption
    )


def _labels(names: Sequence[str], slots: int) -> Iterator[Html]:
    step = 1 if len(names) <= _MAX_NAMES else math.ceil(len(names) / 8)
    for index in range(0, len(names), step):
        name, at = names[index], f"{(index + 0.5) / slots:.2%}"
        # Hosts' names differ at the end of their first part.
        short = (
            name if len(name) <= _LONGEST_NAME or name.replace(".", "").isdigit() else name.partition(".")[0]
        )
        short = short if len(short) <= _LONGEST_NAME else "…" + short[1 - _LONGEST_NAME :]
        yield tag("text", short, x=-6, y=at, dy=4, text_anchor="end")
        yield tag(
            "svg", tag("text", short, x=-6, dy=4, text_anchor="end", transform="rotate(-90)"), x=at, y="100%"
        )
    if step == 1:
        for at in (f"{index / slots:.2%}" for index in range(1, slots)):
            yield tag("line.gap", x1=at, x2=at, y1=0, y2="100%")
            yield tag("line.gap", x1=0, x2="100%", y1=at, y2=at)


def _png(cells: Sequence[bytearray]) -> str:
    """Each cell has many pixels, since some viewers of PDF blur an image that they enlarge."""

    def chunk(kind: bytes, body: bytes) -> bytes:
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    zoom = 512 // len(cells)
    side = zoom * len(cells)
    pixels = b"".join((b"\0" + b"".join(bytes([cell]) * zoom for cell in row)) * zoom for row in cells)
    image = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 3, 0, 0, 0))
    image += chunk(b"PLTE", bytes.fromhex("".join(_SHADES))) + chunk(b"IDAT", zlib.compress(pixels))
    return "data:image/png;base64," + base64.b64encode(image + chunk(b"IEND", b"")).decode()
