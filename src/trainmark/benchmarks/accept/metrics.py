"""The metrics and the checks of `accept`, beside those of `health`."""

from dataclasses import replace

from trainmark.analysis.verdicts import TRANSPORT
from trainmark.benchmarks.collectives.metrics import CORRECT
from trainmark.benchmarks.health import metrics as health
from trainmark.core.result import CheckDef, MetricDef

HOST_LINK_BANDWIDTH = health.rate(
    "host_link_bandwidth",
    "bytes/s",
    "Links inside hosts",
    "The slowest link from a GPU to another of its host",
)
LINK_BANDWIDTH = MetricDef(
    "link_bandwidth",
    "bytes/s",
    "The median rate from `source` to `target` on one `rail`. Of over 2,048, only the slow are stored",
    "Rails between hosts",
)
RAIL_BANDWIDTH = health.rate(
    "rail_bandwidth",
    "bytes/s",
    "Adapter",
    "What a `host` gives on one `rail`: the lower of its best link for sending and its best for receiving",
)
BUS_BANDWIDTH = health.rate(
    "bus_bandwidth",
    "bytes/s",
    "Bus bandwidth",
    "As in nccl-tests, from the median call. A part of the cluster has the label `host` or `first_host`",
)
STEP_TIME = MetricDef(
    "step_time",
    "seconds",
    "A step of the training, on the `healthy` `hosts`, or on `all` if some are slow",
    better="lower",
    noise="job",
    judged_labels={"hosts": "healthy"},
)
TOKENS_PER_SECOND = MetricDef("tokens_per_second", "tokens/s", "The tokens in a step / the step's time")
MFU = MetricDef("mfu", "fraction", "The model's FLOP/s / the GPUs' dense bf16 peak")

HOST_LINKS = replace(
    health.check_of(HOST_LINK_BANDWIDTH), definition="None is more than `tolerance` below its peers"
)
LINKS, COLLECTIVES = health.check_of(LINK_BANDWIDTH), health.check_of(BUS_BANDWIDTH)
TRAINING = CheckDef("training", "Training", "A language model trains on the hosts, and its loss falls")
CHECKS = (*health.CHECKS, HOST_LINKS, LINKS, COLLECTIVES, CORRECT, TRANSPORT, TRAINING)
