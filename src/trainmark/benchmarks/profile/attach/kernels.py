"""What the names in a trace of the torch profiler mean. The reader of trace files shares this."""

from __future__ import annotations

import re

_COMMUNICATES = re.compile(r"nccl|rccl|msccl|nvshmem|multimem_all_|(one|two)_shot_all_reduce", re.IGNORECASE)
_COPIES = re.compile(r"(hip)?Mem(cpy|set)|Copy(Host|Device)To|FillBuffer|__amd_rocclr_(copy|fill)Buffer")
_OPS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "send": "send_recv",
}
_WIDTHS = (("double", 8), ("long", 8), ("float8", 1), ("half", 2), ("16", 2), ("char", 1), ("bool", 1))
BACKENDS = ("gloo:", "nccl:", "mpi:", "ucc:")
"""The annotation of a collective begins with one of these."""


def kind_of_kernel(name: str) -> str:
    """Return `communication`, `memory` or `compute`."""
    return "memory" if _COPIES.match(name) else "communication" if _COMMUNICATES.search(name) else "compute"


def message(annotation: str, shapes: list[list[int]], dtypes: list[str]) -> tuple[str, int] | None:
    """The operation of a collective's annotation, and the bytes of its input, if it moves any."""
    words = annotation.replace("_", "").lower()
    op = next((name for word, name in _OPS.items() if word in words), None)
    size_bytes = 0
    for shape, dtype in zip(shapes, dtypes):
        count = next((width for word, width in _WIDTHS if word in dtype.lower()), 4)
        for length in shape:
            count *= length
        size_bytes += count
    return (op, size_bytes) if op and size_bytes else None
