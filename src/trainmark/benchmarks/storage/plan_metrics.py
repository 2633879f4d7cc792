"""The metrics of `io --plan`. Those of the data set have the label `phase`."""

from trainmark.core.result import MetricDef

FILES = MetricDef("files", "count", "The files of the data set")
DATASET_BYTES = MetricDef(
    "dataset_bytes",
    "bytes",
    "The size of the data set; an estimate for jpeg, csv, parquet and compressed files",
)
EPOCHS = MetricDef("epochs", "count", "The epochs")
STEPS = MetricDef("steps", "count", "The steps of one rank in an epoch")
SAMPLES = MetricDef("samples", "count", "The samples that all ranks read in an epoch")
DROPPED_SAMPLES = MetricDef("dropped_samples", "count", "The samples that an epoch does not read")
BYTES_READ = MetricDef("bytes_read", "bytes", "The bytes that an epoch reads")
EXPECTED_TIME = MetricDef("expected_time", "seconds", "The time of all epochs, if no step waits")
REQUIRED_BANDWIDTH = MetricDef(
    "required_bandwidth", "bytes/s", "The read bandwidth at which utilization reaches `metric.au`"
)
CLIENT_MEMORY = MetricDef("client_memory", "bytes", "`hosts` x `host_memory`")
MLPERF_FILES = MetricDef("mlperf_min_files", "count", "The fewest files that MLPerf's rule allows")
MLPERF_BYTES = MetricDef(
    "mlperf_min_bytes", "bytes", "The size of the smallest data set that MLPerf's rule allows"
)
CHECKPOINTS = MetricDef("checkpoints", "count", "The checkpoints to save, or to load")
RANKS = MetricDef("checkpoint_ranks", "count", "The world size that the checkpoints are laid out for")
PARAMETERS = MetricDef("parameters", "count", "The model's parameters")
CHECKPOINT_BYTES = MetricDef("checkpoint_bytes", "bytes", "The size of the tensors in one checkpoint")
OPTIMIZER_BYTES = MetricDef(
    "checkpoint_optimizer_bytes", "bytes", "The size of the optimizer state in one checkpoint"
)
RANK_BYTES = MetricDef(
    "checkpoint_rank_bytes", "bytes", "The most bytes that one rank writes in a checkpoint"
)
CHECKPOINT_FILES = MetricDef("checkpoint_files", "count", "The files of one checkpoint")
SPACE = MetricDef("checkpoint_space", "bytes", "The size of all the checkpoints")
RANK_MEMORY = MetricDef(
    "checkpoint_rank_memory", "bytes", "The most memory that a rank needs to write a checkpoint"
)
