"""What a rank sends to the command. `attach/reporter.py` writes these."""

from typing import Annotated, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from trainmark.benchmarks.profile.attach.protocol import COLUMNS
from trainmark.core.result import Gpu

MAX_RANKS = 2**17
Row = Annotated[list[float], Field(min_length=len(COLUMNS), max_length=len(COLUMNS))]
Rows = Annotated[list[Row], Field(min_length=1)]


class _Message(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Identity(_Message):
    rank: int
    size: int
    backend: str = ""
    """It is empty for a process that has no process group."""
    host: str = ""
    node: str | None = None
    cores: int | None = None
    versions: dict[str, str] = {}

    @model_validator(mode="after")
    def _is_in_world(self) -> Self:
        if not 0 <= self.rank < self.size <= MAX_RANKS:
            raise ValueError(
                f"rank {self.rank:,} of {self.size:,} is not in a job of up to {MAX_RANKS:,} ranks"
            )
        return self


class Loader(_Message):
    workers: int
    persistent: bool


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    source: str


class State(_Message):
    """What a rank has done so far, and where it is now."""

    steps: int = 0
    updates: int = 0
    """The calls of an optimizer that followed a backward pass."""
    backwards: int = 0
    synced_backwards: int = 0
    """The backward passes that reduced gradients."""
    device: str = ""
    gpu: Gpu | None = None
    progress: int = 0
    position: tuple[int, int] = (0, 0)
    """The batches that it has asked for, and its forward passes."""
    waiting: tuple[str, str] | None = None
    """The group and the collective that it is inside of."""
    calls: list[tuple[str, str, int]] = []
    """How often it has entered each collective of each group."""
    strategy: str = ""
    has_optimizer: bool = True
    has_subgroups: bool = False
    loader: Loader | None = None
    places: dict[str, dict[str, int]] = {}
    """For each part, the lines of the script's own code that were sampled most often, of `samples` in all."""
    samples: dict[str, int] = {}
    stack: list[Frame] = []
    """It is sent only while the rank makes no progress."""


class Window(_Message):
    """What the torch profiler saw."""

    steps: int
    messages: list[tuple[str, int, int]]
    """The operation, the bytes of its input, and the number of such calls."""
    transfer_s: float
    exposed_s: float | None = None
    """The part of the transfers with no compute beside it."""
    gpu_s: tuple[float, float, float, float] | None = None
    """The times of `metrics.GPU_PARTS`."""


class Report(_Message):
    identity: Identity | None = None
    state: State = State()
    has_joined: bool = False
    """The rank has settled on this command. Until then, it sends no times."""
    steps: list[Rows] = []
    """Those that have ended since its last report."""
    unfinished: Rows | None = None
    window: Window | None = None
    has_ended: bool = False
    has_moved: bool = False
    """The process goes on as another rank."""
    follows: str | None = None
    """The host of the command that the rank reports to from now on."""
    problems: list[str] = []
