"""What a checkpoint holds, as torch and TensorFlow themselves read it, and its arithmetic."""

import json
import lzma
import pickle
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import assume, given
from hypothesis import strategies as st
from workloads import OBSERVED, checkpoint, checkpoint_settings, files_in, needs_dlio

import trainmark
from trainmark import UsageError
from trainmark.core import keys
from trainmark.data.checkpoints.dcp_metadata import parse_metadata
from trainmark.workload.reading import read_workload
from trainmark.workload.shards import CheckpointLayout

pytestmark = pytest.mark.ranks

FIRST = Path("saved/global_epoch1_step1")
DTYPES = {
    "int8": torch.int8,
    "uint8": torch.uint8,
    "fp16": torch.half,
    "bf16": torch.bfloat16,
    "fp64": torch.double,
}


def leaves(tree):
    return [leaf for each in tree.values() for leaf in leaves(each)] if isinstance(tree, dict) else [tree]


def layout(**given):
    return CheckpointLayout(read_workload("llama_7b", checkpoint_settings(**given)).workload)


@pytest.mark.parametrize("name", DTYPES)
def test_torch_loads_the_tensors_that_were_counted(name):
    result = checkpoint(model__model_datatype=name, reader__verify=True)
    model = torch.load(FIRST / "model_0_model_states.pt", weights_only=True)
    optimizer = torch.load(FIRST / "zero_pp_rank_0_mp_rank_0_optim_states.pt", weights_only=True, mmap=True)
    assert list(model) == list("0123456") and {each.dtype for each in leaves(model)} == {DTYPES[name]}
    assert [each.numel() for each in model["1"].values()] == [64, 64 * 96, 64 * 64, 64, 64 * 256, 64 * 128]
    assert [each.numel() for each in optimizer.values()] == [
        sum(each.numel() for each in leaves(model)),
        320,
    ] * 3
    for phase in ("save", "load"):
        assert result.metric("checkpoint_bytes", phase=phase).value == sum(
            each.nbytes for each in leaves(model) + leaves(optimizer)
        )
        assert result.metric("checkpoint_file_bytes", phase=phase).value == sum(files_in(FIRST).values())
    with zipfile.ZipFile(FIRST / "model_0_model_states.pt") as archive:
        assert archive.testzip() is None
        assert archive.read("trainmark/data/0") == model["0"]["0"].view(torch.uint8).numpy().tobytes()


def test_without_randomness_the_tensors_are_ones():
    result = checkpoint(
        checkpoint__randomize_tensor=False, model__model_datatype="bf16", checkpoint__ksm__await_time=1
    )
    tensors = [each for path in FIRST.iterdir() for each in leaves(torch.load(path, weights_only=True))]
    assert len(tensors) == 33 and all((each == 1).all() for each in tensors)
    assert all(any(word in warning for warning in result.warnings) for word in ("only ones", "ksm"))


def test_tensorflow_reads_its_files():
    checkpoint(
        framework="tensorflow", model__model_datatype="bf16", model__num_layers=12, reader__verify=True
    )
    script = """if True:
        import json, sys, zlib, tensorflow as tf
        found = {}
        for prefix in (sys.argv[1] + "/model_0_model_states.pb-1", tf.train.latest_checkpoint(sys.argv[1])):
            reader = tf.train.load_checkpoint(prefix)
            names = reader.get_variable_to_shape_map()
            names = sorted(names, key=lambda name: list(map(int, name.split("/"))))
            tensors = list(map(reader.get_tensor, names))
            crc = zlib.crc32(b"".join(each.tobytes() for each in tensors))
            found[prefix] = len(names), tensors[0].dtype.name, crc
        print(json.dumps(found))
    """
    found = json.loads(
        subprocess.run([sys.executable, "-c", script, FIRST], capture_output=True, check=True).stdout
    )
    assert [each[:2] for each in found.values()] == [[75, "bfloat16"], [6, "float32"]]
    for prefix, (_, _, crc) in found.items():
        assert zlib.crc32(Path(f"{prefix}.data-00000-of-00001").read_bytes()) == crc


