"""Building HTML so that text stays text: every `str` is escaped, and only an `Html` is markup."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;"})
_VOID = ("meta", "link", "wbr")
_MAX_ROWS = 400


@dataclass(frozen=True)
class Html:
    source: str


Content: TypeAlias = "Html | str | Iterable[Content] | None"


def tag(name: str, /, *content: Content, **attributes: object) -> Html:
    """`name` may carry classes, as in `p.note`. In an attribute's name, `_` stands for `-`."""
    name, *classes = name.split(".")
    named = attributes | ({"class": " ".join(classes)} if classes else {})
    start = name + "".join(f' {key.replace("_", "-")}="{_source(str(each))}"' for key, each in named.items())
    return Html(f"<{start}>" if name in _VOID else f"<{start}>{_source(content)}</{name}>")


def _source(content: Content) -> str:
    if isinstance(content, Html):
        return content.source
    if isinstance(content, str):
        return _CONTROL.sub("?", content).translate(_ENTITIES)
    return "".join(map(_source, content or ()))


def table(rows: Sequence[Sequence[Content]], kind: str = "figures") -> Html | None:
    """The first row is the headings, and the first column the names. A wide one scrolls by itself."""
    if len(rows) < 2:
        return None
    titles, *body = rows
    head = tag("thead", tag("tr", (tag("th", each, scope="col") for each in titles))) if any(titles) else None
    lines = (
        tag("tr", tag("th", name, scope="row"), (tag("td", each) for each in cells))
        for name, *cells in body[:_MAX_ROWS]
    )
    return tag("div.scroll", tag(f"table.{kind}", head, tag("tbody", lines)), left_out(len(body), _MAX_ROWS))


def left_out(count: int, shown: int) -> Html | None:
    return note(f"{count - shown:,} more are in result.json.") if count > shown else None


def note(text: str) -> Html:
    return tag("p.note", text)


def folded(title: str, *content: Content) -> Html:
    return tag("details", tag("summary", title), content)


def section(title: str, *content: Content, flag: Content = None) -> Html | None:
    """A section without content is left out."""
    body = _source(content)
    return tag("section", tag("h2", title, flag), Html(body)) if body else None


def figure(title: str, chart: Content, caption: str = "") -> Html:
    return tag("figure", tag("h3", title), chart, tag("figcaption", caption) if caption else None)


def side_by_side(*figures: Content) -> Html | None:
    body = _source(figures)
    return tag("div.grid", Html(body)) if body else None
