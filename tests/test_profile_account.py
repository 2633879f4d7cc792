"""The rules of `trainmark profile`, on made-up marks and reports."""

import json
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainmark.benchmarks.profile import hangs
from trainmark.benchmarks.profile.account import Account
from trainmark.benchmarks.profile.attach import ledger, protocol
from trainmark.benchmarks.profile.attach.protocol import COLUMNS
from trainmark.benchmarks.profile.collector import Collector
from trainmark.benchmarks.profile.job import ProfiledJob, ProfiledRank
from trainmark.benchmarks.profile.losses import Losses
from trainmark.benchmarks.profile.messages import Identity, Loader, State
from trainmark.core.result import Finding

BEGINS = {
    "fetch": ("begin_fetch", 1),
    "fetch_held_out": ("begin_fetch", 2),
    "forward": ("begin_forward", ledger.TRAINS),
    "forward_in_eval_mode": ("begin_forward", ledger.EVALUATES),
    "forward_without_grad": ("begin_forward", ledger.MAY_EVALUATE),
    "other_model": ("begin_forward", ledger.UNCLEAR),
    "loss": ("begin_forward", ledger.STATELESS),
    "backward": ("begin_backward", None),
    "optimizer": ("begin", protocol.OPTIMIZER),
    "save": ("begin", protocol.CHECKPOINT),
    "wait": ("begin", protocol.COMMUNICATION),
}
STEP = "fetch forward backward optimizer"


def second_step(words):
    """Each word lasts a second. A dot is the script's own code."""
    book, now = ledger.Ledger(0.0), 0.0
    for step in (STEP, words):
        for word in step.split():
            if word != ".":
                getattr(book, BEGINS[word][0])(BEGINS[word][1])
            book.advance(now := now + 1)
            if word != ".":
                book.end(word == "wait")
        book.step(None)
    return {
        part: seconds for part, seconds in zip(COLUMNS, np.sum(book.steps[1], axis=0), strict=True) if seconds
    }


@pytest.mark.parametrize(
    ("words", "data", "compute", "others"),
    [
        (". fetch . forward . loss backward . optimizer", 1, 4, {"other": 3}),
        ("fetch other_model . forward backward optimizer", 1, 4, {}),  # a teacher
        ("fetch forward other_model backward optimizer", 1, 3, {}),
        ("fetch forward_without_grad forward backward optimizer", 1, 3, {}),  # a GAN's generator
        ("fetch other_model loss backward optimizer", 1, 3, {}),  # trained in eval mode
        ("fetch . . loss backward optimizer", 1, 4, {}),  # a compiled function hides the forward pass
        ("fetch forward fetch_held_out forward backward optimizer", 2, 3, {}),
        (f"forward_in_eval_mode . {STEP}", 1, 2, {"evaluation": 2}),
        (f"forward_without_grad . save . {STEP}", 1, 2, {"evaluation": 2, "checkpoint": 1, "other": 1}),
        (
            f"fetch_held_out other_model loss . fetch_held_out other_model fetch_held_out {STEP}",
            1,
            2,
            {"evaluation": 7},
        ),
        (
            "fetch fetch_held_out forward_in_eval_mode fetch_held_out forward backward optimizer",
            1,
            2,
            {"evaluation": 3},
        ),
        (f"wait {STEP}", 1, 2, {"communication": 1}),
    ],
)
def test_the_marks_of_a_loop_give_its_parts(words, data, compute, others):
    assert second_step(words) == {"data": data, "compute": compute, "optimizer": 1} | others


@given(st.lists(st.sampled_from([*BEGINS, "."]), max_size=40))
def test_no_time_is_lost_whatever_the_script_does(words):
    parts = second_step(" ".join([*words, "optimizer"]))
    assert sum(parts.values()) == len(words) + 1 and min(parts.values()) > 0


def test_a_pass_in_eval_mode_on_every_training_batch_is_compute():
    words = "fetch forward_in_eval_mode forward backward"
    assert second_step(" ".join([words] * 5)) == {"data": 5, "compute": 14, "evaluation": 1}


