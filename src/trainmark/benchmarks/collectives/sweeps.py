"""Which message sizes a job times, and how far the default sweep goes on GPUs."""

from dataclasses import dataclass

from trainmark.benchmarks.collectives.operations import buffer_bytes
from trainmark.benchmarks.collectives.settings import DEFAULT_MAX_SIZE, GPU_MAX_SIZE, Options

LONGEST_CALL_S = 1.0
"""The default sweep on GPUs ends before a size whose calls would take longer."""


@dataclass(frozen=True)
class Sweep:
    """One operation and data type, at rising message sizes."""

    operation: str
    datatype: str
    ranks: int
    sizes: list[int]
    may_end_early: bool
    """The user did not choose the largest size, so sizes that are too large or too slow are left out."""

    def buffer_bytes(self, size_bytes: int) -> int:
        return buffer_bytes(self.operation, size_bytes, self.ranks)

    def reason_to_end(self, done: int, call_s: float, spare_bytes: int) -> str | None:
        """Say why no size should follow the first `done`, given the time of a call at the last of them."""
        if not self.may_end_early or done in (0, len(self.sizes)):
            return None
        last, following = self.sizes[done - 1 : done + 1]
        if self.buffer_bytes(following) > spare_bytes:
            return "a larger message does not fit in the GPUs' free memory"
        if following > DEFAULT_MAX_SIZE and call_s * following / last > LONGEST_CALL_S:
            return f"a larger message would take over {LONGEST_CALL_S:g} s"
        return None


def plan_sweeps(options: Options, ranks: int, *, to_gpu_size: bool) -> list[Sweep]:
    """With `to_gpu_size`, `GPU_MAX_SIZE` takes the place of `max_size`."""
    if to_gpu_size:
        options = options.model_copy(update={"max_size": GPU_MAX_SIZE})
    return [
        Sweep(operation, datatype, ranks, options.message_sizes(operation, ranks, datatype), to_gpu_size)
        for operation, datatype in options.sweeps
    ]
