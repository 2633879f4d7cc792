"""The commands that stand in for DLIO's."""

import json
import os
import re
import shutil
import signal
import statistics
import sys
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from support import program, wait_for
from workloads import DLIO, OBSERVED, copy_writable, files_in, needs_dlio, train_files, words

import trainmark
from trainmark.cli import dlio

pytestmark = [pytest.mark.ranks, needs_dlio]

OURS = {"result.json", "samples.jsonl"}
SAVED = {f".hydra/{name}.yaml" for name in ("config", "hydra", "overrides")}
MLPERF = f"--config-dir={DLIO / 'mlperf'}"
QUICK = [
    "++workload.workflow.generate_data=True",
    "++workload.reader.data_loader=native",
    "workload.train.epochs=2",
    "workload.train.computation_time=0.01",
    "workload.evaluation.eval_time=0.005",
    "workload.dataset.num_files_train=16",
    "hydra.run.dir=out",
]


@pytest.fixture
def call(monkeypatch, capsys):
    """Runs a command in this process, on ranks of its own, and gives its exit code and what it printed."""

    def call(*words, ranks=1, command=None):
        monkeypatch.setattr(sys, "argv", ["dlio_benchmark", *map(str, words)])
        code = dlio._guarded(command or (lambda: dlio._run(ranks, None, None)))
        return code, *capsys.readouterr()

    return call


@pytest.fixture
def mpiexec(start):
    def mpiexec(*words, wrapper=(), name="dlio_benchmark"):
        command = [program("mpiexec"), "-n", 2, *wrapper, program(name), *words]
        return start("-c", "import os, sys; os.execv(sys.argv[1], sys.argv[1:])", *command)

    return mpiexec


def strict(path):
    return json.loads(Path(path).read_text(), parse_constant=pytest.fail)


def replay(call, case):
    """With no compute, and the loader that starts soonest."""
    if "first_run" in case:
        replay(call, case["first_run"])
    words = [word.format(mlperf=DLIO / "mlperf") for word in case["overrides"]]
    quick = ["++workload.train.computation_time=0", "++workload.evaluation.eval_time=0"]
    quick += ["++workload.reader.data_loader=native", "++hydra.run.dir=out"]
    flags = [word for word in words if word.startswith("--")]
    code, _, err = call(*(word for word in words if word not in flags), *quick, *flags, ranks=case["ranks"])
    assert code == 0, err


@pytest.mark.parametrize("name", OBSERVED.get("checkpoints", ()))
def test_checkpoints_are_dlios(call, name):
    case = OBSERVED["checkpoints"][name]
    replay(call, case)
    ours = {f"checkpoints/{path}": size for path, size in files_in("checkpoints").items()}
    assert ours.keys() == case["checkpoint_files"].keys()
    size_gb = strict("out/summary.json")["metric"]["checkpoint_size_GB"]
    if name.startswith(("llama", "ck_")):
        assert ours == pytest.approx(case["checkpoint_files"], rel=0.05, abs=2048)
        assert size_gb == OBSERVED["checkpoints"][name.replace("z2", "z1")]["checkpoint_size_GB"]
    folders = len({path.rpartition("/")[0] for path in ours})
    assert size_gb * 2**30 * folders == pytest.approx(sum(ours.values()), rel=0.05, abs=2048 * len(ours))
    shutil.rmtree("checkpoints")


@pytest.mark.parametrize("name", OBSERVED.get("outputs", ()))
def test_outputs_are_dlios(call, name):
    case = OBSERVED["outputs"][name]
    replay(call, case)
    assert set(files_in("out")) == {*case["output_files"], *SAVED, *OURS}
    if "summary_keys" in case:
        summary = strict("out/summary.json")
        assert summary.pop("generator").startswith("trainmark")
        assert (sorted(summary), sorted(summary["metric"])) == (case["summary_keys"], case["metric_keys"])
    assert "trainmark" in Path("out/dlio.log").read_text()


