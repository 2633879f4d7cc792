"""What follows from a rehearsal's times: the biggest loss, the best checkpoint interval, and projections."""

import statistics
from collections.abc import Iterator

from trainmark.benchmarks.base import Context, Observation
from trainmark.benchmarks.rehearsal.breakdown import TimeBreakdown
from trainmark.benchmarks.rehearsal.goodput import Costs
from trainmark.benchmarks.rehearsal.metrics import BEST_INTERVAL, PROJECTED_GOODPUT
from trainmark.core.result import Finding, Labels

_LOSSES = {
    "data": ("waiting for data", "Run trainmark io on this workload to see why."),
    "communication": ("waiting for other ranks' gradients", "Look for a slow rank, or run trainmark tune."),
    "checkpoint": ("writing checkpoints", "Write them less often, or to faster storage."),
    "recovery": (
        "restarting",
        "Shorten the start: detection, imports, the checkpoint's load and the loader's.",
    ),
    "redo": ("work that was lost and done again", "Write checkpoints more often."),
    "other": ("trainmark's own work between steps", "Use longer steps, or leave out io.reader.cache=drop."),
}


def biggest_loss(breakdown: TimeBreakdown) -> Finding:
    part = max(_LOSSES, key=breakdown.spent_s.__getitem__)
    what, advice = _LOSSES[part]
    if part == "redo" and len(breakdown.checkpoints_s) + 1 >= breakdown.steps > 1:
        advice = "Every step is saved already, so only shorter steps or fewer failures help."
    share = breakdown.spent_s[part] / breakdown.wall_s
    return Finding(
        kind=f"loss_to_{part}", message=f"The biggest loss, {share:.1%} of the time, is {what}. {advice}"
    )


def projections(context: Context, breakdown: TimeBreakdown) -> Iterator[Observation]:
    """Project goodput, but only from costs that this run measured."""
    options, spent_s, failures = context.options, breakdown.spent_s, len(breakdown.restarts_s)
    if not breakdown.checkpoints_s:
        context.warn(
            "No checkpoint was finished, so nothing is projected. Raise duration, or lower checkpoint_every."
        )
        return
    training_s = sum(spent_s[part] for part in ("compute", "data", "communication", "other"))
    restart_s = spent_s["recovery"] / failures if failures else 0.0
    costs = Costs(spent_s["compute"] / training_s, statistics.fmean(breakdown.checkpoints_s), restart_s)
    interval_s = statistics.fmean(breakdown.intervals_s)
    met_s = (breakdown.wall_s - spent_s["recovery"]) / failures if failures else None
    yield PROJECTED_GOODPUT.metric(costs.goodput(interval_s, met_s), {"job": "rehearsed"})
    if not failures:
        context.warn("No rank was lost, so the cost of a restart is unknown. Raise duration, or lower mtbf.")
    larger = options.projection
    for job, mtbf_s in (("long", options.mtbf), ("larger", larger.host_mtbf / larger.hosts)):
        if mtbf_s:
            labels: Labels = {"job": job, "mtbf_s": round(mtbf_s, 3)}
            best_s = max(costs.best_interval_s(mtbf_s), training_s / breakdown.steps)
            yield BEST_INTERVAL.metric(best_s, labels)
            for interval, seconds in (("given", interval_s), ("recommended", best_s)) if failures else ():
                yield PROJECTED_GOODPUT.metric(
                    costs.goodput(seconds, mtbf_s), labels | {"interval": interval}
                )
