"""Tensors "on a GPU" are CPU tensors whose storage has no mark. Outside torch, their device reads `cuda`."""

import ctypes
import functools
import os
import resource
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

MEMORY_BYTES = 6 << 30
CPU = torch.device("cpu")
state = SimpleNamespace(index=0, is_stalled=False, start_bytes=0)
_TORCH = str(Path(torch.__file__).parent)
_WAITS = {"item", "tolist", "cpu", "__float__", "__int__", "__bool__"}
_ACROSS_DEVICES = {
    "to",
    "copy_",
    "__getitem__",
    "__setitem__",
    "__set__",
    "_has_compatible_shallow_copy_type",
}


def spin():
    """Burn CPU time for ever in one native call, without the GIL, as CUDA and NCCL do."""
    libc, lock = ctypes.CDLL(None), ctypes.c_int()
    libc.pthread_spin_init(ctypes.byref(lock), 0)
    while True:
        libc.pthread_spin_lock(ctypes.byref(lock))


def _wait_for_device(*_):
    if state.is_stalled:
        spin()


def _storage(tensor):
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage() if is_plain and tensor.device == CPU else None


def is_on_host(tensor):
    with torch._C.DisableTorchFunction():
        return hasattr(_storage(tensor), "is_on_host")


def tensors_in(tree):
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _kind(value):
    is_name = isinstance(value, str) and value.startswith(("cpu", "cuda"))
    return torch.device(value).type if is_name or isinstance(value, torch.device) else None


def _is_called_by_torch():
    frame = sys._getframe(2)
    while frame.f_code.co_name in ("__torch_function__", "handle_torch_function"):
        frame = frame.f_back
    # FSDP hands a custom collective's `allocate` the device that torch sees.
    return frame.f_code.co_filename.startswith(_TORCH) or frame.f_code.co_name == "allocate"


class _Devices(TorchFunctionMode):
    """Follows each tensor's device, and refuses to mix devices or to hand a GPU's tensor to NumPy."""

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs, name, by_torch = dict(kwargs or {}), getattr(function, "__name__", ""), _is_called_by_torch()
        if name == "__get__":
            return self._attribute(function, args[0], by_torch)
        if function is torch.device:
            return function(*args, **kwargs)
        if name == "mm" and "out" in kwargs and len(args[0]) >= 2048:  # a GPU's share of the `tensors` model
            return time.sleep(float(os.environ.get("STAND_IN_GEMM_S", "3e-4")))
        inputs = tensors_in((args, kwargs))
        on_host = [is_on_host(each) for each in inputs]
        on_gpu = [not host and _storage(each) is not None for each, host in zip(inputs, on_host, strict=True)]
        asked = _kind(kwargs.get("device")) or {"cpu": "cpu", "cuda": "cuda"}.get(name)
        if name in ("to", "_parse_to"):
            asked = asked or next(filter(None, map(_kind, args)), None)
            args = [CPU if _kind(each) == "cuda" and name == "to" else each for each in args]
        if _kind(kwargs.get("device")) == "cuda" and name != "_parse_to":
            kwargs["device"] = CPU
        if by_torch and asked == "cpu" and name != "cpu":  # torch sees every tensor on the CPU
            asked = None if inputs else "cuda"
        if any(on_gpu) and (name in _WAITS or asked == "cpu"):
            _wait_for_device()
        if any(on_gpu) and not by_torch:
            if name == "numpy":
                raise TypeError("can't convert cuda device type tensor to numpy")
            if name not in _ACROSS_DEVICES and any(
                host and each.ndim for each, host in zip(inputs, on_host, strict=True)
            ):
                raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        result = args[0] if name == "cuda" else function(*args, **kwargs)
        if inputs and result is inputs[0] and asked and on_host[0] != (asked == "cpu"):
            result = result.clone()
        if asked == "cpu" or (not asked and all(on_host)):
            for storage in map(_storage, tensors_in(result)):
                if storage is not None:
                    storage.is_on_host = True
        return result

    @staticmethod
    def _attribute(function, tensor, by_torch):
        name, value = getattr(function.__self__, "__name__", ""), function(tensor)
        if by_torch or name not in ("device", "is_cuda") or tensor.device != CPU or is_on_host(tensor):
            return value
        return torch.device("cuda", state.index) if name == "device" else True


