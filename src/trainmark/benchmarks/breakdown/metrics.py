"""The metrics of `breakdown`, each with the label `ranks`."""

from trainmark.benchmarks.common.tokens import MFU as MFU
from trainmark.benchmarks.common.tokens import TOKENS_PER_SECOND as TOKENS_PER_SECOND
from trainmark.benchmarks.common.training import BATCH_SHARE as BATCH_SHARE
from trainmark.benchmarks.memory.metrics import ALLOCATOR_PEAK as ALLOCATOR_PEAK
from trainmark.benchmarks.memory.metrics import PEAK as PEAK
from trainmark.core.result import CheckDef, MetricDef

STEP_TIME = MetricDef(
    "step_time",
    "seconds",
    "The time of a step that all ranks begin together, on the rank that ends last",
    better="lower",
)
TIME_SPENT = MetricDef(
    "time_spent",
    "seconds",
    "Each `part` of a step, as a mean over ranks. Waiting for a late peer counts as what made it late",
    near_zero=True,
)
STAGE_TIME = MetricDef(
    "stage_time",
    "seconds",
    "Each `part` of a step as the ranks of a pipeline `stage` saw it. `idle` is their wait for other stages",
    near_zero=True,
)
STRAGGLER_TIME = MetricDef(
    "straggler_time",
    "seconds",
    "The part of `compute` that is a wait for ranks that compute more slowly than the others of their stage",
    near_zero=True,
)
MESSAGE_BYTES = MetricDef(
    "message_bytes",
    "bytes",
    "The bytes that the busiest rank hands to the collectives of one `axis` and `op` in a step",
)
ESTIMATED_MEMORY = MetricDef(
    "estimated_memory",
    "bytes",
    "What the tensors of a rank of each pipeline `stage` need on a GPU. It is calculated, not measured",
)
CORRECT = CheckDef(
    "layout_correct",
    "Layout correct",
    "A small `llm` in the same layout has the loss and gradients of one process. Emulated runs leave it out",
)
