"""Why a job cannot run at a world size: its layout does not divide something, or it lacks memory."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from trainmark.core.llm_settings import Llm
from trainmark.core.settings import Settings
from trainmark.core.units import format_bytes, plural
from trainmark.parallel import memory, schedule
from trainmark.parallel.job import LlmJob
from trainmark.parallel.layout import Layout

USABLE_SHARE = 0.97
"""The share of a GPU's memory that tensors may take. The CUDA context and NCCL's buffers take the rest."""
SAFE_SHARE = 0.9
"""Above this share, what an estimate leaves out, such as fragmentation, may slow a job or end it."""
_PROCESS_BYTES = 64 * 2**20  # a forked rank's own pages, beside its tensors


@dataclass(frozen=True)
class Room:
    """The memory that a run's jobs have. By default nothing is known of it, and so every job fits."""

    gpu_bytes: int | None = None
    """The memory of the GPU that a rank has, or that emulation assumes."""
    gpu_name: str = "the GPU"
    shared_gpus: int | None = None
    """The number of GPUs, if ranks may share them."""
    hosts: tuple[tuple[int, int], ...] = ()
    """The free bytes of each host and the most ranks that it runs, unless the tensors are on GPUs."""
    most_ranks: int | None = None
    """The largest job that can be started here."""
    least_ranks: int = 1
    """The smallest job that holds a model other than llm. It is known once the model has been inspected."""
    why_least: str = ""
    """What a smaller job lacks."""


def why_not(settings: Settings, ranks: int, room: Room | None = None) -> str | None:
    """Say why a job of this world size cannot train the model, or return None if it can.

    Memory counts only with a `room`, such as a plan's.
    """
    if reason := next(_indivisible(settings, ranks), None):
        return reason
    if room and ranks < room.least_ranks:
        return room.why_least
    if room and settings.is_llm:
        return _beyond_gpu(settings, ranks, room) or _beyond_hosts(settings, ranks, room)
    return None


def why_not_largest(settings: Settings, ranks: int, room: Room | None = None) -> str | None:
    """Like `why_not`, for a run's largest job. Only the smaller ones may shard over less than was asked."""
    shard_size, copies = settings.parallel.shard_size or 1, Layout.of(settings, ranks).copies
    if shard_size > copies and not why_not(settings, ranks):
        return _bad_shard_size(settings, ranks)
    return why_not(settings, ranks, room)


def sequence_multiple(llm: Llm, layout: Layout) -> int:
    """A cp rank takes two pieces of a sequence, and the tp ranks may then share out its positions."""
    splits = layout.sequence or llm.experts
    return math.lcm(2 * layout.cp if layout.cp > 1 else 1, layout.cp * layout.tp if splits else 1)


def _indivisible(settings: Settings, ranks: int) -> Iterator[str]:
    own, layout = settings.parallel, Layout.of(settings, ranks)
    if settings.is_llm:
        yield from unsuited(settings.llm, layout, settings.sequence_length)
    if ranks % own.model_ranks:
        degrees = [
            f"parallel.{axis}={size}" for axis in ("tp", "pp", "cp") if (size := getattr(own, axis)) > 1
        ]
        yield f"{' x '.join(degrees)} needs a multiple of {own.model_ranks} ranks, and there are {ranks}"
    data_ranks = plural(layout.dp, "data-parallel rank")
    if layout.dp % own.ep:
        yield f"parallel.ep={own.ep} does not divide the {data_ranks} of a job of {plural(ranks, 'rank')}"
    if layout.copies % layout.shard:
        yield _bad_shard_size(settings, ranks)
    if settings.mode == "strong" and settings.batch_size % layout.dp:
        among = data_ranks if own.splits_model else f"{ranks} ranks"
        yield (
            f"mode=strong shares batch_size={settings.batch_size} among {among}; "
            f"make it a multiple of {layout.dp}"
        )
    if settings.global_batch and settings.global_batch % (settings.batch_size * layout.dp):
        yield (
            f"global_batch={settings.global_batch} is not a multiple of batch_size={settings.batch_size} "
            f"x {data_ranks}"
        )
    micro_batches = settings.micro_batches(ranks)
    if layout.interleave > 1 and micro_batches % (rounds := schedule.rounds(layout, micro_batches)):
        yield (
            f"parallel.interleave={own.interleave} with parallel.pp={own.pp} takes a step's {micro_batches} "
            f"micro-batches in {rounds} rounds, which must be equal"
        )


