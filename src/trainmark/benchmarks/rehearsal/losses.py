"""The finding that says what a rehearsal lost its time to."""

from collections.abc import Iterator

from trainmark.analysis import causes
from trainmark.analysis.causes import Loss
from trainmark.benchmarks.rehearsal.breakdown import TimeBreakdown
from trainmark.core.result import Finding


def main_loss(breakdown: TimeBreakdown, best_interval_s: float | None, drops_cache: bool) -> Finding:
    parts = _parts(breakdown, best_interval_s, drops_cache)
    losses = (Loss(part, name, breakdown.spent_s[part], advice) for part, name, advice in parts)
    return causes.biggest_loss(losses, "the time", breakdown.wall_s)


def _parts(
    breakdown: TimeBreakdown, best_interval_s: float | None, drops_cache: bool
) -> Iterator[tuple[str, str, str]]:
    """Yield each part with its name, and with advice that can help this run."""
    yield "data", "waiting for data", "Run trainmark io on this workload to see why."
    if "bubble" in breakdown.spent_s:
        advice = (
            "Use more micro-batches in a step, or parallel.interleave. trainmark run breakdown says more."
        )
        yield "bubble", "the pipeline's bubble", advice
    if breakdown.job and breakdown.ranks > 1:
        advice = "Look for a slow rank, or run trainmark run breakdown, which divides it among the axes."
        yield "communication", "waiting for other ranks", advice
    elif breakdown.ranks > 1:
        advice = "Look for a slow rank, or run trainmark tune."
        yield "communication", "waiting for other ranks' gradients", advice
    else:
        yield "communication", "handling the gradients", "Use longer steps, or run trainmark tune."
    # One run can be lucky or unlucky in its failures, so the advice follows the recommended interval.
    interval_s = breakdown.interval_s
    rarer = not (best_interval_s and interval_s) or best_interval_s > interval_s
    oftener = not (best_interval_s and interval_s) or best_interval_s < interval_s
    advice = "Write them less often, or to faster storage." if rarer else "Write them to faster storage."
    yield "checkpoint", "writing checkpoints", advice
    advice = "Shorten the start: detection, imports, the checkpoint's load and the loader's."
    yield "recovery", "restarting", advice
    if len(breakdown.checkpoints_s) + 1 >= breakdown.steps > 1:
        advice = "Every step is saved already, so only shorter steps or fewer failures help."
    elif oftener:
        advice = "Write checkpoints more often."
    else:
        advice = "More checkpoints would cost more than they save, unless they get faster."
    yield "redo", "work that was lost and done again", advice
    advice = "Leave out io.reader.cache=drop, or use more data." if drops_cache else "Use longer steps."
    yield "other", "trainmark's own work between steps", advice
