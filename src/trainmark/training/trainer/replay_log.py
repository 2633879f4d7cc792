"""A Trainer's checkpoint, and the record of its steps by which a restarted program catches up with it.

The program runs again from its first line. Its calls up to the checkpoint are answered from the record, so
that its loader, its schedules and its own lists arrive where they were. The state is loaded at the very call
that saved it, which undoes whatever the program did to it on the way.
"""

import errno
import logging
import math
import os
from array import array
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch

from trainmark.core.errors import RecoveryError, ResourceError, RunError, UsageError
from trainmark.core.units import name_ranks
from trainmark.training.batches import checksum
from trainmark.training.engine import Engine
from trainmark.training.torchapi import plain_scalars

FILE = "trainmark-checkpoint.pt"

_FORMAT = 1
_NOT_PLAIN = -1


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


@dataclass(frozen=True)
class StepMetrics:
    """What a Trainer measured in one step. It is the same on every rank."""

    steps: int
    """Steps done, with this one."""
    loss: float
    """The mean over the global batch."""
    samples: int
    """The size of the global batch."""
    step_s: float
    """The slowest rank's time, from when the last had its batch."""
    compute_s: float
    """The slowest rank's forward and backward passes."""
    sync_s: float
    """What that rank then waited for the averaged gradients."""
    update_s: float
    """The slowest rank's optimizer step."""
    memory_bytes: int
    """The most that any rank held after its backward pass."""

    @property
    def samples_per_s(self) -> float:
        return self.samples / self.step_s


_WIDTH = len(fields(StepMetrics))


