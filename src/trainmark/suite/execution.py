"""Running a plan, and saving what it finds as it goes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from trainmark import registry
from trainmark.analysis import hosts
from trainmark.benchmarks.base import Context
from trainmark.cluster.base import Cluster
from trainmark.cluster.channel import Heartbeat
from trainmark.cluster.executor import STDERR, JobExecutor
from trainmark.cluster.host import facts
from trainmark.cluster.interference import LoadMeter
from trainmark.cluster.resume import Restart
from trainmark.cluster.spawner import TRAINING_LIBRARIES
from trainmark.core.errors import RunError
from trainmark.core.folder import RunFolder, refuse_occupied
from trainmark.core.result import Check, Finding, Gpu, Metric, Result, Samples, Status, System
from trainmark.suite.ledger import Ledger
from trainmark.suite.plan import Plan, fit_to_host, fit_to_launcher
from trainmark.suite.runner import PREPARING, Progress, conduct, failure, outside_launcher
from trainmark.suite.system import describe_system

if TYPE_CHECKING:
    from trainmark.benchmarks.common.model_probe import ModelProbe

_COMMUNICATING = ("scaling", "gradient-sync", "sustained", "collectives", "tune", "rehearsal")


@dataclass(frozen=True)
class _Bookmark:
    """All that a restarted command needs to go on."""

    ledger: Ledger
    survey: "ModelProbe"
    folder: RunFolder
    left: list[str]
    """The benchmarks that have not ended."""
    memo: object


class Execution:
    def __init__(
        self,
        plan: Plan,
        out: Path | None,
        overwrite: bool,
        progress: Progress | None = None,
        *,
        cluster: Cluster | None = None,
    ) -> None:
        self.result: Result | None = None
        self._unsaved = self._unmetered = False
        self._plan = plan
        self._out = out
        self._overwrite = overwrite
        self._progress = progress or (lambda *_: None)
        self._cluster = cluster or Cluster()

    def run(self) -> Result:
        """Raises Restart if a benchmark has staged a fault for the launcher to recover from."""
        self._cluster.prepare(TRAINING_LIBRARIES)  # the fork servers import torch while this process does
        survey: ModelProbe | None
        if bookmark := self._cluster.resume_store and self._cluster.resume_store.take():
            survey, left, memo = self._resume(bookmark)
        else:
            survey, memo = self._begin(), None
            left = [name for name in self._plan.benchmarks if survey and name not in self._plan.skipped]
        ledger = self._ledger
        self._secrets = ledger.secrets()
        self.result = conduct(
            lambda: self._run_all(left, survey, memo), self._save, ledger.result, ledger.errors
        )
        return self.result

    def _run_all(self, left: list[str], survey: "ModelProbe | None", memo: object) -> None:
        while left and survey:
            try:
                if memo is None:
                    self._leave_bookmark(survey, left, None)
                self._run_benchmark(left[0], survey, memo)
            except Restart as restart:
                self._save("interrupted")  # as it stays if no restart comes
                if restart.memo is not None:
                    self._leave_bookmark(survey, left, restart.memo)
                raise
            left, memo = left[1:], None

    def _begin(self) -> "ModelProbe | None":
        if self._out:
            refuse_occupied(self._out, self._overwrite)
        self._progress(PREPARING, "loading torch", None)
        from trainmark.benchmarks.common import model_probe

        gpus, notes = self._fit()
        if (rehearsed := self._plan.workload) and not rehearsed.is_own:
            from trainmark.benchmarks.rehearsal import staging

            staging.checked_dataset(rehearsed.reading, self._cluster, lambda _: None).unlock()
        settings = self._plan.settings
        self._ledger = ledger = Ledger(self._plan, self._system(gpus, {}))
        ledger.warnings += [*self._cluster.warnings, *notes]
        survey = None
        try:
            survey = model_probe.survey(self._executor(PREPARING), settings, self._plan.benchmarks)
            ledger.system = self._system(gpus or survey.gpus, survey.versions)
        except RunError as error:
            ledger.errors.append(failure(None, error))
        label = "validate" if self._plan.scorecard else "+".join(self._plan.benchmarks)
        self._folder = RunFolder(self._out, label, self._overwrite)
        return survey

    def _fit(self) -> tuple[list[Gpu], list[str]]:
        """Fit the plan to the site. Under a launcher, returns its ranks' GPUs, and warnings about them."""
        from trainmark.cluster import gpu_discovery

        cluster, gpus, notes = self._cluster, list[Gpu](), list[str]()
        if not (cluster.launcher and cluster.size):
            self._plan = fit_to_host(self._plan, facts.gpu_count())
            return gpus, outside_launcher()
        self._plan = plan = fit_to_launcher(self._plan, cluster.launcher, cluster.size, cluster.restarts_left)
        if (device := plan.settings.device) in ("auto", "cuda"):
            executor = self._executor(PREPARING)
            gpus, notes = gpu_discovery.take(executor, plan.settings.largest_job, needed=device == "cuda")
        self._plan = fit_to_host(plan, len(gpus), cluster.size)
        return gpus, notes

    def _resume(self, bookmark: _Bookmark) -> tuple["ModelProbe", list[str], object]:
        self._ledger, self._folder, self._plan = bookmark.ledger, bookmark.folder, bookmark.ledger.plan
        self._folder.rewind()
        ranks = self._plan.settings.largest_job
        before = [(each.name, each.ranks) for each in self._ledger.system.hosts]
        if (self._cluster.size or 0) < ranks or before != [
            (each.name, each.ranks) for each in self._cluster.hosts(ranks)
        ]:
            self._ledger.errors.append(failure(None, RunError("the job was restarted on other hosts")))
            return bookmark.survey, [], None
        if bookmark.memo is None:
            self._ledger.warnings.append(
                f"The job was restarted during {bookmark.left[0]}, which began anew."
            )
        return bookmark.survey, bookmark.left, bookmark.memo

    @property
    def _can_restart(self) -> bool:
        return self._cluster.resume_store is not None and self._cluster.restarts_left > 0

    def _leave_bookmark(self, survey: "ModelProbe", left: list[str], memo: object) -> None:
        if self._cluster.resume_store and self._can_restart:
            self._cluster.resume_store.write(_Bookmark(self._ledger, survey, self._folder, left, memo))

    def _run_benchmark(self, name: str, survey: "ModelProbe", memo: object) -> None:
        ledger, settings = self._ledger, self._plan.settings
        context = Context(
            settings=settings,
            options=self._plan.options.get(name),
            warn=lambda message: ledger.warnings.append(str(message)),
            executor=self._executor(name),
            spec=survey.spec,
            folder=self._folder.path,
            spare_bytes=survey.spare_bytes,
            resumed=memo,
            workload=self._plan.workload,
            given=self._plan.given,
        )
        self._progress(name, "starting", None)
        meter = LoadMeter(self._cluster, settings.largest_job, survey.threads)
        ledger.conditions[name] = meter.conditions()
        readings: dict[str, hosts.Readings] = {}
        uuids = {gpu.uuid for each in ledger.system.hosts for gpu in each.gpus if gpu.uuid}
        try:
            with self._cluster.monitoring(settings.largest_job, gpus=uuids) as readings:
                for observation in self._plan.benchmarks[name].run(context):
                    if self._unmetered:
                        ledger.conditions[name], self._unmetered = meter.conditions(), False
                    self._record(name, observation)
            ledger.finished.add(name)
            if name == next((each for each in self._plan.benchmarks if each in _COMMUNICATING), None):
                self._probe_links(context)
        except Exception as error:
            if memo is None and self._can_restart and self._cluster.has_lost_a_process():
                raise Restart(None) from error  # the bookmark stands at this benchmark's start
            ledger.errors.append(failure(name, error))
        for observation in hosts.observations(readings, name):
            self._record(hosts.BENCHMARK, observation)
        ledger.warnings += hosts.warnings(
            readings, {each.name: len(each.gpus) for each in ledger.system.hosts}
        )
        self._save("running")

    def _probe_links(self, context: Context) -> None:
        from trainmark.benchmarks.common import link_timing

        if "links" not in self._plan.benchmarks:
            for finding in link_timing.probe(context, context.settings.ranks[-1]):
                self._ledger.note(finding)

    def _record(self, name: str, observation: object) -> None:
        match observation:
            case Samples():
                self._folder.add(observation.model_copy(update={"benchmark": name}), self._secrets)
            case Metric():
                self._ledger.metrics.append(observation.model_copy(update={"benchmark": name}))
            case Check():
                self._ledger.checks.append(observation)
            case Finding():
                self._ledger.note(observation)
            case _:
                raise RunError(
                    f"it yielded a {type(observation).__name__}, not a Metric, Samples, Check or Finding"
                )
        self._unsaved = True

    def _executor(self, name: str) -> JobExecutor:
        settings = self._plan.settings
        preload = [registry.module_name(name)] if name in registry.BUILT_IN else []
        if settings.strategy == "fsdp":
            preload.append("torch.distributed.fsdp")
        if name == "recovery":
            preload.append("torch._inductor.config")  # what turning on deterministic kernels imports

        def on_heartbeat(heartbeat: Heartbeat) -> None:
            self._progress(name, heartbeat.phase, heartbeat.done)

        return JobExecutor(
            settings.device == "cuda",
            settings.timeout,
            preload,
            (STDERR, STDERR),
            on_heartbeat,
            self._before_job,
            self._cluster,
        )

    def _before_job(self) -> None:
        """Saving happens here, so that it never competes with timed work."""
        self._unmetered = True
        if self._unsaved:
            self._save("running")

    def _save(self, status: Status) -> Result:
        self.result = self._ledger.result(status).model_copy(update={"folder": self._folder.path})
        self._folder.save(self.result)
        self._unsaved = False
        return self.result

    def _system(self, gpus: list[Gpu], device_versions: Mapping[str, str]) -> System:
        settings = self._plan.settings
        assert settings.device != "auto"
        packages = ("torch", "transformers") if settings.model.startswith("hf:") else ("torch",)
        system = describe_system(self._cluster, settings.device, settings.largest_job, gpus, packages)
        return system.model_copy(update={"versions": system.versions | dict(device_versions)})
