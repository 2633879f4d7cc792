"""The true peak of a rank's tensors in a step of the llm engine, to hold the memory estimate against."""

import gc
import weakref

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainmark.benchmarks.common.trainers import build_llm_trainer
from trainmark.parallel import memory
from trainmark.parallel.job import LlmJob
from trainmark.training.models.spec import TrainingSpec


def _storages(values):
    plain = (each for each in values if type(each) in (torch.Tensor, torch.nn.Parameter))
    return weakref.WeakSet(each.untyped_storage() for each in plain if not each.is_meta)


class _LiveTensors(TorchDispatchMode):
    """After each operation, adds up the storages that are alive. FSDP resizes some, so each is asked anew."""

    def __init__(self, storages):
        super().__init__()
        self.peak_bytes, self._storages = 0, storages

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # DTensor then runs the operation on its local tensors
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self._storages |= _storages(tree_leaves(result))
            self.peak_bytes = max(self.peak_bytes, sum(each.nbytes() for each in self._storages))
        return result


def _peak_of_step(trainer):
    with _LiveTensors(_storages(gc.get_objects())) as live:
        trainer.step()
    return live.peak_bytes


def peak_and_estimate(rank, settings, ranks):
    """The first step is not measured, since the optimizer makes its state at the end of it.

    On a busy machine a collective's buffer is sometimes freed late. That only adds to a step's peak, so the
    least of several steps counts.
    """
    gc.freeze()  # so that the tensors of earlier jobs are not found
    trainer = build_llm_trainer(rank, TrainingSpec(settings), ranks)
    trainer.step()
    peak_bytes = min(_peak_of_step(trainer) for _ in range(4))
    job, own = trainer.engine.job, trainer.engine.groups.rank
    return peak_bytes, memory.estimate(job, own, settings.optimizer, on_cpu=True).total_bytes


def peaks_and_estimates(rank, layouts):
    return [peak_and_estimate(rank, settings, rank.world_size) for settings in layouts]


def allocated_and_estimate(rank, settings):
    """The allocator's peak is None if the GPU is too small."""
    estimated_bytes = memory.estimate(LlmJob.of(settings, 1), 0, settings.optimizer).total_bytes
    if torch.cuda.mem_get_info(rank.device)[0] < 1.2 * estimated_bytes:
        return None, estimated_bytes
    rank.time(build_llm_trainer(rank, TrainingSpec(settings), 1).step, repeat=2)
    return torch.cuda.max_memory_allocated(rank.device), estimated_bytes
