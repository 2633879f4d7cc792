"""The metrics of `gradient-sync`, each with the label `ranks`."""

from trainmark.benchmarks.common.training import BATCH_SHARE as BATCH_SHARE
from trainmark.core.result import CheckDef, MetricDef

BYTES = MetricDef(
    "gradient_bytes",
    "bytes",
    "The bytes that a rank passes to collectives in a step, after compression and with FSDP's padding",
)
MESSAGES = MetricDef("gradient_messages", "count", "The number of gradient collectives in a step")
SYNC_TIME = MetricDef(
    "sync_time",
    "seconds",
    "The time of a step's all-reduces (DDP) or reduce-scatters (FSDP) with nothing else running",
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
    "`exposed_sync_time` / the time of a whole step, including the optimizer step",
    title="Communication overhead",
    better="lower",
    near_zero=True,
    count_from=("exposed_sync_time", 1),
)
CORRECT = CheckDef(
    "gradients_correct", "Gradients correct", "Every gradient equals the mean of the ranks' local gradients"
)
