"""Divide the time of one trace among the parts. docs/method/profile.md has the rules."""

import functools
import tempfile
from collections import Counter
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from trainmark.benchmarks.profile.attach import kernels, protocol
from trainmark.benchmarks.profile.messages import Window
from trainmark.benchmarks.profile.series import Floats
from trainmark.benchmarks.profile.traces.files import DamagedError, Event, NoTraceError, Reader, Source
from trainmark.benchmarks.profile.traces.spans import Spans

KERNEL, NCCL, COPY, GPU_OPTIMIZER, OPERATOR, GLOO, FETCH, OPTIMIZER, GC, PASS = range(10)
"""The kinds of spans. The first four are on the GPU."""
_STEP, _LAUNCH, _IGNORED = 10, 11, 12
_ON_GPU = (KERNEL, NCCL, COPY)
_KERNELS = {"compute": KERNEL, "communication": NCCL, "memory": COPY}
_CATEGORIES: dict[str | None, str] = {
    **dict.fromkeys(("kernel", "Kernel"), "kernel"),
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "Memcpy", "Memset"), "copy"),
    **dict.fromkeys(("cpu_op", "Operator"), "operator"),
    **{name: name for name in ("user_annotation", "gpu_user_annotation", "python_function")},
}
"""Those with capitals are from before torch 1.13."""
_SECONDS = 1e-6
_MAX_MESSAGES = 4096


@dataclass
class Trace:
    source: Source
    header: dict[str, Any]
    pid: object
    device: object
    start_us: float
    end_us: float
    steps: list[tuple[str, Floats]]
    """The name and the row of each step, in the order of time."""
    outside_steps: Floats
    window: Window


@functools.lru_cache(maxsize=2**14)
def _kind_of(category: str, name: str) -> int:
    if category == "kernel":
        return _KERNELS[kernels.kind_of_kernel(name)]
    if category == "copy":
        return COPY
    is_optimizer = name.startswith(("Optimizer.step#", "Optimizer.zero_grad#"))
    if category == "gpu_user_annotation":
        return GPU_OPTIMIZER if is_optimizer else _IGNORED
    if category == "python_function":
        return GC if name == "Python GC" else PASS if name.startswith("nn.Module:") else _IGNORED
    if name.startswith(
        ("DistributedDataParallel.forward", "FullyShardedDataParallel.forward", "autograd::engine::")
    ):
        return PASS
    if name.startswith(kernels.BACKENDS):
        return _LAUNCH if name.startswith("nccl:") else GLOO
    if name.startswith(("ProfilerStep#", "enumerate(DataLoader)#")):
        return _STEP if name.startswith("P") else FETCH
    if is_optimizer:
        return OPTIMIZER
    # These enclose the wait for a collective.
    is_wrapper = name.startswith(("c10d::", "_c10d_functional::", "record_param_comms"))
    return OPERATOR if category == "operator" and not is_wrapper else _IGNORED


class _Scan:
    """What one pass over the events keeps."""

    def __init__(self, spans: Spans) -> None:
        self.spans = spans
        self.steps: dict[float, tuple[float, str]] = {}
        """The end and the name of each, by its start."""
        self.messages: Counter[tuple[str, int]] = Counter()
        self.pid: object = None
        self.device: object = None

    def add(self, events: list[Event]) -> None:
        times: list[list[float]] = [[] for _ in range(_IGNORED + 1)]
        for event in events:
            if (category := _CATEGORIES.get(event.cat)) and event.dur is not None:
                if event.ts is None:
                    raise ValueError("an event has no start")
                kind = _kind_of(category, event.name)
                times[kind] += event.ts, event.dur
                if kind == _STEP:
                    self.steps[event.ts] = (event.ts + event.dur, event.name)
                elif kind in (GLOO, _LAUNCH):
                    self._add_message(event)
                elif kind == KERNEL:
                    self.device = event.pid
                elif kind == OPERATOR:
                    self.pid = event.pid
        for kind in range(_STEP):
            self.spans.add(kind, times[kind])

    def _add_message(self, event: Event) -> None:
        details = msgspec.json.decode(event.args)
        shapes = [each for each in details.get("Input Dims", ()) if all(isinstance(n, int) for n in each)]
        found = kernels.message(event.name, shapes, details.get("Input type", []))
        if found and (found in self.messages or len(self.messages) < _MAX_MESSAGES):
            self.messages[found] += 1


