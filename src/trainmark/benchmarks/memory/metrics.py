"""The metrics of `memory`, each with the label `ranks`."""

from trainmark.benchmarks.common.training import BATCH_SHARE as BATCH_SHARE
from trainmark.core.result import MetricDef

_ALLOCATOR_NOISE_BYTES = 16 * 2**20  # resident memory moves by a few blocks from one run to the next

PEAK = MetricDef(
    "peak_memory",
    "bytes",
    "On a CPU, the growth of the resident memory of a `rank`. On a GPU, all memory in use on the device",
    title="Peak memory of a rank",
    better="lower",
    noise="exact",
    min_change=_ALLOCATOR_NOISE_BYTES,
)
ALLOCATOR_PEAK = MetricDef(
    "allocator_peak_memory",
    "bytes",
    "On a GPU, the peak of the rank's own tensors",
    better="lower",
    noise="exact",
    min_change=_ALLOCATOR_NOISE_BYTES,
)
IMBALANCE = MetricDef(
    "memory_imbalance",
    "fraction",
    "(max - min) / max of the ranks' peaks",
    title="Memory imbalance",
    better="lower",
    noise=None,
    near_zero=True,
)
