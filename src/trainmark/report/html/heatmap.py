"""Heat maps. The cells are one small PNG, so the page stays small however many hosts there are."""

import base64
import bisect
import math
import struct
import zlib
from collections.abc import Iterator, Sequence

from trainmark.core.blocks import HeatMap
from trainmark.core.units import format_rate, format_seconds, short_names
from trainmark.report.html import charts
from trainmark.report.html.markup import Html, figure, tag

_MAX_CELLS = 64
_MAX_NAMES = 16
_SLOWER = (1.1, 1.4, 2.0, 4.0)
"""The limits of the shades, as multiples of the usual. They are fixed, so that an even network is pale."""
_LONGER = (1.5, 2.5, 5.0, 10.0)
"""The limits for times, which vary more between healthy links than rates do."""
_SHADES = ("ffffff", "dbe7f3", "f5c26b", "e07b39", "a8322d", "3d0c11")
"""The first is for what was not measured. They darken in turn, and so keep their order in grey."""


def heat_map(chart: HeatMap) -> Html:
    rows, rates = chart.rows, chart.unit != "seconds"
    show, factors = (format_rate, _SLOWER) if rates else (format_seconds, _LONGER)
    usual = _usual(chart)
    group = math.ceil(len(rows) / _MAX_CELLS)
    cells = [bytearray(math.ceil(len(rows) / group)) for _ in range(0, len(rows), group)]
    for source, row in enumerate(rows):
        line = cells[source // group]
        for target, value in enumerate(row):
            if value is not None:
                shade = 1 + bisect.bisect(factors, usual / value if rates else value / usual)
                line[target // group] = max(line[target // group], shade)
    limits = [show(usual / each if rates else usual * each) for each in factors]
    better, worse = ("over", "under") if rates else ("under", "over")
    words = [f"{better} {limits[0]}", *(f"{worse} {each}" for each in limits)]
    keys = [
        (tag("rect.bar", width=24, height=12, fill=f"#{shade}"), text)
        for shade, text in zip(_SHADES[1:], words, strict=True)
    ]
    names = short_names(chart.names, charts.LONGEST_NAME)
    image = tag("image", href=_png(cells), width="100%", height="100%", preserveAspectRatio="none")
    svg = tag("svg", image, _labels(names, len(cells) * group), width="100%", height="100%")
    caption = "From each row to each column. Darker is slower, which alone proves no fault."
    links = (
        (value, source, target)
        for source, row in zip(chart.names, rows, strict=True)
        for target, value in zip(chart.names, row, strict=True)
        if value is not None
    )
    slowest, start, end = min(links) if rates else max(links)
    caption += f" The usual link has {show(usual)}. The slowest has {show(slowest)}, from {start} to {end}."
    if group > 1:
        caption += f" A cell shows the slowest link between {group} sources and {group} targets."
    plot = tag(
        "div.heat", svg, role="img", aria_label=chart.title, style=f"--names: {charts.name_room(names)}px"
    )
    return figure(chart.title, [plot, charts.legend(keys)], caption)


def _usual(chart: HeatMap) -> float:
    """The median, without as many of the slowest links as one end has. Of four ends, that is half of them."""
    values = (value for row in chart.rows for value in row if value is not None)
    fastest_first = sorted(values, reverse=chart.unit != "seconds")
    return fastest_first[max(0, len(fastest_first) - 2 * (len(chart.rows) - 1)) // 2]


def _labels(names: Sequence[str], slots: int) -> Iterator[Html]:
    step = 1 if len(names) <= _MAX_NAMES else math.ceil(len(names) / 8)
    for index, short in list(enumerate(names))[::step]:
        at = f"{(index + 0.5) / slots:.2%}"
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
