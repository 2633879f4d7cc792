"""Reading workloads, and planning them."""

import json
import math
import random
import statistics
from pathlib import Path

import pytest
from workloads import DLIO, attempt, needs_dlio, run, value

import trainmark
from trainmark import UsageError
from trainmark.core import keys
from trainmark.core.yamlfile import read_yaml
from trainmark.workload.reading import presets, read_workload

PUBLISHED = sorted([*DLIO.glob("workloads/*.yaml"), *DLIO.glob("mlperf/workload/*.yaml")])
CLEAN = """\
framework: pytorch
workflow:
  generate_data: false
dataset:
  format: npy
  num_files_train: 100
reader:
  sample_shuffle: off
  batch_size: 4
train:
  computation_time: 0.02
"""


def read(*words, source="default"):
    return read_workload(source, keys.parse_assignments(words))


def setting(key, *words, source="default"):
    return keys.flatten(read(*words, source=source).workload.model_dump(mode="json"))[key]


def from_text(text):
    Path("w.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read(source="w.yaml")


@needs_dlio
def test_every_published_file_loads_plans_and_equals_its_preset():
    published = [*PUBLISHED, *DLIO.glob("mlperf3/workload/*.yaml")]
    without_file = {"llm_tokens", "image_text", "flux_mi355", "dlrm_mi355"}
    assert {path.stem for path in published} == set(presets()) - without_file
    for path in published:
        stated = keys.flatten(read_yaml(path))
        assert stated.keys() == presets()[path.stem].keys(), path
        file, preset = (
            keys.flatten(read(source=each).workload.model_dump()) for each in (str(path), path.stem)
        )
        assert {key for key in file if file[key] != preset[key] and "access_key" not in key} == set(), path
        result = trainmark.io(path, plan=True)
        assert result.meets_requirements and "secret-key" not in result.model_dump_json()


@pytest.mark.parametrize(
    ("word", "key", "expected"),
    [
        ("dataset.record_length_bytes=4MB", None, 4_000_000),
        ("dataset.record_length_bytes=4MiB", None, 4_194_304),
        ("dataset.record_length_bytes=1e6", None, 1_000_000),
        ("dataset.record_length_bytes=114660.07", None, 114660.07),
        ("dataset.num_files_train=1e2", None, 100),
        ("train.computation_time=20ms", None, 0.02),
        ("workflow.generate_data=no", None, False),
        ("workflow.generate_data=YES", None, True),
        ("dataset.format=NPY", None, "npy"),
        ("reader.file_shuffle=False", None, "off"),
        ("dataset.record_dims=[4, 8]", None, [4, 8]),
        ("profiling.iostat_devices=sda", None, ["sda"]),
        ("model.model_size=1024", "model.model_size_bytes", 1024),
        ("train.computation_time={mean:0.3,stdev:0.1}", "train.computation_time.stdev", 0.1),
        ("checkpoint.model_size=7", "model.model_size_bytes", 7),
        ("model=unet", "model.name", "unet"),
        ("dataset.record_length=100", "dataset.record_length_bytes", 100),
        ("dataset.record_length_stdev=9", "dataset.record_length_bytes_stdev", 9),
        ("dataset.record_length_resize=9", "dataset.record_length_bytes_resize", 9),
        ("data_reader.batch_size=3", "reader.batch_size", 3),
        ("++workload.train.epochs=3", "train.epochs", 3),
        ("train.computation_time_stdev=0.1", "train.computation_time.stdev", 0.1),
        ("dataset.data_folder=d/${model.name}", None, "d/default"),
    ],
)
def test_values_mean_what_was_typed(word, key, expected):
    assert setting(key or word.partition("=")[0], word) == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("reader.batchsize=8", "did you mean reader.batch_size"),
        ("batch_size=8", "did you mean reader.batch_size"),
        ("reader.batch_size=0", "reader.batch_size=0: must be at least 1"),
        ("reader.batch_size=-2", "reader.batch_size=-2: must be at least 1"),
        ("workflow.train=maybe", "workflow.train=maybe: must be true or false"),
        ("dataset.format=npzz", "did you mean npz"),
        ("reader.data_loader=torch", "did you mean pytorch"),
        ("storage.storage_type=nfs", "no such store"),
        ("reader.reader_classname=a.B", "plug-in .* docs/plugins.md"),
        ("checkpoint.checkpoint_mechanism_classname=a.B", "plug-in"),
        ("train.computation_time=soon", "train.computation_time=soon: must be a time"),
        ("train.computation_time.type=cauchy", "must be normal, uniform"),
        ("train.computation_time.type=gamma", "train.computation_time: type gamma needs shape and scale"),
        ("train.computation_time.lam=1", "lam belongs to type poisson"),
        ("dataset.record_dims=[4,4] dataset.record_length_bytes_stdev=1", "record_dims fixes the size"),
        ("dataset.record_element_type=object", "must be one of uint8"),
        ("dataset.file_prefix=../x", "no slash"),
        ("dataset.format=png dataset.num_samples_per_file=4", "holds 1 sample"),
        ("dataset.format=hdf5 dataset.compression=xz", "hdf5 takes none or gzip, lzf"),
        ("dataset.format=hdf5 dataset.hdf5.num_dset_per_record=7", "must divide"),
        ("dataset.format=mmap_indexed_binary reader.odirect=true", "which is mapped"),
        ("reader.data_loader=native_dali", "not npz; use reader.data_loader=dali"),
        ("ranks=2 dataset.num_files_train=1 reader.batch_size=1", "at least 2 samples .*num_files_train=2"),
        ("train.total_training_steps=17", "total_training_steps=17 needs at least 68 samples"),
        ("ranks=16", "a step of eval needs at least 16 samples"),
        ("workflow.train=false", "nothing to do"),
        ("metric.au=90", "metric.au=90: must be at most 1"),
        ("device=cuda", "device=cuda"),
        ("model.name=${model.name}", "refers to itself"),
        ("model.name=${a.b}", "does not set"),
    ],
)
def test_bad_settings_are_refused_with_their_cause(words, message):
    with pytest.raises(UsageError, match=message):
        trainmark.io("default", plan=True, **keys.parse_assignments(words.split()))


