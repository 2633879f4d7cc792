"""The public Trainer: its steps, its measurements and its refusals."""

import copy
import re
import resource
import shutil
import socket
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from support import MODELS, ROOT
from torch import nn
from users import batches, error, launch, make, train

import trainmark
from trainmark import PerformanceError, RecoveryError, ResourceError, Trainer, UsageError
from trainmark.training.peers import _fresh_prefix


def plain_torch(steps):
    model, optimizer = make()
    losses = []
    for batch in batches(steps):
        optimizer.zero_grad()
        (loss := error(model, batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.ranks
def test_uneven_ranks_that_accumulate_train_as_one_process_does():
    def work():
        trainer = Trainer(*make(), loss=error, accumulate=3)
        own = [slice(0, 2), slice(2, 9), slice(9, None)][trainer.rank]
        losses = [trainer.step((inputs[own], targets[own])) for inputs, targets in batches(6)]
        return losses, trainer.metrics, trainer.devices, trainer.share(range(10, 20))

    losses, metrics, devices, indices = zip(*launch(work, ranks=3), strict=True)
    assert losses[0] == pytest.approx(plain_torch(6), rel=1e-5)
    assert losses[0] == losses[2] and metrics[0] == metrics[2]
    assert (metrics[0].steps, metrics[0].samples, metrics[0].loss) == (6, 25, losses[0][-1])
    assert devices[1] == (torch.device("cpu"),) * 3
    assert indices == (range(10, 14), range(14, 17), range(17, 20))


@pytest.mark.ranks
def test_measuring_leaves_the_training_as_it_was():
    def work(measures):
        model, optimizer = make(nn.BatchNorm1d(16), nn.Dropout(0.5))
        model.register_parameter("rare", nn.Parameter(torch.ones(())))
        optimizer.add_param_group({"params": [model.rare]})

        def loss(wrapped, batch):  # `rare` has a gradient in some steps only
            return error(wrapped, batch[:2])

        trainer, seen = Trainer(model, optimizer, loss=loss), []
        for step, batch in enumerate(batches(4)):
            with model.register_forward_hook(lambda _, __, out, on=step % 2: out * model.rare if on else out):
                seen.append(trainer.step(trainer.share(batch)))
                if measures and step == 1:
                    assert trainer.measure_scaling_efficiency(1) == 1
                    assert all(trainer.measure_scaling_efficiency(n, steps=1) > 0 for n in (2, 3))
                    assert trainer.measure_communication_overhead(steps=1) < 1
                    assert 0 <= trainer.check_memory_balance() < 1
            seen.append(float(torch.rand(())))
        return seen, {name: each.tolist() for name, each in model.state_dict().items()}, trainer.metrics.steps

    assert launch(work, True, ranks=3) == launch(work, False, ranks=3)


@pytest.mark.ranks
def test_synchronize_gradients_averages_in_place():
    def work():
        trainer = Trainer(*make(), loss=error)
        whole = torch.full((2, 4), float(trainer.rank))
        large = torch.full((3,), 60000.0, dtype=torch.float16)
        trainer.synchronize_gradients(iter([whole[:, ::2], large]))
        with pytest.raises(UsageError, match="same sizes"):
            trainer.synchronize_gradients([torch.ones(1 + trainer.rank)])
        with pytest.raises(UsageError, match="not NoneType"):
            trainer.synchronize_gradients([None])
        return whole[1].tolist(), large.tolist()

    assert launch(work, ranks=2) == [([0.5, own, 0.5, own], [60000.0] * 3) for own in (0, 1)]


@pytest.mark.alone
def test_planted_effects_show_in_the_metrics_and_measurements():
    def work():
        rank, (model, optimizer) = dist.get_rank(), make()
        model.register_forward_pre_hook(lambda *_: time.sleep(0.1 if rank == 2 else 0.05))
        _ballast = torch.ones(2**28 * (rank == 1), dtype=torch.uint8)
        trainer = Trainer(model, optimizer, loss=error, compression="fp16")
        for batch in batches(2, samples=24):
            trainer.step(trainer.share(batch))

        def medians(*ranks):
            """Each figure comes from a few steps, so one stall of the host can spoil one of the rounds."""
            rounds = []
            for batch in batches(3, samples=24):
                trainer.step(trainer.share(batch))
                last = trainer.metrics
                found = [last.compute_s, last.sync_s, last.samples_per_s]
                found += [trainer.measure_communication_overhead(steps=2)]
                rounds.append(found + [trainer.measure_scaling_efficiency(n, steps=2) for n in ranks])
            return [statistics.median(each) for each in zip(*rounds, strict=True)]

        quick, memory = medians(2, 3), (trainer.metrics.memory_bytes, trainer.check_memory_balance())
        mapped_bytes = getattr(psutil.Process().memory_info(), "shared", 0)
        # What compresses the gradients calls this, so it stands for a slow network.
        dist.all_reduce = lambda tensor, *args, send=dist.all_reduce, **options: (
            Late(send(tensor, *args, **options))
            if options.get("async_op")
            else send(tensor, *args, **options)
        )
        return quick, medians(), memory, mapped_bytes

    class Late:
        """A finished future runs a callback in the caller's thread, where a sleep would count as compute."""

        def __init__(self, work):
            late = torch.futures.Future()
            timer = threading.Timer(0.1, late.set_result, [None])
            work.get_future().then(lambda _: timer.start())
            self.get_future = lambda: late

    quick, delayed, (memory_bytes, imbalance), mapped_bytes = launch(work, ranks=3)[0]
    compute_s, sync_s, samples_per_s, overhead, two, three = quick
    assert 0.1 < compute_s < 0.14 and sync_s < 0.04 and overhead < 0.2
    assert samples_per_s == pytest.approx(24 / 0.1, rel=0.3)
    assert two > 0.75 and three == pytest.approx(0.5, abs=0.1)
    compute_s, sync_s, _, overhead = delayed
    assert 0.1 < compute_s < 0.14 and 0.09 < sync_s < 0.15 and overhead == pytest.approx(0.5, abs=0.1)
    assert memory_bytes > 2**28 and imbalance == pytest.approx(2**28 / (memory_bytes - mapped_bytes), rel=0.1)


@pytest.mark.ranks
def test_a_missed_requirement_reaches_the_caller_with_its_type():
    def work():
        _ballast = torch.ones(2**27 * dist.get_rank(), dtype=torch.uint8)
        trainer = Trainer(*make(), loss=error)
        trainer.step(batches(1)[0])
        trainer.check_memory_balance(at_most=0.05)

    with pytest.raises(PerformanceError, match="must be at most 5%") as missed:
        launch(work, ranks=2)
    assert missed.value.name == "memory_imbalance" and missed.value.value > missed.value.target == 0.05


@pytest.mark.ranks
def test_out_of_memory_names_the_rank_and_the_setting():
    def work():
        model, optimizer = make()
        model.register_forward_pre_hook(lambda *_: torch.empty(2**60 * dist.get_rank()).grad)
        Trainer(model, optimizer, loss=error).step(batches(1)[0])

    with pytest.raises(ResourceError, match=r"rank 1 ran out of host memory.*raise accumulate") as failure:
        launch(work, ranks=2)
    assert failure.value.rank == 1
    [error_] = trainmark.run("memory", model=f"{MODELS}:greedy", device="cpu", ranks=2).errors
    assert "rank 1 ran out of host memory; lower batch_size from 64" in error_.message


@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_program_that_is_started_again_goes_on_from_its_checkpoint(resumes, precision):
    expected = train(8, precision=precision)
    train(5, checkpoints="saved", checkpoint_every=0, precision=precision)
    again = train(8, checkpoints="saved", resumes=resumes, precision=precision)
    assert (again.losses, again.trained) == (expected.losses[4 * resumes :], 4)


def test_a_finished_run_gives_back_its_weights():
    model, optimizer = make()
    trainer = Trainer(model, optimizer, loss=error, checkpoints="saved")
    trainer.step(batches(1)[0])
    trainer.save_checkpoint()
    again, optimizer = make()
    assert Trainer(again, optimizer, loss=error, checkpoints="saved").replaying
    assert torch.equal(again[0].weight, model[0].weight)


def test_a_checkpoint_that_cannot_serve_is_refused_and_kept():
    train(2, checkpoints="saved", checkpoint_every=0)
    [file] = Path("saved").glob("*.pt")
    whole = file.read_bytes()
    model, optimizer = make(nn.Linear(16, 16))
    with pytest.raises(RecoveryError, match="does not fit this Sequential"):
        Trainer(model, optimizer, checkpoints="saved", keep=[nn.ReLU()])
    file.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(RecoveryError, match="damaged"):
        train(2, checkpoints="saved")
    assert file.read_bytes() == whole[: len(whole) // 2]


@pytest.mark.ranks
def test_a_save_that_fails_leaves_the_last_checkpoint_whole():
    def work():
        kept = nn.ReLU()
        trainer = Trainer(*make(), loss=error, checkpoints="saved", keep=[kept])
        trainer.save_checkpoint()
        before = [(file.name, file.read_bytes()) for file in Path("saved").glob("*.pt*")]
        trainer.step(batches(1)[0])
        kept.state_dict = lambda: {"path": Path()}
        with pytest.raises(UsageError, match="more than tensors and plain values"):
            trainer.save_checkpoint()
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with pytest.raises(ResourceError, match="ran out of space in saved"):
            trainer.save_checkpoint()
        return before == [(file.name, file.read_bytes()) for file in Path("saved").glob("*.pt*")]

    assert launch(work, ranks=2) == [True, True]


@pytest.mark.parametrize(
    ("options", "use", "message"),
    [
        ({"on_failure": "retry"}, None, "on_failure=retry: must be replace, shrink or stop"),
        ({"find_unused_parameters": "maybe"}, None, "must be true, false or auto"),
        ({"accumulate": 0}, None, "accumulate=0"),
        ({"keep": [1]}, None, "state_dict"),
        ({"loss": nn.MSELoss()}, None, "called with the model and a batch"),
        ({"checkpoints": __file__}, None, "cannot be made"),
        ({"loss": None}, lambda t, batch: t.step(batch[0]), r"one loss .* shape \[25, 1\]"),
        ({"balance": "speed"}, lambda t, batch: t.step(batch), "share"),
        ({"on_failure": "shrink"}, lambda t, batch: t.step(batch), "share"),
        ({}, lambda t, batch: t.step(batch[0][:0]), "without samples"),
        ({}, lambda t, _: t.step(3), "must hold a tensor"),
        ({}, lambda t, _: t.share([]), "cannot be shared"),
        ({}, lambda t, _: t.metrics, "before the first step"),
        ({}, lambda t, _: t.check_memory_balance(), "take a step first"),
        ({}, lambda t, _: t.measure_scaling_efficiency(2), "from 1 to the world size"),
        ({}, lambda t, _: t.simulate_failure(0), "needs trainmark.launch"),
        ({}, lambda t, _: t.save_checkpoint(), "nowhere to save"),
    ],
)
def test_bad_use_is_explained(options, use, message):
    with pytest.raises(UsageError, match=message):
        use(Trainer(*make(), **{"loss": error} | options), batches(1)[0])


def test_an_optimizer_of_another_model_is_refused():
    model, optimizer = make()
    with pytest.raises(UsageError, match="not the model's"):
        Trainer(copy.deepcopy(model), optimizer)


def test_all_that_is_public_is_documented():
    named = set(re.findall(r"`(?:trainer\.)?(\w+)", (ROOT / "docs" / "reference" / "trainer.md").read_text()))
    public = {
        *dir(Trainer),
        *Trainer.__init__.__kwdefaults__,
        *(f.name for f in fields(trainmark.StepMetrics)),
    }
    assert {name for name in public if not name.startswith("_")} - named == set()


def test_a_stored_checkpoint_of_format_1_resumes():
    shutil.copytree(ROOT / "tests" / "data" / "trainer-1", "saved")
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    trainer = Trainer(
        model, optimizer, loss=lambda model, batch: model(batch).square().mean(), checkpoints="saved"
    )
    losses = [trainer.step(torch.ones(4, 2)) for _ in range(4)]
    assert losses[:3] == pytest.approx([0.04324398, 0.00691903, 0.00624444], rel=1e-4)
    # Only with the stored momentum does the error go from -0.079 to -0.178.
    assert losses[3] == pytest.approx(0.0316, rel=0.01)


@pytest.mark.ranks
def test_a_loss_that_bypasses_the_wrapper_is_refused():
    def bypass():
        model, optimizer = make()
        Trainer(model, optimizer, loss=lambda _, batch: error(model, batch)).step(batches(1)[0])

    with pytest.raises(trainmark.RankError, match="must call the model that it is handed"):
        trainmark.launch(bypass, ranks=2, device="cpu")


def test_hooks_see_unscaled_gradients_also_in_a_fused_optimizer():
    norms = []
    for precision in ("fp32", "fp16"):
        torch.manual_seed(0)
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=True)
        optimizer.register_step_pre_hook(
            lambda *_, model=model: norms.append(float(model.weight.grad.norm()))
        )
        trainer = Trainer(
            model, optimizer, loss=lambda model, batch: model(batch).float().mean() / 8, precision=precision
        )
        trainer.step(torch.ones(4, 2))
    assert norms[1] == pytest.approx(norms[0], rel=0.01)


def test_a_numpy_rate_is_saved_and_other_batches_in_a_replay_get_a_warning(caplog):
    for shift, warnings in ((0, 0), (0, 0), (1, 1)):
        model, optimizer = make()
        optimizer.param_groups[0]["lr"] = np.float64(0.01)
        trainer = Trainer(model, optimizer, loss=error, checkpoints="saved")
        for batch in batches(4)[shift : shift + 2]:
            trainer.step(batch)
        trainer.save_checkpoint()
        assert caplog.text.count("not the one that was trained on") == warnings


@pytest.mark.ranks
def test_the_wait_for_one_ranks_slow_loader_is_in_the_rate_by_the_clock():
    def work():
        trainer, found = Trainer(*make(), loss=error), []
        trainer.step(batches(1)[0])
        dist.barrier()
        began_at = time.perf_counter()
        for batch in batches(5):
            time.sleep(0.2 * trainer.rank)
            trainer.step(batch)
            found.append(trainer.metrics)
        return found, time.perf_counter() - began_at

    (found, clock_s), (others, _) = launch(work, ranks=2)
    assert found == others and sum(each.wait_s for each in found) > 0.9
    assert sum(each.samples / each.wall_samples_per_s for each in found) == pytest.approx(clock_s, rel=0.2)


UNDER_A_LAUNCHER = """
import trainmark, users
trainer = trainmark.Trainer(*users.make(), loss=users.error)
print(trainer.rank, trainer.world_size, trainer.step(trainer.share(users.batches(1)[0])))
"""


@pytest.mark.slow
def test_under_another_launcher_torchs_variables_form_one_job(start):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"PYTHONPATH": str(ROOT / "tests"), "GLOO_SOCKET_IFNAME": "lo", "PMI_SIZE": "2"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    ranks = [start("-c", UNDER_A_LAUNCHER, env=shared | {"PMI_RANK": rank, "RANK": rank}) for rank in "01"]
    for index, rank in enumerate(ranks):
        assert list(map(float, rank.finish().out.split())) == pytest.approx([index, 2, *plain_torch(1)]), (
            rank.err
        )


def test_a_process_of_a_launcher_never_trains_alone_without_a_word(monkeypatch, caplog):
    monkeypatch.setenv("SOME_LAUNCHER_RANK", "1")
    assert Trainer(*make()).world_size == 1 and "SOME_LAUNCHER_RANK suggests a launcher" in caplog.text
    monkeypatch.setenv("PMI_RANK", "1")
    monkeypatch.setenv("PMI_SIZE", "2")
    assert Trainer(*make()).world_size == 1 and "the variables of MPI" in caplog.text
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert Trainer(*make()).world_size == 1 and len(caplog.records) == 2


@pytest.mark.slow
def test_a_job_of_one_rank_may_leave_its_port_to_the_kernel(start):
    given = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    given |= {"PYTHONPATH": str(ROOT / "tests"), "GLOO_SOCKET_IFNAME": "lo"}
    done = start("-c", UNDER_A_LAUNCHER, env=given).finish()
    assert done.out.startswith("0 1 "), done.err


def test_ranks_agree_on_a_new_prefix_whatever_an_earlier_attempt_left_in_the_store():
    store, size = dist.HashStore(), 7
    with ThreadPoolExecutor(size) as pool:
        attempts = [
            set(pool.map(lambda rank: _fresh_prefix(store, rank, size), range(size))) for _ in range(2)
        ]
    assert list(map(len, attempts)) == [1, 1] and attempts[0] != attempts[1]
