"""Our files as their own libraries read them, and users' files as we read them."""

import gzip
import hashlib
import itertools
import lzma
import shutil
import zipfile
import zlib
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import ROOT
from workloads import IMAGES, STORED, attempt, files_in, generate, ids_read, run, settings, train_files, value

from trainmark.core.errors import UsageError
from trainmark.data.catalog import FORMATS
from trainmark.data.content import Content
from trainmark.data.dataset.inventory import Files
from trainmark.data.feed import Feed
from trainmark.data.files import Reader
from trainmark.data.formats.tfrecord import write_records
from trainmark.data.sampler import Order, permuted
from trainmark.data.scans import scan_from
from trainmark.data.series import series_of
from trainmark.data.stores.local import Local
from trainmark.workload.phases import phases_of
from trainmark.workload.reading import read_workload

pytestmark = pytest.mark.ranks


def workload(**given):
    return read_workload("default", settings(**given)).workload


def series(**given):
    return FORMATS.load(given["format"]).adapt(series_of(workload(**given), "train"))


def expected(index, **given):
    content = Content(series(**given), index)
    return content.block(0, content.count)


def delivered(**given):
    """The bytes of each batch of a stream, in this process."""
    each, held = workload(**given), series(**given)
    names = tuple(str(path.relative_to("data")) for path in train_files())
    feed = Feed(each, phases_of(each)[0], Files(held, 0, names), FORMATS.load(given["format"]), Local, 0, 0)
    return [batch.failure or batch.data.tobytes() for batch in feed.stream(1, 0)]


def _hdf5(path):
    with h5py.File(path) as file:
        assert file["labels"][:].tolist() == [0, 0, 0]
        return file["records_0"][:]


def _indexed(path):
    offsets, sizes = (np.fromfile(f"{path}.{part}.idx", np.uint64).tolist() for part in ("off", "sz"))
    return np.array(
        [np.fromfile(path, np.uint8, size, offset=at) for at, size in zip(offsets, sizes, strict=True)]
    )


READERS = {
    "npy": lambda path: np.moveaxis(np.load(path), -1, 0),
    "npz": lambda path: np.moveaxis(np.load(path)["x"], -1, 0),
    "hdf5": _hdf5,
    "csv": lambda path: np.loadtxt(path, delimiter=","),
    "indexed_binary": _indexed,
    "parquet": lambda path: np.array(
        [list(row) for row in pq.read_table(path)["image"].to_pylist()], np.uint8
    ),
}


@pytest.mark.parametrize(
    ("name", "dtype", "compression"),
    [(name, "uint8", "none") for name in READERS]
    + [(name, "float32", "none") for name in ("npy", "npz", "hdf5", "csv")]
    + [("npy", "int16", "none"), ("csv", "float16", "gzip"), ("csv", "uint8", "bz2"), ("csv", "uint8", "xz")]
    + [("npz", "uint8", each) for each in ("zip", "bz2", "xz")]
    + [("hdf5", "uint8", "gzip"), ("hdf5", "uint8", "lzf"), ("parquet", "uint8", "gzip")],
)
def test_a_formats_own_library_reads_our_files(name, dtype, compression):
    given = {"format": name, "per_file": 3, "files": 2, "dataset__record_dims": [5, 7, 3]}
    given |= {"dataset__record_element_type": dtype, "dataset__compression": compression}
    assert ids_read(run(generate=True, verify=True, **given)) == [list(range(6))]
    path, samples = train_files()[1], expected(1, **given)
    found = READERS[name](path)
    assert np.isfinite(found).all() and np.array_equal(found.reshape(samples.shape), samples)
    if name in ("npy", "npz", "hdf5"):
        assert (found.shape, found.dtype) == ((3, 5, 7, 3), dtype)
    if name == "npz":
        assert (zipfile.ZipFile(path).getinfo("x.npy").compress_type != 0) == (compression != "none")
    if name == "hdf5":
        with h5py.File(path) as file:
            assert (file["records_0"].compression or "none") == compression
    if name == "parquet":
        assert (pq.read_metadata(path).row_group(0).column(0).compression == "GZIP") == (
            compression == "gzip"
        )


@pytest.mark.parametrize("name", IMAGES)
@pytest.mark.parametrize(("dims", "mode"), [([24, 40], "L"), ([24, 40, 3], "RGB")])
def test_pillow_reads_our_images(name, dims, mode):
    given = {"format": name, "dataset__record_dims": dims, "dataset__record_element_type": "float32"}
    generate(**given)
    with Image.open(train_files()[3]) as image:
        assert (image.format, image.mode, image.size) == (name.upper(), mode, (40, 24))
        likeness = np.corrcoef(np.asarray(image).ravel(), expected(3, **given).ravel())[0, 1]
    assert likeness > (0.999999 if name == "png" else 0.5)


