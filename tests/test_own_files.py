"""trainmark replaces and removes only the files that it made, and never through a link."""

import os
import shutil
import stat
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from saved_runs import STORED, save
from support import ROOT
from workloads import attempt, checkpoint, generate, run, train_files

from trainmark import UsageError
from trainmark.cli import dlio
from trainmark.core import owned
from trainmark.core.folder import RunFolder
from trainmark.data.checkpoints.recognition import Recognizer
from trainmark.data.stores.local import Local
from trainmark.workload.reading import read_workload

STEP = Path("saved/global_epoch1_step1")
RELEASED = ROOT / "tests" / "data" / "checkpoints-1"
OBSTACLES = {
    "file": lambda path: path.write_text("mine"),
    "link": lambda path: (Path("precious").write_text("mine"), path.symlink_to(Path("precious").absolute())),
    "dangling": lambda path: path.symlink_to(Path("absent").absolute()),
    "fifo": os.mkfifo,
    "folder": Path.mkdir,
}
each_obstacle = pytest.mark.parametrize("plant", OBSTACLES.values(), ids=list(OBSTACLES))


def tree(folder="."):
    """What is there: each entry's type, and a regular file's contents."""
    modes = {path: stat.S_IFMT(path.lstat().st_mode) for path in Path(folder).rglob("*")}
    return {path: path.read_bytes() if mode == stat.S_IFREG else mode for path, mode in modes.items()}


def drop_in(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["dlio_benchmark", "hydra.run.dir=out", *words])
    return dlio._guarded(lambda: dlio._run(1, None, None))


@each_obstacle
@pytest.mark.parametrize("name", ["result.json", "samples.jsonl"])
def test_overwrite_refuses_what_is_not_a_runs_file(plant, name):
    Path("r").mkdir()
    plant(Path("r", name))
    before = tree()
    with pytest.raises(UsageError, match=f"{name} is .* that trainmark did not make"):
        RunFolder(Path("r"), "run", overwrite=True)
    assert tree() == before


@each_obstacle
@pytest.mark.parametrize("name", ["report.html", "trainmark.log"])
def test_overwrite_leaves_a_report_or_a_log_of_someone_elses(plant, name):
    plant(Path(save("r"), name))
    before = Path("r", name).lstat()
    RunFolder(Path("r"), "run", overwrite=True).close()
    assert Path("r", name).lstat().st_ino == before.st_ino


def test_overwriting_a_released_run_spares_its_hard_links():
    shutil.copytree(ROOT / "tests" / "data" / "reports" / "io", "baseline")
    shutil.copytree("baseline", "r", copy_function=os.link)
    before, folder = tree("baseline"), RunFolder(Path("r"), "run", overwrite=True)
    folder.save(STORED)
    folder.close()
    assert tree("baseline") == before and Path("r/samples.jsonl").read_text() == ""


@each_obstacle
def test_report_chooses_no_name_that_is_taken(cli_here, plant):
    plant(Path(save("r"), "report.html"))
    before = tree()
    done = cli_here("report", "r")
    assert done.code == 2 and "that trainmark did not make" in done.err and tree() == before


def test_an_export_replaces_its_own_page_and_a_named_file_but_no_link(cli_here):
    assert cli_here("report", save("r")).code == cli_here("report", "r").code == 0
    OBSTACLES["link"](Path("link"))
    assert cli_here("report", "r", "--format=csv", "-o", "link").code == 2
    os.link("precious", "named")
    assert cli_here("report", "r", "--format=csv", "-o", "named").code == 0
    assert Path("precious").read_text() == "mine" and Path("named").read_text().startswith("benchmark,")


def test_a_link_in_a_drafts_place_is_not_written_through():
    OBSTACLES["link"](Path(f".x{owned.DRAFT_SUFFIX}"))
    with pytest.raises(owned.ForeignFileError), owned.replacing(Path("x"), owned.any_file):
        pass
    assert Path("precious").read_text() == "mine"


@pytest.mark.ranks
@each_obstacle
def test_generating_leaves_what_has_taken_a_files_place(plant):
    generate()
    (path := train_files()[3]).unlink()
    plant(path)
    before = tree("data/train")
    try:
        message = attempt(generate=True, out="r").errors[0].message
    except UsageError as error:
        message = str(error)
    assert path.name in message and tree("data/train") == before and not Path("absent").exists()


@pytest.mark.ranks
def test_a_linked_data_set_is_read_but_neither_replaced_nor_removed():
    generate()
    Path("data/train").rename("elsewhere")
    Path("data/train").symlink_to("../elsewhere")
    before = tree("elsewhere")
    with pytest.raises(UsageError, match="data/train is a symbolic link"):
        attempt(generate=True, per_file=2)
    assert any("removed 0 files" in each for each in run(generate=True, dataset__keep_files=False).warnings)
    assert tree("elsewhere") == before


