"""The options that several commands share."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer


def parse_path(text: str) -> Path:
    """Typer's own parser would look at the file, with no deadline. The shell leaves the ~ of `--out=~/x`."""
    return Path(os.path.expanduser(text))


def parse_out(text: str) -> Path:
    """Typer keeps the = of `-o=DIR`."""
    return parse_path(text.removeprefix("="))


def from_option(help_text: str) -> Any:
    return typer.Option("--from", metavar="RUN", parser=parse_path, help=help_text)


Ranks = Annotated[
    str | None,
    typer.Option(
        "-n", "--ranks", metavar="N", help="The most ranks, or a list of world sizes such as 1,2,4,8."
    ),
]
Device = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="cuda, cpu, emulated, or auto: cuda if there is a GPU, else emulated."),
]
Out = Annotated[
    Path | None,
    typer.Option("-o", "--out", metavar="DIR", parser=parse_out, help="Default: a new folder under runs/."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a result that --out holds.")]
Config = Annotated[
    Path | None,
    typer.Option(metavar="FILE", parser=parse_path, help="YAML settings; KEY=VALUE overrides them."),
]
Timeout = Annotated[str | None, typer.Option(metavar="TIME", help="How long a rank may be silent.")]
Quick = Annotated[bool, typer.Option("--quick", help="Fewer steps and a shorter duration; all sizes stay.")]
Json = Annotated[bool, typer.Option("--json", help="Put the result alone on standard output.")]
NoReport = Annotated[bool, typer.Option("--no-report", help="Write no report.html.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Log what is done, here and in trainmark.log.")]
ExitZero = Annotated[bool, typer.Option("--exit-zero", help="Turn exits 1 and 4 into 0.")]
