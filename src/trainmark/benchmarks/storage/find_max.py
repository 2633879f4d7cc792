"""`--find-max`: running a workload at one world size after another."""

import math
from collections.abc import Iterator
from dataclasses import replace

from trainmark.benchmarks.base import Context, Observation, Summary
from trainmark.benchmarks.storage import capacity, metrics
from trainmark.benchmarks.storage.driver import Driver
from trainmark.benchmarks.storage.own_data import with_own_data
from trainmark.benchmarks.storage.preflight import TooLittleMemoryError
from trainmark.cluster.spawner import GROUP_LIBRARIES
from trainmark.core.errors import UsageError
from trainmark.core.jobs import MAX_LOCAL_RANKS
from trainmark.core.result import Check, Finding, Labels, Metric, Samples, Status, Unknown
from trainmark.core.units import plural
from trainmark.workload.phases import training_samples
from trainmark.workload.reading import WorkloadRequest

_MIN_STEPS = 4
_KEPT = ("steps", "throughput", "read_bandwidth", "cached_fraction", "retries")


class Search:
    """A trial is one epoch, without evaluation and checkpoints. If `-n` was given, it is the ceiling.

    The constructor is the benchmark's `prepare`: it may raise UsageError, and changes no data.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._cluster = context, context.cluster
        self._request = with_own_data(context, context.options)
        workload = self._request.workload
        self._least_steps = math.ceil(_MIN_STEPS / workload.readers) * workload.readers
        self._trials: dict[int, capacity.Trial] = {}
        self._metrics: dict[int, list[Metric]] = {}
        self._notes: dict[int, list[str | Unknown]] = {}
        self._slow: dict[object, Finding] = {}
        if not (workload.workflow.train and workload.train.computation_time.expected_s):
            raise UsageError("--find-max needs a workload that trains, with a train.computation_time above 0")
        if 0 < workload.train.total_training_steps < self._least_steps:
            raise UsageError(f"--find-max needs train.total_training_steps={self._least_steps} or more")
        self._ceiling, self._stop = self._find_ceiling()
        request = self._trial_request(1, generates=workload.workflow.generate_data)
        self._first = Driver(request, self._cluster, context.warn)
        self._cluster.prepare((*GROUP_LIBRARIES, *self._first.libraries))
        context.progress("preparing", "looking at the data", None)
        context.resources.enter_context(self._first)
        context.store_setting("find_max", True)

    def run(self) -> list[Observation]:
        first = self._first
        self._try(1, first)
        repeated = set()
        while True:
            ranks = capacity.next_count(self._trials, self._ceiling)
            missed = capacity.bounds(self._trials)[1]
            # A hiccup of the host must not end the search early.
            if (
                missed
                and missed not in repeated
                and (cause := self._trials[missed].cause)
                and cause.kind not in ("storage", "client_queue")
            ):
                repeated.add(ranks := missed)
            if ranks is None:
                break
            try:
                with Driver(
                    self._trial_request(ranks, generates=False), self._cluster, lambda _: None
                ) as driver:
                    self._try(ranks, driver)
            except TooLittleMemoryError as error:
                message = f"The client was the limit, not the storage: with {plural(ranks, 'rank')}, {error}."
                self._ceiling, self._stop = ranks - 1, Finding(kind="client_limit", message=message)
        if first.dataset and not self._request.workload.dataset.keep_files:
            first.dataset.remove()
        return []

    def _try(self, ranks: int, driver: Driver) -> None:
        counters: list[Metric] = []

        def record(observation: Metric | Samples | Unknown) -> None:
            if isinstance(observation, Metric) and observation.name.startswith("generate"):
                self._context.record(observation)
            elif isinstance(observation, Metric) and "during" in observation.labels:
                labels = observation.labels | {"during": f"trial of {ranks}", "ranks": ranks}
                counters.append(observation.model_copy(update={"labels": labels}))

        driver.run(self._context, f"trying {plural(ranks, 'accelerator')}", record)
        evidence = driver.collector.evidence("train")
        self._trials[ranks] = trial = capacity.judge(evidence)
        self._notes[ranks] = [*driver.collector.storage_warnings(), *driver.collector.unknown()]
        for each in evidence.slow:
            self._slow[each.kind, each.cause, each.ranks[0]] = each
        labels: Labels = {"phase": "train", "ranks": ranks}
        kept = [
            each.model_copy(update={"labels": labels})
            for each in driver.collector.overall()
            if each.name in _KEPT
        ]
        self._metrics[ranks] = [*kept, metrics.UTILIZATION.metric(trial.utilization, labels), *counters]
        self._context.save()

    def _find_ceiling(self) -> tuple[int, Finding]:
        workload = self._request.workload
        per_rank = self._least_steps * workload.reader.batch_size
        per_file = workload.dataset.num_samples_per_file
        by_data = training_samples(workload) // per_rank
        if not by_data:
            raise UsageError(
                f"--find-max needs {self._least_steps} steps for each accelerator; set "
                f"dataset.num_files_train={math.ceil(per_rank / per_file)} times the most that you expect"
            )
        too_small = "The data set is too small to try more; raise dataset.num_files_train."
        too_many = f"Reached the limit of {MAX_LOCAL_RANKS} ranks on one host; use a launcher for more."
        if self._cluster.size:
            too_many = (
                f"No more were tried than the {self._cluster.size} ranks that were started; start more."
            )
        most = self._cluster.size or MAX_LOCAL_RANKS
        limits = [(by_data, "dataset_limit", too_small), (most, "client_limit", too_many)]
        if "ranks" in workload.model_fields_set and workload.ranks != self._cluster.size:
            limits.insert(0, (workload.ranks, "asked_limit", "No more were tried than -n allows."))
        count, kind, message = min(limits, key=lambda limit: limit[0])
        return count, Finding(kind=kind, message=message)

    def _trial_request(self, ranks: int, *, generates: bool) -> WorkloadRequest:
        workload = self._request.workload
        dataset, train = workload.dataset, workload.train
        possible = training_samples(workload) // (ranks * workload.reader.batch_size)
        phases = {"generate_data": generates, "evaluation": False, "checkpoint": False, "profiling": False}
        steps = min(train.total_training_steps, possible) if train.total_training_steps > 0 else possible
        steps -= steps % min(steps, workload.readers)  # or some readers would stand idle at the end
        update = {
            "ranks": ranks,
            "workflow": workload.workflow.model_copy(update=phases),
            "dataset": dataset.model_copy(update={"keep_files": True}),
            "train": train.model_copy(update={"epochs": 1, "total_training_steps": steps}),
        }
        return replace(self._request, workload=workload.model_copy(update=update))

    def summarize(self, status: Status) -> Iterator[Summary]:
        fed, missed = capacity.bounds(self._trials)
        yield from (each for own in self._metrics.values() for each in own)
        yield from self._notes.get(fed or missed or 0, [])
        yield from self._slow.values()
        if status != "complete":
            yield Check(name=metrics.FED.name, verdict="inconclusive", reason="the search did not end")
            return
        layout, size = self._cluster.layout, self._cluster.size
        if missed and size and len(layout(missed)) < len(layout(size)) and max(layout(missed)) > 1:
            yield (
                f"The trial that missed ran on {plural(len(layout(missed)), 'host')}, whose network "
                "may be the limit. To spread the ranks, start fewer on each host."
            )
        yield metrics.MAX_ACCELERATORS.metric(fed)
        yield from capacity.conclude(self._trials, self._stop)
