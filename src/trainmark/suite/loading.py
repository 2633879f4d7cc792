"""Running a workload, and saving what it finds as it goes."""

import time
from pathlib import Path

from trainmark.analysis import verdicts
from trainmark.benchmarks.context import Observation
from trainmark.benchmarks.loading.driver import Driver
from trainmark.cluster.channel import Heartbeat
from trainmark.cluster.local import STDERR, LocalCluster
from trainmark.cluster.spawner import warm_spawner
from trainmark.core.errors import RunError
from trainmark.core.folder import RunFolder, refuse_occupied
from trainmark.core.result import Check, Finding, Metric, Result, Samples, Status
from trainmark.core.workload.reading import Request
from trainmark.suite.runner import PREPARING, Progress, failure
from trainmark.suite.workload import IO, WorkloadLedger

_SAVING_SHARE = 0.02


class WorkloadRun:
    def __init__(
        self, request: Request, out: Path | None, overwrite: bool, progress: Progress | None = None
    ) -> None:
        self.result: Result | None = None
        self._request = request
        stated = request.workload.output.folder
        self._out = out or (Path(stated) if stated else None)
        self._overwrite = overwrite
        self._progress = progress or (lambda *_: None)
        self._ledger = WorkloadLedger(request)
        self._unsaved = False
        self._next_save = 0.0

    def run(self) -> Result:
        if self._out:
            refuse_occupied(self._out, self._overwrite)
        workload, ledger = self._request.workload, self._ledger
        self._driver = driver = Driver(self._request, ledger.warnings.append)
        spawner = warm_spawner(driver.libraries)  # it imports them while the data is looked at
        self._progress(PREPARING, "looking at the data", None)
        with driver:
            self._folder = RunFolder(self._out, IO, self._overwrite)
            if "random" in (workload.reader.file_shuffle, workload.reader.sample_shuffle):
                ledger.settings["random_seed"] = driver.random_seed
            cluster = LocalCluster(
                cuda=False,
                timeout_s=workload.timeout,
                output_fds=(STDERR, STDERR),
                on_heartbeat=self._on_heartbeat,
                spawner=spawner,
                group=driver.has_group,
            )
            try:
                self._save("running")
                driver.run(cluster, self._record)
            except KeyboardInterrupt:
                self._save("interrupted")
                raise
            except Exception as error:
                ledger.errors.append(failure(IO, error))
        try:
            return self._save("failed" if ledger.errors else "complete")
        except RunError as error:  # the folder cannot be written, so the caller gets the only copy
            if str(error) not in {each.message for each in ledger.errors}:
                ledger.errors.append(failure(None, error))
            self.result = self._result("failed")
            return self.result

    def _record(self, observation: Observation) -> None:
        assert isinstance(observation, Metric | Samples)
        observation = observation.model_copy(update={"benchmark": IO})
        if isinstance(observation, Samples):
            self._folder.add(observation, self._ledger.secrets)
        else:
            self._ledger.metrics.append(observation)
            self._unsaved = True

    def _on_heartbeat(self, heartbeat: Heartbeat) -> None:
        generating = heartbeat.phase == "generating"
        if generating or heartbeat.done is not None:
            self._progress("generating" if generating else "reading", heartbeat.phase, heartbeat.done)
        # The next epoch is being timed meanwhile, so saving is held to a small share of a core.
        if self._unsaved and (start := time.monotonic()) >= self._next_save:
            cpu_s = time.process_time()
            self._save("running")
            self._next_save = start + (time.process_time() - cpu_s) / _SAVING_SHARE

    def _result(self, status: Status) -> Result:
        figures = self._driver.figures
        conclusions = list(figures.conclusions())
        checks = [each for each in conclusions if isinstance(each, Check)]
        if self._request.workload.workflow.checkpoint:
            reason = "this version writes none; set workflow.checkpoint=false"
            checks.append(Check(name="checkpoints", verdict="skipped", reason=reason))
        return self._ledger.result(
            status,
            verdicts.overall(checks, status),
            metrics=[metric.model_copy(update={"benchmark": IO}) for metric in figures.overall()],
            checks=checks,
            findings=[each for each in conclusions if isinstance(each, Finding)],
            warnings=list(figures.warnings()),
        )

    def _save(self, status: Status) -> Result:
        self.result = self._result(status).model_copy(update={"folder": self._folder.path})
        self._folder.save(self.result)
        self._unsaved = False
        return self.result
