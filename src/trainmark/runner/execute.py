"""The run loop of every command: fit the plan, prepare, make the folder, run each benchmark, and save."""

import contextlib
import functools
import logging
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trainmark.analysis.hosts import Readings
from trainmark.benchmarks.base import Context, Lazy, Plan, Progress
from trainmark.benchmarks.hosts import measure as hosts
from trainmark.cluster.base import Cluster
from trainmark.cluster.executor import STDERR, JobExecutor
from trainmark.cluster.interference import LoadMeter
from trainmark.cluster.resume import Restart
from trainmark.cluster.spawner import TRAINING_LIBRARIES
from trainmark.cluster.transport import find_transports
from trainmark.core.errors import RunError, UsageError
from trainmark.core.folder import RUNS
from trainmark.core.result import Check, Result, Unknown
from trainmark.runner.failed_launch import save_failed_launch
from trainmark.runner.fitting import Fitter
from trainmark.runner.recorder import Recorder, RunState

if TYPE_CHECKING:
    from trainmark.training.models.spec import ModelProbe

_PREPARING = "preparing"
_SAVING_SHARE = 0.02
"""The share of a core that saving may take while ranks are being timed."""
_LOG = logging.getLogger(__name__)


def execute(plan: Plan, cluster: Cluster, recorder: Recorder, progress: Progress | None = None) -> Result:
    """Run a plan. Bad input raises UsageError before anything is written, and a later failure is recorded.

    After an interrupt `recorder.result` holds what finished. The exception Restart asks the launcher to
    start the command again.
    """
    if cluster.join_error:
        with contextlib.closing(recorder):
            return save_failed_launch(plan, cluster, recorder)
    if not plan.starts_ranks:
        cluster = Cluster()  # it may describe more ranks than a launcher has started
    cluster.agent.set_timeout(plan.settings.timeout)
    with contextlib.ExitStack() as resources:
        resources.callback(recorder.close)
        return _Run(cluster, recorder, progress or (lambda *_: None), resources).run(plan)


@dataclass(frozen=True)
class _ResumePoint:
    """All that the command needs to go on after torchrun has restarted it."""

    state: RunState
    probe: "ModelProbe | None"
    left: list[str]
    """The benchmarks that have not ended."""
    resumed: object
    """The first one's own state, or None if it must begin again."""


