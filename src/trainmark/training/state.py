"""A trainer's state: saving it, restoring it, and telling whether two are bit-identical."""

import hashlib
import math
from dataclasses import dataclass, field
from pathlib import Path

import torch

from trainmark.training.benchmark_trainer import BenchmarkTrainer
from trainmark.training.torchapi import local_part

_MOMENTUM = "momentum_buffer"
_SAMPLED = 16


@dataclass(frozen=True)
class Fingerprint:
    weights: str
    optimizer: str
    finite: bool
    sample: tuple[float, ...] = field(compare=False)
    """Some of the momentum, which holds the gradient of every step so far."""

    def is_near(self, other: "Fingerprint", tolerance: float) -> bool:
        return math.dist(self.sample, other.sample) <= tolerance * math.hypot(*self.sample)


def save(trainer: BenchmarkTrainer, folder: Path, rank: int, steps_done: int) -> Path | None:
    """Under DDP rank 0 writes for all. Under FSDP each rank writes its shards. Returns the file, if any."""
    if rank == 0 or trainer.settings.strategy == "fsdp":
        state = {
            "steps_done": steps_done,
            "weights": _weights(trainer),
            "momentum": _momentum(trainer),
            "scaler": trainer.scaler.state_dict(),
        }
        torch.save(state, path := file_of(trainer, folder, rank))
        return path
    return None


def restore(trainer: BenchmarkTrainer, folder: Path, rank: int) -> int:
    """Load what `save` wrote, and return the number of steps that were done by then."""
    state = torch.load(file_of(trainer, folder, rank), map_location="cpu", weights_only=True)
    for name, tensor in _weights(trainer).items():
        tensor.copy_(state["weights"][name])
    for name, weight in trainer.model.module.named_parameters():
        if name in state["momentum"]:
            trainer.optimizer.state[weight][_MOMENTUM] = momentum = torch.empty_like(weight)
            local_part(momentum).copy_(state["momentum"][name])
    trainer.scaler.load_state_dict(state["scaler"])
    return int(state["steps_done"])


def fingerprint(trainer: BenchmarkTrainer) -> Fingerprint:
    weights, momentum = _weights(trainer), _momentum(trainer)
    # Buffers are left out here: an attention mask may rightly hold infinities.
    finite = all(local_part(weight).isfinite().all() for weight in trainer.model.module.parameters())
    flat = (tensor.flatten() for tensor in momentum.values())
    sample = tuple(value for each in flat for value in each[:: 1 + len(each) // _SAMPLED].tolist())
    return Fingerprint(
        _digest(weights), _digest(momentum) + repr(trainer.scaler.state_dict()), finite, sample
    )


def file_of(trainer: BenchmarkTrainer, folder: Path, rank: int) -> Path:
    return folder / f"checkpoint-{rank if trainer.settings.strategy == 'fsdp' else 0}.pt"


def _weights(trainer: BenchmarkTrainer) -> dict[str, torch.Tensor]:
    module = trainer.model.module
    return {
        name: local_part(tensor) for name, tensor in (*module.named_parameters(), *module.named_buffers())
    }


def _momentum(trainer: BenchmarkTrainer) -> dict[str, torch.Tensor]:
    return {
        name: local_part(momentum)
        for name, weight in trainer.model.module.named_parameters()
        if (momentum := trainer.optimizer.state.get(weight, {}).get(_MOMENTUM)) is not None
    }


def _digest(tensors: dict[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in tensors.items():
        digest.update(name.encode())
        if tensor.numel():
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
