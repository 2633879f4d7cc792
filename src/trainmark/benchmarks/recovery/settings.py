"""The settings of `recovery`, and fitting its scenarios to the cluster."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from trainmark.benchmarks.base import Fitted, Plan
from trainmark.core.errors import UsageError
from trainmark.core.fields import Choice, Index, Many, Section
from trainmark.core.jobs import RankCount
from trainmark.core.units import plural

if TYPE_CHECKING:
    from trainmark.cluster.base import Cluster


class Scenario(Section):
    """A job of `ranks` ranks that loses the ranks in `failed`."""

    ranks: RankCount
    failed: Annotated[Many[Index], Field(min_length=1)]

    @model_validator(mode="before")
    @classmethod
    def _from_short_form(cls, value: object) -> object:
        if isinstance(value, str):
            if not re.fullmatch(r"\d+:\d+(\+\d+)*", value):
                raise ValueError("must be RANKS:LOST, such as 4:1, or 8:2+5 for two lost ranks")
            ranks, _, failed = value.partition(":")
            return {"ranks": ranks, "failed": failed.split("+")}
        if isinstance(value, list | tuple) and len(value) == 2:
            return {"ranks": value[0], "failed": value[1]}
        return value

    @field_validator("failed")
    @classmethod
    def _in_order(cls, failed: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(failed)))

    @model_validator(mode="after")
    def _loses_its_own_ranks(self) -> Self:
        if max(self.failed) >= self.ranks:
            raise ValueError(f"cannot lose rank {max(self.failed)}; its ranks are 0 to {self.ranks - 1}")
        return self

    def __str__(self) -> str:
        return f"{self.ranks}:{'+'.join(map(str, self.failed))}"


class Options(Section):
    scenarios: Annotated[Many[Scenario], Field(min_length=1), Fitted] = (
        Scenario(ranks=4, failed=(1,)),
        Scenario(ranks=8, failed=(2, 5)),
        Scenario(ranks=4, failed=(0,)),
    )
    """Recovery scenarios, each RANKS:LOST"""
    on_failure: Choice[Literal["replace", "shrink"]] = "replace"
    """Whether recovery replaces lost ranks, or goes on with fewer at the same global batch"""


def fit(plan: Plan, name: str, cluster: "Cluster") -> Plan:
    """Fit the default scenarios to the largest world size. Scenarios that the user gave never change."""
    settings, runs = plan.settings, name in plan.benchmarks
    options: Options = plan.top_level(Options)
    scenarios, largest = tuple(dict.fromkeys(options.scenarios)), settings.ranks[-1]
    are_given = runs and "scenarios" in plan.given
    if settings.strategy == "fsdp" and options.on_failure == "shrink":
        raise UsageError("on_failure=shrink needs strategy=ddp: FSDP's shards fit one number of ranks")
    if cluster.launcher and not are_given:
        scenarios = tuple(Scenario(ranks=largest, failed=(lost,)) for lost in dict.fromkeys((largest - 1, 0)))
    elif not are_given:
        scenarios = tuple(dict.fromkeys(_shrink(each, largest) for each in scenarios))
        if runs and scenarios != options.scenarios:
            listed = ", ".join(map(str, scenarios))
            plan = plan.warned(f"The recovery scenarios shrank to fit {plural(largest, 'rank')}: {listed}.")
    if runs and cluster.launcher:
        plan, scenarios = _fit_to_restarts(plan, name, cluster, scenarios)
    sizes = tuple(sorted({each.ranks for each in scenarios}))
    for scenario in scenarios if runs and options.on_failure == "shrink" else ():
        if len(scenario.failed) == scenario.ranks:
            raise UsageError(f"on_failure=shrink needs a survivor, and the scenario {scenario} leaves none")
    sets_sizes = (are_given or cluster.launcher) and list(plan.benchmarks) == [name]
    update = {"scenarios": scenarios, "ranks": sizes if sets_sizes else settings.ranks}
    return replace(plan, settings=settings.model_copy(update=update), other_sizes=sizes if runs else ())


def _fit_to_restarts(
    plan: Plan, name: str, cluster: "Cluster", scenarios: tuple[Scenario, ...]
) -> tuple[Plan, tuple[Scenario, ...]]:
    """Under a launcher, each scenario uses up one of its restarts."""
    restarts, advice = cluster.restarts_left, f"start it with --max-restarts {len(scenarios)}"
    if cluster.launcher != "torchrun":
        reason = "this launcher cannot restart ranks; torchrun --max-restarts 2 can"
    elif restarts < 1:
        reason = "torchrun has no restarts to give; start it with --max-restarts 2"
    elif restarts >= len(scenarios):
        return plan, scenarios
    elif "scenarios" in plan.given:
        raise UsageError(f"each scenario takes a restart, and torchrun has {restarts}; {advice}")
    else:
        warning = f"torchrun has one restart, so the loss of rank 0 is not tried; {advice}."
        return plan.warned(warning), scenarios[:restarts]
    return replace(plan, skipped={**plan.skipped, name: reason}), scenarios


def _shrink(scenario: Scenario, largest: int) -> Scenario:
    """The lost ranks wrap around, and one rank survives if there is more than one."""
    if scenario.ranks <= largest:
        return scenario
    failed = sorted({lost % largest for lost in scenario.failed})
    return Scenario(ranks=largest, failed=tuple(failed[-max(1, largest - 1) :]))
