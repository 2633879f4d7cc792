"""Search the layouts that fit for the fastest ones."""

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, TypeVar

import numpy as np

from trainmark.benchmarks.plan.model import memory
from trainmark.benchmarks.plan.model.calibration import Calibration, Jobs
from trainmark.benchmarks.plan.model.case import Case
from trainmark.benchmarks.plan.model.work import Describer, stack
from trainmark.benchmarks.plan.rows import Row
from trainmark.benchmarks.plan.settings import LAYOUT_KEYS
from trainmark.core import keys
from trainmark.core.jobs import doublings
from trainmark.parallel import schedule
from trainmark.parallel.job import LlmJob
from trainmark.parallel.layout import Layout, Strategy, divisors
from trainmark.parallel.nearest import Changes
from trainmark.parallel.refusals import SAFE_SHARE, unsuited

T = TypeVar("T")
Recompute = Literal["none", "selective", "full"]

_FINALISTS = 40
"""The layouts that get a whole forecast, which may order them otherwise than the parameters alone."""
_LEAST_CP_POSITIONS = 1024
_MOST_BATCH_TOKENS = 2**16  # a larger micro-batch gains nothing more
_BATCH_SIZES = sorted({factor * power for power in doublings(2**16) for factor in (1, 3)})
_MOST_INTERLEAVE = 16
_SHORT_STAGES = 2  # the two ends may lack a layer, as they have the embedding and the head
_SAME_SPEED = 0.002  # of layouts within this of each other, the one with less memory is the better


