"""Heat maps. The cells are one small PNG, so the page stays small however many hosts there are."""

import base64
import bisect
import math
import statistics
import struct
import zlib
from collections.abc import Iterator, Sequence

from trainmark.core.blocks import HeatMap
from trainmark.core.units import format_rate, format_seconds
from trainmark.report.html import charts
from trainmark.report.html.markup import Html, figure, tag

_MAX_CELLS = 64
_MAX_NAMES = 16
_LONGEST_NAME = 12
_SLOWER = (1.15, 1.4, 2.0, 4.0)
"""The limits of the shades, as multiples of the median. They are fixed, so that an even network is pale."""
_SHADES = ("ffffff", "dbe7f3", "f5c26b", "e07b39", "a8322d", "3d0c11")
"""The first is for what was not measured. They darken in turn, and so keep their order in grey."""


def heat_map(chart: HeatMap) -> Html:
    rows, rates = chart.rows, chart.unit != "seconds"
    show = format_rate if rates else format_seconds
    median = statistics.median(value for row in rows for value in row if value is not None)
    group = math.ceil(len(rows) / _MAX_CELLS)
    cells = [bytearray(math.ceil(len(rows) / group)) for _ in range(0, len(rows), group)]
    for source, row in enumerate(rows):
        line = cells[source // group]
        for target, value in enumerate(row):
            if value is not None:
                shade = 1 + bisect.bisect(_SLOWER, median / value if rates else value / median)
                line[target // group] = max(line[target // group], shade)
    limits = [show(median / each if rates else median * each) for each in _SLOWER]
    better, worse = ("over", "under") if rates else ("under", "over")
    words = [f"{better} {limits[0]}", *(f"{worse} {each}" for each in limits)]
    keys = [
        (tag("rect.bar", width=24, height=12, fill=f"#{shade}"), text)
        for shade, text in zip(_SHADES[1:], words, strict=True)
    ]
    image = tag("image", href=_png(cells), width="100%", height="100%", preserveAspectRatio="none")
    svg = tag("svg", image, _labels(chart.names, len(cells) * group), width="100%", height="100%")
    caption = f"From each row to each column; darker is slower. The median is {show(median)}."
    if group > 1:
        caption += f" A cell shows the slowest link between {group} sources and {group} targets."
    plot = tag("div.heat", svg, role="img", aria_label=chart.title)
    return figure(chart.title, [plot, charts.legend(keys)], caption)


def _labels(names: Sequence[str], slots: int) -> Iterator[Html]:
    step = 1 if len(names) <= _MAX_NAMES else math.ceil(len(names) / 8)
    for index in range(0, len(names), step):
        name, at = names[index], f"{(index + 0.5) / slots:.2%}"
        # Host names differ at the end of the part before the first dot.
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
