"""Data folders as they are found and left: missing, partial, foreign, full."""

import contextlib
import json
import shlex
import shutil
import signal
from pathlib import Path

import pytest
from support import wait_for
from workloads import STORED, attempt, files_in, generate, ids_read, run, train_files, value, words

from trainmark import UsageError

pytestmark = pytest.mark.ranks

MANIFEST = Path("data/trainmark-manifest.json")


@pytest.fixture(params=["generated", "foreign"])
def make(request):
    def make(**given):
        generate(**given)
        if request.param == "foreign":
            MANIFEST.unlink()

    return make


def test_missing_data_is_refused_with_a_command_that_works(cli):
    refused = cli(*words(files=64, dataset__file_prefix="it's $HOME"))
    assert refused.code == 2 and "data/train has 0 npz files and the workload reads 64" in refused.err
    assert list(Path().iterdir()) == []
    assert cli(*shlex.split(refused.err.partition("with: ")[2])[1:]).code == 0
    assert value(run(files=64), "samples") == 64 and train_files()[0].name == "it's $HOME_00_of_64.npz"


def test_half_the_files_are_refused(make):
    make(files=64)
    for path in train_files()[::2]:
        path.unlink()
    with pytest.raises(UsageError, match=r"has 32 npz files and the workload reads 64.*generate_data=true"):
        attempt(files=64)
    assert value(run(files=32), "samples") == 32


@pytest.mark.parametrize("name", [name for name in STORED if name not in ("png", "jpeg")])
def test_files_of_8_samples_do_not_pass_for_9(make, name):
    make(format=name, per_file=8)
    with pytest.raises(UsageError, match="hold 8 samples each, and the workload says 9"):
        attempt(format=name, per_file=9)


def test_fewer_files_and_samples_than_there_are_can_be_read(make):
    make(format="tfrecord", files=12, per_file=8, dataset__num_subfolders_train=3)
    Path("data/train/.DS_Store").touch()
    result = run(format="tfrecord", files=5, per_file=2)
    assert (value(result, "samples"), value(result, "bytes_read")) == (10, 10 * 1078)
    assert "first 5 of 12 files" in result.warnings[0] and "hold 8 samples" in result.warnings[1]


def test_bytes_are_counted_as_read_whatever_the_workload_says(make):
    make(format="npy", size="64KiB")
    result = run(format="npy", size="64MiB")
    assert value(result, "bytes_read") == 8 * (65536 + 128)
    assert "have 64 KiB" in result.warnings[0] and "says 64 MiB" in result.warnings[0]


def test_subfolders_and_the_storage_root():
    assert (
        value(run(generate=True, dataset__num_subfolders_train=1, storage__storage_root="root"), "samples")
        == 8
    )
    assert {path.parent for path in train_files("root/data")} == {Path("root/data/train")}
    assert Path("root/data/valid").is_dir()
    generate(
        files=12, dataset__num_subfolders_train=10, storage__storage_root="no", folder=Path("data").absolute()
    )
    assert "train/01/img_11_of_12.npz" in files_in() and not Path("no").exists()


@pytest.mark.parametrize("name", ["tfrecord", "indexed_binary"])
def test_only_generated_files_are_removed(name):
    Path("data/train").mkdir(parents=True)
    own = {"notes.txt": 0, f"train/mine.{name}": 0}
    for path in own:
        Path("data", path).touch()
    given = {"dataset__num_subfolders_train": 2, "dataset__num_files_eval": 2, "dataset__keep_files": False}
    run(generate=True, format=name, **given)
    assert files_in() == own and sorted(path.name for path in Path("data").iterdir()) == [
        "notes.txt",
        "train",
    ]