@pytest.mark.alone
def test_the_values_are_right_and_laid_out_as_in_dlios_sample(call):
    more = ["++workload.workflow.checkpoint=True", "++workload.workflow.profiling=True"]
    more += [
        "workload.train.computation_time=0.1",
        "workload.evaluation.eval_time=0.05",
        "workload.dataset.num_files_train=64",
    ]
    code, _, err = call(*QUICK, *more, ranks=2)
    sample, metric, result = (
        DLIO / "sample-output",
        strict("out/summary.json")["metric"],
        trainmark.load("out"),
    )

    def shape(tree):
        if isinstance(tree, dict):
            return {key: "map" if key.endswith("info") else shape(each) for key, each in tree.items()}
        return [len(tree), shape(tree[0])] if isinstance(tree, list) else type(tree)

    for name in ("1_output.json", "1_per_epoch_stats.json"):
        assert shape(strict(f"out/{name}")) == shape(strict(sample / name))
    assert code == 0 and len(metric["eval_au_percentage"]) == 2 and min(metric["eval_au_percentage"]) > 60
    for epoch in (1, 2):
        ranks = [strict(f"out/{rank}_output.json")[str(epoch)] for rank in (0, 1)]
        assert metric["train_au_percentage"][epoch - 1] == pytest.approx(
            statistics.mean(each["au"]["block1"] for each in ranks)
        )
        rate = metric["train_throughput_samples_per_second"][epoch - 1]
        assert rate == pytest.approx(sum(each["throughput"]["block1"] for each in ranks), rel=0.05)
        assert rate == pytest.approx(2 * 4 / 0.1 * metric["train_au_percentage"][epoch - 1] / 100, rel=0.05)
    sample_mb = train_files("data/default")[0].stat().st_size / 2**20
    assert metric["train_io_mean_MB_per_second"] == pytest.approx(
        metric["train_throughput_mean_samples_per_second"] * sample_mb
    )
    assert metric["save_checkpoint_duration_mean_seconds"] == result.metric("checkpoint_time").value
    labels = [re.findall(r"\[METRIC\] ([^:\n]*):", text) for text in (err, (sample / "dlio.log").read_text())]
    assert [label for label in labels[0] if "Checkpoint" not in label] == labels[1]
    assert (
        f"(samples/second): {metric['train_throughput_mean_samples_per_second']:.4f} ("
        in Path("out/dlio.log").read_text()
    )
    (host,) = strict("out/iostat.json")["sysstat"]["hosts"]
    assert len(host["statistics"]) >= 2 and sum(host["statistics"][0]["avg-cpu"].values()) == pytest.approx(
        100, abs=1
    )
    assert call("-of", "out", command=dlio._postprocess)[0] == 0
    assert re.search(r"Samples/s: +\d", Path("out/DLIO_default_report.txt").read_text())


def test_the_saved_configuration_is_dlios(call):
    words = yaml.safe_load((DLIO / "sample-output/.hydra/overrides.yaml").read_text())
    code, out, _ = call(*words, "--cfg", "job")
    assert (code, yaml.safe_load(out)) == (
        0,
        yaml.safe_load((DLIO / "sample-output/.hydra/config.yaml").read_text()),
    )
    for path in DLIO.glob("mlperf/workload/*.yaml"):
        assert yaml.safe_load(call(f"workload={path.stem}", MLPERF, "-c", "job")[1]) == {
            "workload": yaml.safe_load(path.read_text())
        }
    assert list(Path().iterdir()) == []


def test_steps_between_checkpoints_make_blocks(call):
    call(*QUICK, "++workload.workflow.checkpoint=true", "++workload.checkpoint.steps_between_checkpoints=2")
    epoch = strict("out/0_output.json")["2"]
    assert {name: len(steps) for name, steps in epoch["proc"].items()} == {
        "block1": 2,
        "block2": 2,
        "block3": 0,
        "eval": 8,
    }
    assert epoch["throughput"]["block2"] > 0
    parts = [
        name for name, each in strict("out/0_per_epoch_stats.json")["2"].items() if isinstance(each, dict)
    ]
    assert parts == ["block1", "save_ckpt1", "block2", "save_ckpt2", "block3", "eval"]


