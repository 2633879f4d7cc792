"""The layouts that work, and that are nearest to one that does not."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from trainmark.core import keys
from trainmark.core.jobs import doublings
from trainmark.core.settings import Settings
from trainmark.core.units import plural
from trainmark.parallel import memory, schedule, sizes
from trainmark.parallel.job import LlmJob
from trainmark.parallel.layout import Layout, divisors
from trainmark.parallel.refusals import Room, sequence_multiple, why_not_largest

Changes = dict[str, object]
"""Dotted keys and their new values."""

_SHOWN = 3
# For each world size, so that a refusal comes within seconds. An estimate's time grows with the layers.
_MOST_TRIED, _MOST_LAYERS_TRIED = 150, 20_000
LARGEST_JOB = 2**17
_DEGREES = ("parallel.tp", "parallel.pp", "parallel.cp", "parallel.ep")
_WORK_KEYS = ("sequence_length", "global_batch", "batch_size", "accumulate")
"""A change in one of these changes the work of a step, and not only who does it."""


def advice(settings: Settings, ranks: int, room: Room) -> str:
    """A sentence that gives the nearest layouts, each as words to put at the end of the command."""
    found = [(ranks, changes) for changes in _at(settings, ranks, room)]
    found += [(size, {}) for size in _other_sizes(settings, ranks, room)]
    if found:
        return f"The nearest layouts that work:{_lines(found)}"
    larger = [ranks * factor for factor in doublings(LARGEST_JOB)[1:] if ranks * factor <= LARGEST_JOB]
    here = [size for size in larger if size <= (room.most_ranks or size)]
    if found := _at_smallest(settings, here, room):
        return f"No layout works on {plural(ranks, 'rank')}. The nearest layouts that work:{_lines(found)}"
    # A size that only this host is too small for must be tried again, or a user would ask for too many GPUs.
    elsewhere = replace(room, hosts=(), shared_gpus=None)
    untried = larger[len(here) :] if elsewhere == room else [ranks, *larger]
    if room.gpu_bytes and (found := _at_smallest(settings, untried, elsewhere)):
        lacking = "memory than there is" if found[0][0] in (ranks, *here) else "ranks than can be started"
        return f"The nearest layouts that fit {room.gpu_name} need more {lacking} here:{_lines(found)}"
    return "No layout was found that works here; use a smaller model, or more hosts."


def changed(settings: Settings, changes: Changes) -> Settings:
    tree = keys.nested(changes)
    parallel = settings.parallel.model_copy(update=tree.pop("parallel", {}))
    return settings.model_copy(update=tree | {"parallel": parallel})


def _lines(found: Iterable[tuple[int, Changes]]) -> str:
    return "".join(
        "\n  " + " ".join([f"-n {size}", *(f"{key}={keys.show(value)}" for key, value in changes.items())])
        for size, changes in found
    )


def _other_sizes(settings: Settings, ranks: int, room: Room) -> list[int]:
    """The next smaller and the next larger world size at which the settings work as they are."""
    unit, most = sizes.layout_ranks(settings), room.most_ranks or LARGEST_JOB
    near = range(max(1, ranks // unit - 8), ranks // unit + 9)
    tried = sorted(
        {unit * each for each in (*near, *(2**power for power in range(LARGEST_JOB.bit_length())))}
    )
    sides = [each for each in tried[::-1] if each < ranks], [each for each in tried if each > ranks]
    works = ((size for size in side if size <= most and _works(settings, size, room)) for side in sides)
    return [size for side in works for size in itertools.islice(side, 1)]


def _at_smallest(settings: Settings, world_sizes: Iterable[int], room: Room) -> list[tuple[int, Changes]]:
    """The nearest changes at the first of these sizes that has any."""
    by_size = ([(size, changes) for changes in _at(settings, size, room)] for size in world_sizes)
    return next(filter(None, by_size), [])


def _at(settings: Settings, ranks: int, room: Room) -> list[Changes]:
    """The nearest changes that work at this world size. None of them only adds to another."""
    stated = keys.flatten(settings.model_dump())
    candidates = {
        tuple((key, value) for key, value in each.items() if value != stated[key])
        for each in _candidates(settings, ranks)
    }
    found: list[Changes] = []
    tried, most = 0, min(_MOST_TRIED, _SHOWN + _MOST_LAYERS_TRIED // settings.llm.layers)
    for pairs in sorted(candidates, key=lambda each: (_distance(stated, dict(each)), str(each))):
        other = changed(settings, changes := dict(pairs))
        if any(each.items() <= changes.items() for each in found) or not _may_work(other, ranks, room):
            continue
        if other.is_llm != settings.is_llm:  # Hugging Face's own model would run, whose memory is not known
            continue
        found += [] if why_not_largest(other, ranks, room) else [changes]
        if len(found) == _SHOWN or (tried := tried + 1) == most:
            break
    return found


def _works(settings: Settings, ranks: int, room: Room) -> bool:
    return _may_work(settings, ranks, room) and not why_not_largest(settings, ranks, room)


def _may_work(settings: Settings, ranks: int, room: Room) -> bool:
    """A quick test, which rules out most layouts of a large model."""
    if why_not_largest(settings, ranks):
        return False
    if not (settings.is_llm and room.gpu_bytes):
        return True
    return memory.least_bytes(LlmJob.of(settings, ranks), settings.optimizer) <= room.gpu_bytes


def _candidates(settings: Settings, ranks: int) -> Iterator[Changes]:
    own, llm = settings.parallel, settings.llm
    degrees, savings = [(1, 1, 1)], list[Changes]([{}])
    if settings.is_llm:
        degrees = [
            (tp, pp, cp)
            for tp in divisors(math.gcd(ranks, llm.kv_head_count, llm.ffn))
            for pp in divisors(ranks // tp)
            for cp in divisors(ranks // (tp * pp))
            if pp <= llm.layers and cp <= max(own.cp, 16)
        ]
        choices: list[tuple[Changes, ...]] = [
            ({}, {"strategy": "fsdp", "parallel.shard_size": None}),
            ({}, {"recompute": "full"}),
            ({}, {"attention": "flash"}) if settings.attention == "plain" else ({},),
            ({}, {"batch_size": 1}) if settings.mode == "weak" else ({},),
        ]
        savings = [{key: each[key] for each in some for key in each} for some in itertools.product(*choices)]
    if settings.global_batch:  # a smaller micro-batch keeps the samples of a step as they were asked for
        rank_samples = max(1, settings.global_batch // settings.data_ranks(ranks))
        savings.append({"batch_size": math.gcd(settings.batch_size, rank_samples)})
    for (tp, pp, cp), saving in itertools.product(degrees, savings):
        changes = {"parallel.tp": tp, "parallel.pp": pp, "parallel.cp": cp} | saving
        yield changes | _mended(changed(settings, changes), ranks)
        if tp > 1 and not own.sequence:
            changes["parallel.sequence"] = True
            yield changes | _mended(changed(settings, changes), ranks)


def _mended(settings: Settings, ranks: int) -> Changes:
    """The nearest values of the other keys that suit these degrees."""
    own, llm, layout = settings.parallel, settings.llm, Layout.of(settings, ranks)
    changes: Changes = {}
    if own.shard_size:
        changes["parallel.shard_size"] = _closest(own.shard_size, divisors(layout.copies))
    if settings.mode == "strong":
        changes["batch_size"] = _multiple(settings.batch_size, layout.dp)
    samples = settings.batch_size * layout.dp
    micro_batches = _multiple(settings.global_batch or samples * settings.accumulate, samples) // samples
    if settings.is_llm:
        changes["parallel.ep"] = _closest(own.ep, divisors(math.gcd(layout.dp, llm.experts or 1)))
        changes["sequence_length"] = _multiple(settings.sequence_length, sequence_multiple(llm, layout))
        if own.pp > 1:
            changes["parallel.interleave"] = interleave = min(own.interleave, llm.layers // own.pp)
            if interleave > 1 and micro_batches % schedule.rounds(layout, micro_batches):
                micro_batches = _multiple(micro_batches, own.pp)
    batch = (
        {"global_batch": micro_batches * samples} if settings.global_batch else {"accumulate": micro_batches}
    )
    return changes | batch


def _distance(stated: dict[str, Any], changes: Changes) -> float:
    """Each changed key counts, and a number counts more the more times it has to be doubled or halved."""
    distance = 0.0
    for key, new in changes.items():
        old = stated[key]
        steps = abs(math.log2(new / old)) if type(new) is int and type(old) is int else 0.0
        distance += (1.5 if key in _WORK_KEYS else 1.0) + steps / 2
        if key in _DEGREES and new == 1:  # the user asked for that axis
            distance += 1.0
    wanted: dict[str, Any] = stated | changes
    if (
        "parallel.pp" in changes
        and not wanted["global_batch"]
        and wanted["accumulate"] < wanted["parallel.pp"]
    ):
        distance += 2.0  # such a pipeline is mostly bubble
    return distance


def _closest(number: int, choices: Iterable[int]) -> int:
    return min(choices, key=lambda each: abs(math.log(each / number)))


def _multiple(number: int, of: int) -> int:
    return of * max(1, round(number / of))
