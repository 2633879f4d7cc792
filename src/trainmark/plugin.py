"""What a package needs to add a benchmark. docs/python.md has an example."""

from trainmark.benchmarks.context import Benchmark, Context
from trainmark.cluster.rank import Rank
from trainmark.core.result import Check, Finding, Metric, Samples

__all__ = ["Benchmark", "Check", "Context", "Finding", "Metric", "Rank", "Samples"]
