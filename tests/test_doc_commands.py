"""Every trainmark command that the docs show is run, page by page, with settings added that make it small.

So are those that the first release's docs showed, whose code blocks are kept in data/released-docs.
A launcher's own words are left off: test_launchers.py runs those. An object store's command is only planned.
"""

import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
from support import COMMANDS, ROOT, SMALL_MODELS
from workloads import LLAMA

import trainmark
from trainmark import all_settings, registry
from trainmark.cli import dlio
from trainmark.core import keys
from trainmark.core.llm_settings import LLM_MODELS
from trainmark.parallel import refusals

pytestmark = pytest.mark.ranks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RELEASED = sorted((ROOT / "tests" / "data" / "released-docs").iterdir())
DLIO = {
    "dlio_benchmark": dlio.benchmark,
    "dlio_benchmark_query": dlio.query,
    "dlio_postprocessor": dlio.postprocessor,
}
START = re.compile(r"(?:^| )(trainmark|dlio_\w+|examples/torchrun.sh \S+ \S+|examples/slurm.sbatch) (.*)")
EXAMPLE = "examples/slow_training.py"
TRAINING = {
    "ranks": 2,
    "device": "emulated",
    "step_time": "2ms",
    "tensor_dims": [8, 8],
    "steps": 2,
    "warmup": 2,
    "duration": "50ms",
    "budget": "60s",
    "scenarios": "2:1",
    "max_size": "1M",
    "link_size": "1K",
    **keys.flatten(SMALL_MODELS["transformer"] | SMALL_MODELS["cnn"]),
}
LLM = {
    **{f"llm.{key}": 2 for key in ("layers", "heads", "kv_heads")},
    **{f"llm.{key}": 8 for key in ("hidden", "ffn", "vocab")},
    **{f"parallel.{axis}": 1 for axis in ("tp", "pp", "cp", "ep")},
    "sequence_length": 8,
}
DATA = {
    "workflow.generate_data": True,
    "dataset.data_folder": "data",
    "dataset.num_files_train": 16,
    "dataset.num_samples_per_file": 1,
    "dataset.record_length_bytes": 1024,
    "dataset.record_length_bytes_stdev": 0,
    "dataset.record_length_bytes_resize": 0,
    "model.model_size": 1024,
    "reader.batch_size": 1,
    "reader.read_threads": 1,
    "reader.data_loader": "native",
    "train.epochs": 1,
    "train.total_training_steps": 4,
    "train.computation_time": "1ms",
    "evaluation.eval_time": "1ms",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def commands(page):
    questions = re.findall(r"^\| \[[^|]*\?\][^|]*\| `([^`]*)`", page.read_text(), re.M)
    return commands_in([*questions, *blocks(page, "sh")])


def commands_in(scripts):
    lines = (line for script in scripts for line in script.replace("\\\n", " ").splitlines())
    found = (START.search(line.partition(" #")[0]) for line in lines if not line.startswith(".venv"))
    return [(each[1], shlex.split(re.split(r" [>|]", each[2])[0])) for each in found if each]


def expanded(words):
    return [str(each) for word in words for each in (sorted(Path().glob(word)) if "/*" in word else [word])]


def assignments(values, prefix=""):
    return [f"{prefix}{key}={keys.show(value)}" for key, value in values.items()]


def llm_made_small(words):
    """The layout as it is shown must divide its ranks. It then runs with two data-parallel ranks."""
    given = keys.parse_assignments(word for word in words if "=" in word)
    if given.get("model") not in LLM_MODELS:
        return []
    shown = all_settings.build({key: given[key] for key in given.keys() & all_settings.fields().keys()})
    assert refusals.why_not(shown, 2 * shown.parallel.model_ranks * shown.parallel.ep) is None
    return assignments(LLM | ({"accumulate": 1} if "accumulate" in given else {}))


def profile_made_small(words):
    """The example runs as a single rank. A command that stands for the reader's own does nothing."""
    if "--traces" in words:
        Path("traces").mkdir()
        Path("traces/0.json").write_text('[{"cat": "kernel", "name": "gemm", "ts": 0, "dur": 1}]')
        return words
    if "--from" in words:
        words[words.index("--from") + 1] = str(ROOT / "tests" / "data" / "reports" / "network")
    own, job = words[: words.index("--") + 1], words[words.index("--") + 1 :]
    if EXAMPLE not in job:
        return [*own, "true"]
    alone = ["env", "RANK=0", "WORLD_SIZE=1", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=0", sys.executable]
    return [*own, *alone, ROOT / EXAMPLE, *job[job.index(EXAMPLE) + 1 :], "--steps=2"]


def made_small(words):
    """A count that -n gives would win over a key."""
    if words[0] in ("compare", "history"):
        return [*words, "--exit-zero"]
    if words[0] == "profile":
        return profile_made_small(words)
    if words[0] == "accept":
        return [*words, "duration=50ms", "-n2", "--exit-zero"]
    if "--help" in words or "--plan" in words or words[0] not in ("validate", "run", "tune", "io"):
        return words
    if words[0] != "io":
        more = assignments(DATA, "io.") * ("rehearsal" in words)
        more += ["accumulate=1", "compression=none"] * (words[0] == "tune")
        more += llm_made_small(words)
        return [*words, *assignments(TRAINING), *more, "-n2", "--exit-zero"]
    if any("s3://" in word for word in words):
        return [*words, "--plan"]
    if words[1].startswith("llama"):
        alone = {"model.parallelism.tensor": 1, "model.parallelism.pipeline": 1}
        return [*words, *assignments(LLAMA | alone), "-n2"]
    return [*words, *assignments(DATA), "-n2", "--exit-zero"]


@pytest.fixture
def users_files(page, tmp_path, monkeypatch):
    """What the docs take a reader to have, and their example plug-ins as pip would install them."""
    Path("my_net.py").write_text((ROOT / "tests" / "own_models.py").read_text() + "\nbuild = plain\n")
    Path("conf/workload").mkdir(parents=True)
    for name in ("my_job.yaml", "conf/workload/my_job.yaml"):
        Path(name).write_text("framework: pytorch\ndataset: {format: npz}\n")
    for block in blocks(page, "csv"):
        Path("runs.csv").write_text(block)
    (info := tmp_path / "site" / "my_plug_ins-1.dist-info").mkdir(parents=True)
    page = (page.parent if page in RELEASED else ROOT / "docs") / "plugins.md"
    for block in blocks(page, "python"):
        (info.parent / block.split()[1]).write_text(block)
    groups = tomllib.loads(blocks(page, "toml")[0])["project"]["entry-points"]
    lines = (f"[{group}]\n{name} = {where}\n" for group in groups for name, where in groups[group].items())
    (info / "entry_points.txt").write_text("".join(lines))
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-plug-ins\nVersion: 1\n")
    monkeypatch.syspath_prepend(info.parent)


def pages_with_new_commands():
    """A released page is left out if a page of today has the same commands. Plug-ins' code differs too."""
    today = list(map(commands, PAGES))
    changed = [page for page in RELEASED if commands(page) not in today or page.name == "plugins.md"]
    return list(filter(commands, [*PAGES, *changed]))


@pytest.mark.parametrize("page", pages_with_new_commands(), ids=lambda page: str(page.relative_to(ROOT)))
@pytest.mark.usefixtures("users_files")
def test_the_commands_of_a_page_run(page, cli_here, monkeypatch, capfd):
    earlier_runs = dict.fromkeys(["reports.md", "exports.md"], ("runs/tonight",))
    for folder in (earlier_runs | {"README.md": ("baseline", "tonight")}).get(page.name, ()):
        trainmark.run("scaling", out=folder, report=page.name != "reports.md", **TRAINING)
    for name, words in commands(page):
        if name in DLIO:
            small = assignments(DATA, "++workload.") * (name == "dlio_benchmark")
            monkeypatch.setattr(
                sys, "argv", [name, *small, *words] if "-cd" in words else [name, *words, *small]
            )
            with pytest.raises(SystemExit) as ending:
                DLIO[name]()
            assert ending.value.code == 0, (words, capfd.readouterr().err)
        else:
            done = cli_here(*made_small(expanded(words)))
            # What doctor finds depends on the host.
            assert done.code in ((0, 1) if words == ["doctor"] else (0,)), (words, done.err)
    for saved in Path().glob("**/result.json"):
        assert trainmark.load(saved).status == "complete"
        assert page.name == "dlio.md" or "hydra_log" in saved.parts or saved.with_name("report.html").exists()


@pytest.mark.parametrize("name", [*COMMANDS, *(f"run {each}" for each in registry.RUNNABLE)])
def test_a_help_page_has_examples_that_work(name, cli_here):
    """Those that a page of the docs shows too have been run with that page."""
    text = cli_here(*name.split(), "--help").out
    assert max(map(len, text.splitlines())) <= 80
    shown = commands_in(re.findall(r"^Examples?:\n(.*?)(?:\n\n|\Z)", text, re.S | re.M))
    assert shown
    if name in ("report", "compare", "history"):
        for folder in ("baseline", "tonight", "first-store", "second-store", "nights/1"):
            shutil.copytree(ROOT / "tests" / "data" / "reports" / "io", folder)
    if name == "plan":
        shutil.copytree(ROOT / "tests" / "data" / "reports" / "network", "accepted")
    documented = [each for page in PAGES for each in commands(page)]
    for _, words in (each for each in shown if each not in documented and name != "run"):
        done = cli_here(*made_small(expanded(words)))
        assert done.code == 0, (words, done.err)
