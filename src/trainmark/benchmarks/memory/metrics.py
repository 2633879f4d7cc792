"""The metrics of `memory`, each with the label `ranks`. In a pipeline, a rank's also have its `stage`."""

from dataclasses import replace

from trainmark.benchmarks.common import tokens
from trainmark.benchmarks.common.tokens import MFU as MFU
from trainmark.benchmarks.common.training import BATCH_SHARE as BATCH_SHARE
from trainmark.core.result import MetricDef

NOISE_BYTES = 16 * 2**20  # resident memory moves by a few blocks from one run to the next

TOKENS_PER_SECOND = replace(tokens.TOKENS_PER_SECOND, noise=None)  # too few steps for `compare` to judge
PEAK = MetricDef(
    "peak_memory",
    "bytes",
    "On a CPU, the growth of the resident memory of a `rank`, without mapped files. On a GPU, all memory "
    "in use on the device. For an emulated `llm`, only what the emulator holds between steps",
    title="Peak memory of a rank",
    better="lower",
    noise="exact",
    min_change=NOISE_BYTES,
)
ALLOCATOR_PEAK = MetricDef(
    "allocator_peak_memory",
    "bytes",
    "On a GPU, the peak of the rank's own tensors",
    better="lower",
    noise="exact",
    min_change=NOISE_BYTES,
)
ESTIMATE = MetricDef(
    "estimated_memory",
    "bytes",
    "For `llm`, the peak of the tensors of a `rank` as calculated from the shape and the layout",
    title="Estimated tensors",
)
IMBALANCE = MetricDef(
    "memory_imbalance",
    "fraction",
    "(max - min) / max of the peaks of one pipeline stage's ranks, in the stage where that is largest. "
    "The divisor is at least 16 MiB",
    title="Memory imbalance",
    better="lower",
    noise=None,
    near_zero=True,
)
