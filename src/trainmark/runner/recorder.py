"""Keeping what a run observes, and saving it as a result that is whole at every moment."""

import logging
import os
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from trainmark.analysis import verdicts
from trainmark.analysis.verdicts import Conditions
from trainmark.benchmarks.base import Plan, Stored, Summary
from trainmark.core import keys, secrets
from trainmark.core.errors import RankError, RunError, TrainmarkError, describe_os_error, one_line
from trainmark.core.folder import RunFolder, refuse_occupied
from trainmark.core.plug_ins import BUILT_IN_PREFIX
from trainmark.core.result import (
    Check,
    Failure,
    Finding,
    Metric,
    Result,
    Rule,
    Samples,
    Status,
    System,
    Unknown,
)
from trainmark.runner import scope
from trainmark.runner.debug_log import DebugLog
from trainmark.runner.judging import Judge
from trainmark.runner.suspension import SuspensionWatch

Owned = TypeVar("Owned", Metric, Samples, Check, Unknown)
_LOG = logging.getLogger(__name__)


@dataclass
class RunState:
    """All that a run has observed. It is pickled when torchrun restarts the command."""

    plan: Plan
    stored: Stored
    folder: RunFolder | None = None
    metrics: list[Metric] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    findings: dict[object, tuple[str, Finding]] = field(default_factory=dict)
    """Each with the benchmark that found it."""
    unknown: list[Unknown] = field(default_factory=list)
    errors: list[Failure] = field(default_factory=list)
    conditions: dict[str, Conditions] = field(default_factory=dict)
    finished: set[str] = field(default_factory=set)
    suspended_s: dict[str, float] = field(default_factory=dict)
    """How long the job was suspended during each benchmark."""
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    clock_start: float = field(default_factory=time.monotonic)