class Search:
    """Searches one model on one kind of hardware. The layout keys that the row was given are held."""

    def __init__(self, row: Row, calibration: Calibration) -> None:
        self._row, self._calibration, self._describer = row, calibration, Describer()
        gpu = row.hardware.accelerator if row.hardware.device != "cpu" else None
        self.usable_bytes = SAFE_SHARE * (gpu.memory_bytes if gpu else math.inf)
        values = keys.dotted(row.settings.model_dump())
        held = {key for key in LAYOUT_KEYS if key in row.given}
        # Without a global batch the micro-batch sets the step's work, and step_time is that of one of them.
        held |= {"batch_size"} if row.settings.global_batch is None else set()
        is_timed = row.hardware.device == "emulated" and row.settings.step_time is not None
        held |= {"batch_size", "recompute"} if is_timed else set()
        self.held = {key: values[key] for key in LAYOUT_KEYS if key in held}

    def with_more_memory(self, factor: float) -> "Search":
        """The copy shares the descriptions that this search has made."""
        larger = copy.copy(self)
        larger.usable_bytes *= factor
        return larger

    def best(self, ranks: int, count: int) -> list[Row]:
        """The fastest layouts at this world size, the best first. No two have the same degrees."""
        if not (found := list(self.fitting(ranks))):
            return []
        cases, peaks = zip(*found, strict=True)
        descriptions = [self._describer.describe(each) for each in cases]
        tokens = np.array([each.job.tokens_per_step for each in cases])
        handicap = (1 + _SAME_SPEED * np.array(peaks) / max(peaks)) / tokens
        steps_s = self._calibration.model_s(stack(descriptions), cases[0])
        order = np.argsort(steps_s * handicap, kind="stable").tolist()
        chosen = list({*order[:_FINALISTS], *_first_of_each(cases, order)[:count]})
        jobs = Jobs.of([cases[each] for each in chosen], stack([descriptions[each] for each in chosen]))
        costs = self._calibration.forecast(jobs).step_s * handicap[chosen]
        order = [each for _, each in sorted(zip(costs, chosen, strict=True))]
        return [self._row.changed(_changes(cases[each].job)) for each in _first_of_each(cases, order)[:count]]

    def fitting(self, ranks: int) -> Iterator[tuple[Case, float]]:
        """Yield each layout that fits, with the least recomputation that it needs, and its peak memory."""
        base = self._row.case
        is_plain = base.job.attention == "plain"  # flash attention has no scores that selective could drop
        usual: list[Recompute] = ["none", "selective", "full"] if is_plain else ["none", "full"]
        recomputes = self._choices("recompute", usual)
        for layout in self.layouts(ranks):
            for batch_size, micro_batches in self._batches(layout):
                for recompute in recomputes:
                    job = _with(base.job, layout, batch_size, micro_batches, recompute)
                    case = Case(
                        job, base.hardware, base.precision, base.is_compiled, base.optimizer, base.step_time
                    )
                    if (peak_bytes := memory.peak_bytes(case, self._describer)) <= self.usable_bytes:
                        yield case, peak_bytes
                        break
                else:
                    break  # a larger micro-batch needs more still

    def least_bytes(self, ranks: int) -> float | None:
        """The memory of the layout that needs the least, or None if none divides the job."""
        base, recompute = self._row.case, self.held.get("recompute", "full")
        jobs = (
            _with(base.job, layout, *batch, recompute)
            for layout in self.layouts(ranks)
            for batch in itertools.islice(self._batches(layout), 1)
        )
        return min(
            (memory.peak_bytes(replace(base, job=each), self._describer) for each in jobs), default=None
        )

    def layouts(self, ranks: int) -> Iterator[Layout]:
        """The layouts that `trainmark run` accepts for this model, whatever their memory."""
        settings, llm = self._row.settings, self._row.settings.llm
        length, linked = settings.sequence_length, self._row.hardware.linked_ranks(ranks)
        tps = self._choices("parallel.tp", divisors(ranks, linked))
        cps = self._choices("parallel.cp", divisors(math.gcd(ranks, length), length // _LEAST_CP_POSITIONS))
        pps = self._choices("parallel.pp", divisors(ranks, llm.layers))
        for tp, cp, pp in itertools.product(tps, cps, pps):
            dp, rest = divmod(ranks, tp * cp * pp)
            if rest or (settings.global_batch or dp) % dp:
                continue
            sequence = self._choices("parallel.sequence", [length % (cp * tp) == 0])[0] and tp > 1
            eps = self._choices("parallel.ep", divisors(math.gcd(dp, llm.experts or 1), llm.experts))
            for ep, interleave in itertools.product(eps, self._interleaves(pp)):
                degrees = dp, tp, pp, cp, ep, interleave, sequence
                if dp % ep == 0 and not any(unsuited(llm, Layout(*degrees), length)):
                    yield from (
                        Layout(*degrees, *each) for each in self._shardings(dp * cp, pp, linked // tp)
                    )

    def _interleaves(self, pp: int) -> Sequence[int]:
        """Stages of unequal length would stall an interleaved pipeline in ways that the model leaves out."""
        layers, given = self._row.settings.llm.layers, self.held.get("parallel.interleave", 1)
        if pp == 1:
            return [1] if given == 1 or "parallel.pp" in self.held else []
        even = [each for each in range(2, _MOST_INTERLEAVE + 1) if -layers % (pp * each) <= _SHORT_STAGES]
        return self._choices("parallel.interleave", [1, *even])

    def _shardings(self, copies: int, pp: int, on_host: int) -> Iterator[tuple[Strategy, int | None]]:
        """Whole shards, and those within one host or eight. In a pipeline, FSDP is the same as ZeRO-1."""
        smaller = [each for each in (on_host, 8 * on_host) if 1 < each < copies]
        usual: list[Strategy] = ["zero1", "fsdp"] if pp == 1 else ["zero1"]
        if "parallel.shard_size" not in self.held or self.held["parallel.shard_size"] is None:
            usual = ["ddp", *usual] if copies > 1 else ["ddp"]
        for strategy in self._choices("strategy", usual):
            sizes = [None, *smaller] if strategy == "fsdp" else [None]
            for size in self._choices("parallel.shard_size", sizes):
                if copies % (size or 1) == 0:
                    yield strategy, size

    def _batches(self, layout: Layout) -> Iterator[tuple[int, int]]:
        """Yield each micro-batch size, the smallest first, with the number of them in a step."""
        settings = self._row.settings
        sequences = (settings.global_batch or 0) // layout.dp
        most = _MOST_BATCH_TOKENS * layout.cp // settings.sequence_length
        usual = [each for each in _BATCH_SIZES if sequences % each == 0 and each <= max(1, most)]
        for size in self._choices("batch_size", usual):
            count = sequences // size if sequences else settings.accumulate
            is_filled = count >= layout.pp or "parallel.interleave" in self.held
            if layout.interleave > 1 and (not is_filled or (count or 1) % schedule.rounds(layout, count)):
                continue
            if sequences % size == 0:
                yield size, count

    def _choices(self, key: str, usual: Sequence[T]) -> Sequence[T]:
        return [self.held[key]] if key in self.held else usual


def _with(job: LlmJob, layout: Layout, batch_size: int, micro_batches: int, recompute: Recompute) -> LlmJob:
    """This is several times as fast as `dataclasses.replace`."""
    return LlmJob(
        job.llm,
        layout,
        batch_size,
        job.sequence_length,
        micro_batches,
        job.element_bytes,
        job.gradient_bytes,
        recompute,
        job.attention,
    )


def _first_of_each(cases: Sequence[Case], order: Sequence[int]) -> list[int]:
    firsts: dict[tuple[int, ...], int] = {}
    for index in order:
        layout = cases[index].job.layout
        firsts.setdefault((layout.tp, layout.pp, layout.cp, layout.ep), index)
    return list(firsts.values())


def _changes(job: LlmJob) -> Changes:
    own = {key: getattr(job.layout, key.removeprefix("parallel."), None) for key in LAYOUT_KEYS}
    return own | {"ranks": (job.layout.ranks,), "batch_size": job.batch_size, "recompute": job.recompute}
