"""Tell whether training has diverged, so that its state does not replace the last good checkpoint."""

import math
from collections.abc import Iterator

import torch

from trainmark.training.engine import Engine
from trainmark.training.torchapi import tensors_in

_PLACES = ("the loss", "the model's state", "the optimizer's state")


class Divergence:
    """A step that fp16's loss scaler skips is no divergence: only its gradients overflow."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # An attention mask, or the range of a quantisation observer, rightly starts with infinities.
        self._may_be_infinite = {name for name, values in self._model_state() if values.isinf().any()}

    def find(self, loss: float) -> str | None:
        """Say what is not finite on some rank, if anything is. Every rank must call this."""
        model = (
            values.isnan() if name in self._may_be_infinite else ~values.isfinite()
            for name, values in self._model_state()
        )
        optimizer = (
            ~_values(each).isfinite() for each in tensors_in(list(self._engine.optimizer.state.values()))
        )
        by_place = self._engine.peers.gather(
            not math.isfinite(loss), *(any(flags.any() for flags in part) for part in (model, optimizer))
        )
        return next((place for place, by_rank in zip(_PLACES, by_place, strict=True) if any(by_rank)), None)

    def _model_state(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, each in self._engine.module.state_dict().items():
            if isinstance(each, torch.Tensor):
                yield name, _values(each)


def _values(tensor: torch.Tensor) -> torch.Tensor:
    """Return the stored values, in a layout and a type that `isfinite` takes."""
    if tensor.is_quantized or tensor.element_size() == 1:
        return torch.zeros(0)
    return tensor if tensor.layout == torch.strided else tensor.to_sparse().coalesce().values()
