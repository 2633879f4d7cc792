"""A format, a store or a loader from a plug-in keeps its name when a built-in has that name too."""

import importlib.metadata
import json
import pickle
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from workloads import attempt, files_in, generate, ids_read, run, train_files, value

import trainmark
from trainmark import UsageError
from trainmark.cli import dlio
from trainmark.data.catalog import FORMATS, STORES
from trainmark.declarations import Declarations
from trainmark.report import repeat
from trainmark.workload.built_ins import Entry
from trainmark.workload.locations import at_checkpoints, store_name
from trainmark.workload.reading import read_workload

pytestmark = pytest.mark.ranks

# Each plug-in leaves a trace: the format writes hexadecimal text, and the others create a file.
MODULE = """
from pathlib import Path

from io_plugins import Hex, InTurn, Slow


class Store(Slow):
    def open(self, name):
        Path("store-ran").touch()
        return super().open(name)


class Loader(InTurn):
    def batches(self, epoch):
        Path("loader-ran").touch()
        return super().batches(epoch)
"""
ENTRY_POINTS = """\
[trainmark.formats]
npz = same_names:Hex
Synthetic = same_names:Hex
tfrecord = same_names:Hex
webdataset = same_names:Hex
[trainmark.stores]
s3 = same_names:Store
local_fs = same_names:Store
[trainmark.loaders]
native = same_names:Loader
pytorch = same_names:Loader
synthetic = same_names:Loader
"""
# What the first release recorded for `generate(format="webdataset")`.
FIRST_RELEASE = {"split": "train", "format": "webdataset", "suffix": "webdataset", "prefix": "img"}
MANIFEST = Path("data/trainmark-manifest.json")
ALL_READ = [list(range(8))]


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install():
        (info := tmp_path / "site" / "same_names-1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: same-names\nVersion: 1\n")
        (info / "entry_points.txt").write_text(ENTRY_POINTS)
        (info.parent / "same_names.py").write_text(MODULE)
        monkeypatch.syspath_prepend(info.parent)

    return install


@pytest.fixture
def installed(install):
    install()


@pytest.fixture
def dlio_benchmark(monkeypatch, capsys):
    def call(*words):
        monkeypatch.setattr(sys, "argv", ["dlio_benchmark", *words])
        assert dlio._guarded(lambda: dlio._run(1, None, None)) == 0
        return capsys.readouterr().out

    return call


def stored(settings):
    return (
        settings["dataset"]["format"],
        settings["storage"]["storage_type"],
        settings["reader"]["data_loader"],
    )


def keys(workload):
    return workload.format_key, store_name(workload), workload.loader_key


def traces():
    """Which of the format, the store and the loader were the plug-in's."""
    is_hex = all(each in b"0123456789abcdef\n" for each in train_files()[0].read_bytes())
    return is_hex, Path("store-ran").exists(), Path("loader-ran").exists()


def recorded():
    return [(each["format"], each["suffix"]) for each in json.loads(MANIFEST.read_text())["series"]]


@pytest.mark.parametrize(
    "names", [("npz", "local_fs", "native"), ("synthetic", "s3", "synthetic"), ("tfrecord", "s3", "pytorch")]
)
def test_a_typed_name_means_the_plug_in_and_no_special_case_applies(installed, names):
    given = dict(zip(("format", "storage__storage_type", "loader"), names, strict=True))
    result = run(generate=True, verify=True, **given)
    assert traces() == (True, True, True)
    assert ids_read(result) == ALL_READ and value(result, "bytes_read") == 8 * 2049
    assert stored(result.settings) == names
    assert train_files()[0].name == f"img_0_of_8.{names[0]}"


def test_tensorflow_does_not_read_a_plug_in_named_tfrecord_as_its_own(installed):
    assert ids_read(run(generate=True, verify=True, format="tfrecord", loader="tensorflow")) == ALL_READ


def test_the_preset_the_default_and_the_prefix_mean_the_built_in(installed):
    result = run(generate=True, verify=True, loader="Trainmark:Native")
    assert traces() == (False, False, False) and ids_read(result) == ALL_READ
    assert stored(result.settings) == ("trainmark:npz", "trainmark:local_fs", "trainmark:native")
    assert recorded() == [("npz", "npz")] and train_files()[0].name == "img_0_of_8.npz"


def test_without_a_plug_in_the_prefix_is_not_stored():
    given = {"dataset.format": "trainmark:npy", "storage.storage_type": "trainmark:parallel_fs"}
    workload = read_workload("default", given).workload
    assert stored(workload.model_dump()) == keys(workload) == ("npy", "parallel_fs", "pytorch")


@pytest.mark.parametrize("name", ["trainmark:nosuch", "trainmark:hex", "trainmark:", "plug-in:npz"])
def test_a_prefix_needs_a_built_in(installed, name):
    with pytest.raises(UsageError, match=f"dataset.format={name}: no such built-in format; choose from npz"):
        attempt(format=name)


def test_a_users_file_means_the_plug_in_but_its_framework_and_defaults_do_not(installed):
    Path("named.yaml").write_text("dataset: {format: npz}\ndata_reader: {data_loader: pytorch}")
    Path("implied.yaml").write_text("framework: PyTorch")
    assert keys(read_workload("named.yaml").workload) == ("plug-in:npz", "local_fs", "plug-in:pytorch")
    assert keys(read_workload("implied.yaml").workload) == ("tfrecord", "local_fs", "pytorch")


