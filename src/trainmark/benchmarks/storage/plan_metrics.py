"""The metrics of `io --plan`. Those of the data set have the label `phase`."""

from trainmark.core.result import MetricDef

FILES = MetricDef("files", "count", "The files of the data set")
DATASET_BYTES = MetricDef(
    "dataset_bytes", "bytes", "Their size; an estimate for jpeg, csv and compressed files"
)
EPOCHS = MetricDef("epochs", "count", "The epochs")
STEPS = MetricDef("steps", "count", "The steps of one rank in an epoch")
SAMPLES = MetricDef("samples", "count", "The samples that all ranks read in an epoch")
DROPPED_SAMPLES = MetricDef("dropped_samples", "count", "The samples that an epoch does not read")
BYTES_READ = MetricDef("bytes_read", "bytes", "What an epoch reads")
EXPECTED_TIME = MetricDef("expected_time", "seconds", "The time of all epochs, if no step waits")
REQUIRED_BANDWIDTH = MetricDef(
    "required_bandwidth", "bytes/s", "The rate at which utilization is `metric.au`"
)
CLIENT_MEMORY = MetricDef("client_memory", "bytes", "`hosts` x `host_memory`")
MLPERF_FILES = MetricDef("mlperf_min_files", "count", "The fewest files that MLPerf's rule allows")
MLPERF_BYTES = MetricDef("mlperf_min_bytes", "bytes", "Their size")
CHECKPOINTS = MetricDef("checkpoints", "count", "The checkpoints to save, or to load")
RANKS = MetricDef("checkpoint_ranks", "count", "The ranks that they are laid out for")
PARAMETERS = MetricDef("parameters", "count", "The model's parameters")
CHECKPOINT_BYTES = MetricDef("checkpoint_bytes", "bytes", "The tensors of one checkpoint")
OPTIMIZER_BYTES = MetricDef("checkpoint_optimizer_bytes", "bytes", "The optimizer's part of them")
RANK_BYTES = MetricDef("checkpoint_rank_bytes", "bytes", "The largest rank's part of them")
CHECKPOINT_FILES = MetricDef("checkpoint_files", "count", "The files of one checkpoint")
SPACE = MetricDef("checkpoint_space", "bytes", "The size of all the checkpoints")
RANK_MEMORY = MetricDef("checkpoint_rank_memory", "bytes", "The memory that a rank needs to write one")
