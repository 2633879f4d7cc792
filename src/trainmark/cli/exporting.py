"""The `report` command."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.console import Console

from trainmark.cli.saved import own_folder, samples_of, write_output
from trainmark.compat.loading import load
from trainmark.core import owned, stalls
from trainmark.core.errors import UsageError, one_line
from trainmark.core.folder import IS_OURS, REPORT, RESULT, SAMPLES
from trainmark.core.result import Result
from trainmark.report import csv, junit, markdown, prometheus, trace
from trainmark.report.console import plain

_TEXTS = {
    "markdown": markdown.render,
    "csv": csv.render,
    "junit": junit.render,
    "prometheus": prometheus.render,
}
_FORMATS = ("html", *_TEXTS, "trace")
_DESCRIPTORS = re.compile(r"/dev/std(out|err)|/(dev|proc/self)/fd/\d+")


def export(run: Path, kind: str, out: Path | None) -> None:
    if kind not in _FORMATS:
        raise UsageError(f"--format {kind} must be one of {', '.join(_FORMATS)}")
    result = load(run)
    # A file that -o names is replaced whoever wrote it, as by the shell's >.
    is_ours: owned.IsOurs = owned.any_file
    if kind == "html":
        folder = own_folder(run)
        if out is None:
            out, is_ours = folder / REPORT if folder else run.with_suffix(".html"), IS_OURS[REPORT]
        pieces: Iterable[str] = [_page(run, result if folder else result.model_copy(update={"folder": None}))]
    else:
        pieces = _trace(run, result) if kind == "trace" else [_TEXTS[kind](result)]
    if out is None:
        write_output(pieces)
    else:
        with owned.writing_output(out), contextlib.suppress(BrokenPipeError):  # as after `| head`
            stalls.Deadline("it").run(_save, stalls.ticking(pieces), out, run, is_ours)
    if result.status != "complete":
        _say(f"Note: the run's status is {result.status}, so this holds only what had finished.")
    if out:
        _say(f"Saved {out}")


def _page(run: Path, result: Result) -> str:
    from trainmark.report.html import page

    try:
        return page.render(result)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UsageError(
            f"{run} is damaged: its metrics or settings are not as a run saves them "
            f"({one_line(error)}); --format csv shows what it holds"
        ) from None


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
        _say("Note: the trace is empty. Only scaling, sustained, profile and a plain io save steps.")
    return trace.render(result, itertools.islice(samples_of(run), whole))


def _save(pieces: Iterable[str], out: Path, run: Path, is_ours: owned.IsOurs) -> None:
    target, is_named = Path(os.path.realpath(out)), is_ours is owned.any_file
    if is_named and target.is_dir():
        raise UsageError(f"{out} is a folder; give -o a file")
    if {out.name.lower(), target.name.lower()} & {RESULT, SAMPLES} or target == run.resolve():
        raise UsageError(f"-o {out} would replace a run's own file; choose another name")
    if is_named and (_DESCRIPTORS.fullmatch(str(out)) or (out.exists() and not out.is_file())):
        with out.open("a", encoding="utf-8") as stream:  # a pipe or a device is written to, not replaced
            stream.writelines(pieces)
    else:
        owned.write_text(out, pieces, is_ours)


def _say(text: str) -> None:
    Console(stderr=True).print(plain(text, "dim"), soft_wrap=True)
