"""The metrics of `gradient-sync`, each with the label `ranks`."""

from trainmark.benchmarks.common.training import BATCH_SHARE as BATCH_SHARE
from trainmark.core.result import CheckDef, MetricDef

BYTES = MetricDef("gradient_bytes", "bytes", "What a rank hands to collectives in a step, after compression")
MESSAGES = MetricDef("gradient_messages", "count", "The collectives that carry those bytes")
SYNC_TIME = MetricDef(
    "sync_time",
    "seconds",
    "Those collectives with nothing else running: all-reduces for DDP, reduce-scatters for FSDP",
    title="Sync time",
    better="lower",
    noise="job",
)
EXPOSED_TIME = MetricDef(
    "exposed_sync_time",
    "seconds",
    "Forward and backward with communication, minus the same without. Noise can make it negative",
    title="Exposed sync time",
    near_zero=True,
)
OVERHEAD = MetricDef(
    "communication_overhead",
    "fraction",
    "Exposed time / the whole synchronised step, with its update",
    title="Communication overhead",
    better="lower",
    near_zero=True,
    count_from=("exposed_sync_time", 1),
)
CORRECT = CheckDef("gradients_correct", "Gradients correct", "Every gradient is the mean of the ranks' own")
