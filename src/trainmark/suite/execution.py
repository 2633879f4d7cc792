"""Running a plan, and saving what it finds as it goes."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from trainmark import registry
from trainmark.analysis.verdicts import Conditions
from trainmark.benchmarks.context import Context
from trainmark.cluster import host
from trainmark.cluster.channel import Heartbeat
from trainmark.cluster.load import LoadMeter
from trainmark.cluster.local import STDERR, LocalCluster
from trainmark.cluster.spawner import warm_spawner
from trainmark.core.errors import RunError
from trainmark.core.folder import RunFolder, refuse_occupied
from trainmark.core.result import Check, Finding, Gpu, Metric, Result, Samples, Status, System
from trainmark.core.settings import Settings
from trainmark.suite.ledger import Ledger
from trainmark.suite.plan import Plan, fit_to_host
from trainmark.suite.runner import PREPARING, Progress, failure
from trainmark.suite.system import describe_system

if TYPE_CHECKING:
    from trainmark.benchmarks.preflight import Survey


class Execution:
    def __init__(
        self, plan: Plan, out: Path | None, overwrite: bool, progress: Progress | None = None
    ) -> None:
        self.result: Result | None = None
        self._unsaved = False
        self._plan = plan
        self._out = out
        self._overwrite = overwrite
        self._progress = progress or (lambda *_: None)

    def run(self) -> Result:
        if self._out:
            refuse_occupied(self._out, self._overwrite)
        self._progress(PREPARING, "loading torch", None)
        warm_spawner()  # it imports torch while this process does
        from trainmark.benchmarks import preflight

        self._plan = fit_to_host(self._plan, host.gpu_count())
        settings = self._plan.settings
        self._ledger = ledger = Ledger(self._plan, _system(settings, [], {}))
        survey = None
        try:
            survey = preflight.survey(self._cluster(PREPARING), settings, self._plan.benchmarks)
            ledger.system = _system(settings, survey.gpus, survey.versions)
        except RunError as error:
            ledger.errors.append(failure(None, error))
        label = "validate" if self._plan.scorecard else "+".join(self._plan.benchmarks)
        self._folder = RunFolder(self._out, label, self._overwrite)
        try:
            self._save("running")
            for name in self._plan.benchmarks:
                if survey:
                    self._run_benchmark(name, survey)
            return self._save("failed" if ledger.errors else "complete")
        except KeyboardInterrupt:
            self._save("interrupted")
            raise
        except RunError as error:  # the folder cannot be written, so the caller gets the only copy
            if str(error) not in {each.message for each in ledger.errors}:
                ledger.errors.append(failure(None, error))
            self.result = ledger.result("failed")
            return self.result

    def _run_benchmark(self, name: str, survey: "Survey") -> None:
        ledger, cluster = self._ledger, self._cluster(name)
        context = Context(
            settings=self._plan.settings,
            options=self._plan.options.get(name),
            warn=lambda message: ledger.warnings.append(str(message)),
            cluster=cluster,
            recipe=survey.recipe,
            folder=self._folder.path,
            spare_bytes=survey.spare_bytes,
        )
        self._progress(name, "starting", None)
        ledger.conditions[name] = Conditions(host.cores(), len(host.usable_cpus()), threads=survey.threads)
        meter = LoadMeter(cluster.spawner)
        try:
            for observation in self._plan.benchmarks[name].run(context):
                ledger.conditions[name] = replace(ledger.conditions[name], other_cores=meter.other_cores())
                self._record(name, observation)
            ledger.finished.add(name)
        except Exception as error:
            ledger.errors.append(failure(name, error))
        self._save("running")

    def _record(self, name: str, observation: object) -> None:
        match observation:
            case Samples():
                self._folder.add(observation.model_copy(update={"benchmark": name}), self._ledger.secrets)
            case Metric():
                self._ledger.metrics.append(observation.model_copy(update={"benchmark": name}))
            case Check():
                self._ledger.checks.append(observation)
            case Finding():
                self._ledger.findings.append(observation)
            case _:
                raise RunError(
                    f"it yielded a {type(observation).__name__}, not a Metric, Samples, Check or Finding"
                )
        self._unsaved = True

    def _cluster(self, name: str) -> LocalCluster:
        settings = self._plan.settings
        preload = [registry.module_name(name)] if name in registry.BUILT_IN else []
        if settings.strategy == "fsdp":
            preload.append("torch.distributed.fsdp")
        if name == "recovery":
            preload.append("torch._inductor.config")  # what turning on deterministic kernels imports

        def on_heartbeat(heartbeat: Heartbeat) -> None:
            self._progress(name, heartbeat.phase, heartbeat.done)

        return LocalCluster(
            settings.device == "cuda",
            settings.timeout,
            preload,
            (STDERR, STDERR),
            on_heartbeat,
            self._save_if_new,
        )

    def _save_if_new(self) -> None:
        """Runs before each job, so that saving never competes with timed work."""
        if self._unsaved:
            self._save("running")

    def _save(self, status: Status) -> Result:
        self.result = self._ledger.result(status).model_copy(update={"folder": self._folder.path})
        self._folder.save(self.result)
        self._unsaved = False
        return self.result


def _system(settings: Settings, gpus: list[Gpu], device_versions: Mapping[str, str]) -> System:
    assert settings.device != "auto"
    packages = ("torch", "transformers") if settings.model.startswith("hf:") else ("torch",)
    system = describe_system(settings.device, settings.largest_job, gpus, packages)
    return system.model_copy(update={"versions": system.versions | dict(device_versions)})
