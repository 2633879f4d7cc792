"""The finding that names the biggest loss of a step."""

import collections
import statistics
from collections.abc import Iterator, Mapping

from trainmark.analysis import causes, formulas, peers
from trainmark.analysis.causes import Loss
from trainmark.analysis.stragglers import RankToHost
from trainmark.benchmarks.breakdown.advice import TIME_THE_LINKS, Adviser
from trainmark.benchmarks.common.replay import Split
from trainmark.core.result import Finding
from trainmark.core.settings import Settings
from trainmark.core.units import format_seconds, name_all, name_ranks
from trainmark.parallel import pipeline_work
from trainmark.parallel.job import LlmJob
from trainmark.parallel.layout import AXES, Axis, Layout
from trainmark.parallel.refusals import Room

_MATTERS = 0.05
"""The share of a step that all losses together must reach for advice to be worth giving."""
_STANDS_OUT = 2.0
_AXIS_NAMES = {
    "tp": "tensor-parallel communication (tp)",
    "pp": "the pipeline's messages (pp)",
    "cp": "context-parallel communication (cp)",
    "ep": "expert-parallel communication (ep)",
    "dp": "data-parallel communication (dp)",
}


def main_loss(
    settings: Settings, split: Split, spent_s: Mapping[str, float], hosts: RankToHost, room: Room
) -> Finding:
    """Name what accounts for most of the time that is not compute, or else list the losses."""
    step_s, losses = sum(spent_s.values()), list(_Losses(settings, split, spent_s, hosts, room).all())
    loss_s = sum(each.lost_s for each in losses) + spent_s["other"]
    if loss_s < _MATTERS * step_s:
        message = f"All losses together are {loss_s / step_s:.1%} of the step, which is too small to matter."
        return Finding(kind="small_loss", message=message)
    return causes.biggest_loss(losses, "the step", step_s, spent_s["other"])


class _Losses:
    def __init__(
        self, settings: Settings, split: Split, spent_s: Mapping[str, float], hosts: RankToHost, room: Room
    ) -> None:
        self._settings, self._split, self._spent_s, self._hosts = settings, split, spent_s, hosts
        self._layout = Layout.of(settings, len(split.compute_s))
        self._adviser = Adviser(settings, self._layout.ranks, room, hosts)

    def all(self) -> Iterator[Loss]:
        adviser, spent_s = self._adviser, self._spent_s
        yield from self._of_compute()
        for axis in (each for each in AXES if spent_s[each] > 0):
            evidence = self._slow_group(axis)
            advice = TIME_THE_LINKS if evidence else adviser.axis(axis)
            yield Loss(axis, _AXIS_NAMES[axis], spent_s[axis], advice, evidence)
        yield Loss("optimizer", "the optimizer", spent_s["optimizer"], adviser.optimizer())

    def _of_compute(self) -> Iterator[Loss]:
        """Yield the waits that would remain if messages took no time."""
        layout, split, slow = self._layout, self._split, self._slow_ranks()
        straggler_s = float(split.straggler_s.mean())
        extra_s, idle_s = self._of_slow_stages(slow)
        if slow:
            worst = max(slow, key=slow.__getitem__)
            is_planted = self._settings.inject.slowness(worst)
            yield Loss(
                "slow_rank",
                f"waiting for {name_all([self._hosts.name(rank) for rank in slow])}",
                straggler_s + extra_s + idle_s,
                "Remove inject.slow_rank." if is_planted else self._advice_on_slow_rank(),
                f"Rank {worst} takes {slow[worst]:.0%} longer than its peers for the same work.",
            )
        else:
            advice = "No rank is the slowest every time, so look for other work on the hosts."
            yield Loss("stragglers", "compute that varies among ranks", straggler_s, advice)
        if layout.pp > 1:
            yield self._bubble(idle_s)

    def _of_slow_stages(self, slow: Mapping[int, float]) -> tuple[float, float]:
        """The compute and the bubble that are due to stages in which most ranks are slow.

        Those ranks wait for nobody, so their extra time is in `compute`, and the other stages idle.
        """
        layout, split, by_stage = self._layout, self._split, collections.defaultdict[int, list[int]](list)
        for rank in slow:
            by_stage[layout.index("pp", rank)].append(rank)
        extras_s = [
            min(float(split.compute_s[rank].mean()) * slow[rank] / (1 + slow[rank]) for rank in ranks)
            for ranks in by_stage.values()
            if 2 * len(ranks) > layout.ranks // layout.pp
        ]
        if not extras_s:
            return 0.0, 0.0
        extra_s, busy_s = sum(extras_s) / layout.pp, self._spent_s["compute"] - split.straggler_s.mean()
        even_s = max(0.0, self._spent_s["bubble"] - split.uneven_s)
        return extra_s, split.uneven_s + even_s * float(extra_s / busy_s)

    def _bubble(self, of_slow_stages_s: float) -> Loss:
        bubble_s, uneven_s = self._spent_s["bubble"], self._split.uneven_s
        loss = Loss("bubble", "the pipeline's bubble", bubble_s, self._adviser.bubble())
        if of_slow_stages_s:
            return loss._replace(name="the rest of the bubble", lost_s=max(0.0, bubble_s - of_slow_stages_s))
        if uneven_s <= causes.MOST * bubble_s:
            return loss
        times_s = [each["compute"] for each in self._split.stages_s]
        evidence = (
            f"Most of it comes from unequal stages: stage {times_s.index(max(times_s))} computes for "
            f"{format_seconds(max(times_s))}, and the mean for {format_seconds(statistics.fmean(times_s))}."
        )
        return loss._replace(advice=self._adviser.uneven(), evidence=evidence)

    def _slow_ranks(self) -> dict[int, float]:
        """The ranks that take longer than their peers for the same work, in nearly every step."""
        layout, settings, times_s = self._layout, self._settings, self._split.compute_s
        least = peers.least_noted(settings.tolerance)
        if layout.pp == 1:
            return formulas.slow_ranks(times_s.tolist(), least)
        job, is_emulated = LlmJob.of(settings, layout.ranks), settings.device == "emulated"
        return formulas.slow_ranks(
            pipeline_work.at_equal_work(job, times_s.tolist(), is_emulated=is_emulated), least
        )

    def _advice_on_slow_rank(self) -> str:
        return f"{peers.ADVICE['compute']} `trainmark run scaling` confirms a slow rank."

    def _slow_group(self, axis: Axis) -> str:
        """Name a group that waits far longer than the others of its stage, as it does with one slow link."""
        layout, waits_s = self._layout, self._split.transfer_s.get(axis)
        if waits_s is None:
            return ""
        if axis == "dp":  # the ranks of a cp group reduce gradients with each other too
            firsts = (first + own for first in layout.members("pp", 0) for own in range(layout.tp))
            groups = [range(first, first + layout.copies * layout.tp, layout.tp) for first in firsts]
        else:
            groups = layout.all(axis)
        group_s = {group: float(waits_s[group].max()) for group in groups}
        worst = max(groups, key=group_s.__getitem__)
        worst_s, stage = group_s.pop(worst), layout.index("pp", worst[0])
        others_s = [seconds for group, seconds in group_s.items() if layout.index("pp", group[0]) == stage]
        if not others_s or worst_s <= _STANDS_OUT * (usual_s := statistics.median(others_s)):
            return ""
        return (
            f"The group of {name_ranks(worst)} waits {format_seconds(worst_s)} for its messages, and the "
            f"usual group {format_seconds(usual_s)}, so one of its links may be slow."
        )
