"""The data-parallel strategies: none, DDP and FSDP."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainmark.core.settings import Settings
from trainmark.training import torchapi
from trainmark.training.devices import synchronize
from trainmark.training.models.build import BuiltModel
from trainmark.training.models.spec import DTYPES


@dataclass(frozen=True)
class Exchange:
    """The gradient messages of one step, which `send` sends without any compute."""

    size_bytes: int
    messages: int
    send: Callable[[], None]


class Strategy(Protocol):
    def batch(self, *, sync: bool) -> contextlib.AbstractContextManager[nn.Module]:
        """Yield the module for one forward and backward pass, which reduces gradients only if `sync`."""


class Alone:
    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def batch(self, *, sync: bool) -> contextlib.AbstractContextManager[nn.Module]:
        return contextlib.nullcontext(self._module)


class Replicated:
    """DDP: each rank holds the whole model, and gradients are all-reduced in buckets."""

    def __init__(
        self,
        module: nn.Module,
        settings: Settings,
        group: dist.ProcessGroup,
        *,
        fixed_buckets: bool,
        unused: bool = False,
    ) -> None:
        # DDP keeps its first bucket layout only while it searches for unused parameters.
        with _unused_parameter(module) if fixed_buckets else contextlib.nullcontext():
            self._wrapper = DistributedDataParallel(
                module,
                process_group=group,
                bucket_cap_mb=None if settings.bucket_size is None else settings.bucket_size / 2**20,
                find_unused_parameters=fixed_buckets or unused,
                gradient_as_bucket_view=True,
            )
        self._hook = _AllReduceHook(group, DTYPES.get(settings.compression), settings.inject.sync_delay)
        # A hook in Python costs time, so plain DDP runs without one.
        self._hooked = bool(self._hook.sent_dtype or self._hook.delay_s)
        if self._hooked:
            self._wrapper.register_comm_hook(self._hook, _AllReduceHook.on_bucket)

    @contextlib.contextmanager
    def batch(self, *, sync: bool) -> Iterator[nn.Module]:
        with contextlib.nullcontext() if sync else self._wrapper.no_sync():
            yield self._wrapper

    def exchange(self) -> Exchange:
        hook, buffers = self._hook, torchapi.bucket_buffers(self._wrapper)

        def send() -> None:
            pending: list[Any] = [
                hook.average(buffer, last=buffer is buffers[-1])
                if self._hooked
                else dist.all_reduce(buffer, group=hook.group, async_op=True)
                for buffer in buffers
            ]
            for work in pending:
                work.wait()

        size_bytes = sum(buffer.numel() * (hook.sent_dtype or buffer.dtype).itemsize for buffer in buffers)
        return Exchange(size_bytes, len(buffers), send)


@contextlib.contextmanager
def _unused_parameter(module: nn.Module) -> Iterator[None]:
    """Add an unused parameter: if DDP finds none, every rank prints a warning that cannot be filtered."""
    module.trainmark_spare = nn.Parameter(torch.zeros(1, device=next(module.parameters()).device))
    yield
    del module.trainmark_spare


@dataclass(frozen=True)
class _AllReduceHook:
    group: dist.ProcessGroup
    sent_dtype: torch.dtype | None
    delay_s: float | None

    def on_bucket(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        return self.average(bucket.buffer(), last=bucket.is_last())

    def average(self, buffer: torch.Tensor, *, last: bool) -> torch.futures.Future[torch.Tensor]:
        # Divide first, so that the sum does not overflow fp16.
        sent = buffer.div_(self.group.size()).to(self.sent_dtype or buffer.dtype)

        def on_done(_: object) -> torch.Tensor:
            if last:
                _delay(buffer.device, self.delay_s)
            return buffer.copy_(sent)

        work = dist.all_reduce(sent, group=self.group, async_op=True)
        future: torch.futures.Future[torch.Tensor] = work.get_future().then(on_done)
        return future


class Sharded:
    """FSDP, with one unit for each layer and one for the rest."""

    def __init__(self, model: BuiltModel, settings: Settings, group: dist.ProcessGroup) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        self._module: Any = model.module
        self._group = group
        self._device = next(model.module.parameters()).device
        self._delay_s = settings.inject.sync_delay
        compute_dtype = None if settings.precision == "fp32" else DTYPES[settings.precision]
        sent_dtype = DTYPES.get(settings.compression, torch.float32 if compute_dtype else None)
        for tensor in (*model.module.parameters(), *model.module.buffers()):
            dist.broadcast(tensor.detach(), group=group, group_src=0)  # DDP does this itself; FSDP does not
        if compute_dtype:
            _cast_running_statistics(model.module, compute_dtype)
        mesh = dist.DeviceMesh.from_group(group, self._device.type)
        policy = MixedPrecisionPolicy(param_dtype=compute_dtype, reduce_dtype=sent_dtype)
        self._messages: list[tuple[int, torch.dtype]] = []
        for unit in (*reversed(model.units), model.module):
            if own := [w for w in unit.parameters() if w.requires_grad and not torchapi.is_sharded(w)]:
                self._messages.append((sum(weight.numel() for weight in own), sent_dtype or own[0].dtype))
            fully_shard(unit, mesh=mesh, mp_policy=policy)

    @contextlib.contextmanager
    def batch(self, *, sync: bool) -> Iterator[nn.Module]:
        self._module.set_requires_gradient_sync(sync)
        yield self._module
        if sync:
            _delay(self._device, self._delay_s)

    def exchange(self) -> Exchange:
        ranks = self._group.size()
        sizes = [(math.ceil(numel / ranks), dtype) for numel, dtype in self._messages]
        shards = [torch.zeros(numel, dtype=dtype, device=self._device) for numel, dtype in sizes]
        wholes = [shard.repeat(ranks) for shard in shards]

        def send() -> None:
            for shard, whole in zip(shards, wholes, strict=True):
                torchapi.reduce_scatter(shard, whole, self._group)
            _delay(self._device, self._delay_s)

        return Exchange(sum(numel * dtype.itemsize for numel, dtype in self._messages), len(shards), send)


def _cast_running_statistics(module: nn.Module, dtype: torch.dtype) -> None:
    """FSDP casts a batch norm's weights and not its buffers, and the kernel needs one dtype for both."""
    for layer in module.modules():
        for name in ("running_mean", "running_var"):
            if isinstance(buffer := getattr(layer, name, None), torch.Tensor):
                setattr(layer, name, buffer.to(dtype))


def _delay(device: torch.device, seconds: float | None) -> None:
    if seconds:
        synchronize(device)  # or a GPU would work through its queue meanwhile, and hide the delay
        time.sleep(seconds)
