"""The result of a workload: of a run so far, or of its plan."""

import os
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from trainmark.benchmarks.loading import forecast, preflight
from trainmark.cluster import host
from trainmark.core import keys, secrets
from trainmark.core.errors import UsageError
from trainmark.core.result import Check, Failure, Finding, Metric, Result, Rule, Status, System, Verdict
from trainmark.core.workload.phases import phases_of
from trainmark.core.workload.reading import Request
from trainmark.core.workload.schema import Workload
from trainmark.core.workload.shards import Layout, schedule_of
from trainmark.suite.system import describe_loading_system

IO = "io"


class WorkloadLedger:
    def __init__(self, request: Request, benchmark: str = IO) -> None:
        self.metrics: list[Metric] = []
        self.errors: list[Failure] = []
        self.warnings = list(request.notes)
        self.settings: dict[str, Any] = {"workload": request.source} | request.workload.model_dump(
            mode="json"
        )
        self.secrets = secrets.secret_values(os.environ, keys.flatten(self.settings))
        self._benchmark = benchmark
        self._workload = request.workload
        self._system: System | None = None
        self._started = datetime.now(UTC)
        self._clock_start = time.monotonic()

    def result(
        self,
        status: Status,
        verdict: Verdict,
        *,
        metrics: Sequence[Metric] = (),
        checks: Sequence[Check] = (),
        findings: Sequence[Finding] = (),
        rules: Sequence[Rule] = (),
        warnings: Sequence[str] = (),
    ) -> Result:
        # Not before it is needed: under a launcher, the cores are known once the ranks have joined.
        self._system = self._system or describe_loading_system(
            self._workload, with_versions=self._benchmark == IO
        )
        result = Result(
            status=status,
            verdict=verdict,
            score=0.0,
            benchmarks=[self._benchmark],
            started=self._started,
            elapsed_s=time.monotonic() - self._clock_start,
            settings=self.settings,
            system=self._system,
            checks=list(checks),
            findings=list(findings),
            rules=list(rules),
            warnings=list(dict.fromkeys([*self.warnings, *warnings])),
            errors=self.errors,
        )
        redacted = Result.model_validate(secrets.redact(result.model_dump(mode="json"), self.secrets))
        return redacted.model_copy(update={"metrics": [*self.metrics, *metrics]})


def plan_workload(request: Request) -> Result:
    """Touches no data. If only one of training and checkpoints is possible, the other gets a note."""
    workload, ledger = request.workload, WorkloadLedger(request, forecast.BENCHMARK)
    both = workload.workflow.train and workload.workflow.checkpoint
    try:
        phases = phases_of(workload)
    except UsageError as error:
        if not both:
            raise
        phases = []
        ledger.warnings.append(f"A run would be refused: {error}.")
    schedule = schedule_of(
        workload, phases[0].steps if phases else max(0, workload.train.total_training_steps)
    )
    preflight.refuse_contradictions(workload, phases, schedule)
    ledger.warnings += preflight.notes_on(workload, phases, schedule)
    ledger.metrics += forecast.forecast(workload, phases, host.memory_bytes())
    if schedule:
        try:
            ledger.metrics += forecast.forecast_checkpoints(_layout(workload, ledger.warnings), schedule)
        except UsageError as error:
            if not phases:
                raise
            ledger.warnings.append(f"A run would be refused: {error}.")
    return ledger.result("complete", "skipped")


def _layout(workload: Workload, notes: list[str]) -> Layout:
    """Unless ranks were asked for, on the fewest that hold the model."""
    fewest = workload.model.parallelism.tensor * workload.model.parallelism.pipeline
    if "ranks" in workload.model_fields_set or workload.checkpoint.mode == "subset" or fewest == 1:
        return Layout(workload)
    notes.append(f"Checkpoints are planned for {fewest:,} ranks, the fewest that hold the model; see -n.")
    return Layout(workload.model_copy(update={"ranks": fewest}))
