"""Reading `samples.jsonl`, which can be far larger than a report should hold in memory."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from trainmark.core import stalls
from trainmark.core.errors import UsageError, without_os_errors
from trainmark.core.folder import SAMPLES
from trainmark.core.result import Samples


def read_samples(folder: Path) -> Iterator[Samples]:
    """Yield a run's series one at a time, and raise UsageError at a damaged line."""
    return (samples for _, samples in _with_offsets(folder / SAMPLES))


class SampleIndex:
    """Finds a run's series by name. The first use checks the whole file, so a part never passes for all."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / SAMPLES

    def select(self, benchmark: str, name: str) -> Iterator[Samples]:
        """This call raises UsageError if the file is missing or damaged, and the iteration does not."""
        return self._read(self._offsets[benchmark, name])

    @functools.cached_property
    def _offsets(self) -> dict[tuple[str, str], list[int]]:
        offsets = defaultdict(list)
        for offset, samples in _with_offsets(self._file):
            offsets[samples.benchmark, samples.name].append(offset)
        return offsets

    def _read(self, offsets: list[int]) -> Iterator[Samples]:
        with without_os_errors(f"read {self._file}"), stalls.open_to_read(self._file) as lines:
            for offset in offsets:
                lines.seek(offset)
                yield Samples.model_validate_json(lines.readline())


def _with_offsets(file: Path) -> Iterator[tuple[int, Samples]]:
    try:
        with stalls.open_to_read(file) as lines:
            offset = 0
            for number, line in enumerate(lines, start=1):
                try:
                    yield offset, Samples.model_validate_json(line)
                except ValidationError as error:
                    reason = error.errors()[0]["msg"] if line.endswith(b"\n") else "it is cut short"
                    raise UsageError(f"{file} is damaged at line {number:,}: {reason}") from None
                offset += len(line)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
