"""Wrap the calls of torch and of the frameworks that mark the parts of a step.

A wrapper passes on the arguments, the value and the exception of its call. If our own code fails in it, the
timers stop, and the job goes on.
"""

from __future__ import annotations

import atexit
import functools
import gc
import json
import os
import sys
import types
from collections.abc import Iterator
from typing import Any, Callable

import torch

from . import stacks
from .connection import describe
from .imports import AfterImport
from .like_importlib_bootstrap import wrapped
from .protocol import CHECKPOINT, COMMUNICATION, DDP, EVALUATION, OPTIMIZER, WORLD
from .rank import Rank
from .reporter import Reporter
from .window import Window

_C10D = "torch.distributed.distributed_c10d"
_DCP = "torch.distributed.checkpoint"
_COLLECTIVES = {
    "all_reduce": "allreduce allreduce_coalesced",
    "all_gather": "allgather _allgather_base all_gather_single all_gather_single_coalesced "
    "allgather_coalesced allgather_into_tensor_coalesced",
    "reduce_scatter": "reduce_scatter _reduce_scatter_base reduce_scatter_single "
    "reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced",
    "all_to_all": "alltoall alltoall_base all_to_all_single",
    "barrier": "barrier monitored_barrier",
    "recv": "recv recv_anysource",
    **{op: op for op in ("broadcast", "reduce", "gather", "scatter", "send")},
}
_OF_LIBRARIES = (
    (f"{_DCP}.state_dict_saver", "save async_save save_state_dict", CHECKPOINT),
    (f"{_DCP}.state_dict", "get_state_dict get_model_state_dict get_optimizer_state_dict", CHECKPOINT),
    ("safetensors.torch", "save_file save_model", CHECKPOINT),
    ("accelerate.accelerator", "Accelerator.save_state Accelerator.save_model", CHECKPOINT),
    ("transformers.modeling_utils", "PreTrainedModel.save_pretrained", CHECKPOINT),
    ("transformers.trainer", "Trainer._save_checkpoint Trainer.save_model", CHECKPOINT),
    ("transformers.trainer", "Trainer.evaluate Trainer.predict", EVALUATION),
    ("lightning.pytorch.trainer.trainer", "Trainer.save_checkpoint", CHECKPOINT),
    ("pytorch_lightning.trainer.trainer", "Trainer.save_checkpoint", CHECKPOINT),
    ("lightning.pytorch.loops.evaluation_loop", "_EvaluationLoop.run", EVALUATION),
    ("pytorch_lightning.loops.evaluation_loop", "_EvaluationLoop.run", EVALUATION),
    ("torch.distributed._functional_collectives", "AsyncCollectiveTensor.trigger_wait", COMMUNICATION),
    ("torch.distributed._functional_collectives", "AsyncCollectiveTensor.wait", COMMUNICATION),
    ("torch.amp.grad_scaler", "GradScaler.step GradScaler.unscale_", OPTIMIZER),
)
"""Names that a version of its library may lack."""


class Hooks:
    def __init__(self, invitation: dict[str, Any]) -> None:
        self._invitation = invitation
        self.begin_anew()

    def begin_anew(self) -> None:
        """A forked process is a rank of its own if it ever trains, and otherwise stays silent."""
        self.rank = Rank(Window(*self._invitation["profiler_steps"]), lambda: self.reporter.train())
        self.reporter: Reporter = Reporter(self._invitation, self.rank)
        self.is_on = True

    def guarded(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args) if self.is_on else None
        except Exception as error:
            if stacks.is_from_signal_handler(error.__traceback__):
                raise
            self.is_on = False
            self.reporter.give_up(f"its timers failed ({describe(error)})")
            return None

    def patch(self, owners: list[Any], name: str, before: Callable[..., Any], *details: object) -> None:
        """Replace a function under every one of its names, since pickle insists that they agree."""
        original = getattr(owners[0], name)
        wrapper = wrapped(self, original, before, *details)
        for owner in owners:
            if getattr(owner, name, None) is original:
                setattr(owner, name, wrapper)

    def patch_native(self, owner: type, name: str, before: Callable[..., Any], *details: object) -> None:
        if name in vars(owner):
            setattr(owner, name, _Native(owner, name, wrapped(self, getattr(owner, name), before, *details)))

    def patch_library(self, names: str, part: int, module: types.ModuleType) -> None:
        for dotted in names.split():
            class_name, _, name = dotted.rpartition(".")
            owner = getattr(module, class_name, None) if class_name else module
            if hasattr(owner, name):
                package = [] if class_name else [sys.modules[module.__name__.rpartition(".")[0]]]
                self.guarded(self.patch, [owner, *package], name, Rank.before, part)


class _Native:
    """A hooked method of a C++ class. Python subclasses keep the original, or C++ would see an override."""

    def __init__(self, owner: type, name: str, wrapper: Any) -> None:
        self._owner, self._original, self._wrapper = owner, vars(owner)[name], wrapper

    def __get__(self, instance: object, kind: type) -> Any:
        is_hooked = instance is not None and kind is self._owner
        return (self._wrapper if is_hooked else self._original).__get__(instance, kind)


