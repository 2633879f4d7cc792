"""A Trainer under FSDP, and its sharded checkpoints."""

import functools
import os
import pickle
import resource
import shutil
import signal
import sys
import zlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from sharded_users import Network, shard_by_hand, train, whole
from support import ROOT
from torch import nn
from users import batches, error, launch, make

from trainmark import RecoveryError, Trainer, TrainmarkError, UsageError

FILE = Path("saved", "trainmark-checkpoint.pt")
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


def shard_folders():
    return list(FILE.parent.glob("trainmark-shards-*"))


@pytest.mark.ranks
def test_fsdp_trains_as_ddp_does():
    def work():
        def evaluate(trainer, model, step):
            with torch.no_grad():
                model(torch.ones(2, 8))
            if step == 2:
                assert 0 <= trainer.check_memory_balance() < 1

        cases = {
            "evaluated between steps": {"hook": evaluate},
            "more micro-batches than one rank has samples": {"accumulate": 4},
            "an optimizer that starts with a state": {"kind": torch.optim.Adagrad},
            "bf16": {"precision": "bf16"},
        }
        found = {name: [train(each, 4, **case) for each in ("fsdp", "ddp")] for name, case in cases.items()}
        replicated = found["evaluated between steps"][1]
        found["sharded by the user"] = [train("fsdp", 4, prepare=shard_by_hand), replicated]
        found["zero1"] = [train("zero1", 4, hook=evaluate, accumulate=2), replicated]
        return found

    found = launch(work, ranks=2)[0]
    for name, (sharded, replicated) in found.items():
        assert_close(sharded, replicated, **({"atol": 1e-3} if name == "bf16" else {}), msg=name)
    assert (found["bf16"][0] - found["sharded by the user"][0]).abs().max() > 1e-4


@pytest.mark.ranks
def test_zero1_keeps_a_layers_weights_after_its_forward_pass_and_fsdp_does_not():
    def is_whole(strategy):
        model, optimizer = make()
        found = []
        model[1].register_forward_hook(lambda *_: found.append(type(model[0].weight) is nn.Parameter))
        Trainer(model, optimizer, loss=error, strategy=strategy).step(batches(1)[0])
        return found

    assert launch(lambda: [is_whole("zero1"), is_whole("fsdp")], ranks=2)[0] == [[True], [False]]


@pytest.mark.ranks
def test_what_happens_in_one_ranks_shard_reaches_all_ranks():
    def work():
        model, optimizer = make()
        small = {"loss": lambda model, batch: error(model, batch) / 100, "precision": "fp16"}
        trainer = Trainer(model, optimizer, strategy="fsdp", checkpoints="saved", **small)
        assert model[0].weight.to_local().shape == (8, 8)
        before = whole(model[0].weight)
        # The last row is in rank 1's shard.
        overflow = torch.tensor([1.0] * 15 + [torch.inf]).half()
        inner = model[0].register_forward_hook(
            lambda _, __, output: output.register_hook(lambda gradient: gradient * overflow) and None
        )
        trainer.step(batches(1)[0])
        inner.remove()
        is_skipped = torch.equal(whole(model[0].weight), before)
        trainer.step(batches(1)[0])
        is_trained = not torch.equal(whole(model[0].weight), before)
        trainer.save_checkpoint()
        trainer.step(batches(1)[0])
        if trainer.rank == 1:
            model[0].bias.detach().to_local()[0] = torch.nan
        trainer.save_checkpoint()
        return is_skipped, is_trained

    assert launch(work, ranks=2) == [(True, True)] * 2
    assert len(torch.load(FILE)["waits_s"]) == 2


@pytest.mark.ranks
def test_a_checkpoint_goes_on_at_any_world_size_and_under_any_strategy():
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    def hsdp():
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        return train("fsdp", 5, checkpoints="saved", prepare=lambda model: shard_by_hand(model, mesh))

    def resume(until):
        return train("zero1" if until == 4 else "fsdp", until, checkpoints="saved")

    train("ddp", 1, checkpoints="saved")
    for ranks, work, *args in ((2, resume, 2), (3, resume, 4), (4, hsdp), (1, resume, 6)):
        found = launch(work, *args, ranks=ranks)[0]
        assert [len(list(each.glob("*.distcp"))) for each in shard_folders()] == [ranks]
    assert_close(found, train("ddp", 6))

    dcp_to_torch_save(*shard_folders(), "converted.pt")
    (model := Network()).load_state_dict(torch.load("converted.pt")["model"])
    weights = torch.cat([each.flatten() for each in model.state_dict().values()])
    assert torch.equal(weights, found[6 : 6 + len(weights)])

    assert_close(train("ddp", checkpoints="saved"), train("ddp"))
    assert shard_folders() == []


