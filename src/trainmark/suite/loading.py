"""Running a workload, and saving what it finds as it goes."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from trainmark.analysis import verdicts
from trainmark.benchmarks.storage import mlperf
from trainmark.benchmarks.storage.driver import Driver, Record
from trainmark.cluster.base import Cluster
from trainmark.cluster.channel import Heartbeat
from trainmark.core.result import Check, Finding, Metric, Result, Rule, Samples, Status
from trainmark.suite.recording import Recording
from trainmark.suite.runner import PREPARING, Progress
from trainmark.suite.workload import IO
from trainmark.workload.reading import WorkloadRequest, read_workload

_SAVING_SHARE = 0.02


class Observer(Protocol):
    """Follows a run more closely than its result allows."""

    def begin(self, driver: Driver, warnings: Sequence[str]) -> None:
        """The input was accepted, and the work is about to start."""

    def take(self, rank: int, record: Record) -> None: ...


class WorkloadRun:
    def __init__(
        self,
        request: WorkloadRequest,
        out: Path | None,
        overwrite: bool,
        progress: Progress | None = None,
        *,
        observer: Observer | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        self._request, self._observer, self._cluster = request, observer, cluster or Cluster()
        self._progress = progress or (lambda *_: None)
        self._recording = Recording(request, out, overwrite, self._result, self._cluster)
        self._ledger = self._recording.ledger
        self._unsaved = False
        self._next_save = 0.0

    @property
    def result(self) -> Result | None:
        return self._recording.result

    def run(self) -> Result:
        self._recording.refuse_occupied()
        workload, ledger, observer = self._request.workload, self._ledger, self._observer
        self._driver = driver = Driver(
            self._request, self._cluster, ledger.warnings.append, observer.take if observer else None
        )
        self._cluster.prepare(driver.libraries)  # they are imported while the data is looked at
        self._progress(PREPARING, "looking at the data", None)
        with driver:
            if "random" in (workload.reader.file_shuffle, workload.reader.sample_shuffle):
                ledger.settings["random_seed"] = driver.random_seed
            if driver.checkpoints:
                ledger.settings["checkpoint_location"] = driver.checkpoints.location

            def work() -> None:
                if observer:
                    observer.begin(driver, ledger.warnings)
                driver.run(self._on_heartbeat, self._record)

            return self._recording.conduct(work)

    def _record(self, observation: Metric | Samples) -> None:
        observation = observation.model_copy(update={"benchmark": observation.benchmark or IO})
        if isinstance(observation, Samples):
            self._recording.add(observation)
        else:
            self._ledger.metrics.append(observation)
        self._unsaved = True

    def _on_heartbeat(self, heartbeat: Heartbeat) -> None:
        if heartbeat.done is not None and heartbeat.phase != "returning its value":
            stage = "reading" if self._request.workload.workflow.train else "checkpointing"
            self._progress(
                "generating" if heartbeat.phase == "generating" else stage, heartbeat.phase, heartbeat.done
            )
        # The next epoch is being timed meanwhile, so saving is held to a small share of a core.
        if self._unsaved and (start := time.monotonic()) >= self._next_save:
            cpu_s, self._unsaved = time.process_time(), False
            self._recording.save("running")
            self._next_save = start + (time.process_time() - cpu_s) / _SAVING_SHARE

    def _result(self, status: Status) -> Result:
        figures, checkpoints = self._driver.figures, self._driver.checkpoints
        metrics, conclusions = list(figures.overall()), list(figures.conclusions())
        warnings = list(figures.warnings())
        if checkpoints:
            metrics += checkpoints.figures.metrics()
            conclusions += checkpoints.figures.findings()
            warnings += checkpoints.figures.warnings()
        checks = [each for each in conclusions if isinstance(each, Check)]
        return self._ledger.result(
            status,
            verdicts.overall(checks, status),
            metrics=[metric.model_copy(update={"benchmark": IO}) for metric in metrics],
            checks=checks,
            findings=[each for each in conclusions if isinstance(each, Finding)],
            rules=self._rules(metrics) if status == "complete" else (),
            warnings=warnings,
        )

    def _rules(self, metrics: list[Metric]) -> list[Rule]:
        """A file is taken for MLPerf's workload by its name, and compared with the published values."""
        if (name := Path(self._request.source).stem.lower()) not in mlperf.WORKLOADS:
            return []
        dataset, published = self._driver.dataset, read_workload(name).workload
        workload, cluster = self._request.workload, self._cluster
        memory_bytes, fewest = cluster.memory_bytes(workload.ranks), min(cluster.layout(workload.ranks))
        sample_bytes = dataset.ruled_bytes if dataset else 0.0
        run = mlperf.Submission(name, published, workload, metrics, memory_bytes, sample_bytes, fewest)
        return list(mlperf.rules(run))
