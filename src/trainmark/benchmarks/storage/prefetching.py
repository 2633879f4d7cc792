"""How much of an epoch the readers may fetch during its first step, which utilization leaves out."""

from trainmark.benchmarks.storage.epoch_stats import PhaseStats
from trainmark.workload.phases import Phase
from trainmark.workload.schema import Workload

_NOTABLE_SHARE = 0.25


def holds_all(workload: Workload, phase: Phase) -> bool:
    """Whether a rank's readers have room for all the batches of an epoch, so that none waits for a step."""
    return phase.steps <= workload.reader.read_threads * workload.reader_depth


def notable_batches(workload: Workload, phase: Phase, sums: PhaseStats) -> int:
    """The batches that a rank's readers and their queues may fetch early, or 0 if those are few."""
    reader, total = workload.reader, sums.total
    ahead = reader.read_threads * workload.reader_depth
    if reader.queue_depth > 1:
        ahead += workload.readers * (2 * reader.queue_depth * total.steps // max(1, sums.reads.count))
    return ahead if total.bytes_read and ahead > max(2, _NOTABLE_SHARE * phase.steps) else 0