class ReplayLog:
    def __init__(self, engine: Engine, kept: Sequence[Stateful], folder: Path | None) -> None:
        self.file = None if folder is None else folder / FILE
        self.steps = 0
        self.calls = 0
        """Saves and staged failures since the last step."""
        self.saved_steps = 0
        self.seed = int(engine.peers.gather(torch.initial_seed() % 2**48)[0][0])
        self._engine = engine
        self._parts: list[Stateful] = [engine.module, engine.optimizer, engine.scaler, *kept]
        self._record = array("d")
        self._pending = self._read(self.file) if self.file else None

    @property
    def replaying(self) -> bool:
        return self.steps < self.saved_steps

    def metrics(self) -> StepMetrics:
        steps, loss, samples, *times_s, memory = self._record[(self.steps - 1) * _WIDTH : self.steps * _WIDTH]
        step_s, compute_s, sync_s, update_s = times_s
        return StepMetrics(int(steps), loss, int(samples), step_s, compute_s, sync_s, update_s, int(memory))

    def end_step(self, metrics: StepMetrics | None) -> None:
        """Without `metrics`, the step was replayed."""
        self._record.extend(astuple(metrics) if metrics else ())
        self.steps, self.calls = self.steps + 1, 0
        if self._pending and not metrics and not self.replaying:
            self._compare_batch(self._pending.get("batch"))

    def _batch_checksum(self) -> float | None:
        """Of the latest global batch."""
        micro_batches = self._engine.micro_batches
        return (
            sum(self._engine.peers.gather(sum(checksum(each.batch) for each in micro_batches))[0])
            if micro_batches
            else None
        )

    def _compare_batch(self, saved: float | None) -> None:
        found = self._batch_checksum()
        if saved and found and not math.isclose(saved, found, rel_tol=1e-9) and self._engine.peers.rank == 0:
            logging.getLogger("trainmark").warning(
                "The batch of step %d is not the one that was trained on, so samples may be repeated or "
                "missed. Give the loader a generator of its own, with a seed.",
                self.steps,
            )

    def count_call(self) -> bool:
        """Note a call that saves. Returns whether it is a new one, as opposed to one that is replayed."""
        self.calls += 1
        if self._pending is None:
            return True
        here, saved = (self.steps, self.calls), (self.saved_steps, int(self._pending["calls"]))
        if here >= saved:
            self.catch_up()
        return here > saved

    def catch_up(self) -> None:
        """Load the checkpoint, if that is still to do."""
        if self._pending is not None:
            self._load(self._parts, self._pending["parts"])
            if self.replaying:
                self.steps, self.calls = self.saved_steps, 0
            self._pending = None

    def save(self) -> None:
        """Rank 0 writes for all, and all raise if it cannot."""
        assert self.file
        code, peers, batch = 0, self._engine.peers, self._batch_checksum()
        if peers.rank == 0:
            try:
                code = self._write(self.file, batch)
            except (OSError, RuntimeError) as error:  # torch wraps the error of a write in one of its own
                cause = error if isinstance(error, OSError) else error.__context__
                if not isinstance(cause, OSError):
                    raise
                code = cause.errno or errno.EIO
        code = int(peers.gather(code)[0][0])
        if code == _NOT_PLAIN:
            raise UsageError(
                "a state_dict of the model, the optimizer or an object in keep holds more than tensors and "
                "plain values, so its checkpoint could not be loaded safely"
            )
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise ResourceError(0, f"space in {self.file.parent}", "give checkpoints a folder with more room")
        if code:
            raise RunError(f"cannot write {self.file}: {os.strerror(code)}")
        self.saved_steps = self.steps

    def _write(self, file: Path, batch: float | None) -> int:
        record = (
            torch.frombuffer(self._record, dtype=torch.float64).clone() if self._record else torch.ones(0)
        )
        parts = [part.state_dict() for part in self._parts]
        parts[1:] = plain_scalars(parts[1:])  # as a schedule that uses NumPy leaves in the optimizer
        state = {"format": _FORMAT, "calls": self.calls, "seed": self.seed, "record": record, "parts": parts}
        state["batch"] = batch
        # Always the same name, so that what a killed rank leaves is used again.
        draft = file.with_name(f".{FILE}.draft")
        try:
            with draft.open("wb") as stream:
                torch.save(state, stream)
                stream.flush()
                os.fsync(stream.fileno())
            if torch.serialization.get_unsafe_globals_in_checkpoint(draft):
                return _NOT_PLAIN
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
        return 0

    def _read(self, file: Path) -> dict[str, Any] | None:
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"checkpoints={file.parent} cannot be made: {error.strerror}") from None
        state: dict[str, Any] | None = None
        if file.exists():
            state = _open(file)
            self._record.frombytes(state["record"].numpy().tobytes())
            self.saved_steps, self.seed = len(self._record) // _WIDTH, state["seed"]
        [found] = self._engine.peers.gather(self.saved_steps if state else -1)
        if others := [rank for rank, steps in enumerate(found) if steps != found[0]]:
            raise RecoveryError(
                f"{file} is not the same for {name_ranks(others)} as for rank 0; "
                "give checkpoints a folder that all hosts share"
            )
        if state:
            if len(state["parts"]) != len(self._parts):
                raise RecoveryError(f"{file} was saved with another number of objects in keep")
            self._load(self._parts[:1], state["parts"][:1])  # for a program that takes no further step
            if self._engine.peers.rank == 0:
                logging.getLogger("trainmark").warning("Resuming after step %d, from %s", found[0], file)
        return state

    def _load(self, parts: Sequence[Stateful], states: Sequence[Any]) -> None:
        for part, state in zip(parts, states, strict=True):
            try:
                part.load_state_dict(state)
            except (RuntimeError, ValueError, KeyError) as error:
                raise RecoveryError(
                    f"{self.file} does not fit this {type(part).__name__}; give checkpoints another folder "
                    f"to start afresh ({' '.join(str(error).split())[:300]})"
                ) from error


def _open(file: Path) -> dict[str, Any]:
    try:
        state = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        raise RecoveryError(
            f"{file} is damaged or unreadable ({type(error).__name__}); remove it to start afresh"
        ) from error
    if not isinstance(state, dict) or state.get("format") != _FORMAT:
        raise RecoveryError(f"{file} is not a checkpoint that this version of trainmark reads")
    return state
