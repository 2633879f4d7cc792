"""Each shared figure's change, and whether the run as a whole got worse."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import Field

from trainmark.analysis import stats
from trainmark.comparison import noise
from trainmark.comparison.fairness import Difference, differences
from trainmark.comparison.noise import Error, Side
from trainmark.comparison.rules import Rule, is_near_zero, rule_for
from trainmark.core.result import Check, Interval, Labels, Metric, Record, Result
from trainmark.core.units import name_all, plural

Outcome = Literal["regression", "improvement", "within_threshold", "unsure", "not_judged"]
Overall = Literal["pass", "regression", "inconclusive", "unfinished"]

_FALSE_ALARMS = 0.05
_FAR_WORSE = 2.0
_BLIND_TO = 0.25
_WIDEST_LOG = 20.0


class Change(Record):
    benchmark: str
    name: str
    unit: str
    labels: Labels
    baseline: float
    run: float
    relative: bool
    """Whether `change` is a fraction of the baseline, or a difference in the metric's unit."""
    change: float
    interval: Interval | None
    better: Literal["higher", "lower"] | None
    verdict: Outcome


class Comparison(Record):
    schema_version: Literal[1] = Field(default=1, alias="schema")
    verdict: Overall
    reasons: list[str]
    """Why the verdict is not `pass`."""
    threshold: float
    changes: list[Change]
    differences: list[Difference]
    notes: list[str]


def compare(baseline: Side, run: Side, threshold: float, notes: Sequence[str] = ()) -> Comparison:
    """`notes` say what kept either run's samples from being read."""
    old, new = baseline.result, run.result
    same_device = old.system.device == new.system.device
    found = []
    for key, before in baseline.metrics.items():
        if after := run.metrics.get(key):
            rule = rule_for(before) if same_device else None
            relative = not is_near_zero(before) and (rule is not None or before.unit != "fraction")
            if relative and not _has_ratio(before.value, after.value):
                rule, relative = None, False
            error = noise.of_change((baseline, run), key, rule, relative=relative)
            found.append((before, after, rule, relative, error))
    # Bonferroni's share, which holds however the figures hang together.
    confidence = 1 - _FALSE_ALARMS / max(1, sum(1 for *_, rule, _, error in found if rule and error))
    changes = [_change(*each, confidence, threshold) for each in found]

    regressions = list(_regressions(old, new, changes, threshold))
    stepped = [
        change
        for change, (_, _, rule, *_) in zip(changes, found, strict=True)
        if rule and rule.noise in ("interval", "steps")
    ]
    doubts = [
        *_gaps(baseline, run),
        *_blind_spots(changes, threshold),
        *_stalls(stepped, threshold),
        *(notes or _lost_samples(baseline, run)),
    ]
    if same_device and not any(rule and (error or rule.noise == "exact") for *_, rule, _, error in found):
        doubts.append("No shared figure has both a known direction and a known noise, so none could fail.")
    unfinished = [_unfinished("run", new)] * (new.status != "complete")
    # The gravest first.
    reasons: dict[Overall, list[str]] = {
        "unfinished": unfinished,
        "regression": regressions,
        "inconclusive": doubts,
    }
    return Comparison(
        verdict=next((verdict for verdict, own in reasons.items() if own), "pass"),
        reasons=[reason for own in reasons.values() for reason in own],
        threshold=threshold,
        changes=changes,
        differences=list(differences(old, new)),
        notes=list(_notes(old, new)),
    )


def _has_ratio(before: float, after: float) -> bool:
    return before > 0 and after >= 0 and after / before < math.exp(_WIDEST_LOG)


def _change(
    before: Metric,
    after: Metric,
    rule: Rule | None,
    relative: bool,
    error: Error | None,
    confidence: float,
    threshold: float,
) -> Change:
    change = after.value / before.value - 1 if relative else after.value - before.value
    interval = None
    if error:
        margin = stats.student(confidence, error.freedom) * error.size
        factor = math.exp(min(margin, _WIDEST_LOG))
        interval = (
            ((1 + change) / factor - 1, (1 + change) * factor - 1)
            if relative
            else (change - margin, change + margin)
        )
    verdict: Outcome = "not_judged"
    if rule:
        limit = max(threshold, rule.least / before.value) if relative else threshold
        sign = 1 if rule.better == "lower" else -1
        least, most = sorted(sign * each for each in interval or (change, change))
        if not interval and rule.noise != "exact":
            verdict = "unsure"
        elif least > limit:
            verdict = "regression"
        else:
            verdict = "improvement" if most < -limit else "unsure" if most > limit else "within_threshold"
    return Change(
        **before.model_dump(include={"benchmark", "name", "unit"}),
        labels=dict(each for each in before.labels.items() if each in after.labels.items()),
        baseline=before.value,
        run=after.value,
        relative=relative,
        change=change,
        interval=interval,
        better=rule.better if rule else None,
        verdict=verdict,
    )


def _regressions(old: Result, new: Result, changes: list[Change], threshold: float) -> Iterator[str]:
    if worse := [each for each in changes if each.verdict == "regression"]:
        count = plural(len(worse), "figure")
        yield f"{count} surely got more than {threshold * 100:g}% worse: {_names(worse)}."
    for before, after in _lapsed(old, new):
        # A check without a figure is about correctness, and has no noise.
        if before.value is None and after and after.verdict == "fail":
            yield f"The check {before.name} passed in the baseline, and now fails."


