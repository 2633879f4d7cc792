"""Run the torch profiler for a few steps, for what timers cannot see: message sizes and hidden transfers."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch

from . import kernels

_AFTER_STEPS = 3
_END = "trainmark: end of the steps"
_LONGEST_S = 10.0
_MAX_MESSAGES = 256
_KINETO_LINE = re.compile(
    rb"(USDT|STAGE|INFO|WARNING|ERROR):\d{4}-\d\d-\d\d \S+ \d+:\d+ \w+\.\w+:\d+\] .*\n?"
)
_OTHER_PROFILERS = (
    "NSYS_PROFILING_SESSION_ID",
    "CUDA_INJECTION64_PATH",
    "ROCP_TOOL_LIB",
    "KINETO_USE_DAEMON",
)


class Window:
    def __init__(self, cpu_steps: int, gpu_steps: int) -> None:
        self.summary: dict[str, Any] | None = None
        self._steps, self._done, self._started_s = (cpu_steps, gpu_steps), 0, 0.0
        self._is_over = any(name in os.environ for name in _OTHER_PROFILERS)
        self._on_gpu = self._has_marked_end = False

    def is_due(self, step: int, on_gpu: bool) -> bool:
        """Whether `turn` has to be called now. This is asked once at the end of each step."""
        if self._is_over or step < _AFTER_STEPS or not self._steps[on_gpu]:
            return False
        if not self._started_s or self._has_marked_end:
            return True
        self._done += 1
        return self._done >= self._steps[on_gpu] or time.perf_counter() - self._started_s > _LONGEST_S

    def turn(self, stream: Any) -> None:
        """Start the profiler, mark the end of its steps, or stop it. `stream` is None on a CPU.

        It stops a step after the mark, because a thread of Gloo may record a collective only after the
        job has gone on.
        """
        if on_gpu := stream is not None:
            torch.cuda.synchronize(stream.device)  # so that it sees the kernels of whole steps
        if self._has_marked_end:
            events = self.stop()
            end_s = min((_span(each)[0] for each in events if each.name() == _END), default=0.0)
            self.summary = _summary(
                [each for each in events if _span(each)[0] < end_s], self._done, self._on_gpu
            )
        elif self._started_s:
            with torch.autograd.profiler.record_function(_END):
                self._has_marked_end = True
        elif torch.autograd._profiler_enabled():
            self._is_over = True
        else:
            self._start(on_gpu)

    def stop(self) -> list[Any]:
        """This is also called when the script starts a profiler of its own, since there can be only one."""
        was_running, self._is_over, self._started_s = bool(self._started_s), True, 0.0
        if not was_running:
            return []
        with _without_kineto_log():
            return list(torch.autograd._disable_profiler().events())

    def _start(self, on_gpu: bool) -> None:
        """Only annotations and kernels are recorded. Operators would slow the steps down."""
        self._is_over, self._on_gpu = True, on_gpu  # until it has started
        profile = torch.autograd.profiler.profile(use_kineto=True, record_shapes=True)
        config, kinds = profile.config(), torch.autograd.ProfilerActivity
        activities = {kinds.CPU, kinds.CUDA} if on_gpu else {kinds.CPU}
        with _without_kineto_log():
            torch.autograd._prepare_profiler(config, activities)
            torch.autograd._enable_profiler(config, activities, {torch._C._profiler.RecordScope.USER_SCOPE})  # type: ignore[call-arg]
        self._is_over, self._started_s = False, time.perf_counter()


@contextlib.contextmanager
def _without_kineto_log() -> Iterator[None]:
    """Kineto writes to the job's standard error. What other threads write there meanwhile is passed on."""
    with tempfile.TemporaryFile() as caught, open(os.dup(2), "wb") as real:
        os.dup2(caught.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(real.fileno(), 2)
            caught.seek(0)
            real.write(_KINETO_LINE.sub(b"", caught.read()))


def _summary(events: list[Any], steps: int, on_gpu: bool) -> dict[str, Any]:
    messages: collections.Counter[tuple[str, int]] = collections.Counter()
    spans: dict[str, list[tuple[float, float]]] = {"compute": [], "communication": [], "memory": []}
    host_events = [each for each in events if each.device_type() == torch.autograd.DeviceType.CPU]
    annotations = {each.name() for each in host_events}  # a GPU's timeline repeats them
    for event in host_events:
        if event.name().startswith(kernels.BACKENDS):
            if found := kernels.message(event.name(), event.shapes(), event.dtypes()):
                messages[found] += 1
            if not event.name().startswith("nccl:"):  # NCCL's annotation only covers the launch
                spans["communication"].append(_span(event))
    for event in events:
        if event.device_type() != torch.autograd.DeviceType.CPU and event.name() not in annotations:
            spans[kernels.kind_of_kernel(event.name())].append(_span(event))
    summary: dict[str, Any] = {
        "steps": steps,
        "messages": [[*key, count] for key, count in messages.items()]
        if len(messages) <= _MAX_MESSAGES
        else [],
        "transfer_s": _covered_s(spans["communication"]),
    }
    if on_gpu and spans["compute"]:
        every = [*spans["compute"], *spans["communication"], *spans["memory"]]
        compute_s, working_s = (
            _covered_s(spans["compute"]),
            _covered_s(spans["compute"] + spans["communication"]),
        )
        busy_s, whole_s = _covered_s(every), max(end for _, end in every) - min(every)[0]
        summary["exposed_s"] = working_s - compute_s
        summary["gpu_s"] = [compute_s, working_s - compute_s, busy_s - working_s, whole_s - busy_s]
    return summary


def _span(event: Any) -> tuple[float, float]:
    if hasattr(event, "start_ns"):  # from torch 2.4
        return event.start_ns() / 1e9, (event.start_ns() + event.duration_ns()) / 1e9
    return event.start_us() / 1e6, (event.start_us() + event.duration_us()) / 1e6


def _covered_s(spans: list[tuple[float, float]]) -> float:
    total_s, reached = 0.0, 0.0
    for start, end in sorted(spans):
        total_s += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total_s
