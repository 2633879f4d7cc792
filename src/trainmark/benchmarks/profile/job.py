"""What is known of a job's ranks, from their reports or from their traces."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from trainmark.benchmarks.profile.account import Account
from trainmark.benchmarks.profile.messages import Identity, State, Window
from trainmark.core.units import name_ranks


@dataclass(eq=False)
class ProfiledRank:
    identity: Identity
    state: State = field(default_factory=State)
    window: Window | None = None
    heard_s: float = 0.0
    """When its latest report arrived."""
    progress_s: float = 0.0
    """When it was last seen to make progress."""
    is_connected: bool = True
    has_ended: bool = False
    """It has sent its last report."""
    attempt: int = 0
    steps: int = 0
    """Those that it has sent in this attempt."""


@dataclass(eq=False)
class ProfiledJob:
    account: Account
    ranks: dict[int, ProfiledRank] = field(default_factory=dict)
    attempt: int = 0
    is_from_traces: bool = False

    @property
    def first(self) -> ProfiledRank:
        return self.ranks[min(self.ranks)]

    @property
    def missing(self) -> list[int]:
        return [rank for rank in range(self.account.size) if rank not in self.ranks]

    @property
    def cost_of_missing(self) -> str:
        """The end of a sentence that has named the missing ranks."""
        return f"so a wait for {'it' if len(self.missing) == 1 else 'them'} counts as communication."

    @property
    def on_gpus(self) -> bool:
        return any(each.state.device == "cuda" for each in self.ranks.values())

    def hosts(self, ranks: Iterable[int] | None = None) -> list[str]:
        return hosts_of(self.ranks[rank] for rank in (sorted(self.ranks) if ranks is None else ranks))

    def name(self, ranks: Sequence[int]) -> str:
        return name_with_hosts([self.ranks[rank] for rank in ranks])


def hosts_of(ranks: Iterable[ProfiledRank]) -> list[str]:
    return list(dict.fromkeys(each.identity.host for each in ranks if each.identity.host))


def name_with_hosts(ranks: Sequence[ProfiledRank]) -> str:
    return name_ranks([each.identity.rank for each in ranks], hosts_of(ranks))
