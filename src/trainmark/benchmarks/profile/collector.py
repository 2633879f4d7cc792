"""Sort the reports of a command's processes into jobs and ranks."""

import time

from pydantic import ValidationError

from trainmark.benchmarks.profile.account import Account
from trainmark.benchmarks.profile.job import ProfiledJob, ProfiledRank
from trainmark.benchmarks.profile.listener import Connection
from trainmark.benchmarks.profile.messages import Identity, Report
from trainmark.cluster.host import facts

_MAX_PROBLEMS = 8


class Collector:
    def __init__(self) -> None:
        self.jobs: dict[int, ProfiledJob] = {}
        """By world size. A command may also run a smaller job, such as one that prepares data."""
        self.connected: dict[Connection, ProfiledRank] = {}
        self.follows: str | None = None
        """The host of the command that has taken over this one's ranks."""
        self.problems: dict[str, set[ProfiledRank]] = {}
        """What went wrong with our part, and on which ranks, as far as that is known."""
        self._joined: dict[Connection, ProfiledJob] = {}
        self._ignored: set[Connection] = set()

    @property
    def job(self) -> ProfiledJob | None:
        """The one that has trained for longest."""

        def seconds(job: ProfiledJob) -> tuple[float, int]:
            return job.account.steady.own.sum(), job.account.size

        return max((each for each in self.jobs.values() if each.ranks), key=seconds, default=None)

    @property
    def current(self) -> list[ProfiledRank]:
        """The ranks of the largest job that is running, with those that have ended or not yet joined."""
        size = max((each.identity.size for each in self.connected.values()), default=0)
        ranks = {}
        if (job := self.jobs.get(size)) and job in self._joined.values():
            ranks = {number: each for number, each in job.ranks.items() if each.attempt == job.attempt}
        for each in self.connected.values():
            if each.identity.size == size and not (
                each.identity.rank in ranks and ranks[each.identity.rank].is_connected
            ):
                ranks[each.identity.rank] = each
        return [ranks[number] for number in sorted(ranks)]

    def take(self, connection: Connection, line: bytes | None) -> None:
        if line is None:
            self._disconnect(connection)
            self._ignored.discard(connection)
        elif connection not in self._ignored:
            try:
                self._take(connection, Report.model_validate_json(line))
            except ValidationError as error:
                self._ignore(connection, f"a report could not be read ({error.errors()[0]['msg']})")

    def _take(self, connection: Connection, report: Report) -> None:
        now, rank = time.monotonic(), self.connected.get(connection)
        if report.identity:
            if rank is None:
                facts.allow_sockets(report.identity.size)
            rank = self.connected[connection] = rank or ProfiledRank(report.identity, progress_s=now)
            if report.state.progress != rank.state.progress:
                rank.progress_s = now
            rank.identity, rank.state, rank.heard_s = report.identity, report.state, now
            rank.window, rank.has_ended = report.window or rank.window, report.has_ended
            if report.has_joined and (job := self._joined.get(connection) or self._join(connection, rank)):
                _add_times(job, rank, report)
        for problem in report.problems:
            self._note(problem, rank)
        self.follows = report.follows or self.follows
        if report.has_moved and rank and (job := self._joined.get(connection)):
            job.account.tails.pop(
                rank.identity.rank, None
            )  # the process still has that time, and sends it anew
            rank.has_ended = True
        if report.has_moved or report.has_ended or report.follows:
            self._disconnect(connection)

    def _join(self, connection: Connection, rank: ProfiledRank) -> ProfiledJob | None:
        who = rank.identity
        if who.size not in self.jobs:
            self.jobs[who.size] = ProfiledJob(Account(who.size))
        job = self.jobs[who.size]
        if earlier := job.ranks.get(who.rank):
            if earlier.is_connected and not _outranks(who, earlier.identity):
                self._ignore(connection, "another process trained under the same rank, and was left out")
                return None
            for each in [each for each, other in self.connected.items() if other is earlier]:
                self._ignore(each, "another process trained under the same rank, and was left out")
            if earlier.attempt == job.attempt:
                job.attempt += 1
                job.account.restart()
            rank.window = rank.window or earlier.window
        rank.attempt, job.ranks[who.rank], self._joined[connection] = job.attempt, rank, job
        return job

    def _note(self, problem: str, rank: ProfiledRank | None) -> None:
        if problem in self.problems or len(self.problems) < _MAX_PROBLEMS:
            self.problems.setdefault(problem, set()).update(filter(None, [rank]))

    def _ignore(self, connection: Connection, problem: str) -> None:
        self._note(problem, self.connected.get(connection))
        self._ignored.add(connection)
        self._disconnect(connection)

    def _disconnect(self, connection: Connection) -> None:
        self._joined.pop(connection, None)
        if rank := self.connected.pop(connection, None):
            rank.is_connected = False


def _outranks(new: Identity, old: Identity) -> bool:
    """A member of a process group counts before a helper that has only inherited its variables."""
    return bool(new.backend) and not old.backend


def _add_times(job: ProfiledJob, rank: ProfiledRank, report: Report) -> None:
    number = rank.identity.rank
    for rows in report.steps:
        job.account.add_step(number, (rank.attempt, rank.steps), rows, is_first=rank.steps == 0)
        rank.steps += 1
    if report.unfinished:
        job.account.tails[number] = report.unfinished
