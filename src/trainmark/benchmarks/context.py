"""What a benchmark is, and what it is given."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel

from trainmark.cluster.local import LocalCluster
from trainmark.core.result import Check, Finding, Metric, Samples
from trainmark.core.settings import Settings

if TYPE_CHECKING:
    from trainmark.training.recipe import Recipe

T = TypeVar("T")

Observation = Metric | Samples | Check | Finding


@dataclass(frozen=True)
class Context:
    """Plug-ins may use `settings`, `options`, `run` and `warn`."""

    settings: Settings
    options: Any
    """The benchmark's own settings, if it has any."""
    warn: Callable[[str], None]
    cluster: LocalCluster
    recipe: "Recipe"
    folder: Path
    spare_bytes: int
    """Memory that was free before the run: on the first GPU, or on the host."""

    def run(self, function: Callable[..., T], *args: object, ranks: int) -> list[T]:
        """Call `function(rank, *args)` on new ranks, and return their values in rank order."""
        return self.cluster.run(function, *args, ranks=ranks)


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """What an entry point in the group `trainmark.benchmarks` refers to. The entry point gives the name."""

    summary: str
    run: Callable[[Context], Iterable[Observation]]
    """Yields metrics, samples, checks and findings. Each is saved at once."""
    options: type[BaseModel] | None = None
    """Its own settings, which users give as `NAME.KEY=VALUE`."""
