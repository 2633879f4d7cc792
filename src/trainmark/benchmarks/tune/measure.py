"""Searching for faster gradient synchronisation, and confirming what the search found.

The best of many noisy trials looks better than it is. So the search only nominates, and every reported
gain comes from later runs on new ranks, whose number is fixed before the first of them.
"""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

import torch.distributed as dist

from trainmark.analysis import formulas
from trainmark.analysis.formulas import PairedSteps
from trainmark.analysis.stats import mean
from trainmark.benchmarks.base import Context, Observation
from trainmark.benchmarks.common.trainers import build_trainer, time_pairs
from trainmark.benchmarks.common.training import warn_of_overrun
from trainmark.benchmarks.tune import choices, metrics
from trainmark.benchmarks.tune.choices import Choice
from trainmark.cluster.worker.rank import Rank
from trainmark.core.errors import RankError, RunError
from trainmark.core.result import Labels, Samples
from trainmark.core.units import format_seconds, plural
from trainmark.training.models.spec import TrainingSpec

# The first step makes the gradients, and the second rebuilds DDP's buckets.
_WARMUP = 2
_MIN_STEPS = 3
_MIN_ROUNDS, _MAX_ROUNDS = 3, 10
_SEARCH_SHARE = 0.4
# Runs vary, and the last must still end within the budget.
_RESERVE = 1.1


def measure(rank: Rank, spec: TrainingSpec, paired: bool, phase: str) -> PairedSteps:
    trainer = build_trainer(rank, spec, dist.group.WORLD)
    return time_pairs(rank, spec, trainer, phase, with_baseline=paired)


class _Runs:
    """Runs choices on new ranks, and knows from the runs so far how long another will take."""

    def __init__(self, context: Context) -> None:
        self.context, self.ranks = context, context.settings.ranks[-1]
        self.default = Choice.of(context.settings)
        self._begun = time.monotonic()
        self._warmup = context.settings.warmup if "warmup" in context.plan.given else _WARMUP
        self._start_s: list[float] = []
        self._step_s: dict[Choice, float] = {}
        self.compute_s = 0.0
        """The default's step without communication."""

    @property
    def left_s(self) -> float:
        budget_s: float = self.context.options.budget
        return budget_s - (time.monotonic() - self._begun)

    def run(self, choice: Choice, steps: int, phase: str, *, paired: bool) -> PairedSteps:
        update = asdict(choice) | {"steps": steps, "warmup": self._warmup}
        spec = replace(self.context.spec, settings=self.context.settings.model_copy(update=update))
        start = time.monotonic()
        run = PairedSteps.of_job(self.context.run(measure, spec, paired, phase, ranks=self.ranks))
        self._step_s[choice] = statistics.fmean(run.step_s)
        steps_s = self._step_s[choice] * self._passes(steps, paired)
        self._start_s.append(max(0.0, time.monotonic() - start - steps_s))
        if paired and not self.compute_s:
            self.compute_s = statistics.median(run.local_s) + statistics.median(run.update_s)
            warn_of_overrun(
                self.context, self.ranks, spec.settings.fixed_step_s(self.ranks), min(run.local_s)
            )
        return run

    def cost_s(self, choices: Sequence[Choice], steps: int, *, paired: bool) -> float:
        """Estimate the time for one run of each choice."""
        batch_s = self._step_s[self.default] / self.default.accumulate
        step_s = sum(self._step_s.get(choice, batch_s * choice.accumulate) for choice in choices)
        return _RESERVE * (
            len(choices) * statistics.median(self._start_s) + step_s * self._passes(steps, paired)
        )

    def steps_within(self, choices: Sequence[Choice], seconds: float, *, paired: bool) -> int:
        """The most steps at which one run of each choice fits into `seconds`, or else the minimum."""
        settings = self.context.settings
        if "steps" in self.context.plan.given:
            return settings.steps
        fixed_s = self.cost_s(choices, 0, paired=paired)
        each_s = self.cost_s(choices, 1, paired=paired) - fixed_s
        return max(_MIN_STEPS, min(settings.steps, int((seconds - fixed_s) / each_s)))

    def _passes(self, steps: int, paired: bool) -> int:
        return self._warmup + (2 * steps + 1 if paired else steps)