@pytest.mark.ranks
def test_a_rank_that_is_killed_in_a_save_is_replaced_and_changes_nothing():
    def work():
        def die_in_the_save(trainer, _, step):
            is_due = step == 4 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
            if is_due and trainer.rank == 0:  # or it may remove the unfinished shards before it is ended
                sys.modules["trainmark.training.trainer.checkpoints"]._remove_shards = lambda _: None
            if is_due and trainer.rank == 1:
                signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
                resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
            if step == 0:
                found.append(sorted(len(list(each.glob(".metadata"))) for each in Path().glob("saved/*/")))
            found.append(trainer.replaying)

        found, middle = [], (lambda: nn.BatchNorm1d(1), lambda: nn.Dropout(0.2))
        saving = {"checkpoints": "saved", "checkpoint_every": 0, "hook": die_in_the_save}
        return train("fsdp", 5, middle=middle, **saving), train("fsdp", 5, middle=middle), found

    for recovered, undisturbed, (folders, *replayed) in launch(work, ranks=2):
        assert folders == [0, 1] and replayed == [True, True, True, False, False]
        assert torch.equal(recovered, undisturbed)
    assert len(shard_folders()) == 1


@pytest.mark.ranks
def test_the_example_in_the_docs():
    page = (ROOT / "docs" / "guides" / "trainer.md").read_text()
    exec(page.partition("## FSDP")[2].split("```")[1].removeprefix("python"), {"__name__": "__main__"})  # noqa: S102
    assert len(torch.load(FILE)["waits_s"]) == 10


def stored_losses(folder="saved", **options):
    """Go on from the checkpoints in tests/data, which this program wrote after two steps."""
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    trainer = Trainer(
        model,
        optimizer,
        loss=lambda model, batch: model(batch).square().mean(),
        checkpoints=folder,
        **options,
    )
    return [trainer.step(torch.ones(4, 2)) for _ in range(4)]


@pytest.mark.ranks
def test_the_stored_checkpoints_resume_under_fsdp():
    folders = [shutil.copytree(ROOT / "tests" / "data" / name, name) for name in ("trainer-1", "trainer-2")]
    for losses in launch(lambda: [stored_losses(each, strategy="fsdp") for each in folders], ranks=2)[0]:
        # Only with the stored momentum is the last loss right.
        assert losses == pytest.approx([0.04324398, 0.00691903, 0.00624444, 0.0316], rel=0.01)


@pytest.fixture
def shards():
    shutil.copytree(ROOT / "tests" / "data" / "trainer-2", "saved")
    [folder] = shard_folders()
    return folder


def test_a_damaged_or_missing_file_is_named(shards):
    files = list(shards.iterdir())
    assert len(files) == 4
    for file in files:
        good = file.read_bytes()
        for bad in (good[:-1], good[:700] + bytes([good[700] ^ 1]) + good[701:]):
            file.write_bytes(bad)
            with pytest.raises(RecoveryError, match=f"{file} is damaged"):
                stored_losses()
        file.unlink()
        with pytest.raises(RecoveryError, match=f"{file} is missing for rank 0"):
            stored_losses()
        file.write_bytes(good)
    with pytest.raises(RecoveryError, match="does not fit this Sequential"):
        Trainer(*make(), checkpoints="saved")
    assert stored_losses()[0] == pytest.approx(0.04324398)


def test_the_metadata_cannot_run_code(shards):
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("ran").absolute(),)

    (shards / ".metadata").write_bytes(trap := pickle.dumps(Trap()))
    state = torch.load(FILE)
    state["checksums"][".metadata"] = zlib.crc32(trap)
    torch.save(state, FILE)
    with pytest.raises(RecoveryError, match="no part of a checkpoint's metadata"):
        stored_losses()
    assert not Path("ran").exists()


