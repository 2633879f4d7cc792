"""The `report` command."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.console import Console

from trainmark.cli.saved import own_folder, samples_of, write_output
from trainmark.core.errors import UsageError, one_line
from trainmark.core.folder import REPORT, RESULT, SAMPLES, load, replacing
from trainmark.core.result import Result
from trainmark.report import csv, junit, markdown, trace
from trainmark.report.console import plain

_TEXTS = {"markdown": markdown.render, "csv": csv.render, "junit": junit.render}
_FORMATS = ("html", *_TEXTS, "trace")


def export(run: Path, kind: str, out: Path | None) -> None:
    if kind not in _FORMATS:
        raise UsageError(f"--format {kind} must be one of {', '.join(_FORMATS)}")
    result = load(run)
    if kind == "html":
        folder = own_folder(run)
        out = out or (folder / REPORT if folder else run.with_suffix(".html"))
        with _writing(out, run):
            from trainmark.report.html import page

            try:
                page.write(result if folder else result.model_copy(update={"folder": None}), out)
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                raise UsageError(
                    f"{run} is damaged: its metrics or settings are not as a run saves them "
                    f"({one_line(error)}); --format csv shows what it holds"
                ) from None
    else:
        pieces = _trace(run, result) if kind == "trace" else [_TEXTS[kind](result)]
        if out is None:
            write_output(pieces)
        else:
            with _writing(out, run):
                _save(pieces, out)
    if result.status != "complete":
        _say(f"Note: the run's status is {result.status}, so this holds only what had finished.")
    if out:
        _say(f"Saved {out}")


def _trace(run: Path, result: Result) -> Iterator[str]:
    """Render the trace. The samples are read twice, to find any damage before anything is written."""
    whole, damage = 0, None
    try:
        for _ in samples_of(run):
            whole += 1
    except UsageError as error:
        damage = error
    is_empty = not any(trace.tracks(result, itertools.islice(samples_of(run), whole)))
    if damage and (result.status == "complete" or is_empty):  # a run that was cut off may end in a torn line
        raise damage
    if damage:
        _say(f"Note: {damage}. The trace ends there.")
    if is_empty:
        _say("Note: the trace is empty. Only scaling, sustained, and io without --find-max save steps.")
    return trace.render(result, itertools.islice(samples_of(run), whole))


@contextlib.contextmanager
def _writing(out: Path, run: Path) -> Iterator[None]:
    target = Path(os.path.realpath(out))
    try:
        if target.is_dir():
            raise UsageError(f"{out} is a folder; give -o a file")
        if {out.name.lower(), target.name.lower()} & {RESULT, SAMPLES} or target == run.resolve():
            raise UsageError(f"-o {out} would replace a run's own file; choose another name")
        yield
    except OSError as error:
        raise UsageError(f"cannot write {out}: {error.strerror}") from None


def _save(pieces: Iterable[str], out: Path) -> None:
    # A pipe or a device, such as /dev/stdout, must be written to and not replaced.
    special = out == Path("/dev/stdout") or (out.exists() and not out.is_file())
    with out.open("a", encoding="utf-8") if special else replacing(Path(os.path.realpath(out))) as file:
        file.writelines(pieces)


def _say(text: str) -> None:
    Console(stderr=True).print(plain(text, "dim"), soft_wrap=True)
