"""Measuring a model as it trains, by trial passes over its latest batch that update nothing."""

import contextlib
import gc
import statistics
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist

from trainmark.core.allocator import keep_freed_tensors
from trainmark.training.batches import count_samples, resized
from trainmark.training.devices import PeakMeter, own_random_numbers, synchronize
from trainmark.training.engine import Engine, MicroBatch
from trainmark.training.strategies import Replicated, Strategy

# Each trains alone while all others wait, so a large job is sampled.
_MAX_SOLO_RANKS = 8


@contextlib.contextmanager
def restoring_state(engine: Engine) -> Iterator[None]:
    """Trial passes change buffers, gradients and random numbers. Every rank must enter."""
    micro_batches = engine.micro_batches
    gradients = [(weight, _parked(weight.grad)) for weight in engine.module.parameters()]
    buffers = [
        (layer, name, buffer, buffer.to("cpu", copy=True))
        for layer in engine.module.modules()
        for name, buffer in layer.named_buffers(recurse=False)
    ]
    try:
        with own_random_numbers(engine.peers.device), torch.enable_grad():
            yield
            engine.micro_batches = micro_batches
            # DDP notes which parameters a pass used until the next synchronised one, which must not be real.
            engine.run_passes()
    finally:
        engine.micro_batches = micro_batches
        for layer, name, buffer, values in buffers:
            buffer.detach().copy_(values)
            setattr(layer, name, buffer)
        for weight, gradient in gradients:
            weight.grad = None if gradient is None else gradient.to(weight.device)


def time_passes(engine: Engine, strategy: Strategy | None, *, takes_part: bool = True) -> float:
    """This rank's time for one step's passes, which all ranks begin together."""
    engine.peers.align()
    if not takes_part:
        return 0.0
    start = time.perf_counter()
    engine.run_passes(strategy)
    synchronize(engine.peers.device)
    return time.perf_counter() - start


def communication_overhead(engine: Engine, steps: int, update_s: float) -> float:
    """A synchronised step minus one with no collective, over the synchronised step."""
    if engine.shared is None or engine.peers.size == 1:
        return 0.0
    kinds: list[Strategy] = [engine.shared, engine.alone]
    totals_s = [0.0, 0.0]
    with restoring_state(engine):
        for turn in range(-1, steps):  # the first warms up
            for kind in (1, 0) if turn % 2 else (0, 1):
                totals_s[kind] += engine.peers.largest(time_passes(engine, kinds[kind])) * (turn >= 0)
    return (totals_s[0] - totals_s[1]) / (totals_s[0] + steps * update_s)


def scaling_efficiency(engine: Engine, ranks: int, steps: int, update_s: float) -> float:
    """The throughput of the first `ranks` ranks together, over `ranks` times the median of theirs alone."""
    if ranks == 1:
        return 1.0
    peers = engine.peers
    soloists = range(0, ranks, -(-ranks // _MAX_SOLO_RANKS))
    solo_s = together_s = 0.0
    with restoring_state(engine), _first_ranks(engine, ranks) as wrappers:
        for turn in range(-1, steps):  # the first warms up
            for soloist in soloists:
                solo_s += time_passes(engine, engine.alone, takes_part=peers.rank == soloist) * (turn >= 0)
            own_s = time_passes(engine, next(iter(wrappers), None), takes_part=peers.rank < ranks)
            together_s += peers.largest(own_s) * (turn >= 0)
    samples, alone_s = peers.gather(
        sum(count_samples(micro_batch.batch) for micro_batch in engine.micro_batches), solo_s
    )
    alone = statistics.median_high(samples[rank] / (alone_s[rank] / steps + update_s) for rank in soloists)
    return sum(samples[:ranks]) / (together_s / steps + update_s) / (ranks * alone)


def peak_memory(engine: Engine, scale: float = 1.0) -> list[float]:
    """Each rank's peak in a step's passes, with its pieces `scale` times as large."""
    micro_batches = engine.micro_batches
    if scale != 1:
        sizes = [max(1, int(count_samples(micro_batch.batch) * scale + 0.5)) for micro_batch in micro_batches]
        engine.micro_batches = [
            MicroBatch(resized(micro_batch.batch, size), micro_batch.weight)
            for micro_batch, size in zip(micro_batches, sizes, strict=True)
        ]
    engine.module.zero_grad()
    meter = PeakMeter(engine.peers.device, growth_only=False)
    try:
        meter.begin_training()
        engine.run_passes(midway=meter.sample)
        meter.sample()
        return engine.peers.gather(meter.peak_bytes())[0]
    finally:
        engine.micro_batches = micro_batches
        keep_freed_tensors(True)


@contextlib.contextmanager
def _first_ranks(engine: Engine, ranks: int) -> Iterator[list[Replicated]]:
    """A second wrapper on those ranks, unless they are all. In a list, so that it can be dropped here."""
    if ranks == engine.peers.size:
        yield []
        return
    group = dist.new_group(list(range(ranks)))
    member = engine.peers.rank < ranks
    wrappers = [Replicated(engine.module, engine.settings, group, fixed_buckets=True)] if member else []
    yield wrappers
    wrappers.clear()
    gc.collect()  # its hooks leave the parameters only when it is freed
    engine.peers.align()
    if member:
        dist.destroy_process_group(group)


def _parked(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else gradient.to("cpu", copy=True)
