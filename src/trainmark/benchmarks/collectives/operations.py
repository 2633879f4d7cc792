"""The collectives that can be measured, and their sizes, by the conventions of nccl-tests."""

from typing import Literal, get_args

from trainmark.core.units import WIDTHS

Operation = Literal[
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "broadcast",
    "reduce",
    "all_to_all",
    "all_to_all_uneven",
    "gather",
    "scatter",
    "send_recv",
    "barrier",
]
DataType = Literal["fp32", "fp16", "bf16", "fp64", "int8", "uint8", "int32", "int64"]

OPERATIONS: tuple[Operation, ...] = get_args(Operation)


_SHARED = ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")
_SHARE_MULTIPLE_BYTES = 16


def operation_named(word: object) -> object:
    """Accept the names of nccl-tests too, such as `allreduce` and `alltoallv`."""
    bare = "".join(filter(str.isalpha, str(word).lower()))
    known = {name.replace("_", ""): name for name in OPERATIONS} | {"alltoallv": "all_to_all_uneven"}
    return known.get(bare, word)


def shares(operation: str, ranks: int) -> int:
    """The number of equal parts in a message. An uneven all-to-all sends 1, 2, ... of them to its peers."""
    if operation == "all_to_all_uneven":
        return ranks * (ranks + 1) // 2
    return ranks if operation in _SHARED else 1


def real_size(operation: str, asked_bytes: int, ranks: int, datatype: str) -> int:
    """Round a message size down to whole elements, and its parts to multiples of 16 bytes."""
    parts = shares(operation, ranks)
    unit = parts * _SHARE_MULTIPLE_BYTES if parts > 1 else WIDTHS[datatype]
    return asked_bytes // unit * unit


def buffer_bytes(operation: str, size_bytes: int, ranks: int) -> int:
    """The most memory that a rank needs for what it sends and what it receives."""
    if operation in ("all_to_all", "all_to_all_uneven", "send_recv"):
        return 2 * size_bytes
    return size_bytes + size_bytes // ranks if operation in _SHARED else size_bytes


def bus_factor(operation: str, ranks: int) -> float:
    """Bus bandwidth / algorithm bandwidth. Bus bandwidth can be compared with a link's rate."""
    if operation == "all_reduce":
        return 2 * (ranks - 1) / ranks
    return (ranks - 1) / ranks if shares(operation, ranks) > 1 else 1.0
