"""Running a plan, and saving what it finds as it goes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from trainmark import registry
from trainmark.analysis import hosts
from trainmark.benchmarks.context import Context
from trainmark.cluster import host
from trainmark.cluster.bookmarks import Restart
from trainmark.cluster.channel import Heartbeat
from trainmark.cluster.load import LoadMeter
from trainmark.cluster.running import STDERR, Cluster
from trainmark.cluster.site import Site
from trainmark.cluster.spawner import TRAINING_LIBRARIES
from trainmark.core.errors import RunError
from trainmark.core.folder import RunFolder, refuse_occupied
from trainmark.core.result import Check, Finding, Gpu, Metric, Result, Samples, Status, System
from trainmark.suite.ledger import Ledger
from trainmark.suite.plan import Plan, fit_to_host, fit_to_launcher
from trainmark.suite.runner import PREPARING, Progress, conduct, failure, outside_launcher
from trainmark.suite.system import describe_system

if TYPE_CHECKING:
    from trainmark.benchmarks.preflight import Survey

_COMMUNICATING = ("scaling", "gradient-sync", "sustained", "collectives", "tune", "rehearsal")


@dataclass(frozen=True)
class _Bookmark:
    """All that a restarted command needs to go on."""

    ledger: Ledger
    survey: "Survey"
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
        site: Site | None = None,
    ) -> None:
        self.result: Result | None = None
        self._unsaved = self._unmetered = False
        self._plan = plan
        self._out = out
        self._overwrite = overwrite
        self._progress = progress or (lambda *_: None)
        self._site = site or Site()

    def run(self) -> Result:
        """Raises Restart if a benchmark has staged a fault for the launcher to recover from."""
        self._site.prepare(TRAINING_LIBRARIES)  # the fork servers import torch while this process does
        survey: Survey | None
        if bookmark := self._site.bookmarks and self._site.bookmarks.take():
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

    def _run_all(self, left: list[str], survey: "Survey | None", memo: object) -> None:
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

    def _begin(self) -> "Survey | None":
        if self._out:
            refuse_occupied(self._out, self._overwrite)
        self._progress(PREPARING, "loading torch", None)
        from trainmark.benchmarks import preflight

        gpus, notes = self._fit()
        if (rehearsed := self._plan.workload) and not rehearsed.is_own:
            from trainmark.benchmarks.rehearsal import staging

            staging.checked_dataset(rehearsed.reading, self._site, lambda _: None).unlock()
        settings = self._plan.settings
        self._ledger = ledger = Ledger(self._plan, self._system(gpus, {}))
        ledger.warnings += [*self._site.warnings, *notes]
        survey = None
        try:
            survey = preflight.survey(self._cluster(PREPARING), settings, self._plan.benchmarks)
            ledger.system = self._system(gpus or survey.gpus, survey.versions)
        except RunError as error:
            ledger.errors.append(failure(None, error))
        label = "validate" if self._plan.scorecard else "+".join(self._plan.benchmarks)
        self._folder = RunFolder(self._out, label, self._overwrite)
        return survey

    def _fit(self) -> tuple[list[Gpu], list[str]]:
        """Fit the plan to the site. Under a launcher, returns its ranks' GPUs, and warnings about them."""
        from trainmark.cluster import census

        site, gpus, notes = self._site, list[Gpu](), list[str]()
        if not (site.launcher and site.size):
            self._plan = fit_to_host(self._plan, host.gpu_count())
            return gpus, outside_launcher()
        self._plan = plan = fit_to_launcher(self._plan, site.launcher, site.size, site.restarts_left)
        if (device := plan.settings.device) in ("auto", "cuda"):
            cluster = self._cluster(PREPARING)
            gpus, notes = census.take(cluster, plan.settings.largest_job, needed=device == "cuda")
        self._plan = fit_to_host(plan, len(gpus), site.size)
        return gpus, notes

    def _resume(self, bookmark: _Bookmark) -> tuple["Survey", list[str], object]:
        self._ledger, self._folder, self._plan = bookmark.ledger, bookmark.folder, bookmark.ledger.plan
        self._folder.rewind()
        ranks = self._plan.settings.largest_job
        before = [(each.name, each.ranks) for each in self._ledger.system.hosts]
        if (self._site.size or 0) < ranks or before != [
            (each.name, each.ranks) for each in self._site.hosts(ranks)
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
        return self._site.bookmarks is not None and self._site.restarts_left > 0

    def _leave_bookmark(self, survey: "Survey", left: list[str], memo: object) -> None:
        if self._site.bookmarks and self._can_restart:
            self._site.bookmarks.write(_Bookmark(self._ledger, survey, self._folder, left, memo))

    def _run_benchmark(self, name: str, survey: "Survey", memo: object) -> None:
        ledger, settings = self._ledger, self._plan.settings
        context = Context(
            settings=settings,
            options=self._plan.options.get(name),
            warn=lambda message: ledger.warnings.append(str(message)),
            cluster=self._cluster(name),
            recipe=survey.recipe,
            folder=self._folder.path,
            spare_bytes=survey.spare_bytes,
            resumed=memo,
            workload=self._plan.workload,
            given=self._plan.given,
        )
        self._progress(name, "starting", None)
        meter = LoadMeter(self._site, settings.largest_job, survey.threads)
        ledger.conditions[name] = meter.conditions()
        readings: dict[str, hosts.Readings] = {}
        uuids = {gpu.uuid for each in ledger.system.hosts for gpu in each.gpus if gpu.uuid}
        try:
            with self._site.monitoring(settings.largest_job, gpus=uuids) as readings:
                for observation in self._plan.benchmarks[name].run(context):
                    if self._unmetered:
                        ledger.conditions[name], self._unmetered = meter.conditions(), False
                    self._record(name, observation)
            ledger.finished.add(name)
            if name == next((each for each in self._plan.benchmarks if each in _COMMUNICATING), None):
                self._probe_links(context)
        except Exception as error:
            if memo is None and self._can_restart and self._site.has_lost_a_process():
                raise Restart(None) from error  # the bookmark stands at this benchmark's start
            ledger.errors.append(failure(name, error))
        for observation in hosts.observations(readings, name):
            self._record(hosts.BENCHMARK, observation)
        ledger.warnings += hosts.warnings(
            readings, {each.name: len(each.gpus) for each in ledger.system.hosts}
        )
        self._save("running")

    def _probe_links(self, context: Context) -> None:
        from trainmark.benchmarks import pairs

        if "links" not in self._plan.benchmarks:
            for finding in pairs.probe(context, context.settings.ranks[-1]):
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

    def _cluster(self, name: str) -> Cluster:
        settings = self._plan.settings
        preload = [registry.module_name(name)] if name in registry.BUILT_IN else []
        if settings.strategy == "fsdp":
            preload.append("torch.distributed.fsdp")
        if name == "recovery":
            preload.append("torch._inductor.config")  # what turning on deterministic kernels imports

        def on_heartbeat(heartbeat: Heartbeat) -> None:
            self._progress(name, heartbeat.phase, heartbeat.done)

        return Cluster(
            settings.device == "cuda",
            settings.timeout,
            preload,
            (STDERR, STDERR),
            on_heartbeat,
            self._before_job,
            self._site,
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
        system = describe_system(self._site, settings.device, settings.largest_job, gpus, packages)
        return system.model_copy(update={"versions": system.versions | dict(device_versions)})
