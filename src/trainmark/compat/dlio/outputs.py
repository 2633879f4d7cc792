"""A run's folder as DLIO leaves it: the saved configuration, the log, and the statistics."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from trainmark.benchmarks.storage.checkpoint_stats import CheckpointRecord
from trainmark.benchmarks.storage.driver import Driver, Record
from trainmark.compat.dlio import summary
from trainmark.compat.dlio.composition import DlioJob, to_yaml
from trainmark.compat.dlio.iostat import describe_system, iostat
from trainmark.compat.dlio.output_files import OutputFiles
from trainmark.compat.dlio.ranks import RankFiles
from trainmark.core.errors import UsageError, without_os_errors
from trainmark.core.folder import reopened
from trainmark.core.result import Result
from trainmark.core.stalls import Deadline
from trainmark.core.units import plural
from trainmark.core.version import VERSION
from trainmark.workload.shards import folder_name

MAKER = f"trainmark {VERSION}"

Log = Callable[[str, str], None]
"""Is given a level, such as `OUTPUT`, and a line."""


class Outputs:
    """The statistics are written only if the run completes, so that no script takes a part for the whole."""

    def __init__(self, job: DlioJob, show: Log, redact: Callable[[str], str]) -> None:
        self._job, self._show, self._redact = job, show, redact
        self._workload, self._folder = job.request.workload, job.output_folder
        self._ranks: dict[int, RankFiles] = defaultdict(RankFiles)
        self._files, self._deadline = OutputFiles(job), Deadline("it", self._workload.timeout)
        self._has_log = False
        self._said: set[str] = set()

    def refuse_foreign(self) -> None:
        with without_os_errors(f"write to {self._folder}", UsageError):
            self._deadline.run(self._files.refuse_foreign)

    def log(self, level: str, message: str) -> None:
        if level == "OUTPUT":
            message = f"{summary.timestamp(time.time())} {message}"
        message = self._redact(message)
        self._show(level, message)
        if self._has_log:
            self._write(self._files.log, f"[{level}] {message}\n")

    def begin(self, driver: Driver, warnings: Sequence[str]) -> None:
        self._driver, self._started, self._workload = driver, time.time(), driver.workload
        layout = driver.cluster.layout(ranks := self._workload.ranks)
        share_bytes = summary.data_bytes(self._workload) / len(layout)
        self._facts = driver.cluster.on_hosts(ranks, summary.host_facts, share_bytes)
        names = (each.name for each in driver.cluster.hosts(ranks))
        self._systems = dict(zip(names, driver.cluster.on_hosts(ranks, describe_system), strict=True))
        self._host_of = [number for number, count in enumerate(layout) for _ in range(count)]
        self._write(self._files.begin, self._configuration())
        self._has_log = True
        flow = self._workload.workflow
        parts = [("Generating data", flow.generate_data), ("Training", flow.train)]
        parts += [("Evaluation", flow.train and flow.evaluation), ("Checkpointing", bool(driver.checkpoints))]
        doing = " & ".join(name for name, on in parts if on)
        self.log("OUTPUT", f"Running {MAKER} in place of DLIO [{doing}] with {ranks} process(es)")
        self._warn(warnings)
        if driver.checkpoints:
            self.log("OUTPUT", f"Total checkpoint size: {self._checkpoint_bytes / summary.GB:.6f} GB")

    def take(self, rank: int, record: Record) -> None:
        number = self._host_of[rank]  # another host is asked only at the start
        meminfo = self._facts[number]["host_meminfo"] if number else summary.proc_map("meminfo")
        if isinstance(record, CheckpointRecord):
            self._ranks[rank].add_checkpoint(record, meminfo)
            doing = "saving" if record.phase == "save" else "loading"
            said = f"Finished {doing} {folder_name(record.epoch, record.step)} in {record.elapsed_s:.4f} s"
        else:
            self._ranks[rank].add_epoch(record, meminfo)
            part, stats = f"epoch {record.epoch}" if record.phase == "train" else "eval", record.stats
            said = f"Ending {part} - {stats.steps} steps completed in {stats.elapsed_s:.2f} s"
        if rank == 0:
            self.log("OUTPUT", f"{said} on rank 0")

    def finish(self, result: Result) -> None:
        """The run has let go of its folder by now, so this takes it again."""
        if result.folder is None:
            self._has_log = False
            self._finish(result)
            return
        with without_os_errors(f"write to {self._folder}"), reopened(result):
            self._finish(result)

    def _finish(self, result: Result) -> None:
        self._warn([*result.warnings, *(each.message for each in result.unknown)])
        for finding in result.findings:
            self.log("WARNING", finding.message)
        for error in result.errors:
            self.log("ERROR", "\n".join(filter(None, (error.message, error.traceback))))
        if result.status != "complete":
            self.log("ERROR", f"The run did not complete ({result.status}); result.json holds what finished")
            return
        for generated in result.select("generated_files"):
            self.log("OUTPUT", f"Generation done: {plural(generated.value, 'file')} written")
        if self._ranks:
            self._save_statistics(result)

    def _save_statistics(self, result: Result) -> None:
        driver, workload = self._driver, self._workload
        metric = summary.loading_metrics(result, workload)
        if driver.checkpoints:
            finished = driver.checkpoints.collector.finished
            times_s = ([each.elapsed_s for each in finished.get(phase, ())] for phase in ("save", "load"))
            metric |= summary.checkpoint_metrics(self._checkpoint_bytes, *times_s)
        for rank, files in self._ranks.items():
            self._save(f"{rank}_output.json", files.output(self._facts[self._host_of[rank]]))
            self._save(f"{rank}_per_epoch_stats.json", files.per_epoch_stats(self._checkpoint_bytes))
        if driver.profile:
            self._save("iostat.json", iostat(driver.profile, self._systems))
        whole = summary.summary(workload, self._facts, metric, self._started, time.time())
        self._save("summary.json", whole | {"generator": MAKER})
        for rule in result.rules:
            self.log("OUTPUT", f"MLPerf Storage rule {rule.verdict}: {rule.message}")
        self.log(
            "OUTPUT", f"Saved outputs in {self._folder}. They are {MAKER}'s, and no official MLPerf result"
        )
        for line in summary.metric_lines(metric, workload):
            self.log("METRIC", line)
        for warning in self._job.unknown:  # again, where a reader looks last
            self.log("WARNING", warning)

    @property
    def _checkpoint_bytes(self) -> int:
        return self._driver.checkpoints.layout.size_bytes if self._driver.checkpoints else 0

    def _warn(self, warnings: Sequence[str]) -> None:
        for warning in map(self._redact, warnings):
            if warning not in self._said:
                self._said.add(warning)
                self.log("WARNING", warning)

    def _configuration(self) -> dict[str, str]:
        job = self._job
        if job.config_folder is None:
            return {}
        hydra = {"run": {"dir": str(job.run_folder)}, "output_subdir": job.config_folder.name}
        hydra |= {"overrides": {"task": job.overrides}, "job": {"name": "dlio_benchmark"}, "generator": MAKER}
        trees = {"config": job.config, "overrides": job.overrides, "hydra": {"hydra": hydra}}
        return {f"{name}.yaml": to_yaml(tree, self._redact) for name, tree in trees.items()}

    def _save(self, name: str, tree: object) -> None:
        encoder = json.JSONEncoder(indent=4, allow_nan=False, default=list)
        self._write(self._files.save, name, encoder.iterencode(tree))

    def _write(self, work: Callable[..., None], *args: object) -> None:
        """After a failure the log goes only to the terminal, so that the failure itself can be shown."""
        had_log, self._has_log = self._has_log, False
        with without_os_errors(f"write to {self._folder}"):
            self._deadline.run(work, *args)
        self._has_log = had_log