def test_an_unknown_workload_is_refused():
    with pytest.raises(UsageError, match="did you mean unet3d_h100"):
        read(source="unet3d-h100")
    with pytest.raises(UsageError, match=r"cannot read w\.yaml"):
        read(source="w.yaml")
    with pytest.raises(UsageError, match="holds no workload"):
        from_text("# nothing\n")


def test_keys_without_effect_get_a_note():
    names = [
        "dataset.enable_chunking",
        "dataset.chunk_size",
        "dataset.record_element_bytes",
        "workflow.debug",
    ]
    names += ["reader.file_access", "checkpoint.type", "checkpoint.ksm.await_time"]
    assert [note.split()[0] for note in read(*(f"{name}=1" for name in names)).notes] == names


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("npy", "NPY")
        .replace("pytorch", "PyTorch")
        .replace("false", "FALSE")
        .replace("off", "Off"),
        CLEAN.replace("100", '"100"').replace("0.02", "'0.02'"),
        CLEAN.replace("reader:", "data_reader:") + "evaluation:\n",
        "workload:\n" + "".join(f"  {line}\n" for line in CLEAN.splitlines()),
    ],
)
def test_a_file_as_people_save_it_equals_a_clean_one(saved):
    assert from_text(saved).workload == from_text(CLEAN).workload
    assert setting("reader.data_loader", source="w.yaml") == "pytorch"


def test_files_that_are_doubled_or_huge_are_refused():
    with pytest.raises(UsageError, match="sets format twice, on lines 5 and 6"):
        from_text(CLEAN.replace("  num_files", "  format: npz\n  num_files"))
    bomb = "a0: &a0 [x,x,x,x,x,x,x,x,x]\n" + "".join(
        f"a{n}: &a{n} [{','.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
    )
    references = "model:\n  name: " + "${model.type}" * 300 + "\n  type: " + "${dataset.format}" * 200
    for text, message in (
        (bomb, "aliases are expanded"),
        ("a: " + "[" * 5000, "levels deep"),
        (CLEAN + "#" * 200_000, "limit for a settings file"),
        (CLEAN + references, "over 4,096 characters"),
    ):
        with pytest.raises(UsageError, match=message):
            from_text(text)


def test_data_reader_hides_reader_and_the_current_name_hides_the_old():
    request = from_text(
        CLEAN + "data_reader: {read_threads: 3}\nmodel: {model_size_bytes: 5, model_size: 6}\n"
    )
    reader, model = request.workload.reader, request.workload.model
    assert (reader.batch_size, reader.read_threads, model.model_size_bytes) == (1, 3, 5)
    assert "reader is ignored" in request.notes[0]


