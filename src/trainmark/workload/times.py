"""A time that is constant or drawn from a distribution."""

import math
import random
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_serializer, model_validator

from trainmark.core.fields import Choice, Maybe, Seconds, Section
from trainmark.core.units import parse_number

_PARAMETERS = {
    "normal": ("mean",),
    "uniform": ("min", "max"),
    "gamma": ("shape", "scale"),
    "exponential": ("scale",),
    "poisson": ("lam",),
}


class Time(Section):
    """A duration in seconds. A negative draw from its distribution counts as its absolute value."""

    type: Choice[Literal["normal", "uniform", "gamma", "exponential", "poisson"]] = "normal"
    mean: Maybe[Seconds] = None
    stdev: Seconds = 0.0
    min: Maybe[Seconds] = None
    max: Maybe[Seconds] = None
    shape: Maybe[Annotated[float, Field(gt=0, le=1e6), BeforeValidator(parse_number)]] = None
    scale: Maybe[Seconds] = None
    lam: Maybe[Seconds] = None

    @model_validator(mode="after")
    def _check_parameters(self) -> Self:
        needs = _PARAMETERS[self.type]
        given = {name for name in self.model_fields_set - {"type"} if getattr(self, name) is not None}
        if unexpected := given - {*needs, "mean", "stdev"}:
            owners = " or ".join(kind for kind, names in _PARAMETERS.items() if min(unexpected) in names)
            raise ValueError(f"{min(unexpected)} belongs to type {owners}, and the type is {self.type}")
        if not given.issuperset(needs):
            raise ValueError(f"type {self.type} needs {' and '.join(needs)}")
        if self.type == "uniform" and self._get("min") > self._get("max"):
            raise ValueError("min must not be above max")
        return self

    @model_serializer
    def _serialize(self) -> float | dict[str, object]:
        if self.constant:
            return self.expected_s
        names = ("mean", "stdev") if self.type == "normal" else _PARAMETERS[self.type]
        return {"type": self.type} | {name: self._get(name) for name in names}

    @property
    def constant(self) -> bool:
        return self.type == "normal" and not self.stdev

    @property
    def expected_s(self) -> float:
        match self.type:
            case "uniform":
                return (self._get("min") + self._get("max")) / 2
            case "gamma":
                return self._get("shape") * self._get("scale")
            case "exponential":
                return self._get("scale")
            case "poisson":
                return self._get("lam")
        if not self.stdev:
            return self._get("mean")
        ratio = self._get("mean") / self.stdev / math.sqrt(2)  # for the mean of a folded normal
        folded = self.stdev * math.sqrt(2 / math.pi) * math.exp(-ratio * ratio)
        return folded + self._get("mean") * math.erf(ratio)

    def draw(self, generator: random.Random) -> float:
        match self.type:
            case "uniform":
                return generator.uniform(self._get("min"), self._get("max"))
            case "gamma":
                return generator.gammavariate(self._get("shape"), 1) * self._get("scale")
            case "exponential":
                return generator.expovariate(1) * self._get("scale")
            case "poisson":
                arrivals, clock = 0, generator.expovariate(1)
                while clock < self._get("lam"):
                    arrivals, clock = arrivals + 1, clock + generator.expovariate(1)
                return arrivals
        return abs(generator.gauss(self._get("mean"), self.stdev)) if self.stdev else self._get("mean")

    def _get(self, name: str) -> float:
        return float(getattr(self, name))


def no_time() -> Time:
    return Time(mean=0.0)
