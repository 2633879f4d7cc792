"""MLPerf Storage v3.0: its edition, its keys, its raw images, and its workload files."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from workloads import DLIO, attempt, files_in, generate, needs_dlio, run, train_files, value

import trainmark
from trainmark import UsageError
from trainmark.benchmarks.storage import preflight
from trainmark.cli import dlio
from trainmark.compat.dlio.composition import compose
from trainmark.core import keys
from trainmark.data.stores.local import Local
from trainmark.workload.locations import at_checkpoints
from trainmark.workload.reading import read_workload

OPTION = "storage.storage_options."
DIRECT = ["storage.storage_type=direct_fs", f"{OPTION}storage_library=s3dlio", f"{OPTION}uri_scheme=direct"]
ON_S3 = ["storage.storage_type=s3", "storage.storage_root=bucket"]
V3 = {"mlperf__edition": "3.0", "threads": 2}


def by_io(name, *words):
    return read_workload(name, keys.parse_assignments(words))


def by_dlio(name, *words):
    return compose([f"workload={name}", *(f"++workload.{each}" for each in words)], [], None, 1).request


front_ends = pytest.mark.parametrize("read", [by_io, by_dlio])


@front_ends
@pytest.mark.parametrize(
    ("name", "words", "expected"),
    [
        ("dlrm", [], {"mlperf.edition": "2.0", "dataset.format": "indexed_binary", "reader.decode": True}),
        ("llama3_8b", ["mlperf.edition=v3"], {"mlperf.edition": "3.0"}),
        ("llama3_8b", ["storage.s3_force_path_style=true"], {"mlperf.edition": "3.0"}),
        ("llama3_8b", [f"{OPTION}s3_force_path_style=true"], {"mlperf.edition": "2.0"}),
        ("unet3d_h100", ["dataset.skip_listing=True"], {"mlperf.edition": "3.0", "reader.decode": False}),
        ("unet3d_h100", ON_S3, {"reader.queue_depth": 1}),
        ("unet3d_b200", ["mlperf.edition=2"], {"mlperf.edition": "2.0", "reader.decode": True}),
        ("unet3d_b200", ["dataset.listing_validation_interval=1"], {"reader.queue_depth": 1}),
        ("unet3d_b200", [*ON_S3, "storage.storage_library=minio"], {"reader.queue_depth": 64}),
        ("unet3d_b200", [*ON_S3, f"{OPTION}max_outstanding=9"], {"reader.queue_depth": 9}),
        ("unet3d_b200", [*DIRECT, f"{OPTION}prefetch_window=5"], {"reader.queue_depth": 5}),
        (
            "unet3d_b200",
            DIRECT,
            {"reader.odirect": True, "checkpoint.odirect": True, "reader.queue_depth": 64},
        ),
        ("unet3d_b200", [*ON_S3, f"{OPTION}uri_scheme=file"], {"storage.storage_type": "local_fs"}),
        ("flux_b200", [f"{OPTION}prefetch_workers=7"], {"reader.queue_depth": 7}),
        ("flux_b200", [f"{OPTION}decode=arrow", "dataset.data_gen_method=numpy"], {"reader.decode": True}),
        ("flux_b200", [f"{OPTION}columns=[mean]"], {"reader.columns": ["mean"]}),
        ("flux_b200", ["dataset.train_files=*.parquet"], {"dataset.parquet.columns": []}),
    ],
)
def test_keys_are_translated_and_imply_an_edition(read, name, words, expected):
    request = read(name, *words)
    settings = keys.flatten(request.workload.model_dump(mode="json"))
    assert {key: settings[key] for key in expected} == expected
    assert (request.notes, request.ignored, request.refusal) == ((), (), None)


@front_ends
@pytest.mark.parametrize(
    "word",
    [
        *("mlperf.edition=4", "dataset.parquet.partition_by=mean", "dataset.parquet.columns=[a,a]"),
        *(f"{OPTION}simulate_io=true", f"{OPTION}coalesce_rgs=8", f"{OPTION}uri_scheme=gs"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(read, word):
    with pytest.raises(UsageError, match=word.partition("=")[0]):
        read("flux_b200", word)


@pytest.mark.parametrize(
    ("folder", "location"),
    [("unet3d", "/mnt/unet3d"), ("", "/mnt"), ("/unet3d", "/mnt/unet3d"), ("direct:///other", "/other")],
)
def test_direct_fs_puts_the_data_under_the_root_and_the_checkpoints_where_they_are_named(folder, location):
    places = ["storage.storage_root=/mnt", f"dataset.data_folder={folder}", "checkpoint.checkpoint_folder=/c"]
    workload = by_dlio("unet3d_b200", *DIRECT, *places).workload
    assert (Local(workload).location, Local(at_checkpoints(workload)).location) == (location, "/c")


def test_one_reader_is_automatic(monkeypatch):
    def readers(*words):
        return by_io("unet3d_b200", "reader.read_threads=1", *words).workload.reader.read_threads

    monkeypatch.setattr(os, "cpu_count", lambda: 24)
    assert [readers(f"ranks={ranks}") for ranks in (1, 8, 48)] == [8, 3, 1]
    assert readers("mlperf.edition=2.0") == 1
    monkeypatch.setenv("DLIO_MAX_AUTO_THREADS", "2")
    assert readers() == 2


def test_retinanet_asks_for_the_bandwidth_of_raw_files():
    plan = trainmark.io("retinanet_b200", plan=True)
    assert plan.settings["mlperf"] == {"edition": "3.0"} and plan.warnings == []
    assert plan.metric("dataset_bytes", phase="train").value == 1_170_301 * 568**2
    needed = plan.metric("required_bandwidth", phase="train").value
    assert needed == pytest.approx(0.85 * 24 * 568**2 / 0.04755)


@pytest.mark.ranks
def test_row_groups_and_queues_that_do_not_fit_in_memory_are_refused(monkeypatch):
    monkeypatch.setattr(preflight, "usable_bytes", lambda _: 1_500_000)
    with pytest.raises(UsageError, match=r"reading for train needs .* lower reader\.read_threads"):
        attempt(generate=True, format="parquet", per_file=1024, reader__queue_depth=1, **V3)
    with pytest.raises(UsageError, match=r"reading for train needs .* lower reader\.queue_depth"):
        attempt(generate=True, files=64, size=40_000, reader__queue_depth=64, **V3)


@pytest.mark.ranks
def test_raw_images_are_verified_and_each_edition_recognizes_the_others():
    images = {"format": "jpeg", "size": 10_000}
    generate(folder="old", **images)
    manifest = json.loads(Path("old/trainmark-manifest.json").read_text())
    assert manifest["schema"] == 1 and "raw" not in manifest["series"][0]
    assert "encoded images" in "".join(run(folder="old", **images, **V3).warnings)
    run(generate=True, verify=True, reader__write_threads=2, **images, **V3)
    assert {path.stat().st_size for path in train_files()} == {10_000}
    os.truncate(train_files()[3], 9000)
    assert "cut short" in attempt(**images, **V3).errors[0].message
    Path("data/trainmark-manifest.json").unlink()  # so they are as another tool leaves them
    as_v2 = run(**images)
    assert "are raw bytes" in "".join(as_v2.warnings) and value(as_v2, "bytes_read") == 79_000


@pytest.mark.ranks
def test_a_users_own_images_are_decoded_in_v3():
    Path("data/train/cats").mkdir(parents=True)
    paths = [Path(f"data/train/cats/{index}.jpg") for index in range(8)]
    for index, path in enumerate(paths):
        Image.fromarray(np.full((40, 40 + index, 3), index, np.uint8)).save(path)
    assert value(run(format="jpeg", **V3), "bytes_read") == sum(files_in().values())
    paths[2].write_bytes(b"no image \xff\xd9")
    assert "not a JPEG" in attempt(format="jpeg", decode=True, **V3).errors[0].message


@pytest.mark.ranks
@needs_dlio
@pytest.mark.parametrize(
    ("model", "scaled"),
    [
        ("retinanet", ["num_files_generated=60", "num_files_train=48"]),
        ("unet3d", ["num_files_train=14", "record_length_bytes=9000", "record_length_bytes_stdev=900"]),
        ("flux", ["num_files_train=2", "num_samples_per_file=2"]),
        ("dlrm", ["num_files_train=2", "num_samples_per_file=64"]),
    ],
)
def test_the_published_files_generate_in_one_command_and_are_read_in_the_other(monkeypatch, model, scaled):
    words = [f"dataset.{each}" for each in scaled]
    generated = trainmark.io(DLIO / f"mlperf3/workload/{model}_datagen.yaml", **keys.parse_assignments(words))
    assert generated.status == "complete"
    words += [
        "reader.data_loader=native",
        "reader.batch_size=1",
        "train.epochs=1",
        "train.computation_time=0",
    ]
    words += [
        "dataset.skip_listing=True",
        f"{OPTION}storage_library=s3torchconnector",
        f"{OPTION}footer_cap=9",
    ]
    command = [f"workload={model}_b200", *(f"++workload.{each}" for each in words), "++hydra.run.dir=out"]
    monkeypatch.setattr(sys, "argv", ["dlio_benchmark", *command, f"--config-dir={DLIO / 'mlperf3'}"])
    assert dlio._run(1, None, None) == 0
    result, read = trainmark.load("out"), train_files(f"data/{model}")[:48]
    assert result.settings["mlperf"] == {"edition": "3.0"}
    assert [each.partition(" ")[0] for each in result.warnings if "no effect" in each] == [
        f"{OPTION}footer_cap"
    ]
    assert value(result, "bytes_read") >= 0.99 * sum(path.stat().st_size for path in read)
    assert bool(result.rules) == (model in ("retinanet", "unet3d"))
    assert "redacted" not in "".join(path.read_text() for path in Path("out/.hydra").iterdir())
