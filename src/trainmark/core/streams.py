"""Standard streams that are closed, full, stalled or have lost their reader must not cost a run."""

import contextlib
import io
import os
import stat
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainmark.core.stalls import Deadline

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_BUFFER_BYTES = 256 << 10


def reserve_closed() -> None:
    """Occupy a closed descriptor 0, 1 or 2, or the next socket would get its number and the output with it.

    Standard output is opened for reading, so that writing to it still fails.
    """
    for descriptor, flags in enumerate((os.O_RDONLY, os.O_RDONLY, os.O_WRONLY)):
        try:
            os.get_inheritable(descriptor)  # unlike fstat, this does not ask the file system
        except OSError:
            os.set_inheritable(os.open(os.devnull, flags), True)


class Output(io.FileIO):
    """A stream that drops what it cannot write, and keeps the first error."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self.error: OSError | None = None
        # A batch job's log may be on the file system that stalls. A pipe's reader may take its time.
        self.deadline = Deadline("it") if stat.S_ISREG(os.fstat(descriptor).st_mode) else None

    def write(self, data: "ReadableBuffer", /) -> int:
        try:
            return self.deadline.run(super().write, bytes(data)) if self.deadline else super().write(data)
        except OSError as error:
            self.error = self.error or error
            return memoryview(data).nbytes


@contextlib.contextmanager
def never_failing(errors: str) -> Iterator[Output]:
    """Make `sys.stdout` and `sys.stderr` into Outputs, unless the caller has redirected them.

    This yields standard output. `errors` is the encoder's, for a terminal that is not UTF-8.
    """
    reserve_closed()
    out, err = Output(1), Output(2)

    def text(raw: Output, original: io.TextIOWrapper | None) -> io.TextIOWrapper:
        encoding = original.encoding if original else None
        return io.TextIOWrapper(io.BufferedWriter(raw, _BUFFER_BYTES), encoding, errors, line_buffering=True)

    if sys.stdout is sys.__stdout__:
        sys.stdout = text(out, sys.__stdout__)
    if sys.stderr is sys.__stderr__:
        sys.stderr = text(err, sys.__stderr__)
    try:
        yield out
    finally:
        out.deadline = err.deadline = None  # no thread can be started while Python exits
