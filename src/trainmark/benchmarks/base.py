"""What a benchmark is, and what it is given."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel

from trainmark.analysis.stragglers import RankToHost
from trainmark.benchmarks.rehearsal.workload import Rehearsed
from trainmark.cluster.executor import JobExecutor
from trainmark.core.result import Check, Finding, Metric, Samples
from trainmark.core.settings import Settings

if TYPE_CHECKING:
    from trainmark.training.models.spec import TrainingSpec

T = TypeVar("T")

Observation = Metric | Samples | Check | Finding


@dataclass(frozen=True)
class Context:
    """Plug-ins may use `settings`, `options`, `run` and `warn`."""

    settings: Settings
    options: Any
    """The benchmark's own settings, if it has any."""
    warn: Callable[[str], None]
    executor: JobExecutor
    spec: "TrainingSpec"
    folder: Path
    spare_bytes: int
    """Memory that was free before the run: on the first GPU, or on the hosts."""
    given: frozenset[str] = frozenset()
    """The keys that the user set."""
    resumed: Any = None
    """The memo of the Restart that this benchmark raised before the launcher started the command again."""
    workload: Rehearsed | None = None

    def rank_to_host(self, ranks: int) -> RankToHost:
        return RankToHost(self.executor.cluster.hosts(ranks))

    def run(self, function: Callable[..., T], *args: object, ranks: int) -> list[T]:
        """Call `function(rank, *args)` on new ranks, and return their values in rank order."""
        return self.executor.run(function, *args, ranks=ranks)


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """What an entry point in the group `trainmark.benchmarks` refers to. The entry point gives the name."""

    summary: str
    run: Callable[[Context], Iterable[Observation]]
    """Yields metrics, samples, checks and findings. Each is saved at once."""
    options: type[BaseModel] | None = None
    """Its own settings, which users give as `NAME.KEY=VALUE`."""