def _lapsed(old: Result, new: Result) -> Iterator[tuple[Check, Check | None]]:
    """The checks that passed in the baseline and no longer do, unless they were turned off."""
    checks = {check.name: check for check in new.checks}
    for before in old.checks:
        after = checks.get(before.name)
        if before.verdict == "pass" and (not after or (after.requested and after.verdict != "pass")):
            yield before, after


def _gaps(baseline: Side, run: Side) -> Iterator[str]:
    old, new = baseline.result, run.result
    if old.system.device != new.system.device:
        was, now = (each.system.device.replace("emulated", "EMULATED") for each in (old, new))
        yield f"The baseline's compute is {was} and the run's is {now}, so no figure is judged."
    if old.status != "complete":
        yield _unfinished("baseline", old)
    # Data is generated only where it is missing, so a second run rightly has no such figure.
    if lacking := [
        each
        for key, each in baseline.metrics.items()
        if key not in run.metrics and rule_for(each) and each.name != "generate_bandwidth"
    ]:
        yield f"The run lacks {plural(len(lacking), 'figure')} of the baseline: {_names(lacking)}."
    for before, after in _lapsed(old, new):
        if before.value is None and not (after and after.verdict == "fail"):
            why = f": {after.reason}" if after and after.reason else ""
            yield f"The check {before.name} passed in the baseline, and the run could not make it{why}."


def _lost_samples(baseline: Side, run: Side) -> Iterator[str]:
    for who, side in (("baseline", baseline), ("run", run)):
        if side.result.status == "complete" and (bare := side.without_samples()):
            yield f"The {who}'s samples.jsonl lacks the samples of {_names(bare)}, so their noise is unknown."


def _worst(change: Change) -> float:
    """The largest loss within its interval."""
    assert change.interval
    return change.interval[1] if change.better == "lower" else -change.interval[0]


def _stalls(changes: list[Change], threshold: float) -> Iterator[str]:
    """A stall widens its own interval, so however long it is, it is never surely a regression."""
    if stalled := [
        each
        for each in changes
        if each.verdict == "unsure"
        and each.interval
        and (each.change if each.better == "lower" else -each.change) > threshold
        and _worst(each) > threshold + _BLIND_TO
    ]:
        yield f"Worse, with steps too uneven to be sure, as after a stall: {_names(stalled)}."


def _blind_spots(changes: list[Change], threshold: float) -> Iterator[str]:
    """A gate that could not have seen a large loss has not passed."""
    hidden = defaultdict(list)
    for each in changes:
        if each.better and each.interval:
            hidden[each.benchmark].append(each.verdict == "unsure" and _worst(each) > threshold + _BLIND_TO)
    if blind := [benchmark for benchmark, own in hidden.items() if all(own)]:
        yield (
            f"In {name_all(blind)}, noise could hide a loss of {threshold + _BLIND_TO:.0%} in every figure. "
            "Measure for longer, or on quieter hosts."
        )
    if far := list(_far_worse(changes)):
        yield f"At least twice as bad, but with too much or unknown noise to be sure: {_names(far)}."


def _far_worse(changes: list[Change]) -> Iterator[Change]:
    """Noise must not wave a collapse through. Of a collective's many sizes the middle one counts."""
    sweeps = defaultdict(list)
    for each in changes:
        if each.better and each.relative:
            labels = frozenset(label for label in each.labels.items() if label[0] != "size_bytes")
            sweeps[each.benchmark, each.name, labels].append(each)
    for sweep in sweeps.values():
        ratio = 1 + statistics.median(each.change for each in sweep)
        far = ratio >= _FAR_WORSE if sweep[0].better == "lower" else ratio <= 1 / _FAR_WORSE
        if far and all(each.verdict != "regression" for each in sweep):
            yield from (each for each in sweep if each.verdict == "unsure")


def _unfinished(who: str, result: Result) -> str:
    state = "is still running, or was killed" if result.status == "running" else "was interrupted"
    cause = f": {result.errors[0].message.rstrip('.')}" if result.errors else ""
    return f"The {who} {'failed' if result.status == 'failed' else state}{cause}."


def _notes(old: Result, new: Result) -> Iterator[str]:
    if old.started and (old.started, old.elapsed_s) == (new.started, new.elapsed_s):
        yield "The baseline and the run are one and the same."
    elif old.started and new.started:
        first, second = (f"{each:%Y-%m-%d %H:%M %Z}" for each in (old.started, new.started))
        yield f"The baseline began {first}, and the run {second}."
    for before, after in _lapsed(old, new):
        if before.value is not None and after and after.verdict == "fail":
            yield f"The target {before.name} was met in the baseline, and is now missed."
    if old.system.device == new.system.device == "emulated":
        yield "Compute is EMULATED in both runs: no claim about GPUs or their links."
    known = {(each.kind, *each.ranks) for each in old.findings}
    yield from (
        f"New in the run: {each.message}" for each in new.findings if (each.kind, *each.ranks) not in known
    )
    for who, own, other in (("baseline", old, new), ("run", new, old)):
        yield from (f"Only in the {who}: {each}" for each in own.warnings if each not in other.warnings)


def _names(figures: Sequence[Change | Metric]) -> str:
    return name_all(list(dict.fromkeys(f"{each.benchmark} {each.name}" for each in figures)))