class _Search:
    """Searches one setting after another, and compares each value with the best choice so far."""

    def __init__(self, runs: _Runs, first: PairedSteps) -> None:
        self.step_s: dict[Choice, list[float]] = {runs.default: list(first.step_s)}
        self._runs, self._context = runs, runs.context
        self._left_at_end_s = runs.left_s * (1 - _SEARCH_SHARE)
        self._failed: set[Choice] = set()

    def nominate(self) -> dict[str, Choice]:
        """Pick the default, the best choice that trains identically, and the best of all, if they differ."""
        default, given, settings = self._runs.default, self._context.plan.given, self._context.settings
        buckets: list[Choice] = []
        if "bucket_size" not in given and settings.strategy == "ddp":
            sizes = [weight.size_bytes for weight in self._context.spec.weights if weight.trained]
            buckets = choices.bucket_choices(default, sizes)
        # torch's own bf16 hook, which the user would paste, needs NCCL.
        kinds = () if "compression" in given else ("bf16", "fp16") if settings.device == "cuda" else ("fp16",)
        later = len(kinds) + bool(kinds)
        exact = self._best_of(default, buckets, choices.MIN_GAIN, later)
        compressed = [replace(exact, compression=kind) for kind in kinds]
        best = self._best_of(exact, compressed, choices.MIN_GAIN_WITH_COMPRESSION, 0)
        if "accumulate" not in given:
            # More is always faster, so it is raised only as far as the target needs.
            step_s = statistics.median(self.step_s[best])
            overhead = max(0.0, 1 - self._runs.compute_s / step_s)
            batches = choices.accumulation_for(overhead, settings.targets.limit("communication_overhead"))
            best = replace(best, accumulate=batches) if batches * step_s < settings.timeout / 2 else best
        roles = {best: "changed", exact: "exact", default: "default"}
        return {role: choice for choice, role in reversed(roles.items())}

    def _best_of(self, best: Choice, others: list[Choice], least_gain: float, later: int) -> Choice:
        """Time the choices, in both orders if that fits, and leave time for `later` more choices."""
        if not others:
            return best
        runs, candidates = self._runs, [best, *others]
        round_s = self._spare_s() * len(candidates) / (len(candidates) + later) / 2
        steps = runs.steps_within(candidates, round_s, paired=False)
        twice = runs.cost_s(candidates, steps, paired=False) <= round_s
        for choice in [*others, best, *candidates[::-1]] if twice else others:
            if choice not in self._failed and runs.cost_s([choice], steps, paired=False) <= self._spare_s():
                self._try(choice, steps)
        if untried := [each for each in others if each not in self.step_s and each not in self._failed]:
            what = "bucket size" if untried[0].bucket_size != best.bucket_size else "compression"
            self._context.warn(f"The budget left {plural(len(untried), what)} untried. Raise budget.")
        tried = {choice: self.step_s[choice] for choice in candidates if choice in self.step_s}
        return choices.fastest(tried, best, least_gain)

    def _try(self, choice: Choice, steps: int) -> None:
        try:
            run = self._runs.run(choice, steps, "searching", paired=False)
        except RankError as error:
            if choice in self.step_s or error.lost:  # then it is not this choice that is at fault
                raise
            self._failed.add(choice)
            self._context.warn(f"{choice} is left out, as {error.summary}")
        else:
            self.step_s.setdefault(choice, []).extend(run.step_s)

    def _spare_s(self) -> float:
        return self._runs.left_s - self._left_at_end_s


