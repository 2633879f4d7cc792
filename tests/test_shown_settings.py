"""Each help page and each report shows the settings that matter to it, and says where the others are."""

import re

import pytest
import reports
from reports import stored, text_of

from trainmark import all_settings, registry
from trainmark.core import keys
from trainmark.declarations import Declarations
from trainmark.report import markdown
from trainmark.report.html.page import render
from trainmark.report.settings import shown_settings
from trainmark.workload.schema import Workload


@pytest.fixture
def listed(cli_here):
    def listed(line):
        done = cli_here(*line.split())
        assert done.code == 0, done.err
        return dict(re.findall(r"^  ([\w.]+)=(\S*)", done.out, re.MULTILINE))

    return listed


@pytest.mark.parametrize(
    ("command", "shown", "hidden"),
    [
        ("validate", "model step_time skip targets.recovery_time", "ops budget mtbf mlp.width"),
        ("tune", "budget bucket_size compression accumulate", "scenarios ops skip"),
        ("accept", "budget accelerator targets.gemm", "model seed health.sysfs"),
        ("run breakdown", "parallel.cp accumulate", "tolerance ops"),
        ("run", "model batch_size", "ops link_size scenarios"),
        ("run links", "link_size", "model ops"),
        ("run -n 2 trainmark:links collectives", "link_size ops max_size", "model"),
        ("run rehearsal", "mtbf checkpoint_every model", "ops scenarios"),
        ("io", "dataset.data_folder reader.cache train.computation_time", "model.parallelism.tensor"),
    ],
)
def test_help_lists_the_usual_settings_of_its_command(listed, command, shown, hidden):
    found = listed(f"{command} --help")
    assert set(shown.split()) <= found.keys() and not found.keys() & set(hidden.split()) and len(found) <= 22


def test_help_all_lists_every_setting_that_is_read_with_its_default(listed, cli_here):
    shown = listed("run --help-all")
    assert shown.keys() == all_settings.fields().keys() and list(shown)[:2] == ["model", "strategy"]
    assert (shown["step_time"], shown["tolerance"], shown["max_size"]) == ("200ms", "10%", "128MiB")
    del shown["ops"]  # it is continued on the next line
    assert all_settings.build(keys.parse_assignments(map("=".join, shown.items()))) == all_settings.build({})
    assert "mlp.width" in listed("tune --help-all") and "ops" not in listed("tune --help-all")
    assert "model.parallelism.tensor" in listed("io --help-all")
    assert "--help-all" in cli_here("io", "--help").out


def test_the_usual_keys_exist():
    for benchmark in map(registry.built_in, registry.WITH_SETTINGS):
        assert all(all_settings.is_read(key, benchmark) for key in benchmark.usual)
        assert set(benchmark.usual) <= all_settings.fields().keys()
    assert set(all_settings.USUAL_MODEL_KEYS) <= all_settings.fields().keys()
    assert set(all_settings.USUAL_WORKLOAD_KEYS) <= keys.dotted(Workload().model_dump(mode="json")).keys()


@pytest.mark.parametrize("kind", reports.KINDS)
def test_a_report_lists_few_settings(kind):
    assert 5 < sum(map(len, shown_settings(Declarations(stored(kind))).values())) <= 32


@pytest.mark.parametrize("show", [markdown.render, lambda result: text_of(render(result))])
def test_a_report_gives_the_changed_settings_first_and_none_that_nothing_read(show):
    result = stored("validate")
    changes = {"model": "mlp", "seed": 7, "link_size": 4096, "cnn": {"width": 3}}
    text = show(result.model_copy(update={"settings": result.settings | changes}))
    changed, usual = re.search("Changed from(.*)At their defaults(.*)holds all", text, re.DOTALL).groups()
    assert re.search("model.mlp.*seed.7", changed) and "mlp.width" in usual and "batch_size" in usual
    assert not re.search("link_size|cnn|tensor_count|inject", changed + usual)