def test_tensorflow_reads_our_records_and_we_read_its(start):
    given = {"format": "tfrecord", "per_file": 3, "files": 1, "size": 200 * 200}
    generate(**given)
    script = """if True:
        import sys, tensorflow as tf
        fixed = tf.io.FixedLenFeature
        features = {"image": fixed([], tf.string), "size": fixed([], tf.int64)}
        with open("images", "wb") as file:
            for record in tf.data.TFRecordDataset(sys.argv[1]):
                example = tf.io.parse_single_example(record, features)
                assert file.write(example["image"].numpy()) == example["size"]
        with tf.io.TFRecordWriter("theirs") as writer:
            for size in (5, 300, 20):
                image = tf.train.Feature(bytes_list=tf.train.BytesList(value=[b"x" * size]))
                label = tf.train.Feature(int64_list=tf.train.Int64List(value=[1]))
                features = tf.train.Features(feature={"label": label, "image": image})
                writer.write(tf.train.Example(features=features).SerializeToString())
    """
    (path,) = train_files()
    assert start("-c", script, path).finish().code == 0
    assert Path("images").read_bytes() == expected(0, **given).tobytes()
    index = np.loadtxt(f"data/index/train/{path.name}.idx", int)
    assert index[:, 0].tolist() == [0, *index[:-1, 1].cumsum()] and index[:, 1].sum() == path.stat().st_size
    shutil.move("theirs", path)
    assert delivered(**given) == [b"x" * size for size in (5, 300, 20)]


def test_hdf5_takes_parts_chunks_and_a_maximum_shape():
    given = {
        "format": "hdf5",
        "per_file": 3,
        "dataset__record_dims": [2, 8, 6],
        "dataset__compression": "gzip",
    }
    given |= {
        "dataset__hdf5__num_dset_per_record": 2,
        "dataset__hdf5__chunk_dims": [2, 4, 6],
        "dataset__hdf5__max_shape": [16, 6],
    }
    decoded = run(generate=True, verify=True, **given)
    with h5py.File(train_files()[0]) as file:
        part = file["records_1"]
        assert (part.shape, part.chunks, part.maxshape) == ((3, 8, 6), (2, 4, 6), (3, 16, 6))
        assert np.array_equal(part[:], expected(0, **given)[:, 1])
    assert value(run(decode=False, **given), "bytes_read") == value(decoded, "bytes_read")


@pytest.mark.parametrize("name", [name for name in STORED if name not in ("jpeg", "csv")])
def test_contents_can_be_neither_compressed_nor_deduplicated(name):
    per_file = 1 if name == "png" else 2
    generate(format=name, files=4, per_file=per_file, size=2**20 + 2**17, dataset__num_files_eval=2)
    data = [path.read_bytes() for path in Path("data").glob(f"*/*.{name}")]
    whole = b"".join(data)
    assert len(data) == 6 and len(zlib.compress(whole, 1)) > 0.99 * len(whole)
    # Any 16 bytes of one place must not come again in another, however the two are aligned.
    probes = [each[at : at + 16] for each in data for at in range(8192, len(each) - 8192, 100_003)]
    assert {whole.count(probe) for probe in probes} == {1}


def test_contents_follow_the_seed_and_not_the_ranks():
    def digest(folder, **given):
        generate(folder=folder, format="npz", per_file=2, dataset__record_length_bytes_stdev=200, **given)
        return [hashlib.sha256(path.read_bytes()).digest() for path in train_files(folder)]

    first = digest("a")
    assert first == digest("b", ranks=3)
    assert not set(first) & set(digest("c", train__seed=1))


def test_a_stored_data_set_of_format_1_still_verifies():
    shutil.copytree(ROOT / "tests" / "data" / "dataset-1", "data")
    given = {"format": "npy", "files": 2, "per_file": 2, "size": 64, "dataset__record_length_bytes_stdev": 20}
    assert ids_read(run(verify=True, train__seed=9, **given)) == [[0, 1, 2, 3]]


def test_resizing_crops_pads_and_converts():
    generate(format="npy", size=16)
    sample = expected(0, format="npy", size=16).ravel()
    assert delivered(format="npy", batch=2)[0][:16] == sample.tobytes()
    assert delivered(format="npy", dataset__record_length_bytes_resize=10)[0] == sample[:9].tobytes()
    shape = {"reader__transformed_record_dims": [2, 10], "reader__transformed_record_element_type": "float32"}
    assert delivered(format="npy", **shape)[0] == np.append(sample, [0] * 4).astype(np.float32).tobytes()


def test_a_users_own_images_train():
    for index, name in enumerate(["cat/a.jpg", "cat/b.JPEG", "dog/c.jpeg", "dog/puppy/d.JPG"]):
        (path := Path("data/train", name)).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (30 + index, 20)).save(path, "PNG" if index == 1 else "JPEG")
    for litter in (".DS_Store", "cat/._a.jpg", "dog/labels.txt"):
        Path("data/train", litter).write_text("x")
    size_bytes = sum(size for name, size in files_in().items() if size > 1)
    for loader in ("native", "native_dali"):
        result = run(format="jpeg", files=4, loader=loader, size=1900)
        assert (value(result, "samples"), value(result, "bytes_read")) == (4, size_bytes)