def test_contents_do_not_compress_or_repeat_between_ranks_checkpoints_and_runs():
    for folder in ("saved/a", "saved/b"):
        checkpoint(blob="5MiB", ranks=2, reads=0, folder=folder)
    blobs = [
        torch.load(path, weights_only=True)["0"].numpy().tobytes() for path in Path("saved").rglob("*.pt")
    ]
    blocks = [blob[at : at + 64] for blob in blobs for at in range(0, len(blob), 64)]
    assert len(blobs) == 8 and len(set(blocks)) == len(blocks)
    assert len(lzma.compress(blobs[0][: 1 << 20])) >= 1 << 20 and len(zlib.compress(blobs[1])) >= len(
        blobs[1]
    )


@pytest.mark.parametrize("framework", ["pytorch", "tensorflow"])
def test_verifying_finds_one_wrong_bit(framework):
    checkpoint(blob="1MiB", framework=framework, reads=0)
    data = bytearray((path := max(FIRST.iterdir(), key=lambda each: each.stat().st_size)).read_bytes())
    data[500_000] ^= 1
    path.write_bytes(data)
    failed = checkpoint("failed", blob="1MiB", framework=framework, writes=0, reader__verify=True)
    assert path.name in failed.errors[0].message


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("mechanism", ["dcp", "dcp_async"])
def test_dcp_is_torchs_own_and_loads_back_equal(mechanism):
    given = {"mechanism": mechanism, "ranks": 2, "zero": 3}
    result = checkpoint(**given)
    assert set(files_in(FIRST)) == {".metadata", "__0_0.distcp", "__1_0.distcp"}
    entries = dcp.FileSystemReader(FIRST).read_metadata().state_dict_metadata
    state = {
        key: torch.empty(each.size, dtype=each.properties.dtype)
        for key, each in entries.items()
        if "seed" not in key
    }
    dcp.load(state, checkpoint_id=FIRST)
    assert (
        sum(each.nbytes for each in state.values()) == result.metric("checkpoint_bytes", phase="save").value
    )
    assert all(each.isfinite().all() for each in state.values())
    blocked_s, total_s = (
        result.metric(name, phase="save").value for name in ("checkpoint_blocked_time", "checkpoint_time")
    )
    assert blocked_s < total_s if mechanism == "dcp_async" else blocked_s == pytest.approx(total_s, abs=1e-3)
    checkpoint(writes=0, **given)
    data = bytearray((FIRST / "__1_0.distcp").read_bytes())
    data[data.index(state["zero_pp_rank_1_mp_rank_0_optim_states/0"][:8].numpy().tobytes())] ^= 1
    (FIRST / "__1_0.distcp").write_bytes(data)
    (error,) = checkpoint("failed", writes=0, **given).errors
    assert error.rank == 1 and "differs from what was saved" in error.message


def test_dcps_metadata_cannot_run_code():
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("ran").absolute(),)

    checkpoint(mechanism="dcp", reads=0)
    (FIRST / ".metadata").write_bytes(pickle.dumps(Trap()))
    assert (
        "no part of a checkpoint's metadata"
        in checkpoint("failed", mechanism="dcp", writes=0).errors[0].message
    )
    assert not Path("ran").exists()


def test_dcps_metadata_may_name_an_enums_member_as_python_3_11_2_does_and_no_other_attribute():
    def load(name):
        module = "torch.distributed.checkpoint.metadata"
        call = f"cbuiltins\ngetattr\n(c{module}\n_MEM_FORMAT_ENCODING\nV{name}\ntR."
        return parse_metadata(call.encode())

    assert load("TORCH_CHANNELS_LAST").name == "TORCH_CHANNELS_LAST"
    with pytest.raises(ValueError, match="no part of"):
        load("__init__")