@pytest.mark.parametrize("returns_work", [True, False])
def test_a_blocking_collective_cuts_the_step_once_whether_or_not_it_returns_work(returns_work):
    """Gloo returns work to wait for, and NCCL does not."""
    from trainmark.benchmarks.profile.attach import rank, window

    own = rank.Rank(window.Window(0, 0), lambda: None)
    own.world_size, own.has_returned_none = 2, not returns_work
    own.timeline.mark(own.timeline.ledger.step)
    own.before_collective("all_reduce", [SimpleNamespace(group_name="", size=lambda: 2)], {})()
    if returns_work:
        own.before_wait()()
    assert len(own.timeline.take()[1]) == 2


def row(**seconds):
    return [seconds.get(name, 0.0) for name in COLUMNS]


def job_of(size, steps, work, transfer_s=0.001, **state):
    """`work(rank, step)` gives a rank's parts before all ranks meet. There are two ranks to a host."""
    who = (Identity(rank=rank, size=size, host=f"node{rank // 2}") for rank in range(size))
    job = ProfiledJob(Account(size), {each.rank: ProfiledRank(each, State(**state)) for each in who})
    for step in range(steps):
        parts = [work(rank, step) for rank in range(size)]
        longest_s = max(sum(each.values()) for each in parts)
        for rank, own in enumerate(parts):
            waited = row(**own, communication=longest_s - sum(own.values()) + transfer_s)
            job.account.add_step(rank, step, [waited, row()], is_first=step == 0)
        job.account.settle()
    return job


def findings(job):
    return {each.kind: each for each in Losses(job, None).observations() if isinstance(each, Finding)}


def test_two_ranks_that_are_late_at_two_meetings_of_one_step_leave_the_network_blameless():
    account = Account(2)
    account.add_step(0, 1, [row(checkpoint=3.0), row(compute=1.0, communication=2.1), row()], is_first=False)
    account.add_step(
        1, 1, [row(communication=3.0), row(compute=1.0, data=2.0, communication=0.1), row()], is_first=False
    )
    account.settle()
    assert account.whole.charged == pytest.approx(
        np.array(2 * [row(checkpoint=3, compute=1, data=2, communication=0.1)])
    )


def test_a_slow_optimizer_is_charged_for_the_wait_in_the_next_step():
    account = Account(2)
    for step in range(3):
        account.add_step(0, step, [row(compute=1.0, communication=1.0 * bool(step)), row()], is_first=False)
        account.add_step(1, step, [row(compute=1.0), row(optimizer=1.0)], is_first=False)
    account.settle()
    assert account.whole.charged[0].tolist() == row(compute=3, optimizer=2)