@pytest.mark.ranks
def test_an_index_of_someone_elses_is_neither_removed_nor_replaced():
    generate(format="tfrecord")
    (theirs := min(Path("data/index/train").iterdir())).write_text("mine")
    run(format="tfrecord", dataset__keep_files=False)
    assert theirs.name in attempt(generate=True, format="tfrecord").errors[0].message
    assert theirs.read_text() == "mine"


@pytest.mark.parametrize("kind", ["dcp", "pytorch", "tensorflow"])
def test_each_file_of_a_released_checkpoint_is_ours_until_it_is_replaced(kind):
    shutil.copytree(RELEASED / kind, "saved")
    store = Local(read_workload("default", {"dataset.data_folder": "saved"}).workload)
    for path in STEP.iterdir():
        ours = path.read_bytes()
        Recognizer(store, STEP.name, is_unfinished=False, or_dlio=False).refuse_foreign(path.name)
        path.write_text("mine")
        with pytest.raises(owned.ForeignFileError):
            Recognizer(store, STEP.name, is_unfinished=False, or_dlio=True).refuse_foreign(path.name)
        path.write_bytes(ours)


@pytest.mark.ranks
@each_obstacle
@pytest.mark.parametrize("name", ["model_states-0.pt", "__0_0.distcp"])
def test_a_checkpoint_that_holds_anything_foreign_is_not_replaced(plant, name):
    shutil.copytree(RELEASED / "pytorch", "saved")
    (STEP / ".trainmark-unfinished").touch()
    (STEP / name).unlink(missing_ok=True)
    plant(STEP / name)
    before = tree()
    with pytest.raises(UsageError, match=f"{name} is .* that trainmark did not make"):
        checkpoint(blob=4096)
    assert tree() == before


@pytest.mark.ranks
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcp_replaces_its_own_files_and_no_real_shard():
    given = {"blob": 4096, "writes": 1, "reads": 0}
    checkpoint(**given, mechanism="dcp_async", ranks=2)
    checkpoint(**given)
    assert [path.name for path in STEP.iterdir()] == ["model_states-0.pt"]
    shutil.copytree(RELEASED / "dcp", "saved", dirs_exist_ok=True)
    dcp.save(torch.nn.Linear(2, 2).state_dict(), checkpoint_id="real")
    shutil.copy("real/__0_0.distcp", STEP)
    with pytest.raises(UsageError, match=r"__0_0\.distcp is a file"):
        checkpoint(**given)


@pytest.mark.ranks
def test_no_checkpoint_is_written_through_a_linked_folder():
    shutil.copytree(RELEASED / "pytorch" / STEP.name, "elsewhere")
    STEP.parent.mkdir()
    STEP.symlink_to("../elsewhere")
    before = tree()
    with pytest.raises(UsageError, match="step1 is a symbolic link"):
        checkpoint(blob=4096)
    assert tree() == before


@pytest.mark.ranks
def test_the_drop_in_replaces_no_real_checkpoint(monkeypatch, capsys):
    (path := Path("checkpoints", STEP.name, "model_states-0.pt")).parent.mkdir(parents=True)
    torch.save(torch.nn.Linear(2, 2).state_dict(), path)
    before, only = tree(), ["workload.workflow.train=False", "++workload.workflow.checkpoint=True"]
    assert drop_in(monkeypatch, *only, "++workload.checkpoint.num_checkpoints_write=1") == 1
    assert "did not write" in capsys.readouterr().err and tree() == before


@each_obstacle
@pytest.mark.parametrize("name", ["summary.json", "0_output.json", "dlio.log", ".hydra/config.yaml"])
def test_the_drop_in_refuses_a_folder_in_which_an_outputs_name_is_taken(monkeypatch, capsys, plant, name):
    Path("out/.hydra").mkdir(parents=True)
    plant(Path("out", name))
    before = tree()
    assert drop_in(monkeypatch, "++workload.workflow.generate_data=True") == 1
    assert f"{name} is " in capsys.readouterr().err and tree() == before


@pytest.mark.ranks
def test_the_drop_in_removes_no_file_that_only_has_an_outputs_name(monkeypatch):
    Path("out/app").mkdir(parents=True)
    texts = {"7_output.json": "{}", "DLIO_x_report.txt": "mine", "app/config.yaml": "lr: 1"}
    texts |= {"app/hydra.yaml": "hydra:\n", "app/overrides.yaml": "[]"}
    for name, text in texts.items():
        Path("out", name).write_text(text)
    only = ["workload.workflow.train=False", "++workload.workflow.generate_data=True"]
    assert drop_in(monkeypatch, *only, "workload.dataset.num_files_train=2") == 0
    assert {name: Path("out", name).read_text() for name in texts} == texts