def test_dcps_metadata_cannot_have_torch_unpickle_an_entry():
    with pytest.raises(ValueError, match="BytesStorageMetadata, which is no part of"):
        parse_metadata(b"ctorch.distributed.checkpoint.metadata\nBytesStorageMetadata\n)R.")


def test_what_the_first_release_saved_still_loads():
    stored = Path(__file__).parent / "data" / "checkpoints-1"
    for way in ({"framework": "pytorch"}, {"framework": "tensorflow"}, {"mechanism": "dcp"}):
        result = checkpoint(
            blob=4096, folder=stored / min(way.values()), writes=0, reads=1, reader__verify=True, **way
        )
        assert result.metric("checkpoints", phase="load").value == 1


@needs_dlio
@pytest.mark.parametrize(
    "case", OBSERVED.get("full_size_llama", {}).get("cases", ()), ids=lambda case: case["overrides"][0]
)
def test_the_plan_has_dlios_sizes_at_full_size(case):
    name, *words = case["overrides"]
    plan = trainmark.io(
        name.removeprefix("workload="), plan=True, ranks=case["ranks"], **keys.parse_assignments(words)
    )
    value = {metric.name: metric.value for metric in plan.metrics}
    assert (value["parameters"], value["checkpoint_files"]) == (
        case["parameters"],
        case["files_per_checkpoint"],
    )
    assert value["checkpoint_optimizer_bytes"] == case["optimizer_bytes"]
    assert value["checkpoint_bytes"] == case["model_bytes"] + case["optimizer_bytes"]
    assert value["checkpoint_rank_memory"] <= 512 << 20 and list(Path().iterdir()) == []


@given(
    tp=st.integers(1, 3),
    pp=st.integers(1, 4),
    dp=st.integers(1, 3),
    zero=st.integers(0, 3),
    fewer=st.integers(0, 20),
    framework=st.sampled_from(["pytorch", "tensorflow"]),
    explicit=st.booleans(),
)
def test_the_totals_are_those_of_every_rank_and_no_file_has_two_writers(
    tp, pp, dp, zero, fewer, framework, explicit
):
    ranks = tp * pp * dp - fewer
    assume(ranks > 0 and (zero < 3 or pp == 1))
    more = {"checkpoint__mode": "subset", "model__parallelism__data": dp} if fewer else {}
    more |= {"model__layer_parameters": [96, 30], "model__type": "cnn"} if explicit else {}
    laid = layout(ranks=ranks, tp=tp, pp=pp, zero=zero, framework=framework, model__num_layers=5, **more)
    names = [*laid.common_files, *(name for rank in range(ranks) for name in laid.own_files(rank))]
    assert len(names) == len(set(names)) == laid.files
    assert sum(map(laid.rank_bytes, range(ranks))) == laid.size_bytes


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"tp": 2, "ranks": 3}, "multiple of 2 ranks"),
        ({"pp": 2, "ranks": 2, "zero": 3}, "does not go with a pipeline"),
        ({"pp": 5, "ranks": 5}, "cannot fill 5 pipeline stages"),
        ({"checkpoint__mode": "subset"}, "needs model.parallelism.data"),
        ({"checkpoint__mode": "subset", "model__parallelism__data": 1, "ranks": 2}, "fewer than its subset"),
        ({"model__parallelism__data": 1}, "unless checkpoint.mode=subset"),
        ({"model__num_layers": -1}, "would be empty"),
        ({"model__num_layers": 2**31 - 1}, "over 1,000,000 tensors"),
        ({"reads": 3}, "more than the 2 that are written"),
        ({"writes": 0, "reads": 0}, "nothing to do"),
    ],
)
@pytest.mark.parametrize("plan", [False, True])
def test_an_impossible_layout_is_refused(given, said, plan):
    with pytest.raises(UsageError, match=said):
        checkpoint(plan=plan, **given)
    assert list(Path().iterdir()) == []
