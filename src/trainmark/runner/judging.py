"""The verdicts on a run's targets, its score, and warnings about the state of its hosts."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from trainmark.analysis import targets
from trainmark.analysis.targets import Evidence, Target
from trainmark.analysis.verdicts import Conditions
from trainmark.benchmarks.base import Plan
from trainmark.core.result import Check, Finding, Metric, Result, ScorePart
from trainmark.core.units import plural


@dataclass(frozen=True)
class Judge:
    """Judges what a run has measured so far."""

    plan: Plan
    metrics: Sequence[Metric]
    findings: Sequence[Finding]
    conditions: Mapping[str, Conditions]
    """The state of the hosts during each benchmark that has begun."""
    finished: Collection[str]

    def checks(self) -> Iterator[Check]:
        plan = self.plan
        for name, benchmark in {**plan.scored, **plan.benchmarks}.items():
            for target in benchmark.targets if name in plan.benchmarks or name in plan.turned_off else ():
                yield self._check(name, target).model_copy(update={"benchmark": name})

    def score_parts(self) -> list[ScorePart]:
        return [
            target.score_part(self._metrics_of(name), self._limit(name, target))
            for name, benchmark in self.plan.scored.items()
            for target in benchmark.targets
        ]

    def scope(self, result: Result) -> list[str]:
        """What the verdict proves, and what the run did not cover."""
        own = [text for each in self.plan.benchmarks.values() if each.scope for text in each.scope(result)]
        return list(dict.fromkeys(own))

    def host_warnings(self) -> Iterator[str]:
        settings, ranks = self.plan.settings, self.plan.world_sizes[-1]
        timed = {
            name: each
            for name, each in self.conditions.items()
            if self.plan.benchmarks[name].needs.quiet_host
        }
        if disturbed := {name: each for name, each in timed.items() if each.disturbed(ranks)}:
            worst = max(disturbed.values(), key=lambda conditions: conditions.other_cores)
            yield (
                f"Other work used up to {worst.other_cores:.1f} of {plural(worst.cpus, 'core')} during "
                f"{', '.join(disturbed)}, which may have spoiled the timings."
            )
        if crowded := [each for each in timed.values() if each.crowded(settings, ranks)]:
            excuse = crowded[0].excuse(settings, ranks)
            yield f"Too few cores: {excuse}, so those timings measure the wait for a core."

    def _check(self, name: str, target: Target) -> Check:
        plan, limit, finished = self.plan, self._limit(name, target), name in self.finished
        if name not in self.conditions or not (judged := target.judged(self._metrics_of(name))):
            check = Check(name=target.metric.name, verdict="skipped", target=limit, unit=target.metric.unit)
            if name in plan.turned_off:
                return check.model_copy(update={"reason": "turned off by skip", "requested": False})
            why = (
                "it needs at least 2 ranks"
                if plan.settings.ranks[-1] == 1
                else f"{name} gave no value for it"
            )
            reason = plan.skipped.get(name) or (why if finished else f"{name} did not finish")
            return check.model_copy(update={"reason": reason})
        # Another plug-in's metric may have the same name as one that explains a miss.
        related = [
            each for each in self.metrics if each.benchmark == name or each.benchmark not in plan.plug_ins
        ]
        evidence = Evidence(plan.settings, related, self.findings, self.conditions[name])
        check = targets.judge(
            target, limit, judged, evidence, needs_quiet_host=plan.benchmarks[name].needs.quiet_host
        )
        if check.verdict == "pass" and not finished:
            reason = f"{check.reason}; {name} did not finish".removeprefix("; ")
            return check.model_copy(update={"verdict": "inconclusive", "reason": reason})
        return check

    def _limit(self, name: str, target: Target) -> float:
        if name in self.plan.plug_ins:
            return self.plan.plug_in_limits[target.metric.name]
        return self.plan.settings.targets.limit(target.metric.name)

    def _metrics_of(self, name: str) -> list[Metric]:
        return [each for each in self.metrics if each.benchmark == name]
