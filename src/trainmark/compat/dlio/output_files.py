"""Write DLIO's output files, and remove those of an earlier run.

The drop-in stands in for DLIO, so a file is ours if its contents show that either of them wrote it.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from trainmark.compat.dlio.composition import DlioJob
from trainmark.compat.dlio.postprocessor import IS_REPORT
from trainmark.core import owned, stalls

_IS_LOG = owned.begins_with(r".*Running (DLIO|trainmark \S+ in place of DLIO) ")
_OUTPUTS = {
    r"\d+_output\.json": owned.begins_with(r'\s*\{.*"(host_memory_GB|load)":'),
    r"(\d+_)?per_epoch_stats\.json": owned.begins_with(r'\s*\{\s*"\d+":\s*\{.*"start":'),
    r"summary\.json": owned.begins_with(r'\s*\{.*"num_accelerators":'),
    r"iostat\.json": owned.begins_with(r'\s*\{\s*"sysstat":'),
    r"DLIO_(.*_)?report\.txt": IS_REPORT,
    r"dlio\.log": _IS_LOG,
}
_CONFIGURATION = {
    "overrides.yaml": owned.begins_with(r"- |\[\]"),
    "config.yaml": owned.begins_with(r"(.*\n)?workload:"),
    "hydra.yaml": owned.begins_with(r"hydra:\n"),
}
_STREAMS = ("/dev/null", "/dev/stdout", "/dev/stderr")


class OutputFiles:
    """The methods raise OSError."""

    def __init__(self, job: DlioJob) -> None:
        self._job, self._folder = job, job.output_folder
        self._log = self._folder / job.log_name
        self._has_log_file = str(self._log) not in _STREAMS

    def refuse_foreign(self) -> None:
        """Raise ForeignFileError if the run would have to replace a file that is not ours."""
        job, workload = self._job, self._job.request.workload
        names = ["summary.json", *(["iostat.json"] if workload.workflow.profiling else [])]
        names += [f"{n}_{kind}.json" for n in range(workload.ranks) for kind in ("output", "per_epoch_stats")]
        for name in stalls.ticking(names):
            owned.refuse_foreign(self._folder / name, _test_for(name))
        if self._has_log_file:
            _refuse_links(self._folder, self._log.parent)
            owned.refuse_foreign(self._log, _IS_LOG)
        if job.config_folder:
            _refuse_links(job.run_folder, job.config_folder)
            _refuse_foreign_configuration(job.config_folder)

    def begin(self, configuration: Mapping[str, str]) -> None:
        """Remove an earlier run's outputs, save the texts of the configuration, and begin the log."""
        self.refuse_foreign()
        for path in stalls.ticking(list(self._folder.iterdir())):
            if any(re.fullmatch(pattern, path.name) for pattern in _OUTPUTS):
                owned.remove(path, _test_for(path.name))
            elif not path.is_symlink() and os.path.lexists(path / "hydra.yaml"):
                _remove_configuration(path)
        if folder := self._job.config_folder:
            folder.mkdir(parents=True, exist_ok=True)
            for name, is_ours in _CONFIGURATION.items():
                owned.write_text(folder / name, configuration[name], is_ours)
        if self._has_log_file:
            self._log.parent.mkdir(parents=True, exist_ok=True)
            owned.write_text(self._log, "", _IS_LOG)

    def log(self, line: str) -> None:
        with owned.reopen(self._log) if self._has_log_file else self._log.open("ab") as file:
            file.write(line.encode(errors="replace"))

    def save(self, name: str, pieces: Iterable[str]) -> None:
        owned.write_text(self._folder / name, stalls.ticking(pieces), _test_for(name))


def _test_for(name: str) -> owned.IsOurs:
    return next(is_ours for pattern, is_ours in _OUTPUTS.items() if re.fullmatch(pattern, name))


def _refuse_links(root: Path, folder: Path) -> None:
    if folder.is_relative_to(root):  # else the user has named it in full
        owned.refuse_links(root, folder.relative_to(root))


def _refuse_foreign_configuration(folder: Path) -> None:
    """A `config.yaml` with no `overrides.yaml` beside it is a user's input, and not a saved configuration."""
    for name, is_ours in _CONFIGURATION.items():
        owned.refuse_foreign(folder / name, is_ours)
    for name, partner in (("config.yaml", "overrides.yaml"), ("hydra.yaml", "config.yaml")):
        if (folder / name).exists() and not (folder / partner).exists():
            raise owned.ForeignFileError(folder / name)


def _remove_configuration(folder: Path) -> None:
    try:
        _refuse_foreign_configuration(folder)
    except owned.ForeignFileError:
        return
    for name, is_ours in reversed(_CONFIGURATION.items()):
        owned.remove(folder / name, is_ours)
    with contextlib.suppress(OSError):
        folder.rmdir()
