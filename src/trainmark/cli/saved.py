"""Find a saved run's samples, and write to standard output. `report` and `compare` both use this."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from trainmark.core.errors import RunError, UsageError
from trainmark.core.folder import RESULT, SAMPLES
from trainmark.core.result import Samples
from trainmark.core.samples import read_samples


def own_folder(run: Path) -> Path | None:
    """Return the run's folder, or None for a renamed result, since the samples beside it are not its own."""
    return run if run.is_dir() else run.parent if run.name == RESULT else None


def samples_folder(run: Path) -> Path:
    if (folder := own_folder(run)) is None:
        raise UsageError(f"{run} comes without its {SAMPLES}; give the run's folder")
    return folder


def samples_of(run: Path) -> Iterator[Samples]:
    yield from read_samples(samples_folder(run))


def write_output(pieces: Iterable[str]) -> None:
    """Write UTF-8, whatever the terminal's encoding, since it is meant for a file or a program."""
    try:
        for piece in pieces:
            sys.stdout.buffer.write(piece.encode())
        sys.stdout.buffer.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the exit would try again
        if not isinstance(error, BrokenPipeError):  # a reader may go, as after `| head`
            raise RunError(f"cannot write to standard output: {error.strerror}") from None