def test_only_our_own_shards_are_removed(shards):
    (shards / "notes.txt").write_text("mine")
    shutil.copytree(shards, "best")
    (FILE.parent / f"trainmark-shards-{'0' * 12}").symlink_to(Path("best").absolute())
    stored_losses(checkpoint_every=0)
    assert [each.name for each in shards.iterdir()] == ["notes.txt"] and len(
        list(Path("best").iterdir())
    ) == 5


class Branches(nn.Module):
    """From step `parting` on, each rank calls a layer of its own."""

    def __init__(self, parting):
        super().__init__()
        self.layers, self.left = nn.ModuleList(nn.Linear(8, 1) for _ in range(2)), parting

    def forward(self, inputs):
        self.left -= 1
        return self.layers[dist.get_rank() if self.left < 0 else 0](inputs)


def refusals():
    def trainer(model=None, loss=error, **options):
        model = model or make()[0]
        return Trainer(model, torch.optim.SGD(model.parameters()), loss=loss, strategy="fsdp", **options)

    def steps(*args, **options):
        made = trainer(*args, **options)
        for batch in batches(2):
            made.step(batch)
        return made

    def with_parameter(value):
        (model := make()[0]).extra = nn.Parameter(value)
        return model

    def clip_the_old_parameters():
        weights = list((model := make()[0]).parameters())
        steps(model)
        nn.utils.clip_grad_norm_(weights, 1)

    def fill_the_disk():
        (made := steps(checkpoints="full")).save_checkpoint()
        before, limits = sorted(Path("full").rglob("*")), resource.getrlimit(resource.RLIMIT_FSIZE)
        if made.rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        try:
            made.save_checkpoint()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert made.rank or sorted(Path("full").rglob("*")) == before

    def lack_a_shard():
        steps(checkpoints="shared").save_checkpoint()
        locks = shutil.ignore_patterns(".trainmark-lock.*")  # rank 0 may be removing its own just now
        own = shutil.copytree("shared", f"copy-{dist.get_rank()}", ignore=locks)
        if dist.get_rank() == 1:
            next(Path(own).glob("*/__0_0.distcp")).unlink()
        trainer(checkpoints=own)

    def penalised(model, batch):
        return error(model, batch) + model[0].weight.square().sum()

    cases = {
        "extra, which is a scalar": lambda: trainer(with_parameter(torch.tensor(1.0))),
        "extra, which is not contiguous": lambda: trainer(with_parameter(torch.ones(2, 3).T)),
        "weight, whose gradient is sparse": lambda: trainer(nn.Embedding(2, 2, sparse=True)),
        "weight, which has no shape yet": lambda: trainer(nn.LazyLinear(1)),
        "rank 0 called layer layers.0 where rank 1 called layer layers.1": lambda: steps(Branches(0)),
        "the ranks called different layers": lambda: steps(Branches(1)),
        "whole only while it is called": lambda: steps(
            loss=lambda model, batch: batch[0] @ model[0].weight.T
        ),
        "use the optimizer's weight_decay": lambda: steps(loss=penalised),
        "call model.parameters() after the Trainer is made": clip_the_old_parameters,
        "run the scaling benchmark": lambda: trainer().measure_scaling_efficiency(2),
        "run the gradient-sync benchmark": lambda: trainer().measure_communication_overhead(),
        "rank 1 ran out of space in full": fill_the_disk,
        "cannot see the shard that rank 1 saved": lambda: trainer(
            checkpoints=f"host-{dist.get_rank()}"
        ).save_checkpoint(),
        "__0_0.distcp is missing for rank 1; give checkpoints a folder that all hosts share": lack_a_shard,
    }
    found = dict.fromkeys(cases, "nothing was raised")
    for expected, case in cases.items():
        try:
            case()
        except TrainmarkError as raised:
            found[expected] = str(raised)
    return found


@pytest.mark.ranks
def test_what_cannot_work_is_refused_on_every_rank():
    for found in launch(refusals, ranks=2):
        assert {expected: message for expected, message in found.items() if expected not in message} == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "pipeline"}, "strategy"),
        ({"balance": "speed"}, "balance needs strategy=ddp"),
        ({"bucket_size": "1MiB"}, "bucket_size needs strategy=ddp"),
        ({"find_unused_parameters": False}, "FSDP does not look for them"),
    ],
)
def test_the_arguments_of_ddp_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        Trainer(*make(), **{"strategy": "fsdp"} | options)
