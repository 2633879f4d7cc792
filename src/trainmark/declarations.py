"""Find the declarations of the benchmarks that a saved result holds."""

import contextlib
import functools
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from trainmark import registry
from trainmark.analysis import peers
from trainmark.analysis.verdicts import RUN_CHECKS
from trainmark.benchmarks.base import Benchmark, Needs
from trainmark.core import keys
from trainmark.core.errors import UsageError
from trainmark.core.plug_ins import BUILT_IN_PREFIX
from trainmark.core.result import (
    Check,
    CheckDef,
    Declared,
    Finding,
    Labels,
    Metric,
    MetricDef,
    Result,
    Samples,
)
from trainmark.core.settings import Settings

_HOST_LABELS = {"rank": "host", "source": "source_host", "target": "target_host"}


class Declarations:
    """A plug-in's metrics and checks come from the result, so only its view needs it to be installed."""

    def __init__(self, result: Result) -> None:
        self.result = result
        self._metrics: dict[str, list[Metric]] = defaultdict(list)
        for metric in result.metrics:
            self._metrics[metric.benchmark].append(metric)
        skipped = self.built_in_settings.get("skip")
        names = [*result.benchmarks, *self._metrics, *(skipped if isinstance(skipped, list) else ())]
        found = {name: self._declaration(name) for name in map(str, names)}
        order = sorted(found, key=lambda name: (found[name].background, self._position(name)))
        self.benchmarks = {name: found[name] for name in order}
        """The built-ins in the registry's order, then the plug-ins, and last what ran in the background."""
        self._definitions = {(name, each.name): each for name in order for each in found[name].metrics}
        ran = [found[name] for name in result.benchmarks]
        self.standalone = any(each.standalone for each in ran)
        self.has_model = not ran or any(each.needs.model for each in ran)
        self.is_emulated = result.system.device == "emulated" and self.has_model
        self.device = (
            "cpu" if result.system.device == "emulated" and not self.has_model else result.system.device
        )
        """Where the ranks worked. Without a model there is no compute to emulate."""
        self.is_first_release = not result.scope
        """It has none of the checks of a whole run."""
        self.measured_nothing = bool(ran) and not any(each.needs.ranks for each in ran)
        """The result is only a calculation, for which no rank ran."""
        self.is_forecast = any(each.forecasts for each in ran)

    @functools.cached_property
    def plug_in_settings(self) -> dict[str, Any]:
        """The stored sections that are plug-ins' own, and the limits of their targets."""
        stored, plug_ins = self.result.settings, self.result.plug_ins
        own: dict[str, Any] = {name: stored[name] for name in plug_ins if self._has_section(name)}
        if isinstance(limits := stored.get("targets"), dict):
            targets = [name for each in plug_ins.values() for name in each.targets]
            own["targets"] = {name: limits[name] for name in targets if name in limits}
        return own

    @functools.cached_property
    def built_in_settings(self) -> dict[str, Any]:
        """The other settings. A key that a plug-in took was stored with the prefix, which this drops."""
        stored: dict[str, Any] = self.result.settings
        own = {key.removeprefix(BUILT_IN_PREFIX): stored[key] for key in stored if not self._has_section(key)}
        if taken := self.plug_in_settings.get("targets"):
            kept = {name: limit for name, limit in stored["targets"].items() if name not in taken}
            own["targets"] = kept | stored.get(BUILT_IN_PREFIX + "targets", {})
        return own

    def dotted(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """These settings by their dotted keys. The values of a sweep take the place of the key's own."""
        stored = keys.dotted(settings)
        return {
            key: each for key, each in stored.items() if not (self.standalone and f"sweep.{key}" in stored)
        }

    @functools.cached_property
    def llm_settings(self) -> Settings | None:
        """The run's settings, if the built-in decoder trained. A result of an earlier release has none."""
        if self.standalone or not self.has_model or "llm" not in self.built_in_settings:
            return None
        with contextlib.suppress(UsageError):  # a later release may have stored values that this one lacks
            settings = keys.build(Settings, keys.dotted(self.built_in_settings))
            return settings if settings.is_llm else None
        return None

    @functools.cached_property
    def places(self) -> list[tuple[str, int]]:
        """Each rank's host and local rank."""
        return [(host.name, local) for host in self.result.system.hosts for local in range(host.ranks)]

    def rank_labels(self, record: Metric | Samples) -> dict[str, int]:
        """Those of its labels that name a rank. What a plug-in means by a source or a target is unknown."""
        names = _HOST_LABELS if self.built_in_name(record.benchmark) else ("rank",)
        found = ((name, record.labels.get(name)) for name in names)
        return {name: rank for name, rank in found if isinstance(rank, int) and 0 <= rank < len(self.places)}

    def host_labels(self, metric: Metric) -> Labels:
        """The hosts of the ranks in its labels. The first release did not store those of links."""
        return {_HOST_LABELS[name]: self.places[rank][0] for name, rank in self.rank_labels(metric).items()}

    @property
    def tolerance(self) -> float:
        """The first release had no such setting."""
        stored = self.built_in_settings.get("tolerance")
        return stored if isinstance(stored, float) else float(Settings.model_fields["tolerance"].default)

    @property
    def slow_peers(self) -> list[Finding]:
        """The findings that fail the check `peers`, the worst first."""
        return peers.faults(self.result.findings, self.tolerance)

    def built_in_name(self, name: str) -> str | None:
        """The registry's name for a benchmark of this result, or None if it is no built-in."""
        plain = name.removeprefix(BUILT_IN_PREFIX)
        return plain if name not in self.result.plug_ins and plain in registry.BUILT_IN else None

    def own_result(self, name: str) -> Result:
        """The result as one benchmark's view sees it: with its own metrics and checks alone."""
        checks = [each for each in self.result.checks if self.owner(each) == name]
        settings = self.built_in_settings if self.built_in_name(name) else self.result.settings
        update = {"metrics": self._metrics[name], "checks": checks, "settings": settings}
        return self.result.model_copy(update=update)

    def with_code(self, name: str) -> Benchmark:
        """Load a plug-in's whole declaration, if it is installed and works."""
        if name in self.result.plug_ins and name in registry.plug_ins():
            with contextlib.suppress(UsageError), contextlib.redirect_stdout(sys.stderr):  # it may print
                return registry.load_plug_in(name)
        return self.benchmarks[name]

    def metric(self, benchmark: str, name: str) -> MetricDef | None:
        return self._definitions.get((benchmark, name))

    def owner(self, check: Check) -> str:
        """The benchmark of a check. The first release did not store it, so this may be empty."""
        declaring = (name for name in self.benchmarks if self._check_of(name, check))
        return check.benchmark or next(declaring, "")

    def check(self, check: Check) -> CheckDef | None:
        of_run = (each for each in RUN_CHECKS if each.name == check.name and not check.benchmark)
        return self._check_of(self.owner(check), check) or next(of_run, None)

    def has_limit(self, check: Check) -> bool:
        """Whether the check's target is a limit that its value must meet."""
        definition = self.check(check)
        return check.target is not None and (definition is None or bool(definition.comparison))

    def _check_of(self, name: str, check: Check) -> CheckDef | None:
        declared = self.benchmarks[name].declared.checks if name in self.benchmarks else ()
        return next((each for each in declared if each.name == check.name), None)

    def _has_section(self, name: str) -> bool:
        declared = self.result.plug_ins.get(name)
        return declared is not None and declared.has_options and name in self.result.settings

    def _declaration(self, name: str) -> Benchmark:
        if plain := self.built_in_name(name):
            return registry.built_in(plain)
        stored = self.result.plug_ins.get(name, Declared())
        needs = Needs(model=stored.has_model)
        return Benchmark(
            summary="", run=lambda _: (), metrics=stored.metrics, checks=stored.checks, needs=needs
        )

    def _position(self, name: str) -> int:
        plain = self.built_in_name(name)
        return registry.BUILT_IN.index(plain) if plain else len(registry.BUILT_IN)
