"""The metrics of `plan`. All are forecasts. `row` counts from 0, in a file's order or the best first."""

from trainmark.core.result import MetricDef

CAVEAT = "forecast"
MOST_DETAILED_ROWS = 100


def _forecast(name: str, unit: str, definition: str, title: str = "") -> MetricDef:
    return MetricDef(name, unit, definition, title, noise=None)


STEP_TIME = _forecast("step_time", "seconds", "The time of a step of one `row`")
TOKENS_PER_SECOND = _forecast("tokens_per_second", "tokens/s", "The tokens in a step / `step_time`")
MFU = _forecast(
    "mfu", "fraction", "As `run` counts it, against the accelerator's peak at that precision", "MFU"
)
PEAK_MEMORY = _forecast("peak_memory", "bytes", "The most that the fullest rank allocates")
MEMORY_SHARE = _forecast(
    "memory_share", "fraction", "`peak_memory` / the accelerator's memory. Up to 90% fits"
)
TIME_SPENT = _forecast(
    "time_spent",
    "seconds",
    f"Each `part` of a step, as in `breakdown`, for the first {MOST_DETAILED_ROWS} rows",
)
GOODPUT = _forecast(
    "goodput", "fraction", "The time of the steps that no failure undoes / the wall time, in the long run"
)
TRAINING_TIME = _forecast("training_time", "seconds", "`tokens` / (`tokens_per_second` x `goodput`)")
COST = _forecast("cost", "money", "`training_time` in hours x ranks x `price`, in the currency of `price`")
CHECKPOINT_INTERVAL = _forecast(
    "checkpoint_interval", "seconds", "The training time between the first row's checkpoints"
)
STORAGE_BANDWIDTH = _forecast(
    "storage_bandwidth", "bytes/s", "What the first row needs for each `use`: `data` or `checkpoint`"
)
RATE_BY_SIZE = _forecast(
    "kept_tokens_per_second",
    "tokens/s",
    "`tokens_per_second` x `goodput` of the best layout on so many `ranks`",
)
TIME_BY_SIZE = _forecast(
    "best_training_time", "seconds", "The `training_time` of the best layout on so many `ranks`"
)
COST_BY_SIZE = _forecast("best_cost", "money", "The `cost` of the best layout on so many `ranks`")
TIME_SAVED = _forecast(
    "time_saved",
    "fraction",
    "The share of the training time that a `change` saves, in the layout that is then best",
)
FIT_ERROR = _forecast(
    "calibration_error",
    "fraction",
    "The mean error of the measured steps, each forecast from the others alone",
)

CHANGES = {
    "network": "twice the network's bandwidth",
    "memory": "twice the GPUs' memory",
    "checkpoints": "checkpoints twice as fast",
    "failures": "half as many failures",
}
