"""What a run has observed so far, and the result that follows from it."""

from trainmark.analysis import diagnosis, verdicts
from trainmark.analysis.targets import TARGETS, score_part
from trainmark.benchmarks.tune.choices import TUNED
from trainmark.core.result import Check, Finding, Result, Status, System
from trainmark.core.units import plural
from trainmark.suite.books import Books
from trainmark.suite.plan import Plan


class Ledger(Books):
    def __init__(self, plan: Plan, system: System) -> None:
        options = {name: each.model_dump(mode="json") for name, each in plan.options.items()}
        super().__init__(plan.settings.model_dump(mode="json") | options, system, plan.warnings)
        if plan.workload:
            self.settings["io"] = plan.workload.request.workload.model_dump(mode="json")
            if list(plan.benchmarks) == ["rehearsal"]:
                self.settings |= plan.workload.overrides
        self.plan = plan
        self.checks: list[Check] = []
        self.findings: list[Finding] = []
        self.conditions: dict[str, verdicts.Conditions] = {}
        """For each benchmark that has begun."""
        self.finished: set[str] = set()
        self._noted: set[tuple[object, ...]] = set()

    def note(self, finding: Finding) -> None:
        """Several benchmarks may find the same rank slow."""
        key = (finding.kind, finding.cause, *finding.ranks)
        if finding.cause is None or key not in self._noted:
            self._noted.add(key)
            self.findings.append(finding)

    def result(self, status: Status) -> Result:
        settings = self.plan.settings
        checks = [*self._judge_targets(), *self.checks]
        parts = [score_part(target, self.metrics, settings.targets) for target in TARGETS]
        return self._redacted_result(
            self._host_warnings(),
            status=status,
            verdict=verdicts.overall(checks, status),
            score=sum(part.points for part in parts),
            score_parts=parts,
            benchmarks=list(self.plan.benchmarks),
            held=[key for key in TUNED if key in self.plan.given and "tune" in self.plan.benchmarks],
            metrics=self.metrics,
            checks=checks,
            findings=self.findings,
        )

    def _judge_targets(self) -> list[Check]:
        settings, checks = self.plan.settings, []
        for target in TARGETS:
            if self.plan.scorecard or target.benchmark in self.plan.benchmarks:
                conditions = self.conditions.get(target.benchmark)
                finished = target.benchmark in self.finished
                check, worst = verdicts.judge(target, self.metrics, settings, conditions, finished=finished)
                if reason := self.plan.skipped.get(target.benchmark):
                    check = check.model_copy(update={"reason": reason})
                if worst and conditions:
                    evidence = diagnosis.Evidence(settings, self.metrics, self.findings, conditions)
                    check = diagnosis.explain(check, worst, evidence)
                checks.append(check)
        return checks

    def _host_warnings(self) -> list[str]:
        settings, warnings = self.plan.settings, []
        timed = {name: conditions for name, conditions in self.conditions.items() if name != "memory"}
        if disturbed := {name: each for name, each in timed.items() if each.disturbed(settings.largest_job)}:
            worst = max(disturbed.values(), key=lambda conditions: conditions.other_cores)
            warnings.append(
                f"Other work used up to {worst.other_cores:.1f} of {plural(worst.cpus, 'core')} during "
                f"{', '.join(disturbed)}, which may have spoiled the timings."
            )
        if crowded := [each for each in timed.values() if each.crowded(settings, settings.largest_job)]:
            warnings.append(
                f"Too few cores: {crowded[0].excuse(settings, settings.largest_job)}, "
                "so those timings measure the wait for a core."
            )
        return warnings
