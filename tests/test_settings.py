import codecs
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from plans import fitted_plan
from support import TINY

import trainmark
from trainmark import UsageError, all_settings
from trainmark.core import keys
from trainmark.core.settings import Settings
from trainmark.runner.plan import plan_benchmarks


def plan(*words, names=None, config=None, quick=False, gpus=0):
    return fitted_plan(plan_benchmarks(names, keys.parse_assignments(words), config, quick=quick), gpus)


def from_file(data, *words, **options):
    Path("c.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return plan(*words, config=Path("c.yaml"), **options).settings


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("bucket_size=4MB", 4_000_000),
        ("bucket_size=4MiB", 4_194_304),
        ("bucket_size=4M", 4_194_304),
        ("bucket_size=1e6", 1_000_000),
        ("bucket_size=none", None),
        ("steps=1e2", 100),
        ("step_time=20ms", 0.02),
        ("duration=2min", 120),
        ("duration=3", 3),
        ("strategy=FSDP", "fsdp"),
        ("model=MLP", "mlp"),
        ("tensor_dims=[3, 4]", (3, 4)),
        ("tensor_dims=3,4", (3, 4)),
        ("skip=[recovery]", ("recovery",)),
        ("skip=Recovery", ("recovery",)),
    ],
)
def test_values_are_read_as_people_write_them(word, expected):
    assert getattr(plan(word).settings, word.partition("=")[0]) == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["batchsize=8"], "did you mean batch_size"),
        (["slow_rank=1"], "did you mean inject.slow_rank"),
        (["batch_size=0"], "batch_size=0: must be at least 1"),
        (["batch_size=-2"], "batch_size=-2: must be at least 1"),
        (["steps=2.5"], "whole number"),
        (["step_time=nan"], "step_time=nan: must be a time"),
        (["step_time=4MB"], "must be a time"),
        (["step_time=200"], "bare number is seconds"),
        (["targets.scaling_efficiency=85"], "at most 1"),
        (["targets=0.5"], "is a section"),
        (["strategy=zero"], "must be ddp, fsdp or zero1"),
        (["model=resnet"], "hf:NAME"),
        (["steps"], "not KEY=VALUE"),
        (["steps="], "has no value"),
        (["ranks=0"], "at least 1"),
        (["tensor_dims=[3,"], "not valid YAML"),
        (["inject.slow_rank=1"], "give both"),
        (["inject.slow_rank=8", "inject.slow_by=0.1"], "at most 7"),
        (["scenarios=4:4"], "cannot lose rank 4"),
        (["mode=strong", "batch_size=12"], "multiple of 8"),
        (["strategy=fsdp", "bucket_size=1MB"], "needs strategy=ddp"),
        (["skip=scaling,gradient-sync,memory,recovery,sustained"], "every benchmark"),
        (["device=cuda"], "none was found"),
    ],
)
def test_bad_settings_are_refused_by_name(words, message):
    with pytest.raises(UsageError, match=message) as refusal:
        plan(*words)
    assert "\n" not in str(refusal.value)


@given(
    st.sampled_from(list(all_settings.fields())),
    st.text("019.e-+[]{},:'\" msMiB%*&", max_size=9),
)
def test_any_text_is_accepted_or_refused_and_never_crashes(key, text):
    try:
        settings = plan(f"{key}={text}").settings
    except UsageError as error:
        assert str(error)
    else:
        assert all_settings.build(keys.dotted(settings.model_dump(mode="json"))) == settings


def test_the_defaults_that_help_shows_can_be_typed_back():
    words = [f"{key}={keys.show(field.default)}" for key, field in all_settings.fields().items()]
    assert all_settings.build(keys.parse_assignments(words)) == all_settings.build({})


def test_the_last_key_wins_over_the_file_and_the_file_over_quick():
    settings = from_file("steps: 7\nseed: 1\n", "seed=2", "seed=3", quick=True)
    assert (settings.steps, settings.seed) == (7, 3)
    assert settings.duration < Settings().duration


def test_quick_keeps_every_size_scenario_and_benchmark():
    quick, full = plan(quick=True), plan()
    assert quick.settings.steps < full.settings.steps
    assert (quick.settings.ranks, quick.settings.scenarios) == (full.settings.ranks, full.settings.scenarios)
    assert list(quick.benchmarks) == list(full.benchmarks)


