"""The metrics of `profile`."""

from trainmark.benchmarks.common import time_parts
from trainmark.core.result import MetricDef

PARTS = time_parts.titles(
    "startup", "data", "compute", "communication", "optimizer", "checkpoint", "evaluation", "other"
)
"""The parts of a run, with their titles."""
GPU_PARTS = {
    "compute": "Compute",
    "exposed_communication": "Exposed communication",
    "memory": "Memory copies",
    "idle": "Idle",
}

STEPS = MetricDef("steps", "count", "The optimizer steps. Micro-batches and further optimizers add none")
STEP_TIME = MetricDef(
    "step_time",
    "seconds",
    "The time from the end of a step to the end of the next, with checkpoints and evaluations",
    better="lower",
)
WALL_TIME = MetricDef("wall_time", "seconds", "The time from the start of the command to its end")
SHUTDOWN_TIME = MetricDef(
    "shutdown_time", "seconds", "The part of `other` from the end of the script to the end of the command"
)
EXIT_CODE = MetricDef("exit_code", "count", "That of the command. A negative one is the signal that ended it")
TIME_SPENT = MetricDef(
    "time_spent",
    "seconds",
    "Each `part` of the whole run on one `rank`. A wait for a late rank counts as what made that rank late",
    noise=None,
)
STRAGGLER_TIME = MetricDef(
    "straggler_time", "seconds", "How much of a `rank`'s `time_spent` was a wait for late ranks", noise=None
)
TIME_SHARE = MetricDef(
    "time_share", "fraction", "Each `part`'s share of the time after the first step, as a mean over ranks"
)
STEP_WORK = MetricDef(
    "step_work",
    "seconds",
    "What one `rank` takes for a step without its communication, checkpoints and evaluations",
)
GC_TIME = MetricDef(
    "gc_time",
    "seconds",
    "The part of `other` that is garbage collection, or a wait for it, as a mean over ranks",
)
GPU_TIME = MetricDef(
    "gpu_time",
    "seconds",
    "Each `part` of the time from a `rank`'s first kernel to its last, in the steps that were traced",
    noise=None,
)
OVERLAP = MetricDef(
    "communication_overlap", "fraction", "The share of a `rank`'s communication that runs beside compute"
)
MESSAGE_BYTES = MetricDef(
    "message_bytes", "bytes", "The whole buffers that a rank hands to the collectives of one `op` in a step"
)
TRANSFER_TIME = MetricDef(
    "transfer_time",
    "seconds",
    "The time in a step for which a collective is under way, hidden or not, on the rank that waits least",
)
EXPECTED_TRANSFER_TIME = MetricDef(
    "expected_transfer_time", "seconds", "The time of the same messages at the rates that `--from` measured"
)

STEP_SERIES, STEP_START, STEP_PART = "step_time_series", "step_start", "step_"
"""The names of raw samples. The last is the prefix of a part's name."""
