"""Progress on standard error: a live line on a terminal, and one line for each benchmark in a log."""

import contextlib
import time
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from trainmark.benchmarks import base
from trainmark.report.console import plain

# Drawing takes CPU time from the ranks, so it is rare.
_REDRAW_S = 0.5


@contextlib.contextmanager
def show_progress(console: Console, names: Sequence[str]) -> Iterator[base.Progress]:
    columns = (TimeElapsedColumn(), BarColumn(bar_width=16), TextColumn("{task.description}", markup=False))
    display = Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    task = display.add_task("", total=1)
    current, drawn_at = "", 0.0

    def update(name: str, phase: str, done: float | None) -> None:
        nonlocal current, drawn_at
        title = f"[{names.index(name) + 1}/{len(names)}] {name}" if name in names else name
        if not console.is_interactive:
            if name != current:
                console.print(plain(title))
        elif name != current or time.monotonic() - drawn_at > _REDRAW_S:
            display.update(
                task,
                description=plain(title if phase == name else f"{title}: {phase}").plain,
                completed=min(done or 0, 0.999),
            )
            display.refresh()
            drawn_at = time.monotonic()
        current = name

    with display if console.is_interactive else contextlib.nullcontext():
        yield update
