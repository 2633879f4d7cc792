"""Settings to try against each loss. Only those that can run at the same world size are offered."""

from collections.abc import Iterator

from trainmark.analysis.stragglers import RankToHost
from trainmark.core import keys
from trainmark.core.settings import Settings
from trainmark.parallel.layout import Axis, Layout, divisors
from trainmark.parallel.nearest import Changes, changed
from trainmark.parallel.refusals import Room, why_not_largest

Option = tuple[str, Changes]
"""What a change does, and its settings."""
_MOST_OPTIONS = 3
_LARGER_STEP = 4
TIME_THE_LINKS = "`trainmark run links` times every link."


class Adviser:
    def __init__(self, settings: Settings, ranks: int, room: Room, hosts: RankToHost) -> None:
        self._settings, self._ranks, self._room, self._hosts = settings, ranks, room, hosts
        self._layout = Layout.of(settings, ranks)

    def bubble(self) -> str:
        settings, options = self._settings, list[Option]()
        if settings.batch_size % 2 == 0:
            halved: Changes = {"batch_size": settings.batch_size // 2}
            halved |= {} if settings.global_batch else {"accumulate": 2 * settings.accumulate}
            if settings.has_fixed_step and settings.step_time:  # or each would take as long as before
                halved["step_time"] = settings.step_time / 2
            options.append(("the same samples in smaller micro-batches", halved))
        options.append(("more stages on each rank", {"parallel.interleave": 2 * self._layout.interleave}))
        return self._sentence([*options, self._more_micro_batches(), *self._smaller("pp")])

    def uneven(self) -> str:
        advice = self._sentence(list(self._smaller("pp")))
        return advice or "Use a number of stages that shares out the layers and the head more evenly."

    def optimizer(self) -> str:
        options = [self._more_micro_batches()]
        if self._settings.is_llm and self._layout.strategy == "ddp" and self._layout.copies > 1:
            options.insert(0, ("sharing the update among the replicas", {"strategy": "zero1"}))
        return self._sentence(options)

    def axis(self, axis: Axis) -> str:
        if axis == "dp" and self._settings.inject.sync_delay:
            return f"Remove inject.sync_delay. {self._sentence(list(self._on_dp()))}".rstrip()
        options = {"dp": self._on_dp(), "pp": self._on_pp()}.get(axis, self._smaller(axis))
        return self._sentence(list(options)) or f"No nearby layout sends less and fits. {TIME_THE_LINKS}"

    def _on_pp(self) -> Iterator[Option]:
        if self._layout.tp > 1 and not self._layout.sequence:
            yield "splitting each message among the tp ranks", {"parallel.sequence": True}
        if self._layout.interleave > 1:
            yield "fewer stages on each rank", {"parallel.interleave": self._layout.interleave // 2}
        yield from self._smaller("pp")

    def _on_dp(self) -> Iterator[Option]:
        settings, layout = self._settings, self._layout
        if layout.keeps_weights_whole:
            yield self._more_micro_batches()
        elif settings.is_llm:
            yield "gathering the weights only once in a step", {"strategy": "zero1"}
        # With step_time, a larger micro-batch takes no longer.
        if not layout.keeps_weights_whole and not (settings.has_fixed_step and settings.step_time):
            yield "more compute for each gather", {"batch_size": 2 * settings.batch_size}
        if (on_host := self._on_first_host(layout.members("shard", 0))) not in (1, layout.shard):
            yield "sharding only within a host", {"parallel.shard_size": on_host}
        if settings.compression == "none" and (settings.device == "cuda" or settings.is_llm):
            yield "sending half the gradients' bytes", {"compression": "bf16"}
        if not (layout.keeps_weights_whole or settings.is_llm):
            yield "fewer reductions for each sample", self._more_micro_batches()[1]

    def _smaller(self, axis: Axis) -> Iterator[Option]:
        """Yield the next smaller group that fits. What it held may have to go to another axis."""
        layout, size = self._layout, self._layout.size(axis)
        on_host = self._on_first_host(layout.members(axis, 0)) if axis != "pp" else size
        most = on_host if 1 < on_host < size else size - 1
        if size == 1:
            return
        smaller = divisors(size, most)[-1]
        name = f"a {axis} group within one host" if 1 < smaller <= on_host < size else f"less {axis}"
        own: Changes = {f"parallel.{axis}": smaller}
        others: list[Changes] = [{}, {"strategy": "fsdp"}]
        others += [{"parallel.pp": layout.pp * size // smaller}] if axis in ("tp", "cp") else []
        if works := next((own | each for each in others if self._works(own | each)), None):
            yield name, works

    def _more_micro_batches(self) -> Option:
        settings = self._settings
        key = "global_batch" if settings.global_batch else "accumulate"
        return "more micro-batches in a step", {key: _LARGER_STEP * getattr(settings, key)}

    def _on_first_host(self, group: range) -> int:
        return sum(self._hosts.host(rank) == self._hosts.host(group[0]) for rank in group)

    def _works(self, changes: Changes) -> bool:
        other = changed(self._settings, changes)
        return other.is_llm == self._settings.is_llm and not why_not_largest(other, self._ranks, self._room)

    def _sentence(self, options: list[Option]) -> str:
        shown = [
            f"{what} ({' '.join(f'{key}={keys.show(value)}' for key, value in changes.items())})"
            for what, changes in options
            if self._works(changes)
        ]
        return f"Try {', or '.join(shown[:_MOST_OPTIONS])}." if shown else ""
