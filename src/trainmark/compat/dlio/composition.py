"""Build a workload from DLIO's command line, and the configuration that DLIO saves with its results."""

import contextlib
import operator
import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, cast

import yaml

from trainmark.compat.dlio.overrides import Config, Override, merged
from trainmark.core import keys
from trainmark.core.errors import UsageError, nearest
from trainmark.core.keys import TIME_KEYS
from trainmark.core.secrets import REDACTED
from trainmark.core.yamlfile import Tree, read_yaml
from trainmark.workload.names import (
    CLASS_KEYS,
    FORK_KEYS,
    RENAMED,
    WITHOUT_EFFECT,
    current_name,
    current_names,
    holds_secret,
)
from trainmark.workload.reading import (
    REFERENCE,
    WorkloadRequest,
    build_workload,
    is_file,
    is_folder,
    keys_of,
    presets,
    replaced_by_patterns,
    resolve,
)
from trainmark.workload.schema import Workload

_RUN_FOLDER = "hydra_log/${workload.model.name}/${now:%Y-%m-%d-%H-%M-%S}"
_OWN_KEYS = ("workflow.query", "output.log_file")
"""The keys that these commands handle themselves, and that are no part of a Workload."""
_SHAPING = (
    "framework",
    "workflow",
    "storage",
    "dataset",
    "reader",
    "train",
    "evaluation",
    "checkpoint",
    "model",
    "mlperf",
)
"""The parts of a workload that decide what is read and written."""
_INTEGER = re.compile(r"[+-]?(0|[1-9][0-9]{0,30})")


@dataclass(frozen=True)
class DlioJob:
    request: WorkloadRequest
    config: dict[str, Any]
    """The keys that the files and overrides set, under `workload`, with typed values and no secrets."""
    overrides: list[str]
    """The overrides as they were typed, without Hydra's own."""
    run_folder: Path
    config_folder: Path | None
    log_name: str
    query: str | None
    unknown: list[str]
    """A warning for each key that is ignored."""

    @property
    def output_folder(self) -> Path:
        stated = self.request.workload.output.folder
        return _at_home(stated) if stated else self.run_folder


def compose(words: Sequence[str], folders: Sequence[Path], config_name: str | None, ranks: int) -> DlioJob:
    folders = list(map(_at_home, folders))
    if missing := [folder for folder in folders if not is_folder(folder)]:
        raise UsageError(f"the configuration folder {missing[0]} does not exist")
    overrides = [Override.parse(word) for word in words]
    name, own, own_first = _top_level(folders, config_name)
    groups = [each for each in overrides if each.key == "workload" and not isinstance(each.value, dict)]
    for group in groups:
        name = None if group.sign == "~" else group.text
    source, workload = _workload_file(folders, name) if name else (config_name or "default", {})
    layers: list[Tree] = [own, {"workload": workload}] if own_first else [{"workload": workload}, own]
    config: Config = {"hydra": {"run": {"dir": _RUN_FOLDER}, "output_subdir": ".hydra"}}
    for layer in layers:
        config = cast(Config, merged(config, layer))
    in_files = config.get("workload")
    filed = set(current_names(keys_of(in_files, []))) if isinstance(in_files, dict) else set()
    misspelt = []
    for override in overrides:
        key = override.key.removeprefix("workload.")
        is_time_part = key.rpartition(".")[0] in TIME_KEYS
        if override.key.startswith(("hydra.", "hydra/")):  # Hydra has many keys that are not listed here
            Override("++", override.key, override.text).apply(config)
        elif override.sign.startswith("+") and is_time_part and key not in _known_keys():
            misspelt.append(key)  # applying it would erase the time
        elif override not in groups:
            override.apply(config)
    if not isinstance(tree := config.get("workload"), dict) or not tree:
        raise UsageError("the configuration has no workload; choose one with workload=NAME")
    overridden = {each.key.removeprefix("workload.") for each in overrides}
    command = _generating_command(overrides, folders, config_name)
    request, given, ignored = _request(tree, source, overridden, ranks, command)
    ignored += misspelt
    outside = [key for key in config if key not in ("workload", "hydra")]
    unknown = [*map(_ignored, ignored), *(f"{key} is outside 'workload' and is ignored." for key in outside)]
    shaping = tuple(filter(_may_shape_workload, ignored))
    refusal = next((_refusal(key) for key in shaping if key in filed), None)
    request = replace(request, notes=(*unknown, *request.notes), ignored=shaping, refusal=refusal)
    hydra = keys.flatten({"hydra": config["hydra"]})
    run_folder = _at_home(_expand_references(str(hydra.get("hydra.run.dir") or "."), request.workload))
    if (log_name := str(given.get("output.log_file") or "dlio.log")).endswith((".json", ".jsonl")):
        raise UsageError(f"output.log_file={log_name} may be the name of another output; let it end in .log")
    subfolder = hydra.get("hydra.output_subdir")
    return DlioJob(
        request,
        {"workload": _add_types(tree, "", request.workload.model_dump(mode="json"))},
        [each.shown for each in overrides if not each.key.startswith(("hydra.", "hydra/"))],
        run_folder,
        None if subfolder is None else run_folder / str(subfolder),
        str(_at_home(log_name)),
        str(given["workflow.query"]) if given.get("workflow.query") else None,
        unknown,
    )


