"""Keeping the folder of a workload's run up to date, however the run ends."""

from collections.abc import Callable
from pathlib import Path

from trainmark.cluster.base import Cluster
from trainmark.core.folder import RunFolder, refuse_occupied
from trainmark.core.result import Result, Samples, Status
from trainmark.suite.runner import conduct, outside_launcher
from trainmark.suite.workload import IO, WorkloadLedger
from trainmark.workload.reading import WorkloadRequest


class Recording:
    def __init__(
        self,
        request: WorkloadRequest,
        out: Path | None,
        overwrite: bool,
        result_as: Callable[[Status], Result],
        cluster: Cluster,
    ) -> None:
        self.result: Result | None = None
        self.ledger = WorkloadLedger(request, cluster)
        self.ledger.warnings += cluster.warnings if cluster.launcher else outside_launcher()
        self._secrets = self.ledger.secrets()
        stated = request.workload.output.folder
        self._out = out or (Path(stated) if stated else None)
        self._overwrite, self._result_as = overwrite, result_as

    def refuse_occupied(self) -> None:
        if self._out:
            refuse_occupied(self._out, self._overwrite)

    def conduct(self, work: Callable[[], None]) -> Result:
        """Make the folder and do the work. Its failure is recorded, not raised."""
        self._folder = RunFolder(self._out, IO, self._overwrite)
        self.result = conduct(work, self.save, self._result_as, self.ledger.errors, IO)
        return self.result

    def add(self, samples: Samples) -> None:
        self._folder.add(samples, self._secrets)

    def save(self, status: Status) -> Result:
        self.result = self._result_as(status).model_copy(update={"folder": self._folder.path})
        self._folder.save(self.result)
        return self.result