@pytest.mark.parametrize(
    ("text", "mean", "stdev"),
    [
        ("{mean: 2}", 2, 0),
        ("{mean: 2, stdev: 0.5}", 2, 0.5),
        ("{type: normal, mean: 0, stdev: 1}", math.sqrt(2 / math.pi), math.sqrt(1 - 2 / math.pi)),
        ("{type: Uniform, min: 1, max: 4}", 2.5, 3 / math.sqrt(12)),
        ("{type: gamma, shape: 4, scale: 500ms}", 2, 1),
        ("{type: exponential, scale: 3}", 3, 3),
        ("{type: poisson, lam: 4}", 4, 2),
    ],
)
def test_times_follow_their_distribution(text, mean, stdev):
    workload = read(f"train.computation_time={text}", f"reader.preprocess_time={text}").workload
    duration, generator = workload.train.computation_time, random.Random(1)
    draws = [duration.draw(generator) for _ in range(20_000)]
    assert duration.expected_s == workload.reader.preprocess_time.expected_s and min(draws) >= 0
    assert duration.expected_s == pytest.approx(mean, rel=1e-4)
    assert (statistics.fmean(draws), statistics.pstdev(draws)) == pytest.approx((mean, stdev), rel=0.03)


def test_a_number_replaces_a_distribution_and_the_reverse():
    from_text(CLEAN.replace("0.02", "{type: uniform, min: 1, max: 2}"))
    key = "train.computation_time"
    assert setting(key, f"{key}=3", source="w.yaml") == 3
    assert setting(f"{key}.max", f"{key}.max=3", source="w.yaml") == 3
    assert setting(f"{key}.lam", f"{key}.type=poisson", f"{key}.lam=2", source="w.yaml") == 2
    from_text(CLEAN.replace("0.02", "{mean: 1, stdev: 0.5}"))
    assert setting(key, f"{key}=0", source="w.yaml") == 0


def test_a_plan_is_arithmetic_and_touches_nothing():
    plan = trainmark.io("resnet50_h100", plan=True, ranks=8)
    steps, record = 1024 * 1251 // 3200, 338**2 + 60
    found = {metric.name: metric.value for metric in plan.metrics}
    assert (found["files"], found["steps"], found["dataset_bytes"]) == (1024, steps, 1024 * 1251 * record)
    assert found["expected_time"] == pytest.approx(5 * steps * 0.224)
    assert found["required_bandwidth"] == pytest.approx(0.9 * 3200 * record / 0.224)
    assert plan.folder is None and list(Path().iterdir()) == []


@pytest.mark.parametrize(("model", "files"), [("unet3d", 28000), ("resnet50", 4790), ("cosmoflow", 242954)])
def test_the_least_data_set_is_mlperfs(model, files):
    plan = trainmark.io(f"{model}_h100", plan=True, ranks=8, hosts=2, host_memory="64GiB")
    assert plan.metric("mlperf_min_files").value == files


@pytest.mark.ranks
@pytest.mark.parametrize(
    "given",
    [{"per_file": 7}, {"per_file": 5000, "batch": 3}, {"per_file": 64, "train__total_training_steps": 600}],
)
def test_a_run_accepts_what_the_plan_recommends(given):
    given |= {"format": "indexed_binary", "size": 16, "host_memory": 1000, "cache": "keep"}
    files = attempt(plan=True, files=100, **given).metric("mlperf_min_files").value
    plan, result = attempt(plan=True, files=files, **given), run(generate=True, files=files, **given)
    assert value(result, "steps") == value(plan, "steps", epoch=None) >= 490


def test_a_plan_for_277_million_samples_loads_no_array_library(start):
    code = (
        "import sys; sys.argv[1:] = ['io', 'megatron_deepspeed_LLNL', '--plan', '--json', '-n', '32'];"
        "import atexit; atexit.register(lambda: print({'numpy', 'torch'} & {*sys.modules}, file=sys.stderr));"
        "from trainmark.__main__ import main; main()"
    )
    command = start("-c", code).finish()
    assert command.code == 0 and command.err.endswith("set()\n") and "Steps per rank" in command.err
    dropped = [
        each["value"] for each in json.loads(command.out)["metrics"] if each["name"] == "dropped_samples"
    ]
    assert dropped == [277_203_535 - 32 * 16 * 1000]