def test_a_reference_to_a_presets_name_has_no_prefix(installed):
    workload = read_workload("default", {"dataset.data_folder": "data/${dataset.format}"}).workload
    assert workload.dataset.data_folder == "data/npz"


def test_a_url_implies_the_built_in_store_unless_a_plug_in_is_named(installed):
    url = {"dataset.data_folder": "s3://bucket/data", "checkpoint.checkpoint_folder": "s3://bucket/saved"}
    implied, named = (
        read_workload("default", url | each).workload for each in ({}, {"storage.storage_type": "s3"})
    )
    assert store_name(implied) == store_name(at_checkpoints(implied)) == "s3"
    assert store_name(read_workload("unet3d_h100_s3").workload) == "s3"
    assert (
        STORES.module(store_name(named)) == STORES.module(store_name(at_checkpoints(named))) == "same_names"
    )


def test_checkpoints_on_a_shadowed_file_system_still_ignore_the_root(installed):
    workload = read_workload("default", {"storage.storage_root": "elsewhere"}).workload
    assert at_checkpoints(workload).storage.storage_root == "./"


def test_the_entry_points_are_scanned_once_and_copies_keep_the_answer(installed, monkeypatch):
    scans, scan = [], importlib.metadata.entry_points
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda **how: scans.append(how) or scan(**how))
    workload = read_workload("default", {"dataset.format": "npz"}).workload
    copy = pickle.loads(pickle.dumps(workload.model_copy(update={"ranks": 2})))
    assert keys(copy) == ("plug-in:npz", "local_fs", "pytorch") and len(scans) == 1
    assert FORMATS.plug_ins().keys() == {"npz", "synthetic", "tfrecord", "webdataset"}


@pytest.mark.parametrize("given", [{}, {"dataset.format": "npz", "reader.data_loader": "trainmark:native"}])
def test_the_command_that_repeats_a_run_means_the_same(installed, given):
    line, _ = repeat.command(Declarations(trainmark.io("default", plan=True, **given)))
    assert dict(word.split("=") for word in shlex.split(line) if "=" in word) == given


def test_a_rehearsal_takes_plug_ins_from_its_io_keys(installed):
    result = trainmark.run(
        "rehearsal",
        ranks=1,
        device="emulated",
        step_time="5ms",
        tensor_dims=[32, 32],
        duration="300ms",
        io={"dataset": {"format": "npz", "data_folder": "data"}, "reader": {"data_loader": "native"}},
    )
    assert result.status == "complete", result.errors
    assert traces() == (True, False, True)
    assert stored(result.settings["io"]) == ("npz", "trainmark:local_fs", "native")


def test_dlio_benchmark_tells_a_preset_from_an_override(install, dlio_benchmark):
    def printed(*words):
        config = yaml.safe_load(dlio_benchmark("workload=default", *words, "--cfg", "job"))["workload"]
        return config["dataset"]["format"], config["reader"]["data_loader"]

    assert printed() == ("npz", "pytorch")
    install()
    assert printed() == ("trainmark:npz", "trainmark:pytorch")
    assert printed("workload.dataset.format=npz") == ("npz", "trainmark:pytorch")
    quick = [
        "workload.train.epochs=1",
        "workload.train.computation_time=0",
        "workload.evaluation.eval_time=0",
    ]
    quick += ["workload.workflow.generate_data=True", "workload.dataset.data_folder=data"]
    dlio_benchmark("workload=default", *quick, "workload.reader.data_loader=pytorch")
    assert traces() == (False, False, True)


@pytest.mark.parametrize(("writer", "other"), [("npz", "trainmark:npz"), ("trainmark:npz", "npz")])
def test_the_data_of_one_is_never_taken_for_the_others(installed, writer, other):
    generate(format=writer)
    before = files_in()
    for generating in (False, True):
        with pytest.raises(UsageError, match="another format named npz wrote the files in data/train"):
            attempt(format=other, generate=generating)
    run(format=other, loader="trainmark:synthetic", dataset__keep_files=False)
    assert files_in() == before
    assert ids_read(run(format=writer, verify=True)) == ALL_READ

    shutil.rmtree("data/train")  # as the error advises
    assert ids_read(run(format=other, generate=True, verify=True)) == ALL_READ
    assert recorded() == [("plug-in:npz" if other == "npz" else "npz", "npz")]


def test_a_plug_in_keeps_its_data_when_a_later_release_takes_its_name(installed, monkeypatch):
    generate(format="webdataset")
    manifest = json.loads(MANIFEST.read_text())
    assert FIRST_RELEASE.items() <= manifest["series"][0].items()

    monkeypatch.setitem(FORMATS.built_in, "webdataset", Entry("arrays:Npy", "A later built-in"))
    result = run(format="webdataset", generate=True, verify=True)
    assert result.metric("generated_files").value == 0 and ids_read(result) == ALL_READ
    assert result.settings["dataset"]["format"] == "webdataset"
    assert json.loads(MANIFEST.read_text()) == manifest
    with pytest.raises(UsageError, match="another format named webdataset"):
        attempt(format="trainmark:webdataset", generate=True)

    shutil.rmtree("data")
    assert ids_read(run(format="trainmark:webdataset", generate=True, verify=True)) == ALL_READ
    assert recorded() == [("trainmark:webdataset", "webdataset")] and not traces()[0]
