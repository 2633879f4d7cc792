"""What `trainmark doctor` prints."""

import json

from rich.console import Console
from rich.table import Column, Table

from trainmark.doctor import examine
from trainmark.report.console import plain

_STYLES = {"ok": "green", "note": "yellow", "problem": "bold red"}


def print_examination(as_json: bool) -> bool:
    """Whether there is no problem."""
    found, console = list(examine()), Console(highlight=False)
    if as_json:
        console.out(json.dumps([each._asdict() for each in found], indent=1), highlight=False)
    else:
        table = Table.grid(
            Column(no_wrap=True), Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2)
        )
        for each in found:
            text = each.message + f"\nTry: {each.remedy}" * bool(each.remedy)
            table.add_row(plain(each.state.upper(), _STYLES[each.state]), each.subject, plain(text))
        console.print(table)
    return all(each.state != "problem" for each in found)