class _Run:
    def __init__(
        self, cluster: Cluster, recorder: Recorder, progress: Progress, resources: contextlib.ExitStack
    ) -> None:
        self._cluster, self._recorder, self._show, self._resources = cluster, recorder, progress, resources
        self._contexts: dict[str, Context] = {}
        self._fitter = Fitter(cluster, recorder, functools.partial(self._executor, name=_PREPARING))
        self._has_new_job = False
        self._began, self._next_save = time.monotonic(), 0.0

    def run(self, plan: Plan) -> Result:
        recorder, store = self._recorder, self._cluster.resume_store
        if not plan.standalone and plan.needs_every_host:
            self._cluster.prepare(TRAINING_LIBRARIES)  # the fork servers import torch while this process does
        point: _ResumePoint | None = store.take() if store else None
        left, resumed = self._resume(point) if point else (self._begin(plan), None)
        errors = recorder.state.errors
        try:
            recorder.save("running")
            if left and not point and self._plan.needs_every_host:
                self._find_transports()
            self._run_all(left, resumed)
        except KeyboardInterrupt:
            recorder.save("interrupted")
            raise
        except Exception as error:
            self._fail_once(error)
        try:
            return recorder.save("failed" if errors else "complete")
        except RunError as error:  # the folder cannot be written, so the caller gets the only copy
            self._fail_once(error)
            recorder.result = recorder.make_result("failed")
            return recorder.result

    @property
    def _plan(self) -> Plan:
        return self._recorder.state.plan

    def _begin(self, plan: Plan) -> list[str]:
        """Do all that can refuse the run, then make its folder, and return the benchmarks that can run."""
        recorder = self._recorder
        if plan.writes_folder:
            recorder.refuse_occupied(plan)
        if not plan.standalone and plan.needs_every_host:
            self._show(_PREPARING, "loading torch", None)
        self._fitter.fit(plan)
        try:
            self._fitter.fit_sharded(plan)
            plan = self._plan
            left = [name for name in plan.benchmarks if name not in plan.skipped and self._prepare(name)]
            if not plan.standalone and plan.needs_every_host:
                self._fitter.describe_devices()
        except RunError as error:
            recorder.fail(None, error)
            left = []
        if plan.writes_folder:
            recorder.open_folder()
        return left

    def _find_transports(self) -> None:
        state = self._recorder.state
        if state.stored.system.device != "cuda" or state.plan.standalone or state.plan.world_sizes[-1] == 1:
            return
        state.stored.system, found = find_transports(
            self._executor(state.plan, _PREPARING), state.stored.system
        )
        state.checks += (each for each in found if isinstance(each, Check))
        state.unknown += (each for each in found if isinstance(each, Unknown))
        self._recorder.has_unsaved = True

    def _prepare(self, name: str) -> bool:
        """Make a benchmark's context and call its `prepare`. Return whether it can run."""
        plan, recorder, benchmark = self._plan, self._recorder, self._plan.benchmarks[name]
        top_level = benchmark.options if benchmark.top_level_keys else None
        context = Context(
            plan=plan,
            options=plan.top_level(top_level) if top_level else plan.options.get(name),
            executor=self._executor(plan, name),
            stored=recorder.state.stored,
            probe=self._fitter.probe,
            record=functools.partial(recorder.record, name),
            save=functools.partial(recorder.save, "running"),
            progress=self._progress,
            resources=self._resources,
            elapsed_s=lambda: time.monotonic() - self._began,
            out=None if recorder.state.folder else recorder.folder_for(plan) or RUNS,
        )
        _LOG.debug("Preparing %s", name)
        try:
            context.prepared = benchmark.prepare(context) if benchmark.prepare else None
        except Exception as error:
            if isinstance(error, UsageError) and not recorder.state.folder:
                raise
            recorder.fail(name, error)
            return False
        self._contexts[name] = context
        if benchmark.summarize:
            recorder.summarizers[name] = functools.partial(benchmark.summarize, context)
        return True

    def _resume(self, point: _ResumePoint) -> tuple[list[str], object]:
        state, self._fitter.probed = point.state, point.probe
        self._recorder.resume(state)
        _LOG.debug("Resuming after a restart, with %s left", point.left)
        ranks, before = (
            state.plan.world_sizes[-1],
            [(each.name, each.ranks) for each in state.stored.system.hosts],
        )
        if (self._cluster.size or 0) < ranks or before != [
            (each.name, each.ranks) for each in self._cluster.hosts(ranks)
        ]:
            self._recorder.fail(None, RunError("the job was restarted on other hosts"))
            return [], None
        if point.resumed is None:
            state.stored.warnings.append(f"The job was restarted during {point.left[0]}, which began anew.")
        return point.left, point.resumed

    def _run_all(self, left: list[str], resumed: object) -> None:
        for index, name in enumerate(left):
            try:
                if resumed is None:
                    self._leave_resume_point(left[index:], None)
                if name in self._contexts or self._prepare(name):  # after a restart, it has no context yet
                    self._run_benchmark(name, resumed)
            except Restart as restart:
                self._recorder.save("interrupted")  # the result stays so if no restart comes
                if restart.memo is not None:
                    self._leave_resume_point(left[index:], restart.memo)
                raise
            resumed = None

    def _run_benchmark(self, name: str, resumed: object) -> None:
        state, benchmark, context = self._recorder.state, self._plan.benchmarks[name], self._contexts[name]
        context.folder, context.resumed = state.folder.path if state.folder else None, resumed
        _LOG.debug("Starting %s", name)
        readings: dict[str, Readings] = {}
        try:
            if benchmark.standalone or not benchmark.needs.every_host:
                for observation in benchmark.run(context):
                    context.record(observation)
            else:
                uuids = {gpu.uuid for each in state.stored.system.hosts for gpu in each.gpus if gpu.uuid}
                with self._cluster.monitoring(self._plan.world_sizes[-1], gpus=uuids) as readings:
                    self._run_metered(name, context)
            state.finished.add(name)
            if benchmark.diagnose and name == next(
                n for n, each in self._plan.benchmarks.items() if each.diagnose
            ):
                for finding in benchmark.diagnose(context):
                    context.record(finding)
        except Exception as error:
            if resumed is None and self._can_restart and self._cluster.has_lost_a_process():
                raise Restart(None) from error  # the resume point stands at this benchmark's start
            self._recorder.fail(name, error)
        _LOG.debug("Ended %s", name)
        for counter in hosts.observations(readings, name):
            self._recorder.record(self._plan.name_of(hosts.NAME), counter)
        state.stored.warnings += hosts.warnings(
            readings, {each.name: len(each.gpus) for each in state.stored.system.hosts}
        )
        self._recorder.save("running")

    def _run_metered(self, name: str, context: Context) -> None:
        """Run a benchmark, and after each of its jobs note how much of the CPUs went to other work."""
        self._show(name, "starting", None)
        conditions = self._recorder.state.conditions
        meter = LoadMeter(self._cluster, self._plan.world_sizes[-1], self._fitter.probe().threads)
        conditions[name] = meter.conditions()
        for observation in self._plan.benchmarks[name].run(context):
            if self._has_new_job:
                conditions[name], self._has_new_job = meter.conditions(), False
            context.record(observation)

    @property
    def _can_restart(self) -> bool:
        return (
            self._cluster.resume_store is not None
            and self._cluster.restarts_left > 0
            and not self._plan.standalone
            and self._plan.needs_every_host
        )

    def _leave_resume_point(self, left: list[str], resumed: object) -> None:
        if self._cluster.resume_store and self._can_restart:
            self._cluster.resume_store.write(
                _ResumePoint(self._recorder.state, self._fitter.probed, left, resumed)
            )

    def _executor(self, plan: Plan, name: str) -> JobExecutor:
        preload = ["torch.distributed.fsdp"] if plan.settings.strategy != "ddp" else []
        if plan.settings.is_llm and plan.settings.device != "emulated":
            preload += ["trainmark.training.llm.engine", "trainmark.training.llm.pipeline"]
        if benchmark := plan.benchmarks.get(name):
            preload += [*benchmark.needs.preload, *plan.preload]
            preload += [benchmark.run.module] if isinstance(benchmark.run, Lazy) else []
        return JobExecutor(
            cuda=plan.settings.device == "cuda",
            timeout_s=plan.settings.timeout,
            preload=preload,
            output_fds=(STDERR, STDERR),
            on_heartbeat=lambda heartbeat: self._progress(name, heartbeat.phase, heartbeat.done),
            before_job=self._before_job,
            cluster=self._cluster,
        )

    def _before_job(self) -> None:
        """Save between jobs, where that cannot compete with timed work."""
        self._has_new_job = True
        if self._recorder.has_unsaved:
            self._recorder.save("running")

    def _progress(self, stage: str, phase: str, done: float | None) -> None:
        """Show the progress, and now and then save what ranks have reported during the job."""
        self._show(stage, phase, done)
        if self._recorder.has_unsaved and (start := time.monotonic()) >= self._next_save:
            cpu_s = time.process_time()
            self._recorder.save("running")
            self._next_save = start + (time.process_time() - cpu_s) / _SAVING_SHARE

    def _fail_once(self, error: Exception) -> None:
        if str(error) not in {each.message for each in self._recorder.state.errors}:
            self._recorder.fail(None, error)