class _Event:
    def __init__(self, enable_timing=False):
        self._at = None

    def record(self, stream=None):
        self._at = time.perf_counter()

    def elapsed_time(self, end):
        return 1e3 * (end._at - self._at)

    def query(self):
        return not state.is_stalled

    synchronize = _wait_for_device


def visible_gpus():
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",") if listed else list(map(str, range(int(os.environ.get("STAND_IN_GPUS", "2")))))


def _set_device(device):
    state.index = device if isinstance(device, int) else torch.device(device).index
    state.start_bytes = state.start_bytes or _used_bytes()
    if state.index >= len(visible_gpus()):
        raise RuntimeError("CUDA error: invalid device ordinal")


def _properties(index):
    index = getattr(index, "index", index)
    address = {"pci_domain_id": 0xFFFF, "pci_bus_id": index, "pci_device_id": 0}
    return SimpleNamespace(
        name="Stand-in GPU", total_memory=MEMORY_BYTES, uuid=visible_gpus()[index], **address
    )


def _used_bytes(*_):
    return psutil.Process().memory_info().rss


def _allocator_peak_bytes(*_):
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - state.start_bytes


def _on_the_cpu(owner, name):
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*args, **kwargs):
        args = ["cpu" if _kind(each) == "cuda" else each for each in args]
        return original(
            *args, **{key: "cpu" if _kind(each) == "cuda" else each for key, each in kwargs.items()}
        )

    setattr(owner, name, replacement)


def install():
    from torch.distributed.device_mesh import DeviceMesh

    cuda, mode, run_backward = torch.cuda, _Devices(), torch.autograd._engine_run_backward

    def run_backward_with_hooks(*args, **kwargs):
        with mode:  # a mode is off inside a function that it has handled
            return run_backward(*args, **kwargs)

    def rebuild_on_host(*args, rebuild=torch._utils._rebuild_tensor):
        return rebuild(*args).cpu()

    torch._utils._rebuild_tensor = rebuild_on_host  # `torch.load` is only used with map_location="cpu"
    torch.autograd._engine_run_backward = run_backward_with_hooks
    for owner, name in (
        (torch.autocast, "__init__"),
        (torch.amp.GradScaler, "__init__"),
        (DeviceMesh, "from_group"),
    ):
        _on_the_cpu(owner, name)
    cuda.device_count = lambda: len(visible_gpus())
    cuda.set_device, cuda.current_device = _set_device, lambda: state.index
    cuda.get_device_properties, cuda.default_generators = _properties, [torch.Generator()] * 64
    # torch's own `synchronize` stays, with its frame, and calls these.
    cuda._lazy_init, cuda._exchange_device = lambda: None, lambda index: index
    cuda._maybe_exchange_device, torch._C._cuda_synchronize = lambda index: index, _wait_for_device
    cuda.Event, cuda.current_stream = _Event, lambda device=None: _Event()
    cuda.is_current_stream_capturing = lambda: False
    cuda.mem_get_info = lambda device=None: (MEMORY_BYTES - _used_bytes(), MEMORY_BYTES)
    cuda.max_memory_allocated = _allocator_peak_bytes
    cuda.empty_cache = cuda.reset_peak_memory_stats = lambda device=None: None
    cuda.get_rng_state, cuda.set_rng_state = lambda device=None: None, lambda saved, device=None: None
    torch.Tensor.pin_memory = torch.Tensor.clone
    cuda.nccl.version = lambda: (2, 30, 7)
    mode.__enter__()