@pytest.mark.parametrize("name", STORED)
def test_a_rerun_writes_only_what_is_missing_or_cut_short(name):
    generate(format=name)
    whole, paths = [path.read_bytes() for path in train_files()], train_files()
    inodes = [path.stat().st_ino for path in paths[2:]]
    paths[0].unlink()
    paths[1].write_bytes(whole[1][:500])
    assert generate(format=name, ranks=2).metric("generated_files").value == 2
    stamp = 256 * (name == "hdf5")  # HDF5 puts the time in its header
    assert [path.read_bytes()[stamp:] for path in paths] == [data[stamp:] for data in whole]
    assert [path.stat().st_ino for path in paths[2:]] == inodes


def test_generating_with_other_settings_keeps_or_replaces_by_name():
    generate(files=8)
    generate(files=4, size=4096)
    assert len(train_files()) == 12
    assert value(run(files=8, verify=True), "bytes_read") < value(run(files=4, verify=True), "bytes_read") * 2
    assert "are replaced" in generate(files=8, per_file=2).warnings[0]
    assert ids_read(run(files=8, per_file=2, verify=True)) == [list(range(16))]


def test_files_of_others_are_never_overwritten_or_verified():
    generate(train__seed=1)
    MANIFEST.unlink()
    before = [path.read_bytes() for path in train_files()]
    with pytest.raises(UsageError, match="would overwrite 8 files that trainmark has no record of"):
        attempt(generate=True, per_file=2)
    with pytest.raises(UsageError, match="has no manifest"):
        attempt(verify=True)
    assert "left as they are" in generate().warnings[0]
    assert [path.read_bytes() for path in train_files()] == before and not MANIFEST.exists()
    train_files()[3].unlink()
    assert generate(train__seed=1).metric("generated_files").value == 1


def test_a_manifest_that_is_stale_damaged_or_newer():
    generate(format="npy")
    generate(format="npy", folder="other", size=65536)
    shutil.copytree("other/train", "data/train", dirs_exist_ok=True)
    assert "have 64 KiB" in run(format="npy").warnings[0]
    page = json.loads(MANIFEST.read_text())
    escaping = page | {"series": [page["series"][0] | {"prefix": "../../x"}]}
    for text, message in (("{", "damaged"), (json.dumps(escaping), "damaged"), ('{"schema": 9}', "upgrade")):
        MANIFEST.write_text(text)
        with pytest.raises(UsageError, match=message):
            attempt(format="npy")


@pytest.mark.root
def test_32_mib_onto_8_are_refused(mount):
    mount("tmpfs", "size=8m")
    with pytest.raises(UsageError, match=r"needs 32.1 MiB and data has 8 MiB free"):
        attempt(generate=True, files=32, size="1MiB")
    assert not any(Path("data").iterdir())


def test_a_data_set_or_a_batch_beyond_any_machine_is_refused():
    with pytest.raises(UsageError, match=r"needs .* TiB and data has .* free"):
        attempt(generate=True, files=10**12, size="1MiB")
    generate(format="npy")
    with pytest.raises(UsageError, match="of memory"):
        attempt(format="npy", batch=8, dataset__record_length_bytes_resize="1TB")


@pytest.mark.root
@pytest.mark.parametrize("kind", ["tmpfs", "ramfs"])
def test_a_ram_disk_is_cached_whatever_else_the_rank_reads(mount, plug_ins, kind):
    mount(kind)
    Path("unrelated").write_bytes(bytes(1 << 20))
    assert value(run(generate=True, loader="straying"), "cached_fraction") == 1


@pytest.mark.root
def test_o_direct_is_refused_where_there_is_none(mount):
    mount("ramfs")
    with pytest.raises(UsageError, match="has no O_DIRECT"):
        attempt(generate=True, reader__odirect=True)
    assert not any(Path("data").iterdir())
    assert value(run(generate=True), "cached_fraction") == 1
    with pytest.raises(UsageError, match="has no O_DIRECT"):
        attempt(reader__odirect=True)


