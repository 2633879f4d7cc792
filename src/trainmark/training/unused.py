"""Parameters that get no gradient in a backward pass, such as those of an expert that was sent no token.

DDP waits for every parameter's gradient. With `find_unused_parameters` it first searches the autograd graph
behind the module's output, and does not wait for those that it does not find. That search misses parameters
that only the loss function uses, and those inside a reentrant checkpoint, whose graph is built during the
backward pass. So neither value of that flag suits every model, and a model cannot be asked which it needs.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from trainmark.core.errors import UsageError
from trainmark.training import torchapi


class UnusedParameters:
    """Runs DDP's backward passes, and afterwards tells it which parameters it need not wait for.

    That is right for every model, but an unused parameter holds up its bucket and all later ones. So a
    wrapper that can search does so from the loss, once a pass has shown unused parameters and no hidden ones.
    """

    def __init__(self, wrapper: DistributedDataParallel, *, allowed: bool) -> None:
        self._wrapper, self._allowed = wrapper, allowed
        self._weights = {name: each for name, each in wrapper.module.named_parameters() if each.requires_grad}
        self._can_search = torchapi.take_over_search(wrapper)
        self._searches = self._hides = False
        self._arrived: set[str] = set()
        self.example: str | None = None
        """The name of a parameter that was unused in some pass."""
        self._nodes = {name: get_gradient_edge(weight).node for name, weight in self._weights.items()}
        for name, node in self._nodes.items():
            hook = node.register_hook(functools.partial(_note_arrival, self._arrived, name))
            weakref.finalize(self, hook.remove)

    def backward(self, loss: torch.Tensor) -> None:
        if self._can_search:
            torchapi.search_from(self._wrapper, loss if self._searches else _touch(self._weights.values()))
        self._arrived.clear()
        loss.backward()
        trained = (name for name, weight in self._weights.items() if weight.requires_grad)
        if self._searches or not (unused := [name for name in trained if name not in self._arrived]):
            return
        if not self._allowed:
            raise unused_error(unused)
        self.example = unused[0]
        if self._can_search and not self._hides:
            self._hides = hides_any(loss, (self._weights[name] for name in self._arrived))
            self._searches = not self._hides
        _touch(self._weights[name] for name in unused).backward()


def unused_error(names: list[str]) -> UsageError:
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return UsageError(
        f"the parameter {names[0]}{more} got no gradient, which DDP does not accept with "
        "find_unused_parameters=false; leave that setting out"
    )


def hides_any(loss: torch.Tensor, used: Iterable[nn.Parameter]) -> bool:
    """Whether a search of the graph behind `loss` misses one of these parameters."""
    found: set[Node | None] = {None}
    waiting = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in found:
            found.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
    return any(get_gradient_edge(weight).node not in found for weight in used)


def _note_arrival(arrived: set[str], name: str, *_: object) -> None:
    arrived.add(name)


class _Touch(torch.autograd.Function):
    """Depends on its inputs and gives them no gradient. DDP's hooks run, and `grad` stays as it is."""

    @staticmethod
    def forward(ctx: Any, *weights: torch.Tensor) -> torch.Tensor:
        ctx.count = len(weights)
        return torch.zeros((), device=weights[0].device)

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[None, ...]:
        return (None,) * int(ctx.count)


def _touch(weights: Iterable[nn.Parameter]) -> torch.Tensor:
    touched: torch.Tensor = _Touch.apply(*weights)  # type: ignore[no-untyped-call]
    return touched
