"""The metrics of `rehearsal`. The measured ones have the label `ranks`, and the projected ones `job`."""

from trainmark.benchmarks.common import time_parts
from trainmark.benchmarks.common.tokens import MFU as MFU
from trainmark.benchmarks.common.tokens import TOKENS_PER_SECOND as TOKENS_PER_SECOND
from trainmark.core.result import CheckDef, MetricDef

PARTS = time_parts.titles(
    "compute", "data", "communication", "checkpoint", "recovery", "redo", "other", "bubble"
)
PARTS["compute"] = "Kept compute"
"""The parts of the wall time, with their titles. Only a job with a pipeline has the last."""

WALL_TIME = MetricDef("wall_time", "seconds", "The time from when the ranks are first ready to the last step")
TIME_SPENT = MetricDef("time_spent", "seconds", "Each `part` of the wall time")
GOODPUT = MetricDef(
    "goodput",
    "fraction",
    "Compute time of the steps that no failure undid / wall time",
    better="higher",
    noise="unknown",
)
FAILURES = MetricDef("failures", "count", "The ranks that were lost")
KEPT_STEPS = MetricDef("kept_steps", "count", "The steps that no failure undid")
CHECKPOINT_BYTES = MetricDef("checkpoint_bytes", "bytes", "The size of one checkpoint")
CHECKPOINT_TIME = MetricDef(
    "checkpoint_time", "seconds", "The time to write one checkpoint", better="lower", noise="spread"
)
RESTART_TIME = MetricDef(
    "restart_time",
    "seconds",
    "The time from a failure until the ranks have a batch again",
    better="lower",
    noise="spread",
)
PROJECTED_GOODPUT = MetricDef(
    "projected_goodput",
    "fraction",
    "An upper bound on goodput, calculated from the rehearsed costs or those that `projection` sets. "
    "With `job=rehearsed`, it only shows how well the formula fits this run",
    title="Projected goodput (upper bound)",
)
BEST_INTERVAL = MetricDef(
    "recommended_checkpoint_interval", "seconds", "The checkpoint interval with the highest projected goodput"
)
RESUMED = CheckDef(
    "resumed_in_place", "Resumed in place", "After each restart, the job read the same samples"
)