class Recorder:
    def __init__(self, out: Path | None = None, overwrite: bool = False, log: DebugLog | None = None) -> None:
        self.result: Result | None = None
        """The latest result. After an interrupt, it is the one that was saved last."""
        self.summarizers: dict[str, Callable[[Status], Iterable[Summary]]] = {}
        self.has_unsaved = False
        self._summary_samples: list[Samples] = []
        self._watch: SuspensionWatch | None = None
        self._out, self._overwrite, self._log = out, overwrite, log

    def refuse_occupied(self, plan: Plan) -> None:
        if out := self.folder_for(plan):
            refuse_occupied(
                out, self._overwrite, plan.settings.timeout, lists_hosts=not plan.needs_every_host
            )

    def begin(self, plan: Plan, system: System) -> None:
        self._adopt(RunState(plan, Stored(_stored_settings(plan), list(plan.warnings), system)))
        _LOG.debug("Settings: %s", secrets.redact(self.state.stored.settings, self._secrets))

    def open_folder(self) -> None:
        """Make the run's folder. This is the first thing that a run writes."""
        plan = self.state.plan
        self.state.folder = RunFolder(
            self.folder_for(plan), plan.name, self._overwrite, plan.settings.timeout
        )
        self._watch = SuspensionWatch(self._note_suspension)
        if self._log:
            self._log.write_to(self.state.folder.path)

    def close(self) -> None:
        """Release what the run holds. Nothing is saved after this."""
        if self._watch and self.state.folder:
            self._watch.close()
            self.state.folder.close()

    def resume(self, state: RunState) -> None:
        assert state.folder
        self._adopt(state)
        self._watch = SuspensionWatch(self._note_suspension)
        state.folder.rewind()
        if self._log:
            self._log.write_to(state.folder.path, append=True)

    def record(self, name: str, observation: object) -> None:
        """Keep what the benchmark of this name has yielded."""
        state = self.state
        match observation:
            case Samples() if state.folder:
                state.folder.add(self._owned(name, observation), self._secrets)
            case Metric():
                state.metrics.append(self._metric(name, observation))
            case Check():
                state.checks.append(self._owned(name, observation))
            case Unknown():
                state.unknown.append(self._owned(name, observation))
            case Finding():  # several benchmarks may find the same rank slow, and the worst is kept
                key: object = (observation.kind, observation.cause, *observation.ranks)
                key = key if observation.cause else len(state.findings)
                _, known = state.findings.setdefault(key, (name, observation))
                if (observation.slower_by or 0.0) > (known.slower_by or 0.0):
                    state.findings[key] = name, observation
            case _:
                raise RunError(
                    f"it yielded a {type(observation).__name__}, not a Metric, Samples, Check or Finding"
                )
        self.has_unsaved = True

    def fail(self, name: str | None, error: Exception) -> None:
        _LOG.debug("%s failed", name or "The run", exc_info=error)
        self.state.errors.append(_failure(name, error))

    def save(self, status: Status) -> Result:
        """Raises RunError if the folder cannot be written."""
        result = self.make_result(status)
        if folder := self.state.folder:
            result = result.model_copy(update={"folder": folder.path})
            if self._summary_samples:
                folder.replace_samples(self._summary_samples, self._secrets)
            folder.save(result)
            _LOG.debug("Saved the result as %s, with %d metrics", status, len(result.metrics))
        self.result, self.has_unsaved = result, False
        return result

    def make_result(self, status: Status) -> Result:
        state, plan = self.state, self.state.plan
        totals = [(name, each) for name, summarize in self.summarizers.items() for each in summarize(status)]
        self._summary_samples = [
            self._owned(name, each) for name, each in totals if isinstance(each, Samples)
        ]
        metrics = [
            *state.metrics,
            *(self._metric(name, each) for name, each in totals if isinstance(each, Metric)),
        ]
        if self._watch:
            self._watch.poll()
        suspended_s = dict(state.suspended_s)
        found = [*state.findings.values(), *(each for each in totals if isinstance(each[1], Finding))]
        # What a suspended benchmark says of its losses is about the pause.
        findings, judged = list[Finding](), list[Finding]()
        for name, each in found:
            if isinstance(each, Finding) and (name not in suspended_s or each.hosts):
                is_judged = name in plan.benchmarks and plan.benchmarks[name].judges_hosts
                (judged if is_judged else findings).append(each)
        judge = Judge(plan, metrics, findings, state.conditions, state.finished, suspended_s)
        own = (self._owned(name, each) for name, each in totals if isinstance(each, Check))
        checks = judge.all_checks([*state.checks, *own])
        warnings = [*state.stored.warnings, *(each for _, each in totals if isinstance(each, str))]
        unknown = [
            *state.unknown,
            *(self._owned(name, each) for name, each in totals if isinstance(each, Unknown)),
        ]
        parts = judge.score_parts()
        result = Result(
            status=status,
            verdict=verdicts.overall(checks, status),
            score=sum(part.points for part in parts),
            score_parts=parts,
            benchmarks=list(plan.benchmarks),
            started=state.started,
            elapsed_s=time.monotonic() - state.clock_start,
            settings=state.stored.settings,
            held=state.stored.held,
            system=state.stored.system,
            checks=checks,
            findings=[*judged, *judge.reported_findings()],
            drain=state.stored.drain,
            forecast=state.stored.forecast,
            rules=[each for _, each in totals if isinstance(each, Rule)],
            unknown=list(dict.fromkeys(unknown)),
            warnings=list(dict.fromkeys([*warnings, *judge.warnings()])),
            errors=state.errors,
        )
        # The metrics are many, so each is redacted once, when it is recorded.
        result = Result.model_validate(secrets.redact(result.model_dump(mode="json"), self._secrets))
        plug_ins = {name: plan.benchmarks[name].declared for name in plan.plug_ins}
        result = result.model_copy(update={"metrics": metrics, "plug_ins": plug_ins})
        sentences = [
            secrets.redact_text(each, self._secrets) for each in scope.sentences(plan, result, state.stored)
        ]
        return result.model_copy(update={"scope": sentences})

    def _note_suspension(self, span_s: float) -> None:
        state = self.state
        ended = {*state.finished, *state.plan.skipped, *(each.benchmark for each in state.errors)}
        if running := next((name for name in state.plan.benchmarks if name not in ended), None):
            state.suspended_s[running] = state.suspended_s.get(running, 0.0) + span_s

    def _adopt(self, state: RunState) -> None:
        self.state = state
        self._secrets = secrets.secret_values(os.environ, keys.flatten(state.stored.settings))
        self._declared = {
            name: {m.name: m.unit for m in each.metrics} for name, each in state.plan.benchmarks.items()
        }
        if self._log:
            self._log.hide(self._secrets)

    def folder_for(self, plan: Plan) -> Path | None:
        return self._out or (Path(plan.out) if plan.out else None)

    def _owned(self, name: str, record: Owned) -> Owned:
        """Fill in whose it is. A built-in may record on behalf of another, as for the hosts' counters."""
        plan = self.state.plan
        owner = plan.name_of(record.benchmark) if record.benchmark and name not in plan.plug_ins else name
        return record.model_copy(update={"benchmark": owner})

    def _metric(self, name: str, metric: Metric) -> Metric:
        metric = self._owned(name, metric)
        if (units := self._declared.get(metric.benchmark)) and units.get(metric.name) != metric.unit:
            raise RunError(
                f"it yielded {metric.name} in {metric.unit}, which is not among its declared metrics"
            )
        return metric.model_copy(update={"labels": secrets.redact(dict(metric.labels), self._secrets)})


def _stored_settings(plan: Plan) -> dict[str, Any]:
    """The settings as `result.json` holds them, under the keys that would set them again."""
    if plan.standalone:
        return dict(plan.stored_settings)
    stored = plan.settings.model_dump(mode="json")
    if taken := {name: limit for name, limit in stored["targets"].items() if name in plan.plug_in_limits}:
        stored[BUILT_IN_PREFIX + "targets"] = taken
    stored["targets"] |= plan.plug_in_limits
    for name, options in plan.options.items():
        if name in stored:
            stored[BUILT_IN_PREFIX + name] = stored[name]
        stored[name] = options.model_dump(mode="json")
    return stored


def _failure(benchmark: str | None, error: Exception) -> Failure:
    if isinstance(error, RankError):
        where: dict[str, Any] = {"rank": error.rank, "host": error.host, "phase": error.phase}
        return Failure(benchmark=benchmark, message=error.summary, traceback=error.traceback or None, **where)
    if isinstance(error, TrainmarkError):
        return Failure(benchmark=benchmark, message=str(error))
    if isinstance(error, OSError):
        return Failure(benchmark=benchmark, message=describe_os_error(error))
    return Failure(
        benchmark=benchmark, message=one_line(error), traceback="".join(traceback.format_exception(error))
    )
