"""A Trainer's checkpoint: what may replace it, who may write there, and damage inside it."""

import math
import os
import shutil
from pathlib import Path

import pytest
import torch
from support import ROOT, wait_for
from torch import nn
from users import batches, error, launch, make

from trainmark import RecoveryError, Trainer, UsageError
from trainmark.core import locks

FILE = Path("saved", "trainmark-checkpoint.pt")


def saving(model=None, optimizer=None, **options):
    parts = (model, optimizer) if model else make()
    return Trainer(*parts, **{"loss": error, "checkpoints": "saved", "checkpoint_every": 0} | options)


def saved_steps():
    return len(torch.load(FILE)["waits_s"])


def test_damage_anywhere_in_the_file_is_refused_or_does_no_harm():
    def resumed():
        model, optimizer = make()
        trainer = saving(model, optimizer)
        steps = trainer.resume()
        return steps, trainer.metrics, repr(optimizer.state_dict()), [w.tolist() for w in model.parameters()]

    trainer = saving()
    trainer.step(batches(1)[0])
    trainer.save_checkpoint()
    whole, expected, refused = FILE.read_bytes(), resumed(), 0
    places = range(0, len(whole), 29)
    for at in places:
        FILE.write_bytes(whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :])
        try:
            assert resumed() == expected, at
        except RecoveryError:
            refused += 1
    assert refused > len(places) / 2


def test_checksums_are_written_even_if_the_program_turned_them_off():
    model, optimizer = make()
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        saving(model, optimizer).save_checkpoint()
    FILE.write_bytes(FILE.read_bytes().replace(model[0].bias.detach().numpy().tobytes(), bytes(64)))
    with pytest.raises(RecoveryError, match="damaged"):
        saving()


def test_the_state_of_another_kind_of_optimizer_is_refused():
    model, _ = make()
    trainer = saving(model, torch.optim.Adam(model.parameters()))
    trainer.step(batches(1)[0])
    trainer.save_checkpoint()
    with pytest.raises(RecoveryError, match="does not fit this SGD"):
        saving().resume()


SPOILERS = {
    "the loss": lambda model, _, batch: batch[0].fill_(math.nan),
    "the model's state": lambda model, *_: model[2].running_var.fill_(math.nan),
    "the optimizer's state": lambda model, optimizer, _: optimizer.state[model[0].bias]["exp_avg_sq"].fill_(
        math.inf
    ),
}


@pytest.mark.parametrize("place", SPOILERS)
def test_a_state_that_is_not_finite_leaves_the_last_checkpoint(place, caplog):
    model, _ = make(nn.BatchNorm1d(16))
    model.register_buffer("mask", torch.tensor([-math.inf]))
    trainer = saving(model, optimizer := torch.optim.Adam(model.parameters()))
    for step, batch in enumerate(batches(6)):
        trainer.step(batch if step != 3 or place != "the loss" else (batch[0] * math.nan, batch[1]))
        if step == 3:
            SPOILERS[place](model, optimizer, batch)
    trainer.save_checkpoint()
    assert saved_steps() == 3
    assert (
        caplog.text.count(f"After step 4 {place} is not finite") == caplog.text.count("step 3 is kept") == 1
    )


def test_a_healthy_model_may_hold_values_that_are_not_finite(caplog):
    model = nn.Sequential(nn.LazyLinear(1))
    model.register_buffer("unset", torch.tensor([math.nan, 0]))
    model.register_buffer("best", torch.zeros(1))
    model.register_buffer("shape_only", torch.empty(2, device="meta"))
    model.limit = nn.Parameter(torch.tensor(math.inf))
    trainer = saving(model, torch.optim.Adam(model.parameters()))
    model.best.fill_(-math.inf)
    for batch in batches(3):
        trainer.step(batch)
    assert saved_steps() == 2 and not caplog.text
    model.unset.fill_(math.nan)
    trainer.save_checkpoint()
    assert saved_steps() == 2 and "the model's state is not finite" in caplog.text


@pytest.mark.parametrize("duplicate", [shutil.copytree, os.rename])
def test_a_lock_does_not_go_along_with_its_folder(duplicate):
    first = saving()
    first.step(batches(1)[0])
    first.save_checkpoint()
    duplicate("saved", "best")
    second = saving(checkpoints="best")
    assert second.resume() == 1
    second.step(batches(1)[0])
    assert second.metrics.steps == 2


