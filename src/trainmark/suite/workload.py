"""The result of a workload: of a run so far, or of its plan."""

import os
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from trainmark.benchmarks.loading import forecast, preflight
from trainmark.cluster import host
from trainmark.core import keys, secrets
from trainmark.core.result import Check, Failure, Finding, Metric, Result, Status, Verdict
from trainmark.core.workload.phases import phases_of
from trainmark.core.workload.reading import Request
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
        self._system = describe_loading_system(request.workload, with_versions=benchmark == IO)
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
        warnings: Sequence[str] = (),
    ) -> Result:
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
            warnings=list(dict.fromkeys([*self.warnings, *warnings])),
            errors=self.errors,
        )
        redacted = Result.model_validate(secrets.redact(result.model_dump(mode="json"), self.secrets))
        return redacted.model_copy(update={"metrics": [*self.metrics, *metrics]})


def plan_workload(request: Request) -> Result:
    """Nothing is read or written."""
    workload, ledger = request.workload, WorkloadLedger(request, forecast.BENCHMARK)
    phases = phases_of(workload)
    preflight.refuse_contradictions(workload, phases)
    ledger.warnings += preflight.notes_on(workload, phases)
    if workload.workflow.checkpoint:
        ledger.warnings.append("This version neither plans nor writes the workload's checkpoints.")
    return ledger.result(
        "complete", "skipped", metrics=list(forecast.forecast(workload, host.memory_bytes()))
    )
