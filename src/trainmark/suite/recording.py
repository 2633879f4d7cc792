"""Keeping the folder of a workload's run up to date, however the run ends."""

from collections.abc import Callable
from pathlib import Path

from trainmark.core.errors import RunError
from trainmark.core.folder import RunFolder, refuse_occupied
from trainmark.core.result import Result, Samples, Status
from trainmark.core.workload.reading import Request
from trainmark.suite.runner import failure
from trainmark.suite.workload import IO, WorkloadLedger


class Recording:
    def __init__(
        self, request: Request, out: Path | None, overwrite: bool, result_as: Callable[[Status], Result]
    ) -> None:
        self.result: Result | None = None
        self.ledger = WorkloadLedger(request)
        stated = request.workload.output.folder
        self._out = out or (Path(stated) if stated else None)
        self._overwrite, self._result_as = overwrite, result_as

    def refuse_occupied(self) -> None:
        if self._out:
            refuse_occupied(self._out, self._overwrite)

    def conduct(self, work: Callable[[], None]) -> Result:
        """Make the folder and do the work. Its failure is recorded, not raised."""
        errors = self.ledger.errors
        self._folder = RunFolder(self._out, IO, self._overwrite)
        try:
            self.save("running")
            work()
        except KeyboardInterrupt:
            self.save("interrupted")
            raise
        except Exception as error:
            errors.append(failure(IO, error))
        try:
            return self.save("failed" if errors else "complete")
        except RunError as error:  # the folder cannot be written, so the caller gets the only copy
            if str(error) not in {each.message for each in errors}:
                errors.append(failure(None, error))
            self.result = self._result_as("failed")
            return self.result

    def add(self, samples: Samples) -> None:
        self._folder.add(samples, self.ledger.secrets)

    def save(self, status: Status) -> Result:
        self.result = self._result_as(status).model_copy(update={"folder": self._folder.path})
        self._folder.save(self.result)
        return self.result