def install(invitation: str, imports: AfterImport) -> None:
    hooks = Hooks(json.loads(invitation))
    _hook_training(hooks)
    if torch.distributed.is_available():
        _hook_communication(hooks)
    for module, names, part in _OF_LIBRARIES:
        imports.add(module, functools.partial(hooks.patch_library, names, part))
    imports.add("torch._dynamo.eval_frame", lambda module: hooks.guarded(_hide_from_dynamo, module))

    def on_collection(phase: str, info: dict[str, int]) -> None:
        hooks.guarded(hooks.rank.on_collection, phase, info)

    def after_fork() -> None:
        has_optimizer = hooks.rank.has_optimizer
        hooks.reporter.leave_to_parent()
        hooks.begin_anew()
        hooks.rank.has_optimizer = has_optimizer

    def at_exit() -> None:
        hooks.is_on = False
        hooks.reporter.finish()
        if on_collection in gc.callbacks:
            gc.callbacks.remove(on_collection)

    gc.callbacks.append(on_collection)
    os.register_at_fork(after_in_child=after_fork)
    atexit.register(at_exit)


def _hook_training(hooks: Hooks) -> None:
    loading, optimizer = torch.utils.data.dataloader, torch.optim.Optimizer
    hooks.patch([loading.DataLoader], "__iter__", Rank.before_iter)
    hooks.patch([loading._BaseDataLoaderIter], "__next__", Rank.before_fetch)
    hooks.patch([torch.nn.Module], "__call__", Rank.before_forward)
    hooks.patch([torch.nn.Module], "train", Rank.before_mode)
    hooks.patch([torch.autograd], "backward", Rank.before_backward)
    hooks.patch([torch.serialization, torch], "save", Rank.before_save)
    hooks.patch([torch.nn.utils.clip_grad, torch.nn.utils], "clip_grad_norm_", Rank.before, OPTIMIZER)
    hooks.patch([torch.autograd.profiler.profile], "_prepare_trace", Rank.before_own_profiler)
    for name in ("_enable_profiler", "_prepare_profiler"):
        hooks.patch([torch.autograd.profiler], name, Rank.before_own_profiler)
    add_torch_hooks = optimizer.profile_hook_step

    def profile_hook_step(step: Callable[..., Any]) -> Any:
        """torch calls this for each class of optimizer, when the first one is made."""
        hooks.rank.has_optimizer = True
        wrapper = wrapped(hooks, add_torch_hooks(step), Rank.before_optimizer)
        wrapper.__wrapped__ = step
        return wrapper

    optimizer.profile_hook_step = staticmethod(profile_hook_step)  # type: ignore[method-assign, assignment]


def _hook_communication(hooks: Hooks) -> None:
    dist, c10d = torch.distributed, sys.modules[_C10D]
    for op, names in _COLLECTIVES.items():
        for name in names.split():
            hooks.patch_native(dist.ProcessGroup, name, Rank.before_collective, op)
    hooks.patch_native(c10d.Work, "wait", Rank.before_wait)
    hooks.patch_native(dist.Reducer, "prepare_for_backward", Rank.before_ddp_backward)
    hooks.patch_native(dist.Reducer, "_rebuild_buckets", Rank.before_rebuild)
    hooks.patch([dist], "_broadcast_coalesced", Rank.before_blocking, DDP, "broadcast")
    hooks.patch([dist], "_verify_params_across_processes", Rank.before_blocking, DDP, "check of parameters")
    hooks.patch([torch.cuda.Stream], "wait_event", Rank.before_stream_wait)

    def before_init(rank: Rank, _: object, keywords: dict[str, Any]) -> Callable[[], None]:
        hooks.reporter.begin_joining(keywords.get("rank", -1), keywords.get("world_size", -1))
        after = rank.before_blocking(WORLD, "init_process_group")

        def after_init() -> None:
            if after:
                after()
            if dist.is_initialized():
                hooks.reporter.join(c10d._get_default_store())

        return after_init

    def before_destroy(rank: Rank, arguments: list[Any], _: object) -> None:
        if arguments[:1] in ([], [None], [dist.group.WORLD]):
            hooks.reporter.leave_group()

    homes = [c10d, dist, sys.modules.get("torch.distributed.device_mesh")]
    hooks.patch(homes, "init_process_group", before_init)
    hooks.patch(homes, "destroy_process_group", before_destroy)


def _hide_from_dynamo(eval_frame: Any) -> None:
    """Keep `torch.compile` from compiling our functions when it meets them between its graphs."""
    package = __name__.rpartition(".")[0]
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(package + ".")]
    for module in modules:
        own = [each for each in vars(module).values() if getattr(each, "__module__", None) == module.__name__]
        members = [member for each in own if isinstance(each, type) for member in vars(each).values()]
        for function in (getattr(each, "fget", each) for each in (*own, *members)):
            if isinstance(function, types.FunctionType):
                for code in _with_nested(function.__code__):
                    eval_frame.skip_code(code)


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)
