"""The metrics of `io`. Most have the label `phase`, and those of one epoch also `epoch`."""

from trainmark.core.result import CheckDef, MetricDef

# The totals are judged, and not single epochs or the trials of --find-max, which have the label `ranks`.
_TOTALS: dict[str, str | None] = {"epoch": None, "ranks": None}

UTILIZATION = MetricDef(
    "accelerator_utilization",
    "fraction",
    "Compute time / elapsed time in the counted steps; the mean of the ranks",
    better="higher",
    noise="steps",
    judged_labels=_TOTALS,
)
THROUGHPUT = MetricDef(
    "throughput",
    "samples/s",
    "All samples / `elapsed_time`",
    better="higher",
    noise="steps",
    judged_labels=_TOTALS,
)
STEADY_THROUGHPUT = MetricDef("steady_throughput", "samples/s", "The same over the counted steps alone")
ELAPSED_TIME = MetricDef("elapsed_time", "seconds", "The whole epoch, on the slowest rank")
STEPS = MetricDef("steps", "count", "The steps of one rank")
SAMPLES = MetricDef("samples", "count", "The samples of all ranks")
DROPPED_SAMPLES = MetricDef("dropped_samples", "count", "The samples that were not read")
STEP_OVERHEAD = MetricDef(
    "step_overhead", "seconds", "What a step takes beyond its wait, compute and barrier"
)
BYTES_READ = MetricDef("bytes_read", "bytes", "Bytes as reads returned them, with headers and indexes")
READ_BANDWIDTH = MetricDef("read_bandwidth", "bytes/s", "`bytes_read` / `elapsed_time`")
AMPLIFICATION = MetricDef("read_amplification", "ratio", "`bytes_read` / the samples' share of their files")
CLIENT_CPU = MetricDef("client_cpu_per_gib", "s/GiB", "CPU time of the ranks and their workers / GiB read")
CACHED = MetricDef("cached_fraction", "fraction", "The share of the bytes read that came from the page cache")
FETCHED_BYTES = MetricDef("fetched_bytes", "bytes", "What the kernel took from storage, with its read-ahead")
RETRIES = MetricDef("retries", "count", "Requests to an object store that were made again")
BATCH_WAIT = MetricDef("batch_wait", "seconds", "Each wait for a batch")
READ_LATENCY = MetricDef("read_latency", "seconds", "Each read. A file's first read includes opening it")

GENERATED_FILES = MetricDef("generated_files", "count", "The files that this run wrote")
GENERATED_BYTES = MetricDef("generated_bytes", "bytes", "Their size")
GENERATE_BANDWIDTH = MetricDef(
    "generate_bandwidth", "bytes/s", "Their size / the time", better="higher", noise="unknown", optional=True
)

CHECKPOINTS = MetricDef("checkpoints", "count", "The checkpoints that were saved, or loaded")
CHECKPOINT_BYTES = MetricDef("checkpoint_bytes", "bytes", "The tensors of one checkpoint")
CHECKPOINT_FILE_BYTES = MetricDef("checkpoint_file_bytes", "bytes", "Its files, with their framing")
CHECKPOINT_TIME = MetricDef(
    "checkpoint_time", "seconds", "One checkpoint, on the slowest rank", better="lower", noise="spread"
)
CHECKPOINT_BANDWIDTH = MetricDef(
    "checkpoint_bandwidth",
    "bytes/s",
    "All the tensors' bytes / all the time",
    better="higher",
    noise="spread",
    source="checkpoint_time",
)
BLOCKED_TIME = MetricDef("checkpoint_blocked_time", "seconds", "How long a save held up the training")
MAKING_SHARE = MetricDef(
    "checkpoint_making_share", "fraction", "The share of a save spent waiting for its bytes"
)

MAX_ACCELERATORS = MetricDef(
    "max_accelerators",
    "count",
    "The most that `--find-max` found to be fed",
    better="higher",
    noise="unknown",
)

PROFILING = [
    *(
        MetricDef(f"cpu_{state}", "fraction", "With profiling, that share of a `host`'s CPU time")
        for state in ("user", "nice", "system", "iowait", "steal", "idle")
    ),
    *(
        MetricDef(f"disk_{name}", unit, "With profiling, the mean on a `device`")
        for way in ("read", "write")
        for name, unit in ((f"{way}_bandwidth", "bytes/s"), (f"{way}_rate", "requests/s"))
    ),
    MetricDef("disk_queue_length", "count", "With profiling, the mean on a `device`"),
]
PHASE_CHECKS = {
    "train": CheckDef("accelerator_utilization", "Utilization", "Training reaches `metric.au`", ">="),
    "eval": CheckDef("eval_accelerator_utilization", "Evaluation", "Evaluation reaches `metric.au`", ">="),
}
FED = CheckDef("max_accelerators", "Accelerators fed", "The search reached the storage's limit, or `-n`")
