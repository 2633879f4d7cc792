"""What a rehearsal's account says: the biggest loss, the best checkpoint interval, and projections."""

import statistics
from collections.abc import Iterator

from trainmark.benchmarks.base import Context, Observation
from trainmark.benchmarks.rehearsal.breakdown import TimeBreakdown
from trainmark.benchmarks.rehearsal.goodput import Costs
from trainmark.core.result import Finding, Labels, Metric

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


def biggest_loss(account: TimeBreakdown) -> Finding:
    part = max(_LOSSES, key=account.spent_s.__getitem__)
    what, advice = _LOSSES[part]
    if part == "redo" and len(account.checkpoints_s) + 1 >= account.steps > 1:
        advice = "Every step is saved already, so only shorter steps or fewer failures help."
    share = account.spent_s[part] / account.wall_s
    return Finding(
        kind=f"loss_to_{part}", message=f"The biggest loss, {share:.1%} of the time, is {what}. {advice}"
    )


def projections(context: Context, account: TimeBreakdown) -> Iterator[Observation]:
    """Only from costs that were measured."""
    settings, spent_s, failures = context.settings, account.spent_s, len(account.restarts_s)
    if not account.checkpoints_s:
        context.warn(
            "No checkpoint was finished, so nothing is projected. Raise duration, or lower checkpoint_every."
        )
        return
    training_s = sum(spent_s[part] for part in ("compute", "data", "communication", "other"))
    restart_s = spent_s["recovery"] / failures if failures else 0.0
    costs = Costs(spent_s["compute"] / training_s, statistics.fmean(account.checkpoints_s), restart_s)
    interval_s = statistics.fmean(account.intervals_s)
    met_s = (account.wall_s - spent_s["recovery"]) / failures if failures else None
    yield _projected(costs.goodput(interval_s, met_s), {"job": "rehearsed"})
    if not failures:
        context.warn("No rank was lost, so the cost of a restart is unknown. Raise duration, or lower mtbf.")
    larger = settings.projection
    for job, mtbf_s in (("long", settings.mtbf), ("larger", larger.host_mtbf / larger.hosts)):
        if mtbf_s:
            labels: Labels = {"job": job, "mtbf_s": round(mtbf_s, 3)}
            best_s = max(costs.best_interval_s(mtbf_s), training_s / account.steps)
            yield Metric(name="recommended_checkpoint_interval", unit="seconds", labels=labels, value=best_s)
            for interval, seconds in (("given", interval_s), ("recommended", best_s)) if failures else ():
                yield _projected(costs.goodput(seconds, mtbf_s), labels | {"interval": interval})


def _projected(share: float, labels: Labels) -> Metric:
    return Metric(name="projected_goodput", unit="fraction", labels=labels, value=share)