def test_a_lock_that_has_gone_is_taken_again_unless_another_run_was_there(monkeypatch):
    trainer, [batch] = saving(), batches(1)
    trainer.save_checkpoint()
    monkeypatch.setattr(locks.Lock, "_renew", lambda *_: None)
    monkeypatch.setattr(locks, "RENEW_S", 0)
    Path("saved").rename("old")
    Path("saved").mkdir()
    trainer.step(batch)
    trainer.save_checkpoint()
    next(FILE.parent.glob(".trainmark-lock*")).unlink()
    trainer.step(batch)
    trainer.save_checkpoint()
    assert saved_steps() == 2
    next(FILE.parent.glob(".trainmark-lock*")).unlink()
    shutil.copy(Path("old", FILE.name), FILE)
    for _ in range(2):
        with pytest.raises(UsageError, match="the checkpoint there is another's"):
            trainer.step(batch)
    assert saved_steps() == 0


@pytest.mark.ranks
def test_one_ranks_infinite_weight_keeps_all_from_saving():
    def work():
        model, optimizer = make()
        trainer = saving(model, optimizer)
        trainer.save_checkpoint()
        trainer.step(batches(1)[0])
        if trainer.rank == 1:
            model[0].bias.detach()[0] = math.inf
        trainer.save_checkpoint()

    launch(work, ranks=2)
    assert saved_steps() == 0


def test_steps_that_fp16_skips_are_saved(caplog):
    model, optimizer = make()
    before = model[0].weight.clone()
    trainer = saving(model, optimizer, precision="fp16", loss=lambda model, batch: 1e3 * error(model, batch))
    for batch in batches(3):
        trainer.step(batch)
    assert torch.equal(model[0].weight, before) and saved_steps() == 2 and not caplog.text


def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    saving(checkpoints=Path("~/saved")).save_checkpoint()
    assert (tmp_path / "home" / FILE).exists() and not Path("~").exists()
    for path, message in (
        ("~nobody-has-this-name/saved", "unknown user"),
        ("s3://bucket/saved", "not a URL"),
    ):
        with pytest.raises(UsageError, match=message):
            saving(checkpoints=path)


def test_a_link_is_read_but_neither_followed_nor_replaced():
    saving(checkpoints="other").save_checkpoint()
    original = Path("other", FILE.name).resolve()
    before = original.read_bytes()
    FILE.parent.mkdir()
    FILE.symlink_to(original)
    with pytest.raises(UsageError, match="is a symbolic link"):
        saving().step(batches(1)[0])
    assert FILE.is_symlink() and original.read_bytes() == before


def test_a_file_that_takes_the_checkpoints_place_is_kept():
    trainer = saving()
    trainer.step(batches(1)[0])
    torch.save({"my": torch.ones(1)}, FILE)
    with pytest.raises(Exception, match="a file that trainmark did not make"):
        trainer.save_checkpoint()
    assert list(torch.load(FILE)) == ["my"]
    FILE.unlink()
    os.mkfifo(FILE)
    with pytest.raises(UsageError, match="is a FIFO"):
        saving().save_checkpoint()


HOLDER = """
import pathlib, time, trainmark, users
trainer = trainmark.Trainer(*users.make(), loss=users.error, checkpoints="saved")
trainer.step(users.batches(1)[0])
trainer.save_checkpoint()
pathlib.Path("holding").touch()
time.sleep(600)
"""


@pytest.mark.slow
def test_a_second_run_may_read_the_folder_but_not_train_there_until_the_first_is_gone(start):
    holder = start("-c", HOLDER, env={"PYTHONPATH": str(ROOT / "tests")})
    wait_for(Path("holding").exists)
    second = saving()
    assert second.resume() == 1
    with pytest.raises(UsageError, match=f"another run is writing there .process {holder.process.pid}"):
        second.step(batches(1)[0])
    holder.process.kill()
    holder.process.wait()
    second.step(batches(1)[0])
    del second
    assert [each.name for each in FILE.parent.iterdir()] == [FILE.name]


@pytest.mark.ranks
def test_a_trainer_that_lives_on_gives_way_to_the_ranks_that_its_program_launches():
    earlier = saving()
    earlier.step(batches(1)[0])
    launch(lambda: saving().save_checkpoint(), ranks=1)
    assert saved_steps() == 0


def test_a_released_checkpoint_has_no_waits_and_new_steps_do():
    shutil.copytree(ROOT / "tests" / "data" / "trainer-1", "saved")

    def run():
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        trainer = saving(model, optimizer, loss=lambda model, batch: model(batch).square().mean())
        found = [(trainer.step(torch.ones(4, 2)), trainer.metrics)[1] for _ in range(4)]
        trainer.save_checkpoint()
        return found

    first = run()
    assert [each.wall_samples_per_s is None for each in first] == [True, True, False, False]
    assert run() == first