def run(context: Context) -> Iterator[Observation]:
    if context.spec.unused_weights and context.settings.strategy == "ddp":
        context.warn(
            "Some parameters get no gradient, so also give DDP find_unused_parameters=True, as here."
        )
    runs = _Runs(context)
    steps = context.settings.steps if "steps" in context.plan.given else _MIN_STEPS
    search = _Search(runs, runs.run(runs.default, steps, "timing the default", paired=True))
    needed_s = _MIN_ROUNDS * runs.cost_s([runs.default] * 2, steps, paired=True) / (1 - _SEARCH_SHARE)
    if needed_s > runs.left_s:
        budget_s = context.options.budget
        raise RunError(
            f"budget={budget_s:g}s is too short to search and confirm; "
            f"this job needs about {format_seconds(1.2 * (needed_s + budget_s - runs.left_s))} or more"
        )
    nominees = search.nominate()
    for choice, step_s in search.step_s.items():
        labels: Labels = {"ranks": runs.ranks} | choice.labels()
        yield metrics.TRIAL_STEP_TIME.samples(step_s, labels)
        yield metrics.TRIAL_STEP_TIME.metric(statistics.median(step_s), labels)
    nominees = _affordable(runs, nominees, steps)
    yield from _report(context, nominees, _confirm(runs, nominees))


def _affordable(runs: _Runs, nominees: dict[str, Choice], steps: int) -> dict[str, Choice]:
    """Accumulation makes runs long, so it is what gives way when the budget is short."""
    fitted = dict(nominees)
    while "changed" in fitted:
        if _MIN_ROUNDS * runs.cost_s(list(fitted.values()), steps, paired=True) <= runs.left_s:
            break
        changed = fitted.pop("changed")
        if changed.accumulate > runs.default.accumulate:
            changed = replace(changed, accumulate=changed.accumulate // 2)
            if changed not in fitted.values():
                fitted["changed"] = changed
        elif "exact" not in fitted:
            return nominees
    if fitted != nominees:
        runs.context.warn(f"The budget was too short to confirm {nominees['changed']}. Raise budget.")
    return fitted


def _confirm(runs: _Runs, nominees: dict[str, Choice]) -> dict[str, list[PairedSteps]]:
    choices = list(nominees.values())
    # Runs differ more than the steps of one do, so more rounds come before longer ones.
    steps = runs.steps_within(choices, runs.left_s / _MAX_ROUNDS, paired=True)
    rounds = int(runs.left_s / runs.cost_s(choices, steps, paired=True))
    rounds = _MIN_ROUNDS if len(choices) == 1 else max(_MIN_ROUNDS, min(_MAX_ROUNDS, rounds))
    confirmed: dict[str, list[PairedSteps]] = {role: [] for role in nominees}
    for number in range(rounds):
        for role in reversed(nominees) if number % 2 else nominees:
            phase = f"confirming, round {number + 1} of {rounds}"
            confirmed[role].append(runs.run(nominees[role], steps, phase, paired=True))
    if runs.left_s < -0.05 * runs.context.options.budget:
        runs.context.warn(f"Runs grew slower, and went {format_seconds(-runs.left_s)} over the budget.")
    return confirmed


def _report(
    context: Context, nominees: dict[str, Choice], confirmed: dict[str, list[PairedSteps]]
) -> Iterator[Observation]:
    ranks = context.settings.ranks[-1]
    sample_s: dict[str, list[float]] = {}
    yield metrics.ROUNDS.metric(len(confirmed["default"]), {"ranks": ranks})
    for role, choice in nominees.items():
        labels: Labels = {"ranks": ranks, "choice": role, **choice.labels()}
        samples = context.settings.rank_batch(ranks) * ranks * choice.accumulate
        step_s = [statistics.fmean(each.step_s) for each in confirmed[role]]
        exposed_s = [statistics.fmean(each.exposed_s) for each in confirmed[role]]
        sample_s[role] = [each / samples for each in step_s]
        for number, each in enumerate(confirmed[role], start=1):
            for name, values in (("step_time", each.step_s), ("exposed_sync_time", each.exposed_s)):
                yield Samples(name=name, unit="seconds", labels=labels | {"round": number}, values=values)
        yield mean(step_s).metric(metrics.STEP_TIME, labels)
        yield formulas.throughput(samples, mean(step_s)).metric(metrics.THROUGHPUT, labels)
        yield formulas.communication_overhead(exposed_s, step_s).metric(metrics.OVERHEAD, labels)
        if role != "default":
            yield choices.gain(sample_s["default"], sample_s[role]).metric(metrics.GAIN, labels)
        if role == "changed" and "exact" in sample_s:
            yield choices.gain(sample_s["exact"], sample_s[role]).metric(metrics.GAIN_OVER_EXACT, labels)
