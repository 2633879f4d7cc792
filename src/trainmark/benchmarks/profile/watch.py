"""Run the user's command, take its ranks' reports, and save the result as it grows."""

import json
import os
import signal
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from trainmark.benchmarks.base import Context, Summary
from trainmark.benchmarks.profile import hangs, metrics, summary
from trainmark.benchmarks.profile.attach import protocol
from trainmark.benchmarks.profile.collector import Collector
from trainmark.benchmarks.profile.job import ProfiledJob, name_with_hosts
from trainmark.benchmarks.profile.listener import Listener
from trainmark.benchmarks.profile.process import Process
from trainmark.benchmarks.profile.series import Floats
from trainmark.benchmarks.profile.settings import ReportedElsewhere, Request
from trainmark.core import stalls
from trainmark.core.errors import RunError, UsageError
from trainmark.core.jobs import ENDING_SIGNALS
from trainmark.core.result import Finding, Status, Unknown
from trainmark.core.units import format_span, name_all, name_ranks, plural

_POLL_S = 0.05
_SAVE_EVERY_S, _SAVING_SHARE = 2.0, 0.01
_LAST_REPORTS_S = 10.0
"""How long the ranks of other hosts may go on after this host's command has ended."""
_PROFILER_STEPS = 3
_SUSPENDED_S = 1.5
_HOW_TO_ATTACH = (
    f"A rank must inherit PYTHONPATH and {protocol.VARIABLE}, find trainmark's folder at the same path, "
    "reach this host, and run without python -I or -E."
)


