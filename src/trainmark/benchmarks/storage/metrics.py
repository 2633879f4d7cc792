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
STEADY_THROUGHPUT = MetricDef("steady_throughput", "samples/s", "Samples / time, in the counted steps only")
ELAPSED_TIME = MetricDef("elapsed_time", "seconds", "The time of the whole epoch, on the slowest rank")
STEPS = MetricDef("steps", "count", "The steps of one rank")
SAMPLES = MetricDef("samples", "count", "The samples of all ranks")
DROPPED_SAMPLES = MetricDef("dropped_samples", "count", "The samples that were not read")
STEP_OVERHEAD = MetricDef("step_overhead", "seconds", "Step time - (wait for the batch + compute + barrier)")
BYTES_READ = MetricDef("bytes_read", "bytes", "The bytes that reads returned, including headers and indexes")
READ_BANDWIDTH = MetricDef(
    "read_bandwidth",
    "bytes/s",
    "`bytes_read` / (`elapsed_time` + the time that readers used during checkpoints)",
    side_by_side=True,
)
REQUEST_RATE = MetricDef(
    "request_rate",
    "requests/s",
    "At a point of a sweep, the reads of all ranks / the time of `read_bandwidth`",
    better="higher",
    noise="steps",
)
AMPLIFICATION = MetricDef("read_amplification", "ratio", "`bytes_read` / the samples' share of their files")
CLIENT_CPU = MetricDef("client_cpu_per_gib", "s/GiB", "CPU time of the ranks and their workers / GiB read")
CACHED = MetricDef(
    "cached_fraction",
    "fraction",
    "The share of the bytes read that came from the page cache",
    side_by_side=True,
)
FETCHED_BYTES = MetricDef(
    "fetched_bytes", "bytes", "The bytes that the kernel fetched from storage, including read-ahead"
)
RETRIES = MetricDef(
    "retries", "count", "The requests to an object store that were retried", side_by_side=True
)
BATCH_WAIT = MetricDef("batch_wait", "seconds", "The time that a step waits for its batch")
READ_LATENCY = MetricDef(
    "read_latency",
    "seconds",
    "The time of one read. A file's first read includes opening it",
    side_by_side=True,
)
IN_FLIGHT = MetricDef(
    "requests_in_flight",
    "count",
    "The mean number of all ranks' reads in flight: the sum of `read_latency` / the time of `read_bandwidth`",
    side_by_side=True,
)

GENERATED_FILES = MetricDef("generated_files", "count", "The files that this run wrote")
GENERATED_BYTES = MetricDef("generated_bytes", "bytes", "The size of the files that this run wrote")
GENERATE_BANDWIDTH = MetricDef(
    "generate_bandwidth",
    "bytes/s",
    "`generated_bytes` / the time to write and sync them",
    better="higher",
    noise="unknown",
    optional=True,
)

CHECKPOINTS = MetricDef("checkpoints", "count", "The checkpoints that were saved, or loaded")
CHECKPOINT_BYTES = MetricDef("checkpoint_bytes", "bytes", "The size of the tensors in one checkpoint")
CHECKPOINT_FILE_BYTES = MetricDef(
    "checkpoint_file_bytes", "bytes", "The size of one checkpoint's files, including headers"
)
CHECKPOINT_TIME = MetricDef(
    "checkpoint_time",
    "seconds",
    "The time of one checkpoint, on the slowest rank",
    better="lower",
    noise="spread",
)
CHECKPOINT_BANDWIDTH = MetricDef(
    "checkpoint_bandwidth",
    "bytes/s",
    "Total bytes of the tensors / total time",
    better="higher",
    noise="spread",
    source="checkpoint_time",
)
BLOCKED_TIME = MetricDef("checkpoint_blocked_time", "seconds", "How long a save held up the training")
MAKING_SHARE = MetricDef(
    "checkpoint_making_share",
    "fraction",
    "The share of a save spent waiting for random bytes to be generated",
)

MAX_ACCELERATORS = MetricDef(
    "max_accelerators",
    "count",
    "The most accelerators that `--find-max` found the storage to feed",
    better="higher",
    noise="unknown",
)

PROFILING = [
    *(
        MetricDef(
            f"cpu_{state}",
            "fraction",
            "With profiling, the share of a `host`'s CPU time in this state, in the timed spans",
        )
        for state in ("user", "nice", "system", "iowait", "steal", "idle")
    ),
    *(
        MetricDef(f"disk_{name}", unit, "With profiling, the mean on a `device` in the timed spans")
        for way in ("read", "write")
        for name, unit in ((f"{way}_bandwidth", "bytes/s"), (f"{way}_rate", "requests/s"))
    ),
    MetricDef("disk_queue_length", "count", "With profiling, the mean on a `device` in the timed spans"),
]
PHASE_CHECKS = {
    "train": CheckDef(
        "accelerator_utilization", "Utilization", "Utilization in training reaches `metric.au`", ">="
    ),
    "eval": CheckDef(
        "eval_accelerator_utilization", "Evaluation", "Utilization in evaluation reaches `metric.au`", ">="
    ),
}
UNDERSTOOD = CheckDef(
    "workload_keys", "Workload keys", "`dlio_benchmark` ignored no key that might change the workload"
)
FED = CheckDef("max_accelerators", "Accelerators fed", "The search reached the storage's limit, or `-n`")
