"""Save and restore real training state. `Trainer`, `recovery` and `rehearsal` all go through here."""

import errno
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch

from trainmark.core.errors import RecoveryError, ResourceError, RunError, UsageError
from trainmark.training import torchapi
from trainmark.training.engine import Engine
from trainmark.training.strategies import Sharded

FILE = "trainmark-checkpoint.pt"
_FORMAT = 1
_NOT_PLAIN = -1


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class Checkpointer:
    """The checkpoint in one folder: the model, the optimizer, the loss scaler and the objects in `kept`.

    `index` numbers the ranks that use this folder, which are one host's if the hosts share no storage. Under
    DDP the first of them writes one file for all. Under FSDP each writes its own shards.
    """

    def __init__(self, engine: Engine, folder: Path, index: int, kept: Sequence[Stateful] = ()) -> None:
        self._engine, self._is_sharded = engine, isinstance(engine.shared, Sharded)
        self._parts: list[Stateful] = [engine.module, engine.optimizer, engine.scaler, *kept]
        self.file = folder / (f"trainmark-checkpoint-{index}.pt" if self._is_sharded else FILE)
        self.writes = self._is_sharded or index == 0

    def save(self, *, together: bool = True, **extra: Any) -> None:
        """Replace the checkpoint atomically, and sync it. Every rank calls this.

        With `together`, the ranks wait for each other, and all of them raise if one could not write.
        """
        code, peers = 0, self._engine.peers
        try:
            code = self._write(extra) if self.writes else 0
        except (OSError, RuntimeError) as error:  # torch wraps the error of a write in one of its own
            cause = error if isinstance(error, OSError) else error.__context__
            if not isinstance(cause, OSError):
                raise
            code = cause.errno or errno.EIO
        codes = enumerate(map(int, peers.gather(code)[0])) if together else [(peers.rank, code)]
        for rank, code in codes:
            if code == _NOT_PLAIN:
                raise UsageError(
                    "a state_dict of the model, the optimizer or an object in keep holds more than "
                    "tensors and plain values, so its checkpoint could not be loaded safely"
                )
            if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise ResourceError(
                    rank, f"space in {self.file.parent}", "give checkpoints a folder with more room"
                )
            if code:
                raise RunError(f"cannot write {self.file}: {os.strerror(code)}")

    def read(self) -> dict[str, Any]:
        """Read the file into host memory. Beside what `restore` needs, it has the extra values of `save`."""
        try:
            state = torch.load(self.file, map_location="cpu", weights_only=True)
        except Exception as error:
            raise RecoveryError(
                f"{self.file} is damaged or unreadable ({type(error).__name__}); remove it to start afresh"
            ) from error
        if not isinstance(state, dict) or state.get("format") != _FORMAT:
            raise RecoveryError(f"{self.file} is not a checkpoint that this version of trainmark reads")
        return state

    def restore(self, state: dict[str, Any], *, model_only: bool = False) -> None:
        if len(state["parts"]) != len(self._parts):
            raise RecoveryError(f"{self.file} was saved with another number of objects in keep")
        saved = self._resharded(*state["parts"]) if self._is_sharded else state["parts"]
        for part, own in zip(self._parts[:1] if model_only else self._parts, saved, strict=False):
            try:
                part.load_state_dict(own)
            except (RuntimeError, ValueError, KeyError) as error:
                raise RecoveryError(
                    f"{self.file} does not fit this {type(part).__name__}; give checkpoints another folder "
                    f"to start afresh ({' '.join(str(error).split())[:300]})"
                ) from error

    def _write(self, extra: dict[str, Any]) -> int:
        parts = [part.state_dict() for part in self._parts]
        parts[1:] = torchapi.plain_scalars(parts[1:])  # as a schedule that uses NumPy leaves in the optimizer
        if self._is_sharded:
            parts = torchapi.map_tensors(torchapi.local_part, parts)
        # The draft always has the same name, so that one which a killed rank left is overwritten.
        draft = self.file.with_name(f".{self.file.name}.draft")
        try:
            with draft.open("wb") as stream:
                torch.save({"format": _FORMAT, "parts": parts, **extra}, stream)
                stream.flush()
                os.fsync(stream.fileno())
            if torch.serialization.get_unsafe_globals_in_checkpoint(draft):
                return _NOT_PLAIN
            draft.replace(self.file)
        finally:
            draft.unlink(missing_ok=True)
        return 0

    def _resharded(self, model: dict[str, Any], optimizer: dict[str, Any], *others: Any) -> list[Any]:
        """Turn the saved local shards back into DTensors that are laid out as their parameters are."""

        def like(weight: Any, saved: Any) -> Any:
            is_shard = torchapi.is_sharded(weight) and torch.is_tensor(saved) and saved.ndim
            if not is_shard:  # a buffer, or a scalar such as Adam's step count
                return saved
            torchapi.local_part(whole := torch.empty_like(weight)).copy_(saved)
            return whole

        current = self._engine.module.state_dict()
        weights = [weight for group in self._engine.optimizer.param_groups for weight in group["params"]]
        states = {
            index: {name: like(weights[index], saved) for name, saved in own.items()}
            for index, own in optimizer["state"].items()
        }
        model = {name: like(current.get(name), saved) for name, saved in model.items()}
        return [model, optimizer | {"state": states}, *others]