def read(source: Source) -> Trace:
    """Raises DamagedError."""
    with tempfile.TemporaryFile() as spill:
        scan = _Scan(Spans(spill))
        with source.open() as stream:
            reader = Reader(stream)
            try:
                for events in reader.batches():
                    scan.add(events)
            except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
                raise NoTraceError("is no trace: its events lack a name or a time") from None
        if not (busy := scan.spans.extent(tuple(range(_STEP)))):
            raise NoTraceError("is no trace of the PyTorch profiler: it has no operator and no kernel")
        if not np.isfinite([each for start, (end, _) in scan.steps.items() for each in (start, end)]).all():
            raise DamagedError("is damaged: a step has no finite time")
        return _divide(source, reader.header, scan, busy)


def _divide(source: Source, header: dict[str, Any], scan: _Scan, busy: tuple[float, float]) -> Trace:
    """A step lasts until the next one starts. The last one lasts until all its work is done."""
    starts = np.array(sorted(scan.steps))
    on_gpu = scan.spans.extent(_ON_GPU)
    whole = min([busy[0], *starts[:1]]), max([busy[1], *(end for end, _ in scan.steps.values())])
    rows = np.zeros((len(starts) + 1, len(protocol.COLUMNS)))  # the first is for the time before the steps
    active_s, gpu_s, transfer_s, exposed_s = np.zeros(len(rows)), np.zeros(4), 0.0, 0.0
    for times, lengths, bits in scan.spans.stretches(np.unique([*whole, *starts, *(on_gpu or ())])):
        seconds, steps = lengths * _SECONDS, np.searchsorted(starts, times, side="right")
        columns = _columns(bits, is_on_gpu=on_gpu is not None)
        np.add.at(rows, (steps, columns), seconds)
        np.add.at(active_s, steps, seconds * (bits != 0))
        transfers, computes = _has(bits, NCCL if on_gpu else GLOO), _has(bits, KERNEL if on_gpu else OPERATOR)
        transfer_s += float(seconds[transfers].sum())
        exposed_s += float(seconds[transfers & ~computes].sum())
        if on_gpu:
            parts = np.select([_has(bits, kind) for kind in _ON_GPU], [0, 1, 2], 3)
            np.add.at(gpu_s, parts, seconds * ((times >= on_gpu[0]) & (times < on_gpu[1])))
    # The profiler often opens one more step as it stops, in which nothing happens.
    is_step = [index > 0 and bool(active_s[index]) for index in range(len(rows))]
    names = ["", *(scan.steps[start][1] for start in starts)]
    found = [(name, row) for name, row, keep in zip(names, rows, is_step, strict=True) if keep]
    window = Window(
        steps=len(found),
        messages=[(op, size_bytes, count) for (op, size_bytes), count in scan.messages.items()],
        transfer_s=transfer_s,
        exposed_s=exposed_s,
        gpu_s=tuple(gpu_s.tolist()) if on_gpu else None,
    )
    outside = rows[np.logical_not(is_step)].sum(axis=0)
    return Trace(source, header, scan.pid, scan.device, *whole, found, outside, window)


def _has(bits: NDArray[np.int64], kind: int) -> NDArray[np.bool_]:
    return (bits & (1 << kind)).astype(bool)


def _columns(bits: NDArray[np.int64], *, is_on_gpu: bool) -> NDArray[np.int64]:
    """The first rule that holds gives the part. On a GPU only kernels compute, and not their launches."""
    rules = [
        (_has(bits, KERNEL) & _has(bits, GPU_OPTIMIZER), protocol.OPTIMIZER),
        (_has(bits, KERNEL), protocol.COMPUTE),
        (_has(bits, NCCL), protocol.COMMUNICATION),
        (_has(bits, FETCH), protocol.DATA),
        (_has(bits, GC), protocol.GC),
        (_has(bits, OPTIMIZER), protocol.OPTIMIZER),
        (_has(bits, COPY) | (_has(bits, OPERATOR) & (not is_on_gpu)), protocol.COMPUTE),
        (_has(bits, GLOO), protocol.COMMUNICATION),
        (_has(bits, PASS) & (not is_on_gpu), protocol.COMPUTE),
    ]
    return np.select([holds for holds, _ in rules], [column for _, column in rules], protocol.OTHER)