@pytest.mark.parametrize(
    ("words", "key", "printed"),
    [
        *(
            (case["overrides"][:1], case["overrides"][1].partition("=")[2], case["stdout"])
            for case in OBSERVED.get("query", ())[:2]
        ),
        (["workload=unet3d_a100"], "dataset.record_length", "146600628"),
        ([], "no.such", "None"),
        (["++workload.model.name=${oc.env:NO_SUCH_NAME,x}"], "model.name", "x"),
        ([], "reader.prefetch_size", "2"),
        (["+workload.reader.odirect=TRUE"], "reader.odirect", "True"),
        (["workload.dataset.num_files_train=1e3"], "dataset.num_files_train", "1000"),
        (["~workload.reader.batch_size"], "reader.batch_size", "1"),
        (["workload.reader.batch_size=null"], "reader.batch_size", "1"),
        (["++workload.reader={batch_size:3}"], "reader.data_loader", "pytorch"),
        (["++workload.dataset.record_dims=[1024, 128]"], "dataset.record_dims", "[1024, 128]"),
        (
            [
                "++workload.train.computation_time.type=gamma",
                "++workload.train.computation_time={shape:2,scale:3}",
            ],
            "train.computation_time",
            "6.0",
        ),
        (["++workload.train.computation_time_stdev=0.5"], "train.computation_time", "1.0"),
        (["workload=unet3d_h100", "workload.model.model_size=7"], "model.model_size_bytes", "7"),
        (["workload=unet3d_h100", "++workload.model.model_size=7"], "model.model_size_bytes", "7"),
        (["++workload.dataset.data_folder=d/${workload.model.name}"], "dataset.data_folder", "d/default"),
        (
            ["++workload.storage.storage_options.secret_access_key=abc"],
            "storage.storage_options.secret_access_key",
            "[redacted]",
        ),
    ],
)
def test_the_grammar_and_the_query(call, words, key, printed):
    assert call(*words, f"++workload.workflow.query={key}", command=dlio._query) == (0, printed + "\n", "")


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        (["workload=unet3d"], 1, "\n  unet3d_a100\n"),
        (["workload.reader.prefetch_size=4"], 1, "write ++workload.reader.prefetch_size"),
        (["+workload.reader.batch_size=4"], 1, "already"),
        (["~workload.nothing"], 1, "not in the configuration"),
        (["batch"], 1, "not an override"),
        (["++workload.reader.batch_size=0"], 1, "must be at least 1"),
        (["--config-dir=nowhere"], 1, "does not exist"),
        (["++workload.output.log_file=summary.json"], 1, "another output"),
        (["a=1", "-cd", ".", "++workload.x.secretKey=hunter2"], 2, "secretKey=[redacted]"),
        (["--config-name=other"], 1, "no such file"),
        (["workload=default", "--config-dir=.", "++workload.train.epochs=1"], 2, "unrecognized arguments"),
        ([], 1, "generate them with: dlio_benchmark ++workload.workflow.generate_data=True"),
    ],
)
def test_bad_input_writes_nothing(call, words, code, said):
    got, _, err = call(*words)
    assert got == code and said in err and list(Path().iterdir()) == []


def test_a_users_folder_wins_over_a_preset_and_may_hold_the_top_level_file(call):
    Path("mine/workload").mkdir(parents=True)
    Path("mine/workload/default.yaml").write_text("reader:\n  batch_size: 77\ntrain:\n  epochs: 2\n")
    Path("mine/top.yaml").write_text(
        "defaults:\n - workload: default\n - _self_\nworkload:\n  train:\n    epochs: 3\n"
    )
    asked = ("++workload.workflow.query=reader.batch_size", "++workload.workflow.query=train.epochs")
    assert call(asked[0], "--config-dir", "mine", command=dlio._query)[1] == "77\n"
    assert [call(each, "-cd", "mine", "-cn", "top", command=dlio._query)[1] for each in asked] == [
        "77\n",
        "3\n",
    ]


def test_an_unknown_key_warns_a_miss_exits_0_and_secrets_stay_out(call):
    more = [
        "++workload.reader.batchsize=8",
        "++workload.reader.preprocess_time=0.01",
        "++workload.output.log_file=my.log",
    ]
    more += [
        "++workload.storage.storage_options.secret_access_key=hunter2",
        "++workload.output.folder=results",
    ]
    code, _, err = call(*QUICK[:-1], *more)
    assert code == 0 and "train_au_meet_expectation: fail" in Path("results/my.log").read_text()
    assert (
        err.splitlines()[-1]
        == "[WARNING] workload.reader.batchsize is unknown, and is IGNORED; did you mean reader.batch_size?"
    )
    (saved,) = Path("hydra_log/default").glob("20*/.hydra")
    assert yaml.safe_load((saved / "overrides.yaml").read_text())[:6] == QUICK[:6]
    texts = [err, *(path.read_text() for folder in (saved, Path("results")) for path in folder.iterdir())]
    assert not any("hunter2" in text for text in texts)


