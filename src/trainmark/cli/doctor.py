"""What `trainmark doctor` prints."""

import json

from rich.console import Console
from rich.table import Column, Table

from trainmark.report.terminal import plain
from trainmark.suite.doctor import examine

_STYLES = {"ok": "green", "note": "yellow", "problem": "bold red"}


def print_examination(as_json: bool) -> bool:
    """Whether there is no problem."""
    signs, console = list(examine()), Console(highlight=False)
    if as_json:
        console.out(json.dumps([sign._asdict() for sign in signs], indent=1), highlight=False)
    else:
        table = Table.grid(
            Column(no_wrap=True), Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2)
        )
        for sign in signs:
            text = sign.message + f"\nTry: {sign.remedy}" * bool(sign.remedy)
            table.add_row(plain(sign.state.upper(), _STYLES[sign.state]), sign.subject, plain(text))
        console.print(table)
    return all(sign.state != "problem" for sign in signs)