class Watch:
    """Making one starts the job, and returns once it is clear that this command writes the result."""

    def __init__(self, context: Context) -> None:
        self._context, self._collector = context, Collector()
        self._request: Request = context.options
        self._options = self._request.options
        self._hang: Finding | None = None
        self._hang_steps, self._hang_since_s, self._hang_s = 0, 0.0, 0.0
        self._notes: dict[str, str] = {}
        self._ended_s: float | None = None
        self._has_killed = False
        if context.out:
            stalls.Deadline("it").run(_refuse_unwritable, context.out)
        self._listener = Listener()
        invitation = self._listener.invitation
        invitation |= {"timeout_s": self._options.timeout, "profiler_steps": self._profiler_steps}
        try:
            self._process = Process(self._request.command, json.dumps(invitation), self._request.job_stdout)
        except BaseException:
            self._listener.close()
            raise
        context.resources.callback(self._close)
        self._polled_s = self._awake_s = self._looked_s = time.monotonic()
        while self._poll() and not self._leads:
            pass
        if self._collector.follows and not self._leads:
            raise ReportedElsewhere(f"The command on {self._collector.follows} has the result of this job.")

    def run(self) -> None:
        """Return when the job has ended. Raise if it failed or was interrupted."""
        next_save_s, saved_hang = 0.0, None
        while self._poll():
            if time.monotonic() > next_save_s or self._hang is not saved_hang:
                next_save_s, saved_hang = self._save(), self._hang
        for job in self._collector.jobs.values():
            job.account.settle(everything=True)
        code = self._request.exit_code
        if code == 0 and not self._has_killed:
            return self._hang_is_over()
        if self._has_killed:
            raise RunError("the job hung, and was ended as --kill-on-hang asks")
        if set(self._process.signals) & set(ENDING_SIGNALS):
            raise KeyboardInterrupt
        if code is not None and code < 0:
            raise RunError(f"the job was ended by signal {-code} ({signal.strsignal(-code)})")
        raise RunError(f"the job exited with code {code}")

    def summarize(self, status: Status) -> Iterator[Summary]:
        job, stored = self._collector.job, self._context.stored
        end_s = self._ended_s or time.monotonic()
        stored.system = summary.system(job, stored.system)
        yield metrics.WALL_TIME.metric(end_s - self._process.started_s)
        if self._request.exit_code is not None:
            yield metrics.EXIT_CODE.metric(self._request.exit_code)
        yield from filter(None, [self._hang])
        yield from self._notes.values()
        yield from self._unknown(job, is_over=status != "running")
        if job:
            yield from summary.observations(job, self._spent(job, end_s), self._request.runs)
            yield from self._remarks(job)
            if self._ended_s:
                after_s = (max(0.0, end_s - each.heard_s) * each.has_ended for each in job.ranks.values())
                yield metrics.SHUTDOWN_TIME.metric(statistics.fmean(after_s))

    @property
    def _profiler_steps(self) -> tuple[int, int]:
        """On CPUs and on GPUs. CUPTI can stay attached after the profiler stops, and slow the job down."""
        if (steps := self._options.profiler_steps) is not None:
            return steps, steps
        return _PROFILER_STEPS, _PROFILER_STEPS if self._request.runs else 0

    @property
    def _leads(self) -> bool:
        """Only rank 0's command may make the folder, since those of several hosts may name the same one."""
        return bool(self._collector.jobs) or bool(self._hang and 0 in self._present)

    @property
    def _present(self) -> list[int]:
        return [each.identity.rank for each in self._collector.current]

    def _poll(self) -> bool:
        """Take the reports of a moment. Return whether there may be more."""
        has_heard = False
        for connection, line in self._listener.lines(
            0 if self._ended_s and not self._collector.connected else _POLL_S
        ):
            self._collector.take(connection, line)
            has_heard = True
        for job in self._collector.jobs.values():
            job.account.settle()
        now = time.monotonic()
        if now - self._polled_s > _SUSPENDED_S:  # the job was probably suspended with us
            self._awake_s = now
        self._polled_s = now
        if self._ended_s is None and (code := self._process.poll()) is not None:
            self._request.exit_code, self._ended_s = code, now
            return True
        if self._ended_s is None:
            self._look_for_hang(now)
            return True
        return (has_heard or bool(self._collector.connected)) and now < self._ended_s + _LAST_REPORTS_S

    def _look_for_hang(self, now: float) -> None:
        if now < self._looked_s + 0.25:
            return
        self._looked_s, ranks = now, self._collector.current
        steps = sum(int(job.account.steps.sum()) for job in self._collector.jobs.values())
        if self._hang and steps > self._hang_steps + len(ranks):  # a rank may end one more step as it fails
            self._hang_is_over()
        if (since_s := hangs.still_since(ranks)) is None or self._has_killed:
            return
        if self._hang and since_s == self._hang_since_s:
            self._hang_s = now - since_s
        elif now - max(since_s, self._awake_s) >= self._options.timeout:
            self._hang_since_s, self._hang_s, self._hang_steps = since_s, now - since_s, steps
            self._hang = hangs.explain(ranks, self._hang_s, now)
            self._request.say(self._hang.message)
            if self._options.kill_on_hang:
                self._has_killed = True
                self._process.terminate()
                for connection in self._collector.connected:  # the ranks of other hosts are not our children
                    connection.send(protocol.END_YOURSELF)

    def _hang_is_over(self) -> None:
        if self._hang:
            what = self._hang.message.partition("\n")[0].partition(". ")[2].rpartition(" Rank ")
            text = what[0] if what[2].endswith("is at:") else "".join(what)
            self._notes["hang"] = (
                f"The job stood still for {format_span(self._hang_s)}, and then went on. {text}"
            )
            self._hang = None

    def _save(self) -> float:
        """Return when to save next. A full disk must not end the watch over a job of days."""
        cpu_s = time.process_time()
        try:
            self._context.save()
        except RunError as error:
            if "save" not in self._notes:
                self._request.say(f"The result is not up to date: {error}")
            self._notes["save"] = f"For a while, the result was not up to date: {error}"
        self._polled_s = (
            time.monotonic() if time.process_time() - cpu_s > _SUSPENDED_S / 2 else self._polled_s
        )
        return time.monotonic() + max(_SAVE_EVERY_S, (time.process_time() - cpu_s) / _SAVING_SHARE)

    def _close(self) -> None:
        """If we have failed, the ranks find their connections closed, and the job goes on without us."""
        self._listener.close()
        self._request.exit_code = self._process.close()

    def _spent(self, job: ProfiledJob, end_s: float) -> Floats:
        """Add the time before each rank's import of torch, and after its last report."""
        spent = job.account.whole.charged
        for number, rank in job.ranks.items():
            before_s = min(rank.heard_s, end_s) - self._process.started_s - spent[number].sum()
            spent[number, protocol.STARTUP] = max(0.0, spent[number, protocol.STARTUP] + before_s)
            spent[number, protocol.OTHER] += max(0.0, end_s - rank.heard_s)
        return spent

    def _unknown(self, job: ProfiledJob | None, *, is_over: bool) -> Iterator[Unknown]:
        messages = []
        for problem, ranks in self._collector.problems.items():
            who = (
                name_with_hosts(sorted(ranks, key=lambda each: each.identity.rank)) if ranks else "a process"
            )
            messages.append(f"Not all of {who} was measured: {problem}.")
        if job is None and not (messages or self._hang):
            messages.append(
                f"Nothing was measured, because no process was seen to train with torch. {_HOW_TO_ATTACH}"
            )
        if job and job.missing:
            messages.append(
                f"Of {plural(job.account.size, 'rank')}, {name_ranks(job.missing)} did not report, "
                f"{job.cost_of_missing} {_HOW_TO_ATTACH}"
            )
        cut_off = [each for _, each in sorted(job.ranks.items()) if not each.has_ended] if job else []
        if cut_off := [each for each in cut_off if is_over or not each.is_connected]:
            messages.append(
                f"The reports of {name_with_hosts(cut_off)} broke off, and the time since counts as other."
            )
        return (Unknown(name=metrics.TIME_SPENT.name, message=each) for each in messages)

    def _remarks(self, job: ProfiledJob) -> Iterator[str]:
        state = job.first.state
        if job.attempt:
            yield f"The ranks were started {job.attempt + 1} times. Each restart counts as start-up."
        if others := [
            each.account.size
            for each in self._collector.jobs.values()
            if each is not job and each.account.steps.any()
        ]:
            yield f"The command also trained with a world size of {name_all(others)}, which is left out."
        if state.steps and not state.has_optimizer:
            yield "The job has no optimizer of torch's, so each backward pass from the third is a step."
        if job.account.size > 1 and not job.first.identity.backend:
            yield "The ranks have no process group of torch's, so their communication is not seen."
        if job.on_gpus and self._options.profiler_steps is None and not self._request.runs:
            yield "The GPU's idle time within compute is not known. --profiler-steps 3 traces its kernels."
        if state.device not in ("", "cpu", "cuda"):
            yield f"The times are the host's, and the {state.device} device may do the work of a part later."


def _refuse_unwritable(out: Path) -> None:
    """The folder is made only once the job has started, which would be too late to refuse."""
    path = Path(os.path.expanduser(out)).absolute()
    nearest = next(each for each in (path, *path.parents) if each.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UsageError(
            f"cannot write to {out}: {nearest} is no folder that you may write to; choose another --out"
        )
