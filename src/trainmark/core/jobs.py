"""What every kind of run has: a device, ranks and a timeout."""

import signal
from typing import Annotated, Literal

from pydantic import Field

from trainmark.core.fields import Count, Duration

Device = Literal["cuda", "cpu", "emulated"]

DEFAULT_TIMEOUT_S = 120.0
MAX_LOCAL_RANKS = 256
CPUS_PER_GPU = 2  # the fewest that a rank needs: one drives the GPU, and one runs NCCL's proxy thread
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

RankCount = Annotated[Count, Field(le=2**20)]
Timeout = Annotated[Duration, Field(ge=1)]
"""Heartbeats come four times a second, so less than a second cannot tell silence from a pause."""


def doublings(largest: int) -> tuple[int, ...]:
    """The world sizes 1, 2, 4, ... up to `largest`, and `largest` itself."""
    return tuple(sorted({2**power for power in range(largest.bit_length())} | {largest}))
