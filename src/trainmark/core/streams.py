"""Standard streams that are closed, full or have lost their reader must not cost a run."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


def reserve_closed() -> None:
    """Occupy a closed descriptor 0, 1 or 2, or the next socket would get its number and the output with it.

    Standard output is opened for reading, so that writing to it still fails.
    """
    for descriptor, flags in enumerate((os.O_RDONLY, os.O_RDONLY, os.O_WRONLY)):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, flags), True)


class Output(io.FileIO):
    """A stream that drops what it cannot write, and keeps the first error."""

    error: OSError | None = None

    def write(self, data: "ReadableBuffer", /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.error = self.error or error
            return memoryview(data).nbytes


@contextlib.contextmanager
def never_failing(errors: str) -> Iterator[Output]:
    """Make `sys.stdout` and `sys.stderr` into Outputs, unless the caller has redirected them.

    This yields standard output. `errors` is the encoder's, for a terminal that is not UTF-8.
    """
    reserve_closed()
    out, err = Output(1, "w", closefd=False), Output(2, "w", closefd=False)

    def text(raw: Output, original: io.TextIOWrapper | None) -> io.TextIOWrapper:
        encoding = original.encoding if original else None
        return io.TextIOWrapper(io.BufferedWriter(raw), encoding, errors, line_buffering=True)

    if sys.stdout is sys.__stdout__:
        sys.stdout = text(out, sys.__stdout__)
    if sys.stderr is sys.__stderr__:
        sys.stderr = text(err, sys.__stderr__)
    try:
        yield out
    finally:
        sys.stdout.flush()