def effective_value(workload: Workload, key: str) -> object:
    """Return a key's value or default, by any of its names, or None if unknown. A time gives its mean."""
    name = next(iter(current_names({key: "none"})), "")
    if (time_key := name.removesuffix("_stdev")) in TIME_KEYS:
        time = operator.attrgetter(time_key)(workload)
        if name != time_key:
            return time.stdev
        return time.mean if time.type == "normal" else time.expected_s
    value = keys.flatten(workload.model_dump(mode="json")).get(name)
    if holds_secret(name) and value:
        return REDACTED
    return _int_if_whole_size(name, value)


def _int_if_whole_size(key: str, value: object) -> object:
    is_whole_size = key.startswith("dataset.") and isinstance(value, float) and value.is_integer()
    return int(cast(float, value)) if is_whole_size else value


def to_yaml(tree: Any, redact: Callable[[str], str]) -> str:
    def cleaned(node: Any) -> Any:
        if isinstance(node, dict):
            return {name: cleaned(each) for name, each in node.items()}
        if isinstance(node, list):
            return list(map(cleaned, node))
        return redact(node) if isinstance(node, str) else node

    return yaml.safe_dump(cleaned(tree), sort_keys=False, allow_unicode=True, width=10_000)


def _request(
    tree: Config, source: str, overridden: set[str], ranks: int, command: str
) -> tuple[WorkloadRequest, dict[str, object], list[str]]:
    """Return the request, the keys under their current names, and the keys that are unknown."""
    notes: list[str] = []
    # An override wins over the file also where the two use different names for a key.
    typed = dict(sorted(keys_of(tree, notes).items(), key=lambda item: item[0] in overridden))
    given = current_names(typed)
    time_keys = {*TIME_KEYS, *(f"{key}_stdev" for key in TIME_KEYS)}
    accepted = {*_known_keys(), *WITHOUT_EFFECT, *CLASS_KEYS, *FORK_KEYS, *time_keys}
    unknown = [key for key in given if key not in {*accepted, *_OWN_KEYS} and given[key] is not None]
    settings = {key: value for key, value in typed.items() if current_names({key: value}).keys() <= accepted}
    nulls = {key: None for key, value in settings.items() if value is None and key in overridden}
    nulls = {key: None for key in current_names(nulls) if given[key] is None}
    later = current_names({key: value for key, value in typed.items() if key in overridden})
    nulls |= dict.fromkeys(replaced_by_patterns(later))
    workload = build_workload([settings, nulls, {"ranks": ranks}], notes, source)
    return WorkloadRequest(workload, source, tuple(notes), command, drop_in=True), given, unknown


def _known_keys() -> list[str]:
    return [key for key, _ in keys.fields(Workload) if key != "ranks"]  # the launcher sets the ranks


def _ignored(key: str) -> str:
    """Return the warning for an unknown key."""
    guess = nearest(key, _known_keys())
    return f"workload.{key} is unknown, and is IGNORED" + (f"; did you mean {guess}?" if guess else ".")


def _may_shape_workload(key: str) -> bool:
    """Whether an unknown key is in a section that decides what is measured, or in a misspelling of one."""
    return nearest(key.partition(".")[0], [*_SHAPING, "output", "metric", "profiling"]) in _SHAPING


