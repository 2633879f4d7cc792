"""Text for the terminal. It is built as `Text`, so that what a user typed is never read as markup."""

import re
from collections.abc import Iterable

from rich.table import Column, Table
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(text: str, style: str = "") -> Text:
    """Keep the text as it is, except for control characters, which could steer the terminal."""
    return Text(_CONTROL.sub("?", text), style)


def error_line(message: str) -> Text:
    return Text.assemble(("Error: ", "bold red"), plain(message))


def labelled(lines: Iterable[tuple[str, str]]) -> Table:
    """Lay out texts that wrap beside their labels."""
    table = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 1))
    for label, text in lines:
        table.add_row(label and f"{label}:", plain(text))
    return table
