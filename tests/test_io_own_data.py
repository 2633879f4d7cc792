"""Data sets that other tools wrote: finding their files, counting their samples, and reading each once."""

import io
import itertools
import os
import struct
import tarfile
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from workloads import batches_of, feed_of, workload_of, write_here

import trainmark
from trainmark import UsageError
from trainmark.data.catalog import FORMATS
from trainmark.data.dataset import discovery
from trainmark.data.dataset.inventory import Inventory
from trainmark.data.dataset.manifest import Manifest
from trainmark.data.feed import Feed
from trainmark.data.formats import tfrecord
from trainmark.data.sampler import Order
from trainmark.data.series import series_of
from trainmark.data.stores.local import Local
from trainmark.data.survey import surveyed
from trainmark.workload.phases import phases_of
from trainmark.workload.reading import read_workload

COUNTS = [5, 1, 9, 0, 3, 6]


def at(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return Path(name)


def write_tar(name, samples):
    with webdataset.TarWriter(str(at(name))) as sink:
        for number, data in enumerate(samples):
            key = f"{'deep/' * 30}v1.0/{number}" if number % 2 else f"é{number}"
            sink.write({"__key__": key, "cls": number, "seg.bin": data, "txt": "a cat"})


def write_parquet(name, samples):
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    images = pa.array([{"bytes": data, "path": "a.jpg"} for data in samples], kind)
    pq.write_table(pa.table({"image": images, "label": range(len(samples))}), at(name), row_group_size=2)


def write_tfrecord(name, samples):
    with at(name).open("wb") as file:
        for data in samples:
            tfrecord.write_records(file, iter([np.frombuffer(data, np.uint8)]), len(data))


def write_megatron(name, samples):
    """The layout of Megatron's index, for tokens of 16 bits."""
    at(name).write_bytes(b"".join(samples))
    sizes = np.array([len(data) for data in samples], np.int64)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(samples), 2)
    tables = (sizes // 2).astype(np.int32), sizes.cumsum() - sizes, np.array([0, len(samples)])
    Path(name).with_suffix(".idx").write_bytes(header + b"".join(each.tobytes() for each in tables))


WRITERS = {"tar": write_tar, "parquet": write_parquet, "tfrecord": write_tfrecord, "bin": write_megatron}


def shards(suffix, counts=COUNTS, stem="mine/shard"):
    """Write shards of samples that differ in size, and return all the samples."""
    generator = np.random.default_rng(len(stem))
    by_file = [[generator.bytes(2 * generator.integers(50, 900)) for _ in range(count)] for count in counts]
    for index, samples in enumerate(by_file):
        WRITERS[suffix](f"{stem}-{index:03}.{suffix}", samples)
    return [data for samples in by_file for data in samples]


def survey(source="default", **given):
    notes = []
    values = {"reader.batch_size": 1, "reader.data_loader": "native"}
    request = read_workload(source, values | {key.replace("__", "."): each for key, each in given.items()})
    return surveyed(request, notes.append).workload, notes


def bare(**given):
    """A workload file that says nothing about the data."""
    Path("job.yaml").write_text("workflow: {evaluation: true}")
    return survey("job.yaml", **given)


def feeds_of(workload):
    format_type, store = FORMATS.load(workload.format_key), Local(workload)
    inventory = Inventory(store, format_type, Manifest(store), "", lambda _: None, workload.listings)
    files = inventory.find(format_type.adapt(series_of(workload, "train")))
    phase = phases_of(workload)[0]
    return [Feed(workload, phase, files, format_type, Local, rank, 0) for rank in range(workload.ranks)]


def samples_read(workload, epoch=1):
    return [data for feed in feeds_of(workload) for _, data in batches_of(feed, epoch)[0]]


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(
    ("depth", "shuffle", "direct"), [(1, "off", False), (1, "seed", True), (4, "seed", True)]
)
def test_each_sample_of_unequal_shards_is_read_once_in_an_epoch(suffix, depth, shuffle, direct):
    samples = shards(suffix)
    reader = {"reader__queue_depth": depth, "reader__sample_shuffle": shuffle, "reader__odirect": direct}
    workload, notes = survey(dataset__train_files="mine/*", ranks=2, reader__read_threads=3, **reader)
    assert "Found 5 " in notes[-1] and "24 samples" in notes[-1] and "1 to 9 in a file" in notes[-1]
    first, second = samples_read(workload), samples_read(workload, 2)
    assert sorted(first) == sorted(second) == sorted(samples)
    assert (first == second) == (shuffle == "off")


def test_a_megatron_index_that_is_too_large_to_hold_is_read_for_each_sample(monkeypatch):
    monkeypatch.setattr("trainmark.data.formats.megatron._MAX_HELD_BYTES", 0)
    samples = shards("bin", [7])
    assert samples_read(survey(dataset__train_files="mine/shard-000")[0]) == samples


@pytest.mark.parametrize("kind", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_has_the_samples_that_webdataset_finds(kind):
    long = "d" * 90 + "/" + "n" * 60
    names = ["./", "a/1.jpg", "a/1.json", "__meta__", "README", "b/1.jpg", f"{long}1.png", f"{long}2.png"]
    with tarfile.open(at("x.tar"), "w", format=kind) as archive:
        for name in names:
            member = tarfile.TarInfo(name)
            member.type, member.size = (tarfile.DIRTYPE, 0) if name == "./" else (tarfile.REGTYPE, 700)
            archive.addfile(member, io.BytesIO(bytes(member.size)))
    theirs = list(webdataset.WebDataset("x.tar", shardshuffle=False))
    assert len(samples_read(survey(dataset__train_files="x.tar")[0])) == len(theirs) == 4


def test_webdataset_reads_the_shards_that_are_generated():
    write_here(format="webdataset", files=1, per_file=3)
    samples = list(webdataset.WebDataset("data/train/img_0_of_1.tar", shardshuffle=False))
    assert [(len(each["jpg"]), each["txt"]) for each in samples] == [
        (1024, b"sample %d" % n) for n in range(3)
    ]


@pytest.mark.parametrize(
    ("pattern", "files"),
    [
        ("mine/shard-{000..002}.tar", 3),
        ("mine/shard-00[04].tar", 2),
        ("**/*.tar", 5),
        ("mine", 5),
        ("mine/", 5),
        (["mine/*0.tar", "mine/*{0,1}.tar"], 2),
        (lambda: str(Path("mine/*.tar").absolute()), 5),
    ],
)
def test_patterns(pattern, files):
    shards("tar")
    Path("mine/README.md").write_text("Shards")
    Path("mine/._shard-000.tar").write_text("A resource fork")
    workload, _ = survey(dataset__train_files=pattern() if callable(pattern) else pattern)
    assert (workload.dataset.format, workload.dataset.num_files_train) == ("webdataset", files)


@pytest.mark.parametrize(
    "pattern", ["a/*.tar", "a/{1,2}.tar", "a", "**/*.tar", "*/1.tar", "{a,b}/**/1.*", "a/1", "c"]
)
def test_a_store_that_only_lists_matches_as_a_file_system_does(pattern):
    for name in ("a/1.tar", "a/2.tar", "a/.3.tar", "a/1.bin", "a/deep/1.tar", "a1.tar", "b/1.tar"):
        at(f"data/{name}").touch()
    on_disk = {os.path.relpath(path, "data") for path in discovery.matching_files(pattern, ["data"]).names}
    assert set(discovery.matching_names(pattern, Local(workload_of())).names) == on_disk
    assert bool(on_disk) == (pattern != "c")


def test_patterns_may_lie_in_the_data_folder_and_a_count_limits_them():
    shards("tar", [2, 2, 2], "deep/a/train")
    shards("tar", [3], "deep/b/test")
    patterns = {"dataset__train_files": "a/*", "dataset__eval_files": "b/*", "dataset__num_files_train": 2}
    workload, _ = survey(dataset__data_folder="deep", **patterns)
    assert [(each.name, each.available) for each in phases_of(workload)] == [("train", 4), ("eval", 3)]


@pytest.mark.parametrize(
    ("name", "train", "valid"),
    [
        ("tfrecord", "train/train-{}-of-2", "validation/validation-{}-of-2"),
        ("tfrecord", "pets-train.tfrecord-{}-of-2", "pets-test.tfrecord-{}-of-2"),
        ("parquet", "data/train-{}-of-2.parquet", "data/validation-{}-of-2.parquet"),
        ("webdataset", "restrained{}.TAR", "val/{}.tar"),
    ],
)
def test_the_usual_layouts_are_found_in_a_data_folder(name, train, valid):
    write = WRITERS["tar" if name == "webdataset" else name]
    for index in range(2):
        write(f"own/{train.format(index)}", [bytes(100)] * 4)
        write(f"own/{valid.format(index)}", [bytes(100)] * (1 + index))
    Path("own/dataset_info.json").write_text("{}")
    workload, _ = bare(dataset__data_folder="own", dataset__format=name)
    assert [each.available for each in phases_of(workload)] == [8, 3]


@pytest.mark.parametrize(
    ("classes", "given", "files", "said"),
    [
        (["cat", "test_tube", "odd [1]"], {"dataset__data_folder": "own"}, 3, None),
        (["cat", "train"], {"dataset__data_folder": "own"}, 1, "not read, such as cat/0.jpg"),
        (["odd [1]"], {"dataset__train_files": "own/odd [1]"}, 1, None),
        (["a", "c"], {"dataset__train_files": "own/{a..e}/0.jpg"}, 2, "No file matches 3 of the names that"),
        (["train", "val"], {"dataset__train_files": "own"}, 2, "val/0.jpg, which seem to be for evaluation"),
    ],
)
def test_files_that_are_left_out_or_seem_wrong_get_a_note(classes, given, files, said):
    for name in classes:
        Image.new("L", (4, 4)).save(at(f"own/{name}/0.jpg"))
    if "dataset__train_files" in given:
        Path("own/loop").symlink_to(".")
    workload, notes = bare(dataset__format="jpeg", **given)
    assert workload.dataset.num_files_train == files
    assert [said in note for note in notes[:-1]] == ([True] if said else [])


def test_the_counts_that_were_found_give_the_same_files_again():
    shards("tar")
    found = survey(dataset__train_files="mine")[0]
    counts = found.dataset.model_dump(include={"num_files_train", "num_samples_per_file"})
    again = survey(dataset__train_files="mine", **{f"dataset.{key}": each for key, each in counts.items()})[0]
    assert again.listings == found.listings


@pytest.mark.parametrize("suffix", ["tar", "tfrecord", "generated"])
def test_a_reader_that_begins_in_the_middle_of_a_shard_does_not_walk_to_there(suffix):
    if suffix == "generated":
        write_here(**(given := {"format": "webdataset", "files": 1, "per_file": 202}))
        feed = feed_of(ranks=2, **given)
    else:
        shards(suffix, [202])
        feed = feeds_of(survey(dataset__train_files="mine", ranks=2)[0])[0]
    batches, stats = batches_of(replace(feed, rank=1))
    assert batches[0][0] == [101] and len(stats.latencies_s) < 30


def test_class_folders_of_images_of_any_size():
    for split, side in (("train", 9), ("val", 5)):
        for number in range(4):
            Image.new("RGB", (side + number, 7)).save(at(f"own/{split}/n{number % 2}/{number}.JPEG"), "JPEG")
    workload, _ = bare(dataset__data_folder="own", dataset__format="jpeg")
    assert [each.available for each in phases_of(workload)] == [4, 4]
    assert sorted(map(len, samples_read(workload))) == [21 * side for side in range(9, 13)]


@pytest.mark.parametrize("depth", [1, 4])
@pytest.mark.parametrize("kind", ["npy", "npz", "h5", "chunked.h5"])
def test_a_files_only_sample_is_the_whole_file_whatever_its_shape(kind, depth):
    arrays = [np.arange(24 * size, dtype=np.int16).reshape(4, 6, size) for size in (1, 3, 5)]
    for index, array in enumerate(arrays):
        if kind.endswith("h5"):
            with h5py.File(at(f"own/{index}.{kind}"), "w") as file:
                file.create_dataset("scan/volume", data=array, chunks=kind != "h5" or None)
        else:
            (np.save if kind == "npy" else np.savez)(at(f"own/{index}.{kind}"), array)
    workload, _ = survey(
        dataset__train_files="own/*", dataset__num_samples_per_file=1, reader__queue_depth=depth
    )
    assert samples_read(workload) == [array.tobytes() for array in arrays]


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (
            {"dataset__train_files": "mine/*.tgz"},
            r"no file in .* or in the working folder matches mine/\*.tgz",
        ),
        ({"dataset__train_files": "mine/{1..999999}"}, "stand for over 100,000 names"),
        ({"dataset__train_files": "mine/*", "dataset__num_files_train": 9}, "set dataset.num_files_train=2"),
        ({"dataset__train_files": "mine/*", "workflow__generate_data": True}, "files that exist"),
        ({"dataset__train_files": "mine/*", "dataset__eval_files": "s3://a/b"}, "all URLs, or all paths"),
        ({"dataset__eval_files": "mine/*"}, "needs dataset.train_files"),
        ({"dataset__data_folder": "mine"}, "such as shard-000.tar; set dataset.format=webdataset"),
        ({"dataset__train_files": "cut/*"}, "cut/b.tar: it is cut short"),
        ({"dataset__train_files": "tokens/*"}, r"tokens/a-000.bin: No such file .*a-000.idx"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(given, said):
    shards("tar", [2, 2])
    at("cut/b.tar").write_bytes(Path("mine/shard-000.tar").read_bytes()[:2700])
    shards("bin", [2], "tokens/a")
    Path("tokens/a-000.idx").unlink()
    with pytest.raises(UsageError, match=said):
        survey(**given)


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=12),
    st.sampled_from(["whole", "sequential", "random"]),
    st.sampled_from([None, 5]),
    st.lists(st.floats(0, 1), max_size=4),
)
def test_any_cut_of_an_epoch_of_unequal_files_has_each_sample_once(counts, access, seed, cuts):
    order = Order(len(counts), max(counts), access, None, seed, counts)
    edges = [0, *sorted(int(cut * sum(counts)) for cut in cuts), sum(counts)]
    runs = [run for start, end in itertools.pairwise(edges) for run in order.runs(start, end - start)]
    assert all(items for _, items in runs)
    expected = [(file, item) for file, count in enumerate(counts) for item in range(count)]
    assert sorted((file, item) for file, items in runs for item in items) == expected


@pytest.mark.ranks
def test_a_run_says_what_it_found_and_leaves_the_folder_as_it_was(cli_here):
    shards("tar")

    def state():
        return {path: path.stat().st_mtime_ns for path in (Path("mine"), *Path("mine").iterdir())}

    before, words = state(), ["image_text", "dataset.train_files=mine/*.tar", "reader.batch_size=4"]
    quick = ["train.computation_time=0", "reader.data_loader=native", "dataset.keep_files=false"]
    command = cli_here("io", *words, *quick, "-o", "out")
    assert command.code == 0 and "24 samples" in " ".join(command.out.split()), command.err
    result = trainmark.load("out")
    assert result.metric("samples", phase="train", epoch=None).value == 24 and state() == before
    assert result.settings["dataset"]["num_files_train"] == 5
    plan = trainmark.io("image_text", plan=True, dataset={"train_files": "mine/*"}, reader={"batch_size": 5})
    assert [plan.metric(name, phase="train").value for name in ("samples", "dropped_samples")] == [20, 4]
    stored = sum(path.stat().st_size for path in Path("mine").iterdir() if "003" not in path.name)
    assert plan.metric("dataset_bytes", phase="train").value == stored
