"""The task that the supervisor sends to a new rank: a pickled call, and the environment to run it in."""

import io
import marshal
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType

import cloudpickle

from trainmark.cluster.spawner import rank_environment
from trainmark.core.errors import UsageError


@dataclass(frozen=True)
class ProcessState:
    """What a child of the supervisor would inherit now. The fork server's own copy may be out of date."""

    environment: dict[str, str]
    folder: str
    import_path: list[str]
    argv: list[str]

    @classmethod
    def current(cls) -> "ProcessState":
        return cls(rank_environment(), os.getcwd(), list(sys.path), list(sys.argv))  # noqa: PTH109


@dataclass(frozen=True)
class Placement:
    address: str = "127.0.0.1"
    """The address at which the rank's peers can reach it."""
    clock_offset_s: float = 0.0
    largest_host: int = 1
    """The largest number of ranks on any host of the job."""
    cpus: frozenset[int] | None = None
    """The CPUs that a launcher bound the rank to."""


@dataclass(frozen=True)
class Task:
    extra_variables: dict[str, str]
    cuda: bool
    timeout_s: float
    group: bool
    """Whether the ranks form a process group. Without one they need no torch."""
    debug_log: bool
    call: bytes = b""
    """The pickle of `(function, args)`. The rank calls `function(rank, *args)`."""
    collectives: bool = True
    ticks: bool = True
    """Whether the function reports its progress. A user's function does not, so its CPU time counts."""
    shares_gpus: bool = False
    captures_nccl_log: bool = False
    process_state: ProcessState | None = None
    """If this is None, the rank keeps the state of its fork server."""
    batch_scheduling: bool = False
    placement: Placement = Placement()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: object) -> object:
        # cloudpickle drops the name of the file that code came from, which a rank's traceback needs.
        if isinstance(obj, CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


def pack_call(function: Callable[..., object], args: tuple[object, ...]) -> bytes:
    """Pickle a call. Code that a new process cannot import, as in a script or a notebook, goes by value."""
    names = {getattr(item, "__module__", None) for item in (function, *args) if callable(item)}
    registered = cloudpickle.list_registry_pickle_by_value()
    by_value = [
        sys.modules[name]
        for name in names - registered
        if isinstance(name, str) and name in sys.modules and not _importable(name)
    ]
    for module in by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        with io.BytesIO() as file:
            _Pickler(file).dump((function, args))
            return file.getvalue()
    except Exception as error:
        raise UsageError(
            f"the function or its arguments cannot be sent to the ranks: {error}; "
            "make such objects inside the function"
        ) from error
    finally:
        for module in by_value:
            cloudpickle.unregister_pickle_by_value(module)


def _importable(name: str) -> bool:
    """Return False for a module that was loaded by its path, as pytest's importlib mode loads tests."""
    top = name.partition(".")[0]
    finders = [finder for finder in sys.meta_path if "pytest" not in type(finder).__module__]
    return any(finder.find_spec(top, None) for finder in finders)