def unsuited(llm: Llm, layout: Layout, sequence_length: int) -> Iterator[str]:
    """Yield each way in which a layout does not divide the model or its sequences."""
    for key, count in (("heads", llm.heads), ("kv_heads", llm.kv_head_count), ("ffn", llm.ffn)):
        if count % layout.tp:
            yield f"parallel.tp={layout.tp} does not divide llm.{key}={count}"
    if layout.stages > llm.layers:
        interleave = f" x parallel.interleave={layout.interleave}" if layout.interleave > 1 else ""
        yield f"parallel.pp={layout.pp}{interleave} makes more stages than llm.layers={llm.layers}"
    if layout.ep > 1 and not llm.experts:
        yield f"parallel.ep={layout.ep} shares out experts, and the model has none (llm.experts=0)"
    if llm.experts % layout.ep:
        yield f"parallel.ep={layout.ep} does not divide llm.experts={llm.experts}"
    if sequence_length % (multiple := sequence_multiple(llm, layout)):
        by_cp = [f"parallel.cp={layout.cp} cuts it into {2 * layout.cp} pieces"] if layout.cp > 1 else []
        why_tp = "under parallel.sequence" if layout.sequence else "with experts"
        by_tp = [f"{why_tp} the {layout.tp} tp ranks share out its positions"]
        reasons = by_cp + (by_tp if layout.tp > 1 and (layout.sequence or llm.experts) else [])
        yield (
            f"sequence_length={sequence_length} must be a multiple of {multiple}, since "
            f"{', and '.join(reasons)}"
        )


def _bad_shard_size(settings: Settings, ranks: int) -> str:
    copies = plural(Layout.of(settings, ranks).copies, "rank")
    which = f" (dp x cp, in a job of {ranks})" if settings.parallel.model_ranks > 1 else ""
    return f"parallel.shard_size={settings.parallel.shard_size} does not divide the {copies}{which}"


def _beyond_gpu(settings: Settings, ranks: int, room: Room) -> str | None:
    if room.gpu_bytes is None:
        return None
    job, sharing = LlmJob.of(settings, ranks), math.ceil(ranks / (room.shared_gpus or ranks))
    layout, usable_bytes = job.layout, round(room.gpu_bytes * USABLE_SHARE / sharing)
    # No inner stage has more layers, or more micro-batches in flight, than the second.
    places = {0, min(1, layout.pp - 1), layout.pp - 1}
    estimates = (memory.estimate(job, place * ranks // layout.pp, settings.optimizer) for place in places)
    most = max(estimates, key=lambda each: each.total_bytes)
    ballast_bytes = _ballast_bytes(settings, range(ranks)) if settings.device == "cuda" else 0
    if most.total_bytes + ballast_bytes <= usable_bytes:
        return None
    state_bytes = most.weights_bytes + most.gradients_bytes + most.optimizer_bytes
    ballast = f", and inject.ballast {format_bytes(ballast_bytes)} more" if ballast_bytes else ""
    shared = f" for each of the {sharing} ranks that share it" if sharing > 1 else ""
    return (
        f"model={settings.model} in {layout} needs {format_bytes(most.total_bytes)} on a rank "
        f"({format_bytes(state_bytes)} of it for weights, gradients and optimizer state){ballast}, and "
        f"{room.gpu_name} has room for {format_bytes(usable_bytes)}{shared}"
    )


def _beyond_hosts(settings: Settings, ranks: int, room: Room) -> str | None:
    job, is_emulated = LlmJob.of(settings, ranks), settings.device == "emulated"
    stage_ranks, first = ranks // job.layout.pp, 0

    @functools.cache
    def rank_bytes(place: int) -> int:
        if is_emulated:
            return memory.emulator_bytes(job, place * stage_ranks) + _PROCESS_BYTES
        return (
            memory.estimate(job, place * stage_ranks, settings.optimizer, on_cpu=True).total_bytes
            + _PROCESS_BYTES
        )

    for free_bytes, count in room.hosts:
        own, first = range(first, min(ranks, first + count)), first + count
        ballast_bytes = _ballast_bytes(settings, own)
        if (
            needed_bytes := sum(rank_bytes(rank // stage_ranks) for rank in own) + ballast_bytes
        ) > free_bytes:
            what = "message buffers" if is_emulated else "weights, optimizer state and activations"
            return (
                f"model={settings.model} in {job.layout} needs {format_bytes(needed_bytes)} for the {what} "
                f"of {plural(len(own), 'rank')}{' with inject.ballast' if ballast_bytes else ''}, and the "
                f"host has {format_bytes(free_bytes)} available"
            )
    return None


def _ballast_bytes(settings: Settings, ranks: range) -> int:
    inject = settings.inject
    return inject.ballast if inject.ballast and inject.ballast_rank in ranks else 0
