"""What a rank does about caches around a timed read: the site's flush command, and measuring the hits."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from trainmark.cluster.base import Cluster
from trainmark.cluster.worker.base import Worker
from trainmark.core.errors import DataError, UsageError
from trainmark.core.units import format_seconds, name_all
from trainmark.data import pagecache
from trainmark.workload.schema import Workload

_NEARLY_ALL = 0.9
_NOTABLE = 0.05
_LAST_OUTPUT_BYTES = 300
_HIDDEN = "the kernel shows which pages are cached only to a user who owns the files or may write them"


def refuse_missing_command(workload: Workload, cluster: Cluster) -> None:
    if command := workload.storage.flush_command:
        program = shlex.split(command)[0]
        found = cluster.on_hosts(workload.ranks, _which, program)
        if hosts := [
            host.name for host, path in zip(cluster.hosts(workload.ranks), found, strict=True) if not path
        ]:
            raise UsageError(
                f"storage.flush_command: there is no program {program} on {name_all(hosts)}; the command "
                "runs without a shell, so write sh -c '...' if it needs one"
            )


def _which(program: str) -> str | None:
    return shutil.which(os.path.expanduser(program))


def flush(worker: Worker, workload: Workload) -> None:
    """Every rank calls this, and the first on each host runs `storage.flush_command`, if there is one."""
    if not (command := workload.storage.flush_command):
        return
    worker.idle_barrier()
    if worker.local_index == 0:
        worker.progress("running storage.flush_command")
        with worker.extend_timeout(workload.timeout):
            _run([os.path.expanduser(word) for word in shlex.split(command)], workload.timeout)
    worker.idle_barrier()


def _run(words: list[str], timeout_s: float) -> None:
    # Not a pipe, which a child of the command could hold open. Such children end with the rank's group.
    with tempfile.TemporaryFile() as output:
        try:
            ended = subprocess.run(
                words, stdin=subprocess.DEVNULL, stdout=output, stderr=output, timeout=timeout_s, check=False
            )
        except subprocess.TimeoutExpired:
            raise DataError(
                f"{words[0]} did not end within {format_seconds(timeout_s)}; see --timeout"
            ) from None
        except OSError as error:
            raise DataError(f"cannot run {words[0]}: {error.strerror}") from None
        if ended.returncode:
            output.seek(max(0, output.seek(0, 2) - _LAST_OUTPUT_BYTES))
            said = " ".join(output.read().decode(errors="replace").split())
            raise DataError(f"{words[0]} exited with code {ended.returncode}: {said or 'it printed nothing'}")


class CacheWatch:
    """Made just before these files are read, it afterwards tells how much came from this host's memory.

    `in_part` says that the files are not read to their ends. The kernel's read-ahead in some of them would
    then hide the cache hits in others from its count, unless all of them were `evicted`.
    """

    def __init__(
        self,
        workload: Workload,
        folder: Path | None,
        paths: Iterable[Path],
        *,
        in_part: bool = False,
        evicted: bool = True,
        direct: bool = False,
    ) -> None:
        self._file_system = pagecache.file_system_of(folder) if folder else ""
        self._method = pagecache.method_on(self._file_system) if folder else None
        self._is_flushed, self._direct = bool(workload.storage.flush_command), direct
        self.counts_fetches = self._method == "kernel"
        self._count_suffices = self.counts_fetches and (direct or evicted or not in_part)
        looks = not direct and self._method != "memory" and (in_part or not self.counts_fetches)
        self._resident = pagecache.resident_share(paths) if folder and looks else None

    def missed(self, paged_bytes: int, fetched_bytes: float) -> tuple[float, str | None]:
        """Return at most how many of the bytes read were not cached, and why that is only a bound if it is.

        `fetched_bytes` is the kernel's count of what the readers took from storage.
        """
        if self._method == "memory":
            return 0.0, None
        missed_bytes = paged_bytes * (1 - (self._resident or 0.0))
        if self.counts_fetches:
            missed_bytes = min(fetched_bytes, missed_bytes)
        if not paged_bytes or not self._file_system:
            return missed_bytes, None
        if self._method is None:
            remedy = "storage.flush_command ran, but its effect cannot be seen"
            remedy = remedy if self._is_flushed else "storage.flush_command can empty it"
            return (
                missed_bytes,
                f"the file system ({self._file_system}) may have a cache of its own; {remedy}",
            )
        is_known = self._count_suffices or self._direct or self._resident is not None
        return missed_bytes, None if is_known or missed_bytes < (1 - _NEARLY_ALL) * paged_bytes else _HIDDEN


def unknown_share(what: str, least_share: float, reason: str) -> str:
    """The sentence that takes the place of `cached_fraction`."""
    bound = f", though it is at least {least_share:.0%}" if least_share > _NOTABLE else ""
    return f"The share of {what} that came from the client's memory is unknown{bound}: {reason}."
