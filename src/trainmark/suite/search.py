"""`--find-max`: running a workload at one rank count after another."""

from dataclasses import replace
from pathlib import Path

from trainmark.analysis import hosts, verdicts
from trainmark.benchmarks.storage import bottleneck, capacity
from trainmark.benchmarks.storage.driver import Driver
from trainmark.benchmarks.storage.preflight import TooLittleMemoryError
from trainmark.cluster.base import Cluster
from trainmark.cluster.channel import Heartbeat
from trainmark.cluster.spawner import GROUP_LIBRARIES
from trainmark.core.errors import UsageError
from trainmark.core.jobs import MAX_LOCAL_RANKS
from trainmark.core.result import Check, Finding, Metric, Result, Samples, Status
from trainmark.core.units import plural
from trainmark.suite.recording import Recording
from trainmark.suite.runner import PREPARING, Progress
from trainmark.suite.workload import IO
from trainmark.workload.phases import phases_of
from trainmark.workload.reading import WorkloadRequest

_MIN_STEPS = 4
_KEPT = ("steps", "throughput", "read_bandwidth", "cached_fraction", "retries")


class Search:
    """A trial is one epoch, without evaluation and checkpoints. Ranks that were asked for are the ceiling."""

    def __init__(
        self,
        request: WorkloadRequest,
        out: Path | None,
        overwrite: bool,
        progress: Progress | None = None,
        *,
        cluster: Cluster | None = None,
    ) -> None:
        self._request, self._progress = request, progress or (lambda *_: None)
        self._cluster = cluster or Cluster()
        self._recording = Recording(request, out, overwrite, self._result, self._cluster)
        self._ledger = self._recording.ledger
        self._ledger.settings["find_max"] = True
        self._least_steps = -(-_MIN_STEPS // request.workload.readers) * request.workload.readers
        self._trials: dict[int, capacity.Trial] = {}
        self._notes: dict[int, list[str]] = {}

    @property
    def result(self) -> Result | None:
        return self._recording.result

    def run(self) -> Result:
        self._recording.refuse_occupied()
        workload = self._request.workload
        if not (workload.workflow.train and workload.train.computation_time.expected_s):
            raise UsageError("--find-max needs a workload that trains, with a train.computation_time above 0")
        if 0 < workload.train.total_training_steps < self._least_steps:
            raise UsageError(f"--find-max needs train.total_training_steps={self._least_steps} or more")
        self._ceiling, self._stop = self._find_ceiling()
        first = Driver(
            self._trial_request(1, generates=workload.workflow.generate_data),
            self._cluster,
            self._ledger.warnings.append,
        )
        self._cluster.prepare((*GROUP_LIBRARIES, *first.libraries))
        self._progress(PREPARING, "looking at the data", None)
        with first:
            return self._recording.conduct(lambda: self._search(first))

    def _search(self, first: Driver) -> None:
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
                and cause.kind != "storage"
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

    def _try(self, ranks: int, driver: Driver) -> None:
        def on_heartbeat(heartbeat: Heartbeat) -> None:
            stage = (
                "generating" if heartbeat.phase == "generating" else f"trying {plural(ranks, 'accelerator')}"
            )
            if heartbeat.done is not None and heartbeat.phase != "returning its value":
                self._progress(stage, heartbeat.phase, heartbeat.done)

        counters: list[Metric] = []

        def record(observation: Metric | Samples) -> None:
            if isinstance(observation, Samples):
                return
            if observation.name.startswith("generate"):
                self._ledger.metrics.append(observation.model_copy(update={"benchmark": IO}))
            elif observation.benchmark == hosts.BENCHMARK:
                labels = observation.labels | {"during": f"trial of {ranks}", "ranks": ranks}
                counters.append(observation.model_copy(update={"labels": labels}))

        workload = driver.workload
        driver.run(on_heartbeat, record)
        evidence = bottleneck.Evidence(
            workload, phases_of(workload)[0], driver.figures.spans["train"], self._cluster.cores(ranks)
        )
        self._trials[ranks] = trial = capacity.judge(evidence)
        self._notes[ranks] = list(driver.figures.storage_warnings())
        kept = [each for each in driver.figures.overall() if each.name in _KEPT]
        kept.append(Metric(name="accelerator_utilization", unit="fraction", value=trial.utilization))
        update = {"benchmark": IO, "labels": {"phase": "train", "ranks": ranks}}
        others = [each for each in self._ledger.metrics if each.labels.get("ranks") != ranks]
        self._ledger.metrics = others + [each.model_copy(update=update) for each in kept] + counters
        self._recording.save("running")

    def _find_ceiling(self) -> tuple[int, Finding]:
        workload = self._request.workload
        per_rank = self._least_steps * workload.reader.batch_size
        per_file = workload.dataset.num_samples_per_file
        by_data = workload.dataset.num_files_train * per_file // per_rank
        if not by_data:
            raise UsageError(
                f"--find-max needs {self._least_steps} steps for each accelerator; set "
                f"dataset.num_files_train={-(-per_rank // per_file)} times the most that you expect"
            )
        too_small = "The data set is too small to try more; raise dataset.num_files_train."
        too_many = "The client was the limit, not the storage: it runs no more ranks."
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
        possible = (
            dataset.num_files_train * dataset.num_samples_per_file // (ranks * workload.reader.batch_size)
        )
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

    def _result(self, status: Status) -> Result:
        fed, missed = capacity.bounds(self._trials)
        warnings = self._notes.get(fed or missed or 0, [])
        if status != "complete":
            check = Check(
                name=capacity.MAX_ACCELERATORS, verdict="inconclusive", reason="the search did not end"
            )
            return self._ledger.result(status, "inconclusive", checks=[check], warnings=warnings)
        if (
            missed
            and self._cluster.size
            and (used := len(self._cluster.layout(missed))) < len(self._cluster.layout(self._cluster.size))
        ):
            warnings = [
                *warnings,
                f"The trial that missed ran on {plural(used, 'host')}, whose network may be the limit. "
                "To spread the ranks, start fewer on each host.",
            ]
        check, finding = capacity.conclude(self._trials, self._stop)
        metric = Metric(benchmark=IO, name=capacity.MAX_ACCELERATORS, unit="count", value=fed)
        verdict = verdicts.overall([check], status)
        return self._ledger.result(
            status, verdict, metrics=[metric], checks=[check], findings=[finding], warnings=warnings
        )
