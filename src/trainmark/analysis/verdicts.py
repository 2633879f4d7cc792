"""From figures to verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainmark.analysis.targets import Target
from trainmark.core.result import Check, Metric, Status, Verdict
from trainmark.core.settings import Settings
from trainmark.core.units import name_ranks, plural

NOTICEABLE_CORES = 0.25

_BEST_FIRST = ("pass", "inconclusive", "fail")


@dataclass(frozen=True)
class Conditions:
    """The state of a host while a benchmark ran."""

    cores: float
    """What the ranks may use."""
    cpus: int
    """The CPUs that they run on: more than `cores` under a container's quota."""
    other_cores: float = 0.0
    """Cores' worth of work that was not ours."""
    threads: int = 1
    """Compute threads of each rank."""
    slots: int | None = None
    """The most ranks on this host, if a job may span several."""

    def here(self, ranks: int) -> int:
        return min(ranks, self.slots or ranks)

    def disturbed(self, ranks: int) -> bool:
        wanted = min(self.here(ranks) * self.threads, self.cores)
        return self.other_cores >= NOTICEABLE_CORES and self.other_cores + wanted > self.cpus

    def crowded(self, settings: Settings, ranks: int) -> bool:
        return settings.device == "cpu" and self.here(ranks) * self.threads > self.cores

    def excuse(self, settings: Settings, ranks: int) -> str | None:
        """Why a timing's miss may not be the cluster's fault."""
        if self.crowded(settings, ranks):
            threads = f" of {self.threads} threads" if self.threads > 1 else ""
            return f"{plural(self.here(ranks), 'rank')}{threads} computed on {plural(self.cores, 'core')}"
        if self.disturbed(ranks):
            return f"other work used {self.other_cores:.1f} of {plural(self.cpus, 'core')}"
        return None


def compare(metric: Metric, limit: float, *, is_floor: bool) -> Verdict:
    """`pass` or `fail` when the whole interval lies on one side of the limit."""
    meets = [end > limit if is_floor else end < limit for end in metric.ci95 or (metric.value,)]
    return "pass" if all(meets) else "inconclusive" if any(meets) else "fail"


def judge(
    target: Target,
    metrics: Sequence[Metric],
    settings: Settings,
    conditions: Conditions | None,
    *,
    finished: bool,
) -> tuple[Check, Metric | None]:
    """The verdict on a target, and the worst figure, which decides it. No `conditions` means it never ran."""
    limit = target.limit(settings.targets)
    check = Check(name=target.name, verdict="skipped", target=limit, unit=target.unit)
    if target.benchmark in settings.skip:
        return check.model_copy(update={"reason": "turned off by skip", "requested": False}), None
    if conditions is None or not (figures := target.judged(metrics)):
        reason = "it needs at least 2 ranks" if finished else f"{target.benchmark} did not finish"
        return check.model_copy(update={"reason": reason}), None
    verdict, reason, worst = max(
        ((*_judge_figure(target, figure, settings, conditions), figure) for figure in figures),
        key=lambda entry: (_BEST_FIRST.index(entry[0]), entry[2].value),
    )
    if verdict == "pass" and not finished:
        verdict, reason = "inconclusive", f"{reason}; {target.benchmark} did not finish"
    update = {"verdict": verdict, "reason": reason, "value": worst.value, "ci95": worst.ci95}
    return check.model_copy(update=update), worst


def _judge_figure(
    target: Target, figure: Metric, settings: Settings, conditions: Conditions
) -> tuple[Verdict, str]:
    ranks = int(figure.labels["ranks"])
    where = f"at {plural(ranks, 'rank')}"
    if "failed" in figure.labels:
        where += f", losing {name_ranks(str(figure.labels['failed']).split(','))}"
    verdict = compare(figure, target.limit(settings.targets), is_floor=target.is_floor)
    if verdict != "pass" and target.is_timing and (excuse := conditions.excuse(settings, ranks)):
        return "inconclusive", f"{where}; {excuse}"
    return verdict, f"{where}; the interval straddles the target" if verdict == "inconclusive" else where


def overall(checks: Sequence[Check], status: Status) -> Verdict:
    """A run passes only if it finished, and every check that was asked for passed."""
    verdicts = {check.verdict for check in checks if check.requested}
    if "fail" in verdicts:
        return "fail"
    if verdicts - {"pass"} or status != "complete":
        return "inconclusive"
    return "pass" if verdicts else "skipped"
