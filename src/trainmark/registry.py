"""From names to benchmarks: the built-in ones, and those that other packages add."""

import importlib
from collections.abc import Iterable
from importlib.metadata import EntryPoint, entry_points

from trainmark.benchmarks.base import Benchmark, Context, Observation
from trainmark.core.errors import UsageError, nearest
from trainmark.core.settings import Settings

ENTRY_POINT_GROUP = "trainmark.benchmarks"

BUILT_IN = {
    "scaling": "Throughput, step time and efficiency at each size",
    "gradient-sync": "Gradient synchronisation, and the part that a step waits for",
    "memory": "Each rank's peak memory, and the imbalance",
    "recovery": "Time from a killed or hung rank to the next step",
    "sustained": "Throughput, drift and memory growth under steady load",
    "collectives": "Latency and bandwidth of each collective, over a sweep of sizes",
    "links": "Bandwidth and latency between every pair of hosts, and the slow ones",
    "rehearsal": "The whole job with its data, checkpoints and failures: goodput",
    "tune": "The fastest bucket size, compression and accumulation, and their gain",
}


def module_name(built_in: str) -> str:
    name = built_in.replace("-", "_")
    return f"trainmark.benchmarks.{name}.measure"


def plug_ins() -> dict[str, EntryPoint]:
    return {
        entry.name: entry for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda e: e.name)
    }


def find(name: str) -> Benchmark:
    """Only the named plug-in is imported, so a broken one harms no other."""
    if name in BUILT_IN:

        def run(context: Context) -> Iterable[Observation]:
            observations: Iterable[Observation] = importlib.import_module(module_name(name)).run(context)
            return observations

        return Benchmark(summary=BUILT_IN[name], run=run)
    entries = plug_ins()
    if name in entries:
        return load_plug_in(entries[name])
    guess = nearest(name, [*BUILT_IN, *entries])
    hint = f"did you mean {guess}?" if guess else "trainmark list shows those that exist"
    raise UsageError(f"unknown benchmark {name!r}; {hint}")


def load_plug_in(entry: EntryPoint) -> Benchmark:
    source = f"the plug-in {entry.name} ({entry.value})"
    if entry.name in BUILT_IN or entry.name in Settings.model_fields:
        raise UsageError(f"{source} has the name of a built-in benchmark or setting; rename its entry point")
    try:
        benchmark = entry.load()
    except Exception as error:
        raise UsageError(f"{source} cannot be loaded: {type(error).__name__}: {error}") from error
    if not isinstance(benchmark, Benchmark):
        raise UsageError(f"{source} is a {type(benchmark).__name__}, not a trainmark.plugin.Benchmark")
    return benchmark