def test_an_earlier_runs_outputs_are_replaced_and_a_failure_leaves_no_summary(call):
    copy_writable(DLIO / "sample-output", "out")
    Path("out/notes.txt").write_text("old")
    Path("out/DLIO_default_report.txt").write_text("DLIO v1.0 Report\n\nold")
    Path("out/.hydra").rename("out/dlio_config")
    Path("out/dlio_config/hydra.yaml").touch()
    assert call(*QUICK)[0] == 0
    kept = {"notes.txt", "dlio.log", *SAVED, *OURS}
    assert set(files_in("out")) == {"0_output.json", "0_per_epoch_stats.json", "summary.json", *kept}
    train_files("data/default")[3].write_bytes(b"")
    code, _, err = call(*QUICK[1:])
    assert (
        code == 1
        and train_files("data/default")[3].name in err
        and "[METRIC]" not in Path("out/dlio.log").read_text()
    )
    assert set(files_in("out")) == kept


def test_dlios_own_checkpoints_are_read_and_replaced(call):
    (path := Path("checkpoints/global_epoch1_step1/model_states-0.pt")).parent.mkdir(parents=True)
    torch.save({"a": torch.zeros(10240, dtype=torch.int8)}, path)
    only = [
        "workload.workflow.train=False",
        "++workload.workflow.checkpoint=True",
        "++workload.checkpoint.time_between_checkpoints=0",
    ]
    assert call(*only, "++workload.checkpoint.num_checkpoints_read=1")[0] == 0
    code, _, err = call(*only, "++workload.checkpoint.num_checkpoints_write=1")
    assert code == 0 and "replaces 1 earlier checkpoint" in err and torch.load(path)["0"].any()


@pytest.mark.parametrize("older", [False, True])
def test_the_post_processor_reads_dlios_output(cli, start, older):
    copy_writable(DLIO / "sample-output", "output")
    if older:
        Path("output/per_epoch_stats.json").write_text(
            Path("output/0_per_epoch_stats.json").read_text().replace("save_", "")
        )
        for path in Path("output").glob("?_per_epoch_stats.json"):
            path.unlink()
        config = "workload: {model: default, dataset: {record_length: 4096}, data_reader: {batch_size: 4}}"
        Path("output/.hydra/config.yaml").write_text(config)
    assert start(program("dlio_postprocessor"), "-bs", 9, "--do-eval", "True").finish().code == 0
    text = Path("output/DLIO_default_report.txt").read_text()

    def first(label):
        return re.search(rf"{re.escape(label)}: +(\S+)", text)[1]

    assert (first("Num Ranks"), first("Batch size (per rank)"), first("Duration (s)")) == ("2", "4", "7.44")
    assert float(first("Samples/s")) == pytest.approx((64 / 3.2606 + 64 / 2.4883) / 2, abs=0.01)
    assert float(first("MB/s (derived from Samples/s)")) == pytest.approx(
        float(first("Samples/s")) / 256, abs=0.01
    )
    waits_s = [sum(strict(f"output/{rank}_output.json")["1"]["load"]["block1"]) for rank in (0, 1)]
    assert first("Avg loading time / rank (s)") == f"{statistics.mean(waits_s):.2f}"
    assert all(
        word in text
        for word in ("trainmark", "Epoch 2", "Block 1", "Checkpoint 1", "Eval", "vda R IOPS", "n/a")
    )


@pytest.mark.parametrize("damage", ["", "{", "[]", '{"1": {"start": 5}}'])
def test_the_post_processor_names_a_damaged_file(call, damage):
    assert "holds no RANK_output.json" in call(command=dlio._postprocess)[2]
    copy_writable(DLIO / "sample-output", "output")
    Path("output/0_per_epoch_stats.json").write_text(damage)
    code, _, err = call(command=dlio._postprocess)
    assert code == 1 and "0_per_epoch_stats.json" in err


