"""What every kind of run keeps on the way to its result."""

import os
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from trainmark.core import keys, secrets
from trainmark.core.result import Failure, Metric, Result, System


class Books:
    def __init__(self, settings: dict[str, Any], system: System, warnings: Sequence[str]) -> None:
        self.settings, self.system, self.warnings = settings, system, list(warnings)
        self.metrics: list[Metric] = []
        self.errors: list[Failure] = []
        self._started = datetime.now(UTC)
        self._clock_start = time.monotonic()

    def secrets(self) -> list[str]:
        """Not kept, since the books may be written to a bookmark."""
        return secrets.secret_values(os.environ, keys.flatten(self.settings))

    def _redacted_result(self, warnings: Sequence[str], **fields: Any) -> Result:
        result = Result(
            started=self._started,
            elapsed_s=time.monotonic() - self._clock_start,
            settings=self.settings,
            system=self.system,
            warnings=list(dict.fromkeys([*self.warnings, *warnings])),
            errors=self.errors,
            **fields,
        )
        return Result.model_validate(secrets.redact(result.model_dump(mode="json"), self.secrets()))