def test_a_users_own_files_of_uneven_samples_are_read_right():
    Path("data/train").mkdir(parents=True)
    samples = [bytes([size % 251]) * size for size in range(1, 700)]

    def only(name):
        for path in Path("data/train").iterdir():
            path.unlink()
        return Path("data/train", name)

    path = only("a.indexed_binary")
    path.write_bytes(b"".join(samples))
    sizes = np.array([*map(len, samples)], np.uint64)
    sizes.tofile(f"{path}.sz.idx")
    (sizes.cumsum() - sizes).tofile(f"{path}.off.idx")
    assert delivered(format="indexed_binary", files=1, per_file=699) == samples

    with only("a.tfrecord").open("wb") as file:
        for sample in samples:
            write_records(file, iter([np.frombuffer(sample, np.uint8)]), len(sample))
    assert delivered(format="tfrecord", files=1, per_file=699, reader__odirect=True) == samples
    for loader in ("native", "tensorflow", "native_dali"):
        assert value(run(format="tfrecord", files=1, per_file=699, ranks=2, loader=loader), "samples") == 698

    pq.write_table(pa.table({"id": range(699), "picture": samples}), only("a.parquet"), row_group_size=100)
    assert delivered(format="parquet", files=1, per_file=699) == samples

    for pack in (gzip.compress, lzma.compress):
        only("a.csv").write_bytes(pack(b"1,2\r\n3,4\r\n"))
        assert delivered(format="csv", files=1, per_file=2) == [b"\1\2", b"\3\4"]


def test_pickled_arrays_are_never_loaded():
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("sprung").absolute(),)

    Path("data/train").mkdir(parents=True)
    np.save("data/train/a.npy", np.array([Trap()], object))
    with pytest.raises(UsageError, match="pickled objects"):
        attempt(format="npy", files=1)
    assert not Path("sprung").exists()


@pytest.mark.parametrize("name", ["npz", "tfrecord"])
def test_decoding_checks_the_checksum(name):
    generate(format=name)
    data = bytearray((path := train_files()[0]).read_bytes())
    data[600] ^= 1
    path.write_bytes(data)
    assert "checksum" in attempt(format=name).errors[0].message


@given(
    st.integers(0, 9000),
    st.lists(st.integers(0, 30_000), max_size=30),
    st.sampled_from([None, 100, 8192]),
    st.integers(0, 2**20),
    st.booleans(),
)
def test_a_scan_gives_the_files_bytes(start, lengths, transfer, likely_end, direct):
    data = np.random.default_rng(0).bytes(start + sum(lengths))
    Path("data").mkdir(exist_ok=True)
    Path("data/file").write_bytes(data)
    store = Local(workload())
    store.alignment = 4096 if direct else 1
    with Reader(store, transfer).open("file") as file:
        scan = scan_from(file, start, likely_end)
        assert b"".join(bytes(scan.take(length)) for length in lengths) == data[start:]
        assert file.reader.cost.bytes_read <= len(data) - start + start % store.alignment


@given(st.integers(0, 40), st.integers(1, 9), st.sampled_from(["uint8", "float16", "float64"]))
def test_any_part_of_a_file_can_be_remade(first, count, dtype):
    held = series(format="npy", per_file=50, dataset__record_dims=[3], dataset__record_element_type=dtype)
    content = Content(held, 0)
    whole = np.concatenate(list(content.chunks(24))).reshape(50, 3)
    assert content.block(first, count).tobytes() == whole[first : first + count].tobytes()


@given(
    st.tuples(st.integers(1, 30), st.integers(1, 9), st.integers(1, 5), st.integers(1, 5), st.integers(0, 5)),
    st.sampled_from(["npy", "tfrecord", "hdf5"]),
    st.sampled_from(["off", "seed"]),
    st.sampled_from(["off", "seed"]),
)
def test_ranks_and_readers_never_share_a_sample(sizes, name, by_file, by_sample):
    files, per_file, ranks, batch, threads = sizes
    files = max(files, -(-ranks * batch // per_file))
    given = {"format": name, "files": files, "per_file": per_file, "batch": batch, "threads": threads}
    each = workload(ranks=ranks, shuffle=by_sample, reader__file_shuffle=by_file, **given)
    feeds = [
        Feed(each, phases_of(each)[0], None, FORMATS.load(name), Local, rank, 0) for rank in range(ranks)
    ]
    runs = [run for feed in feeds for index in range(feed.streams) for run in feed.runs(1, index)]
    ids = [file * per_file + item for file, items in runs for item in items]
    assert len(ids) == len(set(ids)) == files * per_file // (batch * ranks) * batch * ranks
    assert set(ids) <= set(range(files * per_file))


def test_a_large_permutation_is_one_to_one_and_well_mixed():
    size = 200_003
    order = np.array(list(permuted(size, 5, 0, size)))
    assert np.array_equal(np.sort(order), np.arange(size))
    assert (
        abs(np.corrcoef(order, np.arange(size))[0, 1]) < 0.01 > abs(np.corrcoef(order[1:], order[:-1])[0, 1])
    )
    assert list(permuted(size, 5, 70_000, 70_010)) == order[70_000:70_010].tolist()
    far = list(itertools.islice(Order(1, 10**15, "random", None, 1).runs(10**14, 10**14), 1000))
    assert len(set(far)) == 1000
