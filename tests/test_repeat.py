"""The command at the end of a report gives the settings of its run."""

import html
import json
import re
import shlex
from pathlib import Path

import pytest
import workloads
from plans import fitted_plan
from reports import stored
from support import TINY_WORDS

import trainmark
from trainmark.cli import measuring
from trainmark.declarations import Declarations
from trainmark.report import repeat
from trainmark.report.html.page import render
from trainmark.runner.recorder import Recorder

WORKLOAD = """
framework: pytorch
workflow: {checkpoint: true}
model: {model_size_bytes: 4096}
dataset: {format: npy, num_files_train: 64}
reader: {batch_size: 4}
train: {computation_time: {type: uniform, min: 0.1, max: 0.3}}
"""


def command_of(result):
    return repeat.command(Declarations(result))


@pytest.fixture
def planned(cli_here, monkeypatch):
    """The result with which a command would begin, without starting a rank."""
    Path("my job.yaml").write_text(WORKLOAD)
    results = []

    def measure(plan, *_, **__):
        recorder = Recorder()
        recorder.begin(fitted_plan(plan), stored("validate").system)
        results.append(recorder.make_result("running"))
        return 0

    def planned(line):
        done = cli_here(*shlex.split(line.removeprefix("trainmark ")))
        assert done.code == 0, done.err
        return results.pop()

    monkeypatch.setattr(measuring, "measure", measure)
    return planned


@pytest.mark.ranks
@pytest.mark.parametrize(
    "words",
    [["run", "memory", "-n", "1", *TINY_WORDS], workloads.words(generate=True, folder="it's <a> $HOME")],
)
def test_running_the_command_in_a_report_gives_the_same_settings(cli_here, words):
    cli_here(*words, "-o", "first")
    line = re.search('id="command">(.*?)</pre>', Path("first/report.html").read_text(encoding="utf-8"))[1]
    cli_here(*shlex.split(html.unescape(line))[1:], "-o", "second")
    first, second = trainmark.load("first"), trainmark.load("second")
    assert (second.status, second.settings) == ("complete", first.settings)


@pytest.mark.parametrize(
    "line",
    [
        "validate",
        "validate --quick -n 3 skip=[memory] mode=strong batch_size=66 step_time=0.12345678901234568",
        "run recovery -n 1,2",
        "run recovery scenarios=[3:0+2,2:1] fault=hang",
        "run memory recovery -n 2 scenarios=4:1,8:2+5,4:0",
        "run scaling -n 1 'model=my net.py:build' inject.slow_rank=0 inject.slow_by=0",
        "run collectives links -n 2 ops=[barrier] dtype=[int8,bf16] size_step=1MB",
        "tune -n 2 bucket_size=1M budget=1min",
        "run rehearsal -n 2 mtbf=none io.reader.preprocess_time=1ms",
        "run rehearsal -n 2 batch_size=8",
        "run rehearsal -n 2 'workload=my job.yaml'",
        "run rehearsal -n 2 workload=unet3d_h100 step_time=0.2 batch_size=64 io.train.seed=1",
        "run memory rehearsal -n 2 workload=unet3d_h100",
        "io 'my job.yaml' reader.batch_size=1 train.computation_time=0.5 framework=tensorflow",
        "io 'my job.yaml' framework=tensorflow reader.data_loader=pytorch",
        "io default train.computation_time={type:gamma,shape:2,scale:1ms} evaluation.eval_time.stdev=1ms",
        "io default -n 4 --find-max inject.slow_rank=1 inject.slow_by=0 'model.name=\"[a] b\"'",
        "io resnet50_h100 --find-max reader.transfer_size=none profiling.iostat_devices=[sda,sdb]",
    ],
)
def test_the_settings_come_back(planned, line):
    first = planned(line)
    command, _ = command_of(first)
    second = planned(command)
    assert (second.benchmarks, second.settings) == (first.benchmarks, first.settings)
    assert command.split()[1] == line.split()[0]


def test_only_what_differs_is_given(planned):
    line = "trainmark io unet3d_h100 -n 2 reader.batch_size=3"
    assert command_of(planned(line)) == (line, [])
    assert command_of(planned("validate"))[0] == "trainmark validate -n 1,2,4,8 --device emulated"


def test_a_workload_whose_file_is_gone_is_spelled_out(planned):
    first = planned("io 'my job.yaml'")
    Path("my job.yaml").unlink()
    command, [remark] = command_of(first)
    assert planned(command).settings == first.settings | {"workload": "default"} and "my job.yaml" in remark


def test_a_secret_stays_redacted(planned):
    result = planned("io default storage.storage_options.secret_access_key=hunter2hunter2")
    command, [remark] = command_of(result)
    assert f"secret_access_key={json.dumps('[redacted]')}" in command and "secrets" in remark
    assert "hunter2" not in render(result)