def test_mlpstorages_command_lines_under_mpiexec(mpiexec):
    data = [
        "dataset.num_files_train=28",
        "dataset.record_length_bytes=40000",
        "dataset.record_length_bytes_stdev=8000",
    ]
    data += ["dataset.data_folder=data/unet3d"]
    training = ["train.computation_time=0.01", "model.model_size_bytes=4096"]
    llama = ["model.num_layers=2", "model.transformer.hidden_size=64", "model.transformer.ffn_hidden_size=64"]
    llama += [
        "model.transformer.vocab_size=64",
        "checkpoint.time_between_checkpoints=0",
        "checkpoint.mode=subset",
    ]
    llama += ["model.parallelism.data=8", "checkpoint.checkpoint_folder=saved/llama3-70b"]
    for folder in ("train", "valid", "test"):
        Path("data/unet3d", folder).mkdir(parents=True)
    for name, pairs in (("unet3d_datagen", data), ("unet3d_h100", data + training), ("llama3_70b", llama)):
        words = [f"workload={name}", f"++hydra.run.dir={name}", "++hydra.output_subdir=dlio_config"]
        command = mpiexec(*words, *(f"++workload.{pair}" for pair in pairs), MLPERF).finish()
        assert command.code == 0 and command.err.count("Running trainmark") == 1, command.err
        assert trainmark.load(name).settings["ranks"] == 2
        overrides = yaml.safe_load(Path(name, "dlio_config/overrides.yaml").read_text())
        assert overrides == [words[0], *(f"++workload.{pair}" for pair in pairs)]
    assert len(list(Path("data/unet3d/train").iterdir())) == 28
    assert strict("unet3d_h100/summary.json")["num_accelerators"] == 2
    assert len(strict("unet3d_h100/1_output.json")["5"]["proc"]["block1"]) == 2
    assert set(files_in("checkpoints")) == {"unet3d/global_epoch5_step3/model_states-0.pt"}
    assert (
        len(files_in("saved")) == 10 * 4
        and strict("llama3_70b/summary.json")["metric"]["load_checkpoint_io_mean_GB_per_second"] > 0
    )
    assert {rule.name for rule in trainmark.load("unet3d_h100").rules} >= {
        "mlperf_dataset_size",
        "mlperf_threshold",
    }


def test_a_misspelt_part_of_a_time_leaves_the_time(call):
    words = ["++workload.train.computation_time.meen=5", "++workload.workflow.query=train.computation_time"]
    _, out, err = call(*words, command=dlio._query)
    assert out == "1.0\n" and "IGNORED" in err


def test_trainmark_io_under_mpiexec_is_one_job(mpiexec):
    command = mpiexec(*words(generate=True, workflow__train=False), "-o", "out", name="trainmark").finish()
    assert command.code == 0 and trainmark.load("out").settings["ranks"] == 2


def test_a_refusal_under_mpiexec_is_said_once(mpiexec):
    command = mpiexec("workload=nothing").finish()
    assert command.code == 1 and command.err.count("there is no workload") == 1
    command = mpiexec(wrapper=["sh", "-c", '"$0" hydra.run.dir=$PMI_RANK; exit $?']).finish()
    assert command.code == 1 and "got other arguments than rank 0" in command.err


@pytest.mark.parametrize("victim", ["rank", "follower"])
def test_ranks_keep_their_cores_under_mpiexec_and_a_loss_ends_all(mpiexec, victim):
    cpus = sorted(os.sched_getaffinity(0))
    binding = ["sh", "-c", f'exec taskset -c $((PMI_RANK ? {cpus[-1]} : {cpus[0]})) "$0" "$@"']
    command = mpiexec(*QUICK, "workload.train.epochs=1000", wrapper=binding)
    wait_for(lambda: Path("out/result.json").exists() and trainmark.load("out").select("steps", epoch=1))
    follower, _, rank = sorted(
        (each for each in command.family() if each.environ().get("PMI_RANK") == "1"),
        key=lambda each: len(each.parents()),
    )
    assert rank.cpu_affinity() == cpus[-1:] and trainmark.load("out").system.hosts[0].cores == min(
        2, len(cpus)
    )
    psutil.Process.send_signal(*((rank, signal.SIGKILL) if victim == "rank" else (follower, signal.SIGTERM)))
    assert command.finish().code == (1 if victim == "rank" else 143) and "Traceback" not in command.err
    assert trainmark.load("out").status == ("failed" if victim == "rank" else "interrupted")
    assert victim == "follower" or "rank 1 failed" in command.err
