"""From a saved result back to the declarations of its benchmarks."""

import contextlib
import functools
import sys
from collections import defaultdict
from dataclasses import replace

from trainmark import registry
from trainmark.benchmarks.base import Benchmark, Needs
from trainmark.core.errors import UsageError
from trainmark.core.plug_ins import BUILT_IN_PREFIX
from trainmark.core.result import Check, CheckDef, Declared, Metric, MetricDef, Result

_UNKNOWN = Benchmark(summary="", run=lambda _: ())


class Declarations:
    """A plug-in's metrics and checks come from the result, so only its view needs it to be installed."""

    def __init__(self, result: Result) -> None:
        self.result = result
        self._metrics: dict[str, list[Metric]] = defaultdict(list)
        for metric in result.metrics:
            self._metrics[metric.benchmark].append(metric)
        names = dict.fromkeys([*result.benchmarks, *self._metrics])
        names |= dict.fromkeys(
            skipped if isinstance(skipped := self.built_in_settings.get("skip"), list) else ()
        )
        self.benchmarks = {
            name: self._declaration(name) for name in sorted(map(str, names), key=self._position)
        }
        """The built-ins in the registry's order, then the plug-ins, and last what ran in the background."""
        self._definitions = {
            (name, m.name): m for name, each in self.benchmarks.items() for m in each.metrics
        }

    @functools.cached_property
    def built_in_settings(self) -> dict[str, object]:
        """The stored settings, with the built-in's value under each key that a plug-in has taken."""
        stored = self.result.settings
        taken = {
            key.removeprefix(BUILT_IN_PREFIX): stored[key]
            for key in stored
            if key.startswith(BUILT_IN_PREFIX)
        }
        return {**stored, **taken}

    def built_in_name(self, name: str) -> str | None:
        """The registry's name for a benchmark of this result, or None if it is no built-in."""
        plain = name.removeprefix(BUILT_IN_PREFIX)
        return plain if name not in self.result.plug_ins and plain in registry.BUILT_IN else None

    def own_result(self, name: str) -> Result:
        """The result as one benchmark's view sees it: with its own metrics and checks alone."""
        checks = [each for each in self.result.checks if each.benchmark in (name, "")]
        settings = self.built_in_settings if self.built_in_name(name) else self.result.settings
        return self.result.model_copy(
            update={"metrics": self._metrics[name], "checks": checks, "settings": settings}
        )

    def with_code(self, name: str) -> Benchmark:
        """Load a plug-in's whole declaration, if it is installed and works."""
        if name in self.result.plug_ins and name in registry.plug_ins():
            with contextlib.suppress(UsageError), contextlib.redirect_stdout(sys.stderr):  # it may print
                return registry.load_plug_in(name)
        return self.benchmarks[name]

    def metric(self, benchmark: str, name: str) -> MetricDef | None:
        return self._definitions.get((benchmark, name))

    def check(self, check: Check) -> CheckDef | None:
        owners = (each for name, each in self.benchmarks.items() if check.benchmark in (name, ""))
        return next((own for each in owners for own in each.declared.checks if own.name == check.name), None)

    @property
    def standalone(self) -> bool:
        return any(each.standalone for each in self._ran)

    @property
    def has_model(self) -> bool:
        return not self._ran or any(each.needs.model for each in self._ran)

    @property
    def measured_nothing(self) -> bool:
        """The result is only a calculation, for which no rank ran."""
        return bool(self._ran) and not any(each.needs.ranks for each in self._ran)

    @property
    def _ran(self) -> list[Benchmark]:
        return [self.benchmarks[name] for name in self.result.benchmarks]

    def _declaration(self, name: str) -> Benchmark:
        if plain := self.built_in_name(name):
            return registry.built_in(plain)
        stored = self.result.plug_ins.get(name, Declared())
        return replace(
            _UNKNOWN, metrics=stored.metrics, checks=stored.checks, needs=Needs(model=stored.has_model)
        )

    def _position(self, name: str) -> tuple[bool, int]:
        plain = self.built_in_name(name)
        return self._declaration(name).background, registry.BUILT_IN.index(plain) if plain else len(
            registry.BUILT_IN
        )
