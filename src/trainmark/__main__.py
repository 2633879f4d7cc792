"""The programs' first lines: what must happen before the slow imports."""

import contextlib
import gc
import importlib
import signal
import sys

from trainmark.cluster import spawner
from trainmark.core import streams

_STARTS_NO_RANKS = {"--plan", "-h", "--help", "--cfg", "-c", "--version"}


def main() -> None:
    _run("main", "main", loads=sys.argv[1:2] == ["io"])


def dlio_benchmark() -> None:
    _run("dlio", "benchmark", loads=True)


def _run(module: str, function: str, *, loads: bool) -> None:
    try:  # so that Ctrl-C during the imports is quiet too
        streams.reserve_closed()
        if loads and _STARTS_NO_RANKS.isdisjoint(sys.argv):
            with contextlib.suppress(OSError):  # the run tries again, and reports it
                spawner.start_early(spawner.LOADING_LIBRARIES)  # it imports on another core meanwhile
        gc.set_threshold(50_000)  # imports make many objects that all stay
        getattr(importlib.import_module(f"trainmark.cli.{module}"), function)()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        gc.freeze()  # spares the exit a last collection


if __name__ == "__main__":
    main()