@pytest.mark.parametrize("name", ["npz", "hdf5", "png", "parquet"])
def test_a_write_that_fails_leaves_no_partial_file(start, name):
    """A limit on the size of a file fails a write as a full disk does, and needs no root."""
    given = {"format": name, "files": 12, "size": "1MiB", "dataset__record_length_bytes_stdev": "300KiB"}
    limited = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1200_000,) * 2)"
    main = "from trainmark.__main__ import main; main()"
    failed = start("-c", f"{limited}; {main}", *words(generate=True, ranks=2, **given)).finish()
    assert failed.code == 3 and "cannot write data/train/" in failed.err and "Traceback" not in failed.err
    left = {path: path.read_bytes() for path in train_files()}
    with pytest.raises(UsageError, match=f"is incomplete: data/train has {len(left)} of 12 files"):
        attempt(**given)
    assert generate(**given).metric("generated_files").value == 12 - len(left)
    assert all(path.read_bytes() == data for path, data in left.items())
    assert value(run(verify=True, **given), "samples") == 12


@pytest.mark.root
def test_a_disk_that_fills_while_writing(mount, start):
    mount("tmpfs", "size=64m")
    given = {"format": "npz", "files": 48, "size": "1MiB", "dataset__compression": "xz"}
    command = start("-m", "trainmark", *words(generate=True, **given))
    wait_for(Path("data/trainmark-unfinished.json").exists)
    with contextlib.suppress(OSError):
        Path("data/ballast").write_bytes(bytes(64 << 20))
    assert command.finish().code == 3 and "No space left on device" in command.err
    assert all(size > 2**20 for name, size in files_in().items() if name.startswith("train/"))
    with pytest.raises(UsageError, match="is incomplete"):
        attempt(**given)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_generation_that_is_stopped_resumes(start, number):
    given = {"files": 400, "size": "16KiB", "dataset__compression": "xz"}
    command = start("-m", "trainmark", *words(generate=True, **given))
    wait_for(lambda: list(Path("data/train").glob("*.npz")))
    command.process.send_signal(signal.SIGSTOP)
    with pytest.raises(UsageError, match="another run is generating"):
        attempt(generate=True, **given)
    command.process.send_signal(number)
    command.process.send_signal(signal.SIGCONT)
    assert command.finish().code in (130, -9) and not MANIFEST.exists()
    wait_for(lambda: not command.family())
    assert generate(**given).metric("generated_files").value < 400
    assert len(files_in()) == 401 and value(run(verify=True, **given), "samples") == 400


@pytest.mark.parametrize(("name", "per_file"), [("npy", 1), ("npy", 2), ("csv", 1)])
def test_files_that_another_put_under_our_names_are_neither_removed_nor_overwritten(name, per_file):
    given = {"format": name, "per_file": per_file}
    generate(folder="theirs", train__seed=9, **given)
    generate(**given)
    for index in (2, 5):
        train_files("theirs")[index].replace(train_files()[index])
    theirs = {path: path.read_bytes() for path in (train_files()[2], train_files()[5])}
    generate(train__seed=1, **given)
    result = run(dataset__keep_files=False, **given)
    assert {path: path.read_bytes() for path in train_files()} == theirs
    assert any("removed 6 files; it left" in warning for warning in result.warnings)


def test_a_whole_set_from_another_tool_under_our_manifest_is_not_overwritten():
    generate(folder="theirs", train__seed=9, per_file=2)
    generate()
    for theirs, ours in zip(train_files("theirs"), train_files(), strict=True):
        theirs.replace(ours)
    before = files_in()
    with pytest.raises(UsageError, match="would overwrite 8 files"):
        generate()
    assert files_in() == before


def test_a_set_that_the_workload_does_not_name_is_not_removed():
    generate()
    run(files=4, dataset__keep_files=False)
    assert len(train_files()) == 8


def test_other_compression_gets_a_note():
    generate()
    assert any("have compression none" in warning for warning in run(dataset__compression="zip").warnings)
