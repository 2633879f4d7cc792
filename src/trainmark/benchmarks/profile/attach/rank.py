"""What the hooks do when the job calls into torch: leave marks, and count steps and collectives.

Each `before_` method runs before a hooked call, and returns what to run after it, if anything.
"""

from __future__ import annotations

import functools
import itertools
import sys
import threading
import weakref
from typing import Any, Callable, Optional

import torch

from . import ledger
from .protocol import CHECKPOINT, COMMUNICATION, DDP, GC, OPTIMIZER, PROFILER, WORLD
from .timeline import Timeline
from .window import Window

After = Optional[Callable[[], None]]

_MEET_ALL = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")
"""No rank leaves these before the last one has entered."""
_GRADIENTS = "all_reduce of gradients"
_MAX_MODELS, _MAX_LOADERS, _MAX_COUNTS = 256, 64, 256
_TRIAL_BACKWARDS = 2
"""A script may try its model before it makes the optimizer."""


class Rank:
    def __init__(self, window: Window, on_training: Callable[[], None]) -> None:
        self.timeline, self.window = Timeline(), window
        self.thread = threading.get_ident()
        self.is_in_module = False
        self.has_returned_none = False
        """What the hooked call that has just ended did."""
        self.progress = 0
        """It grows with every call that the job makes into a hook."""
        self.position = [0, 0]
        """The batches that it has asked for, and its forward passes."""
        self.waiting: tuple[str, str] | None = None
        """The group and the collective that it is inside of."""
        self.calls: dict[tuple[str, str], int] = {}
        self.counts = dict.fromkeys(("steps", "updates", "backwards", "synced_backwards"), 0)
        self.loaders: dict[int, dict[str, Any]] = {}
        self.strategy = ""
        self.has_optimizer = False
        self.device: torch.device | None = None
        self.world_name, self.world_size = "", 1
        self.has_subgroups = False
        self.depth = 0
        self.is_computing = False
        """A forward pass has begun, and its backward pass has not ended."""
        self._on_training, self._ledger, self._mark = on_training, self.timeline.ledger, self.timeline.mark
        self._model_ids: set[int] = set()
        self._inspected: set[int] = set()
        self._module = 0
        self._loops: set[int] = set()
        """The modules whose call holds a backward pass. They are training loops, and no models."""
        self._backwards = 0
        self._is_in_optimizer = self._is_collecting = self._has_new_gradients = False
        self._ddp_will_sync = self._has_communicated = self._has_reduced = False
        self._last_collective = (WORLD, "a collective")
        self._last_meets_all = False
        self._first_optimizer: Callable[[], object] = lambda: None
        self._other_optimizers: set[int] = set()

    def before(self, part: int, *_: object) -> After:
        return self._begin(self._ledger.begin, part) if self._is_training_thread() else None

    def before_save(self, *_: object) -> After:
        is_pickling = sys._getframe(3).f_globals.get("__name__") == "torch.storage"
        return None if is_pickling else self.before(CHECKPOINT)

    def before_iter(self, arguments: list[Any], _: object) -> After:
        if not self._is_training_thread():
            return None
        loader = arguments[0]
        if len(self.loaders) >= _MAX_LOADERS:
            del self.loaders[next(key for key in self.loaders if key != self._ledger.training_loader)]
        self.loaders[id(loader._index_sampler)] = {
            "workers": loader.num_workers,
            "persistent": loader.persistent_workers,
        }
        return self._begin(self._ledger.begin_fetch, id(loader._index_sampler))  # its iterators have that too

    def before_fetch(self, arguments: list[Any], _: object) -> After:
        if not self._is_training_thread():
            return None
        self.position[0] += 1
        return self._begin(self._ledger.begin_fetch, id(getattr(arguments[0], "_index_sampler", None)))

    def before_forward(self, arguments: list[Any], _: object) -> After:
        if id(arguments[0]) in self._loops or not self._is_training_thread():
            return None
        look, self._module = self._look_of(arguments[0]), id(arguments[0])
        self.position[1] += 1
        self.is_in_module, self.is_computing = True, self.is_computing or look == ledger.TRAINS
        self._begin(self._ledger.begin_forward, look)
        return functools.partial(self._after_forward, self._module)

    def before_mode(self, arguments: list[Any], keywords: dict[str, Any]) -> After:
        is_model = id(arguments[0]) in self._model_ids if self._model_ids else self.counts["steps"] > 0
        if not is_model or self.depth or not self._is_training_thread():
            return None
        self._mark(self._ledger.set_mode, bool(arguments[1] if arguments[1:] else keywords.get("mode", True)))
        self.is_in_module = True  # it calls itself for each submodule
        return functools.partial(setattr, self, "is_in_module", False)

    def before_backward(self, arguments: list[Any], keywords: dict[str, Any]) -> After:
        roots = arguments[0] if arguments else keywords.get("tensors")
        root = roots[0] if isinstance(roots, (list, tuple)) and roots else roots
        if self.device is None and isinstance(root, torch.Tensor):
            self.thread, self.device = threading.get_ident(), root.device
            self._on_training()
        if not self._is_training_thread():
            return None
        if getattr(self.device, "type", "") == "cpu" and isinstance(root, torch.Tensor) and root.is_cuda:
            self.device = root.device  # the earlier passes were only a trial
            self._on_training()
        if self.is_in_module and self.depth == 1 and len(self._loops) < _MAX_MODELS:
            self._after_forward(self._module)
            self._loops.add(self._module)
        if not self._backwards:
            self._has_communicated = self._has_reduced = False
            self._follow_stream()
        self._backwards += 1
        self._begin(self._ledger.begin_backward, None)
        waits: list[After] = []
        node = (
            getattr(root, "grad_fn", None) if self._ddp_will_sync and not _has_compiled_autograd() else None
        )
        hook = node.register_prehook(lambda _: self._await_reducer(waits)) if node else None
        return functools.partial(self._after_backward, hook, waits)

    def before_optimizer(self, arguments: list[Any], keywords: dict[str, Any]) -> After:
        if self._is_in_optimizer or not self._is_training_thread():  # one optimizer may call another
            return None
        self._on_training()
        if len(arguments) == 2 and callable(arguments[1]):
            arguments[1] = functools.partial(self._run_closure, arguments[1])
        elif callable(keywords.get("closure")):
            keywords["closure"] = functools.partial(self._run_closure, keywords["closure"])
        self._is_in_optimizer = True
        self._begin(self._ledger.begin, OPTIMIZER)
        return functools.partial(self._after_optimizer, arguments[0])

    def before_collective(self, op: str, arguments: list[Any], _: object) -> After:
        if not self._is_training_thread():
            return None
        name, size = arguments[0].group_name, arguments[0].size()
        if size == 1:
            return None
        self.has_subgroups |= size != self.world_size
        self._has_reduced |= op == "reduce_scatter"
        self._last_meets_all = op in _MEET_ALL and size == self.world_size
        outer = self.waiting
        self._enter(WORLD if name == self.world_name else name, op)
        return functools.partial(self._after_collective, outer)

    def before_blocking(self, group: str, op: str, *_: object) -> After:
        """For a call that communicates inside torch's C++ code, where its collectives cannot be hooked."""
        return self._enter(group, op) if self._is_training_thread() else None

    def before_wait(self, *_: object) -> After:
        if self.world_size == 1 or self.waiting or not self._is_training_thread():
            return None
        return self._wait(self._last_collective, self._take_meeting())

    def before_stream_wait(self, *_: object) -> After:
        """FSDP communicates on streams of its own, and makes the training stream wait for them."""
        caller = sys._getframe(3)
        if caller.f_code.co_name == "wait_stream" and caller.f_back:
            caller = caller.f_back
        return self.before_wait() if ".fsdp" in caller.f_globals.get("__name__", "") else None

    def before_rebuild(self, *_: object) -> After:
        return self.before(COMMUNICATION) if self.world_size > 1 else None

    def before_ddp_backward(self, *_: object) -> None:
        self.strategy, self._ddp_will_sync = self.strategy or "ddp", self.world_size > 1
        self.calls.setdefault((DDP, _GRADIENTS), 0)

    def before_own_profiler(self, *_: object) -> None:
        self.window.stop()

    def on_collection(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start" and info["generation"] and self._is_training_thread():
            self._is_collecting = True
            self._mark(self._ledger.begin, GC)
        elif phase == "stop" and self._is_collecting:
            self._is_collecting = False
            self._mark(self._ledger.end, False)

    def _is_training_thread(self) -> bool:
        """On a GPU, a thread of autograd runs the backward pass while the caller waits."""
        if threading.get_ident() == self.thread:
            return True
        return self._backwards > 0 and torch._C._current_graph_task_id() != -1

    def _begin(self, method: Callable[[Any], None], detail: object) -> After:
        self.progress += 1
        self.depth += 1
        self._mark(method, detail)
        return self._end

    def _end(self, has_met_all: bool = False) -> None:
        self.progress += 1
        self.depth -= 1
        self._mark(self._ledger.end, has_met_all)

    def _look_of(self, module: torch.nn.Module) -> int:
        if not (module._modules or module._parameters):
            return ledger.STATELESS
        is_known = id(module) in self._model_ids
        if not torch.is_grad_enabled():
            return (
                ledger.UNCLEAR
                if not is_known
                else ledger.MAY_EVALUATE
                if module.training
                else ledger.EVALUATES
            )
        if not is_known and id(module) not in self._inspected and len(self._inspected) < _MAX_MODELS:
            self._inspected.add(id(module))
            parts = list(torch.nn.Module.modules(module))
            weights = itertools.chain.from_iterable(each._parameters.values() for each in parts)
            if any(each is not None and each.requires_grad for each in weights):
                self._model_ids.update(map(id, parts))
            if any(".fsdp" in kind.__module__ for each in parts for kind in type(each).__mro__):
                self.strategy = "fsdp"
        return ledger.TRAINS if module.training else ledger.UNCLEAR

    def _after_forward(self, module: int) -> None:
        if module not in self._loops:
            self.is_in_module = False
            self._end()

    def _follow_stream(self) -> None:
        if self.device and self.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            self.timeline.stream = torch.cuda.current_stream(self.device)

    def _await_reducer(self, waits: list[After]) -> None:
        """DDP waits for its all-reduces in a final callback of autograd. Ours, queued first, precedes it."""
        engine = torch.autograd.Variable._execution_engine
        if self._backwards == 1:
            engine.queue_callback(lambda: waits.append(self._enter(DDP, _GRADIENTS)))
        else:  # a reentrant checkpoint's pass, which holds the last gradient if the first layer is in it
            engine.queue_callback(lambda: waits.append(self._wait((DDP, _GRADIENTS), False)))

    def _after_backward(self, hook: Any, waits: list[After]) -> None:
        if hook:
            hook.remove()
        for after in filter(None, waits):
            after()
        self._backwards -= 1
        self._end(self._has_communicated and not self._backwards)
        if not self._backwards:
            self.counts["backwards"] += 1
            self._has_new_gradients = True
            self.counts["synced_backwards"] += bool(waits) or self._has_reduced
            self._ddp_will_sync = self.is_computing = False
            if not self.has_optimizer and self.counts["backwards"] > _TRIAL_BACKWARDS:
                self._step()

    def _enter(self, group: str, op: str) -> After:
        key = self._last_collective = (group, op)
        if op not in ("send", "recv") and (key in self.calls or len(self.calls) < _MAX_COUNTS):
            self.calls[key] = self.calls.get(key, 0) + 1
        return self._wait(key, False)

    def _wait(self, key: tuple[str, str], meets_all: bool) -> After:
        outer, self.waiting, self._has_communicated = self.waiting, key, True
        self._begin(self._ledger.begin, COMMUNICATION)
        return functools.partial(self._after_wait, outer, meets_all)

    def _take_meeting(self) -> bool:
        """Whether the wait for the last collective cuts the step. Those within a pass are too many."""
        meets_all, self._last_meets_all = self._last_meets_all, False
        return meets_all and not (self.is_in_module or self._backwards)

    def _after_collective(self, outer: tuple[str, str] | None) -> None:
        """NCCL queues a blocking collective on the caller's stream, and returns no work to wait for."""
        self._after_wait(outer, self.has_returned_none and self._take_meeting())

    def _after_wait(self, outer: tuple[str, str] | None, meets_all: bool) -> None:
        self.waiting = outer
        self._end(meets_all)

    def _run_closure(self, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._mark(self._ledger.begin_closure)
        try:
            return closure(*args, **kwargs)
        finally:
            self._mark(self._ledger.end, False)

    def _after_optimizer(self, optimizer: object) -> None:
        """Steps follow the first optimizer, until another one steps twice without it."""
        self._is_in_optimizer = False
        self._end()
        self.counts["updates"] += self._has_new_gradients
        self._has_new_gradients = False
        first = self._first_optimizer()
        if first is None or first is optimizer or id(optimizer) in self._other_optimizers:
            self._first_optimizer = weakref.ref(optimizer)
            self._other_optimizers.clear()
            self._step()
        else:
            self._other_optimizers.add(id(optimizer))

    def _step(self) -> None:
        self.counts["steps"] += 1
        self._mark(self._ledger.step)
        if on_gpu := self.timeline.stream is not None:  # the reporter's thread reads the host's marks
            if torch.cuda.is_current_stream_capturing():
                return
            self.timeline.read()
        if (
            (on_gpu or self.world_size > 1)
            and not self._backwards
            and self.window.is_due(self.counts["steps"], on_gpu)
        ):
            self._begin(self._ledger.begin, PROFILER)
            try:
                self.window.turn(self.timeline.stream)
            finally:
                self._end()


def _has_compiled_autograd() -> bool:
    """It would trace a hook on the graph into the compiled code."""
    return bool(
        getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)
    )