def _refusal(key: str) -> str:
    guess = nearest(key, _known_keys())
    remedy = f"did you mean {guess}? To" if guess else "to"
    return (
        f"the workload file sets {key}, which is unknown, so a run might measure another workload than the "
        f"file describes; {remedy} run without it, add ++workload.{key}=null"
    )


def _top_level(folders: Sequence[Path], name: str | None) -> tuple[str | None, Config, bool]:
    """Return the top-level file's default workload, its own keys, and whether the workload overrides them."""
    path = _find(folders, name) if name else None
    if path is None:
        if name and name.removesuffix(".yaml") != "config":
            raise UsageError(f"--config-name={name}: no such file in a folder that --config-dir gives")
        return "default", {}, True
    if not isinstance(own := read_yaml(path), dict):
        raise UsageError(f"{path} must hold a mapping with a 'workload:' section")
    defaults = own.pop("defaults", None)
    entries = defaults if isinstance(defaults, list) else []
    at, workload = 0, None
    for index, entry in enumerate(entries):
        if isinstance(entry, dict) and "workload" in entry:
            at, workload = index, entry["workload"]
    if own.get("workload") is None:
        own.pop("workload", None)
    return workload if isinstance(workload, str) else None, own, "_self_" in entries[:at]


def _workload_file(folders: Sequence[Path], name: str) -> tuple[str, Config]:
    groups = [folder / "workload" for folder in folders]
    if path := _find(groups, name):
        if not isinstance(tree := read_yaml(path), dict):
            raise UsageError(f"{path} holds no workload; it needs sections such as 'dataset:' and 'reader:'")
        return str(path), tree
    built_in = presets()
    if (stem := name.removesuffix(".yaml")) in built_in:
        return stem, keys.nested(built_in[stem])
    choices = sorted({*built_in, *(path.stem for folder in groups for path in folder.glob("*.yaml"))})
    raise UsageError(f"there is no workload {name!r}; the choices are:\n  " + "\n  ".join(choices))


def _find(folders: Sequence[Path], name: str) -> Path | None:
    paths = (folder / f"{name.removesuffix('.yaml')}.yaml" for folder in folders)
    return next(filter(is_file, paths), None)


def _at_home(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))


def _generating_command(
    overrides: Sequence[Override], folders: Sequence[Path], config_name: str | None
) -> str:
    about_data = ("workload.dataset.", "workload.storage.", "workload.train.seed", "workload.mlperf.")
    words = [
        each.shown
        for each in overrides
        if (each.key == "workload" or each.key.startswith(about_data)) and REDACTED not in each.shown
    ]
    words += ["++workload.workflow.generate_data=True", "++workload.workflow.train=False"]
    words += [f"--config-dir={folder}" for folder in folders]
    words += [f"--config-name={config_name}"] if config_name else []
    return shlex.join(["dlio_benchmark", *words])


def _expand_references(text: str, workload: Workload) -> str:
    now = datetime.now()

    def fill(match: re.Match[str]) -> str:
        if (resolved := resolve("hydra.run.dir", reference := match[1].strip(), now)) is not None:
            return resolved
        if (value := effective_value(workload, reference)) is None:
            raise UsageError(f"hydra.run.dir refers to {match[0]}, which the workload does not set")
        return keys.show(value)

    return REFERENCE.sub(fill, text)


def _add_types(tree: Tree, key: str, effective: dict[str, Any]) -> object:
    """Give each value its parsed type, so that `4KiB` is saved as a number and `007` as a string."""
    if isinstance(tree, dict):
        prefix = f"{key}." if key else ""
        return {name: _add_types(each, prefix + name, effective) for name, each in tree.items()}
    if tree is None or holds_secret(key):
        return tree and REDACTED
    value: Any = effective
    for name in current_name(key).split("."):
        value = value.get(name) if isinstance(value, dict) else None
    if value is None or isinstance(value, dict) or key in RENAMED:
        return _guess_type(tree)
    return _int_if_whole_size(key, value)


def _guess_type(tree: Tree) -> object:
    if not isinstance(tree, str):
        return [_guess_type(each) for each in tree] if isinstance(tree, list) else tree
    if tree.lower() in ("true", "false"):
        return tree.lower() == "true"
    with contextlib.suppress(ValueError):
        return int(tree) if _INTEGER.fullmatch(tree) else float(tree) if tree[:1] in "+-.0123456789" else tree
    return tree
