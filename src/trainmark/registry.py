"""From names to benchmarks: the built-in ones, and the plug-ins that other packages add."""

import importlib
from typing import TYPE_CHECKING

from trainmark.benchmarks.base import Benchmark
from trainmark.core.errors import UsageError, nearest
from trainmark.core.plug_ins import BUILT_IN_PREFIX, installed

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

RUNNABLE = (
    "scaling",
    "gradient-sync",
    "breakdown",
    "memory",
    "recovery",
    "sustained",
    "collectives",
    "links",
    "health",
    "rehearsal",
    "tune",
)
"""The built-ins of `trainmark run`. Each is `benchmark` in benchmarks/NAME/declaration.py, with _ for -."""
_OTHERS = {
    "io": "storage:benchmark",
    "io-plan": "storage:requirements",
    "plan": "plan:benchmark",
    "profile": "profile:benchmark",
    "hosts": "hosts:benchmark",
}
_OWN_COMMANDS = ("plan", "profile")
WITH_SETTINGS = ("accept", *RUNNABLE)
"""The built-ins that share the top-level keys. If two have the same key, the later one's is stored."""
BUILT_IN = (*WITH_SETTINGS, *_OTHERS)
"""Every built-in name that a result can hold, in the order in which reports show them."""


def built_in(name: str) -> Benchmark:
    folder, _, attribute = _OTHERS.get(name, f"{name.replace('-', '_')}:benchmark").partition(":")
    benchmark: Benchmark = getattr(
        importlib.import_module(f"trainmark.benchmarks.{folder}.declaration"), attribute
    )
    return benchmark


def plug_ins() -> "dict[str, EntryPoint]":
    return installed("trainmark.benchmarks")


def is_plug_in(typed: str) -> bool:
    """Tell what a name that the user typed means, or raise UsageError. A plug-in wins over a built-in."""
    if not typed.startswith(BUILT_IN_PREFIX) and typed in plug_ins():
        return True
    if typed.removeprefix(BUILT_IN_PREFIX) in RUNNABLE:
        return False
    if typed in WITH_SETTINGS or typed in _OWN_COMMANDS:
        raise UsageError(f"{typed} is a command of its own; use trainmark {typed}")
    guess = nearest(typed, [*RUNNABLE, *plug_ins()])
    hint = f"did you mean {guess}?" if guess else "trainmark list shows those that exist"
    raise UsageError(f"unknown benchmark {typed!r}; {hint}")


def load_plug_in(name: str) -> Benchmark:
    """Only the named plug-in is imported, so a broken one harms no other."""
    entry = plug_ins()[name]
    source = f"the plug-in {name} ({entry.value})"
    try:
        benchmark = entry.load()
    except Exception as error:
        raise UsageError(f"{source} cannot be loaded: {type(error).__name__}: {error}") from error
    if not isinstance(benchmark, Benchmark):
        raise UsageError(f"{source} is a {type(benchmark).__name__}, not a trainmark.plugin.Benchmark")
    return benchmark
