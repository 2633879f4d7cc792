"""What a package needs to add a benchmark, a format, a store or a loader. docs/plugins.md has examples."""

from typing import TYPE_CHECKING

from trainmark.analysis.stats import timing
from trainmark.analysis.targets import Target
from trainmark.benchmarks.base import Benchmark, Context, Needs
from trainmark.core.blocks import BarChart, HeatMap, Line, LineChart, Point, Table, Text, points
from trainmark.core.result import Check, CheckDef, Finding, Metric, MetricDef, Samples
from trainmark.data.content import Content
from trainmark.data.feed import Batch, Feed
from trainmark.data.formats.base import Format
from trainmark.data.loaders.base import Loader
from trainmark.data.stores.base import Store
from trainmark.data.stores.queues import Source

if TYPE_CHECKING:
    from trainmark.cluster.worker.rank import Rank

__all__ = [
    "BarChart",
    "Batch",
    "Benchmark",
    "Check",
    "CheckDef",
    "Content",
    "Context",
    "Feed",
    "Finding",
    "Format",
    "HeatMap",
    "Line",
    "LineChart",
    "Loader",
    "Metric",
    "MetricDef",
    "Needs",
    "Point",
    "Rank",
    "Samples",
    "Source",
    "Store",
    "Table",
    "Target",
    "Text",
    "points",
    "timing",
]


def __getattr__(name: str) -> object:
    if name != "Rank":
        raise AttributeError(f"module 'trainmark.plugin' has no attribute {name!r}")
    from trainmark.cluster.worker.rank import Rank  # it imports torch, which a format does not need

    return Rank
