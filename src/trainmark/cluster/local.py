"""Jobs on this host."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from trainmark.cluster import host
from trainmark.cluster.channel import Heartbeat
from trainmark.cluster.job import Job
from trainmark.cluster.spawner import Forker, Spawner, rank_environment, warm_spawner
from trainmark.cluster.task import Task, pack_call
from trainmark.core import keys
from trainmark.core.errors import UsageError
from trainmark.core.fields import Choice, Section
from trainmark.core.jobs import DEFAULT_TIMEOUT_S, RankCount, Timeout

if TYPE_CHECKING:
    from trainmark.cluster.rank import Rank

T = TypeVar("T")

STDOUT, STDERR = 1, 2


@dataclass(frozen=True)
class LocalCluster:
    cuda: bool
    timeout_s: float
    preload: Sequence[str] = ()
    """Modules for the fork server to import once, instead of every rank."""
    output_fds: tuple[int, int] = (STDOUT, STDERR)
    on_heartbeat: Callable[[Heartbeat], None] | None = None
    before_job: Callable[[], None] | None = None
    spawner: Spawner = field(default_factory=warm_spawner)
    forkers: Sequence[Forker] = ()
    """One for each rank, in place of `spawner`."""
    group: bool = True
    """Without a process group, a function is given a Member in place of a Rank."""
    on_report: Callable[[int, Any], None] | None = None
    """Is given the rank and the value for each `Member.report`."""

    def start(self, function: Callable[..., object], *args: object, ranks: int, restarts: int = 0) -> Job:
        """Start `function(rank, *args)` on new ranks."""
        if self.cuda:
            host.require_gpus(ranks, host.gpu_count())
        if self.before_job:
            self.before_job()
        task = Task(
            call=pack_call(function, args),
            environment=rank_environment() | {"TORCHELASTIC_RESTART_COUNT": str(restarts)},
            folder=os.getcwd(),  # noqa: PTH109
            import_path=list(sys.path),
            argv=list(sys.argv),
            cuda=self.cuda,
            timeout_s=self.timeout_s,
            batch_scheduling=host.wants_batch_scheduling(ranks),
            group=self.group,
        )
        spawner = self.spawner if self.spawner.alive else warm_spawner(self.spawner.libraries)
        return Job(self.forkers or [spawner] * ranks, task, self.preload, self.output_fds)

    def run(self, function: Callable[..., T], *args: object, ranks: int, restarts: int = 0) -> list[T]:
        with self.start(function, *args, ranks=ranks, restarts=restarts) as job:
            return job.wait(self.on_heartbeat, self.on_report)


class _LaunchOptions(Section):
    ranks: RankCount
    device: Choice[Literal["auto", "cuda", "cpu", "emulated"]]
    timeout: Timeout


def launch(
    fn: Callable[..., T],
    /,
    *args: Any,
    ranks: int,
    device: str = "auto",
    timeout: float | str = DEFAULT_TIMEOUT_S,
) -> list[T]:
    """Call `fn(*args)` on `ranks` local processes, with the process group ready, and return their values.

    `device` is `cuda` (a GPU for each rank), `cpu`, or `auto`: `cuda` if there are enough GPUs. `timeout`
    is how long a rank may be frozen, idle or kept waiting in a collective; it does not limit the job.

    Raises RankError for the first rank to fail. No rank outlives the call.
    """
    options = keys.build(_LaunchOptions, {"ranks": ranks, "device": device, "timeout": timeout})
    if not callable(fn):
        raise UsageError(f"launch needs a function, not {type(fn).__name__}; pass it without calling it")
    spawner = warm_spawner()
    cuda = options.device == "cuda" or (options.device == "auto" and host.gpu_count() >= options.ranks)
    return LocalCluster(cuda, options.timeout, spawner=spawner).run(_call, fn, *args, ranks=options.ranks)


def _call(rank: "Rank", function: Callable[..., T], *args: object) -> T:
    rank.count_cpu_as_progress()
    return function(*args)
