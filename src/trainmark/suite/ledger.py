"""What a run has observed so far, and the result that follows from it."""

import os
import time
from datetime import UTC, datetime
from typing import Any

from trainmark.analysis import diagnosis, verdicts
from trainmark.analysis.targets import TARGETS, score_part
from trainmark.core import keys, secrets
from trainmark.core.result import Check, Failure, Finding, Metric, Result, Status, System
from trainmark.core.units import plural
from trainmark.suite.plan import Plan


class Ledger:
    def __init__(self, plan: Plan, system: System) -> None:
        self.system = system
        self.metrics: list[Metric] = []
        self.checks: list[Check] = []
        self.findings: list[Finding] = []
        self.errors: list[Failure] = []
        self.conditions: dict[str, verdicts.Conditions] = {}
        """For each benchmark that has begun."""
        self.finished: set[str] = set()
        self.warnings = list(plan.warnings)
        self._plan = plan
        self._started = datetime.now(UTC)
        self._clock_start = time.monotonic()
        self._settings: dict[str, Any] = plan.settings.model_dump(mode="json") | {
            name: options.model_dump(mode="json") for name, options in plan.options.items()
        }
        self.secrets = secrets.secret_values(os.environ, keys.flatten(self._settings))

    def result(self, status: Status) -> Result:
        settings = self._plan.settings
        checks = [*self._judge_targets(), *self.checks]
        parts = [score_part(target, self.metrics, settings.targets) for target in TARGETS]
        result = Result(
            status=status,
            verdict=verdicts.overall(checks, status),
            score=sum(part.points for part in parts),
            score_parts=parts,
            benchmarks=list(self._plan.benchmarks),
            started=self._started,
            elapsed_s=time.monotonic() - self._clock_start,
            settings=self._settings,
            system=self.system,
            metrics=self.metrics,
            checks=checks,
            findings=self.findings,
            warnings=list(dict.fromkeys([*self.warnings, *self._host_warnings()])),
            errors=self.errors,
        )
        return Result.model_validate(secrets.redact(result.model_dump(mode="json"), self.secrets))

    def _judge_targets(self) -> list[Check]:
        settings, checks = self._plan.settings, []
        for target in TARGETS:
            if self._plan.scorecard or target.benchmark in self._plan.benchmarks:
                conditions = self.conditions.get(target.benchmark)
                finished = target.benchmark in self.finished
                check, worst = verdicts.judge(target, self.metrics, settings, conditions, finished=finished)
                if worst and conditions:
                    evidence = diagnosis.Evidence(settings, self.metrics, self.findings, conditions)
                    check = diagnosis.explain(check, worst, evidence)
                checks.append(check)
        return checks

    def _host_warnings(self) -> list[str]:
        settings, warnings = self._plan.settings, []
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
