"""Make a plan from the names and keys that the user typed, and check all that needs no torch or hosts."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel

from trainmark import all_settings, registry
from trainmark.all_settings import TARGETS
from trainmark.benchmarks.base import Benchmark, Plan
from trainmark.benchmarks.scorecard import SCORECARD
from trainmark.core import keys
from trainmark.core.errors import UsageError
from trainmark.core.llm_settings import refuse_dp
from trainmark.core.plug_ins import BUILT_IN_PREFIX
from trainmark.core.settings import QUICK
from trainmark.parallel import accelerators


def plan_benchmarks(
    names: Sequence[str] | None, values: Mapping[str, object], config: Path | None, *, quick: bool
) -> Plan:
    """No `names` means the scorecard of `validate`, which is always made of built-ins."""
    if names is not None and not names:
        raise UsageError(f"name a benchmark to run: {', '.join(registry.RUNNABLE)}")
    plug_ins = {name: registry.load_plug_in(name) for name in names or () if registry.is_plug_in(name)}

    benchmarks: dict[str, Benchmark] = {}
    for name in names or SCORECARD:
        plain = name.removeprefix(BUILT_IN_PREFIX)
        benchmarks |= (
            {name: plug_ins[name]}
            if name in plug_ins
            else {_name_of(plain, plug_ins): registry.built_in(plain)}
        )
    return _plan(benchmarks, plug_ins, values, config, quick=quick, is_scorecard=names is None)


def plan_command(name: str, values: Mapping[str, object], config: Path | None, *, quick: bool) -> Plan:
    """Plan a built-in that only a command of its own runs."""
    return _plan({name: registry.built_in(name)}, {}, values, config, quick=quick, is_scorecard=False)


def _plan(
    benchmarks: dict[str, Benchmark],
    plug_ins: Mapping[str, Benchmark],
    values: Mapping[str, object],
    config: Path | None,
    *,
    quick: bool,
    is_scorecard: bool,
) -> Plan:
    models = {
        name: each.options for name, each in benchmarks.items() if each.options and not each.top_level_keys
    }
    limits = _limits_of(plug_ins)
    typed = keys.overlay(keys.read_config(config) if config else {}, values)
    given, for_plug_ins = _sort_keys(typed, benchmarks, plug_ins, models, limits)
    defaults: dict[str, object] = dict(QUICK) if quick else {}
    for benchmark in benchmarks.values():
        defaults |= all_settings.own_defaults(benchmark, quick=quick)
    settings = all_settings.build(defaults | _without_hf_shape(given))
    turned_off = dict(settings)["skip"] if is_scorecard else ()
    if not (benchmarks := {name: each for name, each in benchmarks.items() if name not in turned_off}):
        raise UsageError("skip leaves out every benchmark; keep at least one")
    options = {
        name: keys.build(
            model, for_plug_ins if name in plug_ins else given, f"{name.removeprefix(BUILT_IN_PREFIX)}."
        )
        for name, model in models.items()
    }
    known = accelerators.catalogue(settings.catalogue)
    return Plan(
        "validate" if is_scorecard else "+".join(benchmarks).replace(":", "-"),
        benchmarks,
        settings.model_copy(update={"skip": turned_off}),
        options=options,
        given=given,
        plug_ins=tuple(plug_ins),
        plug_in_limits=dict(keys.build(limits, for_plug_ins, TARGETS)),
        scored={_name_of(name, plug_ins): registry.built_in(name) for name in SCORECARD},
        turned_off=turned_off,
        catalogue=known,
        accelerator=None if settings.accelerator is None else accelerators.named(known, settings.accelerator),
        preload=all_settings.modules(),
        packages=("torch", "transformers") if settings.model.startswith("hf:") else ("torch",),
        warnings=("skip has no effect: it is for validate.",) if not is_scorecard and "skip" in given else (),
    )


def _name_of(built_in: str, plug_ins: Collection[str]) -> str:
    return BUILT_IN_PREFIX + built_in if built_in in plug_ins else built_in


def _without_hf_shape(given: dict[str, object]) -> dict[str, object]:
    """The llm. keys of an hf: model are checked with the rest of its shape, once its config has been read."""
    if not str(given.get("model")).strip().lower().startswith("hf:"):
        return given
    return {key: value for key, value in given.items() if not key.startswith("llm.")}


def _limits_of(plug_ins: Mapping[str, Benchmark]) -> type[BaseModel]:
    targets = [target for each in plug_ins.values() for target in each.targets]
    names = [each.metric.name for each in targets]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"{TARGETS}{twice[0]} is the target of two plug-ins; run them one at a time")
    return all_settings.limits_model(targets)


def _sort_keys(
    typed: Mapping[str, object],
    benchmarks: Mapping[str, Benchmark],
    plug_ins: Collection[str],
    models: Mapping[str, type[BaseModel]],
    limits: type[BaseModel],
) -> tuple[dict[str, object], dict[str, object]]:
    """Divide the keys into the built-ins' and the plug-ins', and refuse unknown ones.

    A plug-in of this run keeps its keys. A built-in key with the same name is then `trainmark:KEY`.
    """
    built_in_keys = list(all_settings.fields())
    plug_in_keys = [key for key, _ in keys.fields(limits, TARGETS)]
    for name, model in models.items():
        own = [key for key, _ in keys.fields(model, f"{name.removeprefix(BUILT_IN_PREFIX)}.")]
        (plug_in_keys if name in plug_ins else built_in_keys).extend(own)
    sections = tuple(f"{name}." for name in models if name in plug_ins)

    def is_taken(key: str) -> bool:
        return key in plug_in_keys or key.startswith(sections)

    def spelled(key: str) -> str:
        return BUILT_IN_PREFIX + key if is_taken(key) else key

    for_plug_ins = {key: value for key, value in typed.items() if is_taken(key)}
    given = {key.removeprefix(BUILT_IN_PREFIX): value for key, value in typed.items() if not is_taken(key)}
    refuse_dp(given)
    checked = {spelled(key): value for key, value in given.items() if not _is_open(key, benchmarks)}
    keys.refuse_unknown(checked | for_plug_ins, [*map(spelled, built_in_keys), *plug_in_keys])
    return keys.without_nulls(given, all_settings.fields()), for_plug_ins


def _is_open(key: str, benchmarks: Mapping[str, Benchmark]) -> bool:
    """Whether the key is in a section that a benchmark of this run parses itself."""
    for name in registry.RUNNABLE:
        benchmark = registry.built_in(name)
        if (section := benchmark.open_section) and key.startswith(section):
            if benchmark not in benchmarks.values():
                raise UsageError(f"{key} is for {name}; trainmark {section[:-1]} takes it without {section}")
            return True
    return False