@pytest.mark.parametrize(("part", "cause"), [("compute", "compute"), ("data", "loading"), ("other", None)])
def test_a_slow_host_is_named_with_its_cause(part, cause):
    def work(rank, _):
        parts = {"compute": 0.1, "data": 0.0, "other": 0.0}
        return parts | {part: parts[part] + 0.05 * (rank // 2 == 2)}

    found = findings(job_of(8, 20, work, transfer_s=0))
    assert list(found) == [f"loss_to_{part}", "slow_rank"]
    assert (found["slow_rank"].ranks, found["slow_rank"].hosts, found["slow_rank"].cause) == (
        [4, 5],
        ["node2"],
        cause,
    )
    assert [each.cost for each in found.values()] == pytest.approx([0.5, 0.5])


def test_no_rank_is_accused_of_one_pause_or_of_uneven_batches():
    paused = job_of(4, 20, lambda rank, step: {"compute": 0.1 + 2 * (rank == 1 and step == 7)})
    lengths = random.Random(1)
    uneven = job_of(4, 200, lambda *_: {"compute": lengths.uniform(0.05, 0.15)})
    assert list(findings(paused)) == list(findings(uneven)) == ["loss_to_compute"]


@pytest.mark.parametrize(("data_s", "found"), [(0.099, []), (0.101, ["loss_to_data"])])
def test_a_loss_is_a_finding_from_a_tenth_and_the_first_step_does_not_count(data_s, found):
    job = job_of(
        1, 5, lambda _, step: {"data": data_s if step else 60.0, "compute": 1 - data_s}, transfer_s=0
    )
    assert list(findings(job)) == found


def test_a_stall_at_each_epoch_gets_its_own_remedy():
    loader = Loader(workers=4, persistent=False)
    found = findings(
        job_of(2, 100, lambda _, step: {"compute": 0.1, "data": 1.0 * (step % 20 == 0)}, loader=loader)
    )
    assert "persistent_workers=True" in found["loss_to_data"].message
    assert "About every 20 steps" in found["periodic_stall"].message


def test_the_account_does_not_grow_with_the_steps_and_its_mean_stays_exact():
    def work(_, step):
        return {"compute": 1.0 + step % 3}

    short, long = (job_of(1, steps + 1, work, transfer_s=0).account for steps in (4200, 9000))
    assert len(pickle.dumps(long)) < 1.02 * len(pickle.dumps(short))
    metric = long.series.metric()
    assert (metric.value, metric.stats.count, metric.stats.median, metric.stats.max) == (2.0, 9000, 2.0, 3.0)


def stuck(rank, waiting=None, position=(5, 5), line=1, size=4, heard_s=100.0, **calls):
    counts = [(*name.split("__"), count) for name, count in calls.items()]
    stack = [("train.py", line, "main", "")]
    state = State(waiting=waiting and waiting.split("__"), calls=counts, position=position, stack=stack)
    return ProfiledRank(Identity(rank=rank, size=size, host="node"), state, heard_s=heard_s)


@pytest.mark.parametrize(
    ("ranks", "culprits", "words"),
    [
        (  # NCCL queues a collective, so nobody is inside one
            [stuck(rank, world__all_reduce=9 - (rank == 2)) for rank in range(4)],
            [2],
            "wait in all_reduce for rank 2",
        ),
        (  # rank 0 waits for rank 1, which is itself held up in another group
            [
                stuck(0, "a__all_gather", a__all_gather=5),
                stuck(1, "b__all_reduce", a__all_gather=4, b__all_reduce=7),
                stuck(2, b__all_reduce=6),
            ],
            [2],
            "waits in all_reduce of process group b for rank 2",
        ),
        (  # both are in the same step, and rank 0 is further down the script
            [
                stuck(0, "world__barrier", line=20, world__barrier=3, world__all_reduce=2),
                stuck(1, "world__all_reduce", line=18, world__barrier=2, world__all_reduce=3),
            ],
            [0],
            "skipped it, and gone on to barrier",
        ),
        (
            [stuck(0, "world__barrier", world__barrier=1), stuck(1, heard_s=0.0, world__barrier=1)],
            [1],
            "stopped reporting",
        ),
        ([stuck(rank, "world__barrier", world__barrier=3) for rank in range(4)], [], "none is missing"),
        (
            [stuck(rank, "world__barrier", world__barrier=3) for rank in range(3)],
            [3],
            "nothing has been heard",
        ),
    ],
)
def test_a_hang_is_blamed_on_the_rank_that_the_others_wait_for(ranks, culprits, words):
    found = hangs.explain(ranks, 60.0, 100.0)
    assert found.ranks == culprits and words in found.message


def report(collector, connection, rank, size, steps, backend="gloo"):
    message = {"identity": {"rank": rank, "size": size, "backend": backend}, "has_joined": True}
    collector.take(connection, json.dumps(message | {"steps": steps * [[row(compute=1.0)]]}).encode())


def test_restarted_ranks_go_on_and_other_processes_stay_out():
    collector = Collector()
    for attempt in ("first", "second"):
        for rank in (0, 1):
            report(collector, (attempt, rank), rank, 2, 5)
        report(collector, (attempt, "helper"), 0, 2, 50, backend="")
        for rank in (0, 1):
            collector.take((attempt, rank), None)
    report(collector, "afterwards", 0, 1, 3)
    collector.take("stranger", b'{"identity": {"rank": 5, "size": 2}}')
    job = collector.job
    assert (job.attempt, job.account.steps.tolist(), job.account.steady_steps.tolist()) == (
        1,
        [10, 10],
        [8, 8],
    )
    assert len(collector.problems) == 2