CLEAN = "steps: 7\nfault: hang\nscenarios: [4:1, 8:2+5]\ntargets:\n  memory_imbalance: 0.2\n"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("7", '"7"').replace("hang", "Hang").replace("0.2", "20%"),
        CLEAN.replace("targets:\n  ", "targets.") + "inject:\n  # slow_rank: 1\n",
        CLEAN.replace("[4:1, 8:2+5]", "\n- {ranks: 4, failed: 1}\n- [8, [5, 2]]"),
    ],
)
def test_a_file_as_people_save_it_equals_a_clean_one(data):
    assert from_file(data) == from_file(CLEAN) != plan().settings


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{level + 1}: &a{level + 1} [{', '.join([f'*a{level}'] * 9)}]\n" for level in range(12)
)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("steps: 1\nseed: 2\nsteps: 3\n", "steps twice, on lines 1 and 3"),
        ("targets.recovery_time: 1\ntargets:\n  recovery_time: 2\n", "set twice"),
        (BOMB, "aliases"),
        ("a: " + "[" * 500 + "]" * 500, "nested"),
        ("a: &a [*a]", "alias"),
        ('model: "\\UFFFFFFFF"', "escape"),
        ("- steps\n", "key: value"),
        ("steps: 1\n---\nsteps: 2\n", "second document"),
        ("steps: [1\n", "line 2"),
        ("steps:\u00a03\nwarmup: 1\n", "line 1 has the space U.00A0"),
        (b"\x00\x01\x02", "not a text file"),
        ("#" * 200_000, "limit"),
        ("steps: !!python/object/apply:os.getpid []\n", "whole number"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_files_are_refused(data, message):
    with pytest.raises(UsageError, match=message):
        from_file(data)


@pytest.mark.parametrize(
    ("ranks", "names", "sizes"),
    [
        ("6", None, (1, 2, 4, 6)),
        ("4,2", ["scaling"], (1, 2, 4)),
        ("[4]", ["scaling"], (1, 4)),
        ("4", ["memory"], (4,)),
    ],
)
def test_sizes(ranks, names, sizes):
    assert plan(f"ranks={ranks}", names=names).settings.ranks == sizes


@pytest.mark.parametrize(
    ("gpus", "sizes", "scenarios"),
    [
        (1, (1,), "1:0"),
        (2, (1, 2), "2:1 2:0"),
        (4, (1, 2, 4), "4:1 4:1+2 4:0"),
        (6, (1, 2, 4, 6), "4:1 6:2+5 4:0"),
    ],
)
def test_the_defaults_shrink_to_the_gpus_and_say_so(gpus, sizes, scenarios):
    fitted = plan(gpus=gpus)
    assert (fitted.settings.device, fitted.settings.ranks) == ("cuda", sizes)
    assert " ".join(map(str, fitted.settings.scenarios)) == scenarios
    assert f"{gpus} GPU" in fitted.warnings[0] and "shrank" in fitted.warnings[1]


def test_eight_gpus_change_nothing_and_none_means_emulation():
    assert plan(gpus=8).warnings == ()
    assert plan(gpus=0).settings.device == "emulated"


@pytest.mark.parametrize("word", ["ranks=4", "scenarios=4:1"])
def test_what_the_user_asked_for_never_shrinks(word):
    with pytest.raises(UsageError, match="4 ranks need a GPU each, but 2 GPUs found"):
        plan(word, gpus=2)


@pytest.mark.parametrize(
    ("words", "warning"),
    [
        (["mlp.width=8"], "mlp.width has no effect"),
        (["model=mlp", "device=cpu", "step_time=1s"], "step_time has no effect"),
        (["recompute=full"], "recompute has no effect"),
        (["model=mlp", "device=cpu", "attention=plain"], "attention has no effect"),
        (["fault=hang"], "fault has no effect"),
        (["precision=bf16"], "precision has no effect"),
        (["targets.recovery_time=1"], "it is for recovery"),
        (["inject.sync_delay=1ms"], "planted"),
    ],
)
def test_settings_that_would_mislead_are_pointed_out(words, warning):
    [found] = plan(*words, names=["scaling"]).warnings
    assert warning in found


@pytest.mark.parametrize("key", ["compression", "balance"])
def test_null_in_a_file_is_the_choice_none(key):
    assert getattr(from_file(f"{key}: null"), key) == "none"


@pytest.mark.ranks
def test_a_short_warm_up_is_pointed_out():
    result = trainmark.run("scaling", ranks=1, steps=2, warmup=0, **TINY)
    assert any("start-up work" in each for each in result.warnings)
