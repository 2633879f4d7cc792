"""The result of a workload: of a run so far, or of its plan."""

from collections.abc import Sequence

from trainmark.benchmarks.storage import preflight, requirements
from trainmark.cluster.base import Cluster
from trainmark.cluster.host import facts
from trainmark.core.errors import UsageError
from trainmark.core.result import Check, Finding, Metric, Result, Rule, Status, Verdict
from trainmark.suite.books import Books
from trainmark.suite.system import describe_loading_system
from trainmark.workload.phases import phases_of
from trainmark.workload.reading import WorkloadRequest
from trainmark.workload.schema import Workload
from trainmark.workload.shards import Layout, schedule_of

IO = "io"


class WorkloadLedger(Books):
    def __init__(self, request: WorkloadRequest, cluster: Cluster, benchmark: str = IO) -> None:
        settings = {"workload": request.source} | request.workload.model_dump(mode="json")
        system = describe_loading_system(cluster, request.workload, with_versions=benchmark == IO)
        super().__init__(settings, system, request.notes)
        self._benchmark = benchmark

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
        redacted = self._redacted_result(
            warnings,
            status=status,
            verdict=verdict,
            score=0.0,
            benchmarks=[self._benchmark],
            checks=list(checks),
            findings=list(findings),
            rules=list(rules),
        )
        return redacted.model_copy(update={"metrics": [*self.metrics, *metrics]})


def plan_workload(request: WorkloadRequest) -> Result:
    """Touches no data. If only one of training and checkpoints is possible, the other gets a note."""
    workload, ledger = request.workload, WorkloadLedger(request, Cluster(), requirements.BENCHMARK)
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
    ledger.warnings += preflight.notes_on(workload, phases, schedule, workload.hosts)
    ledger.metrics += requirements.forecast(workload, phases, facts.memory_bytes())
    if schedule:
        try:
            ledger.metrics += requirements.forecast_checkpoints(_layout(workload, ledger.warnings), schedule)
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
