"""From DLIO's command line to a workload, and to the configuration that DLIO saves beside its results."""

import contextlib
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, cast

import yaml

from trainmark.compat.dlio.overrides import Config, Override, merged, nested
from trainmark.core import keys
from trainmark.core.errors import UsageError, nearest
from trainmark.core.secrets import REDACTED, is_secret
from trainmark.core.yamlfile import Tree, read_yaml
from trainmark.workload.names import RENAMED, TIME_KEYS, WITHOUT_EFFECT, current_names
from trainmark.workload.reading import REFERENCE, WorkloadRequest, build_workload, keys_of, presets, resolve
from trainmark.workload.schema import Workload

_RUN_FOLDER = "hydra_log/${workload.model.name}/${now:%Y-%m-%d-%H-%M-%S}"
_OWN_KEYS = ("workflow.query", "output.log_file")
"""Those that these commands act on, and the engine does not."""
_NOT_DLIOS = ("ranks",)
_WHOLE = re.compile(r"[+-]?(0|[1-9][0-9]{0,30})")


@dataclass(frozen=True)
class DlioJob:
    request: WorkloadRequest
    config: dict[str, Any]
    """Under `workload`, the keys that the files and the overrides set, with typed values and no secret."""
    overrides: list[str]
    """As typed, without Hydra's own."""
    run_folder: Path
    config_folder: Path | None
    log_name: str
    query: str | None
    unknown: list[str]
    """A warning for each key that is ignored."""

    @property
    def output_folder(self) -> Path:
        stated = self.request.workload.output.folder
        return Path(stated) if stated else self.run_folder


def compose(words: Sequence[str], folders: Sequence[Path], config_name: str | None, ranks: int) -> DlioJob:
    if missing := [folder for folder in folders if not folder.is_dir()]:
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
    misspelt = []
    for override in overrides:
        if override.key.startswith(("hydra.", "hydra/")):  # Hydra has many keys that are not restated here
            Override("++", override.key, override.text).apply(config)
        elif override.sign.startswith("+") and _is_unknown_part_of_a_time(
            key := override.key.removeprefix("workload.")
        ):
            misspelt.append(_ignoring(key))  # applied, it would wipe the time out
        elif override not in groups:
            override.apply(config)
    if not isinstance(tree := config.get("workload"), dict) or not tree:
        raise UsageError("the configuration has no workload; choose one with workload=NAME")
    overridden = {each.key.removeprefix("workload.") for each in overrides}
    request, given, unknown = _request(
        tree, source, overridden, ranks, _generating_command(overrides, folders, config_name)
    )
    unknown += [
        f"{key} is outside 'workload' and is ignored." for key in config if key not in ("workload", "hydra")
    ]
    unknown += misspelt
    request = replace(request, notes=(*unknown, *request.notes))
    hydra = keys.flatten({"hydra": config["hydra"]})
    run_folder = Path(_filled(str(hydra.get("hydra.run.dir") or "."), request.workload))
    if (log_name := str(given.get("output.log_file") or "dlio.log")).endswith((".json", ".jsonl")):
        raise UsageError(f"output.log_file={log_name} may be the name of another output; let it end in .log")
    subfolder = hydra.get("hydra.output_subdir")
    return DlioJob(
        request,
        {"workload": _typed(tree, "", request.workload.model_dump(mode="json"))},
        [each.shown for each in overrides if not each.key.startswith(("hydra.", "hydra/"))],
        run_folder,
        None if subfolder is None else run_folder / str(subfolder),
        log_name,
        str(given["workflow.query"]) if given.get("workflow.query") else None,
        unknown,
    )


def effective_value(workload: Workload, key: str) -> object:
    """With defaults, by any of the key's names, and None if there is no such key. A time gives its mean."""
    name = next(iter(current_names({key: "none"})), "")
    whole, _, part = name.rpartition("_")
    if name in TIME_KEYS or (whole in TIME_KEYS and part == "stdev"):
        section, field = (name if name in TIME_KEYS else whole).split(".")
        time = getattr(getattr(workload, section), field)
        return (
            time.stdev if name not in TIME_KEYS else time.mean if time.type == "normal" else time.expected_s
        )
    value = keys.flatten(workload.model_dump(mode="json")).get(name)
    if is_secret(name) and value:
        return REDACTED
    return _whole_if_a_size(name, value)


def _whole_if_a_size(key: str, value: object) -> object:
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
    notes: list[str] = []
    typed = keys_of(tree, notes)
    # An override wins over the file also where the two use different names for a key.
    given = current_names(dict(sorted(typed.items(), key=lambda item: item[0] in overridden)))
    accepted = {*_known(), *WITHOUT_EFFECT, *TIME_KEYS, *(f"{key}_stdev" for key in TIME_KEYS), *_OWN_KEYS}
    unknown = [_ignoring(key) for key in list(given) if key not in accepted and given.pop(key) is not None]
    for_engine = {key: value for key, value in given.items() if key not in _OWN_KEYS}
    workload = build_workload([for_engine, {"ranks": ranks}], notes)
    return WorkloadRequest(workload, source, tuple(notes), command, drop_in=True), given, unknown


def _known() -> list[str]:
    return [key for key, _ in keys.fields(Workload) if key not in _NOT_DLIOS]


def _is_unknown_part_of_a_time(key: str) -> bool:
    return key.rpartition(".")[0] in TIME_KEYS and key not in _known()


def _ignoring(key: str) -> str:
    guess = nearest(key, _known())
    return f"workload.{key} is unknown, and is IGNORED" + (f"; did you mean {guess}?" if guess else ".")


def _top_level(folders: Sequence[Path], name: str | None) -> tuple[str | None, Config, bool]:
    """The default workload, the file's own keys, and whether the workload's keys win over them."""
    path = _find(folders, name) if name else None
    if path is None:
        if name and name.removesuffix(".yaml") != "config":
            raise UsageError(f"--config-name={name}: no such file in a folder that --config-dir gives")
        return "default", {}, True
    if not isinstance(own := read_yaml(path), dict):
        raise UsageError(f"{path} must hold a mapping with a 'workload:' section")
    defaults = own.pop("defaults", None)
    entries = defaults if isinstance(defaults, list) else []
    chosen = [
        (at, each["workload"])
        for at, each in enumerate(entries)
        if isinstance(each, dict) and "workload" in each
    ]
    at, workload = chosen[-1] if chosen else (0, None)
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
        return stem, nested(cast(dict[str, Tree], built_in[stem]))
    choices = sorted({*built_in, *(path.stem for folder in groups for path in folder.glob("*.yaml"))})
    raise UsageError(f"there is no workload {name!r}; the choices are:\n  " + "\n  ".join(choices))


def _find(folders: Sequence[Path], name: str) -> Path | None:
    with contextlib.suppress(OSError, ValueError):
        paths = (folder / f"{name.removesuffix('.yaml')}.yaml" for folder in folders)
        return next(filter(Path.is_file, paths), None)
    return None


def _generating_command(
    overrides: Sequence[Override], folders: Sequence[Path], config_name: str | None
) -> str:
    about_data = ("workload.dataset.", "workload.storage.", "workload.train.seed")
    words = [
        each.shown
        for each in overrides
        if (each.key == "workload" or each.key.startswith(about_data)) and REDACTED not in each.shown
    ]
    words += ["++workload.workflow.generate_data=True", "++workload.workflow.train=False"]
    words += [f"--config-dir={folder}" for folder in folders] + [f"--config-name={config_name}"] * bool(
        config_name
    )
    return shlex.join(["dlio_benchmark", *words])


def _filled(text: str, workload: Workload) -> str:
    now = datetime.now()

    def fill(match: re.Match[str]) -> str:
        if (resolved := resolve("hydra.run.dir", reference := match[1].strip(), now)) is not None:
            return resolved
        if (value := effective_value(workload, reference)) is None:
            raise UsageError(f"hydra.run.dir refers to {match[0]}, which the workload does not set")
        return keys.show(value)

    return REFERENCE.sub(fill, text)


def _typed(tree: Tree, key: str, effective: dict[str, Any]) -> object:
    """Each value as the engine took it, so that `4KiB` is saved as a number and `007` as text."""
    if isinstance(tree, dict):
        return {
            name: _typed(each, f"{key}.{name}" if key else name, effective) for name, each in tree.items()
        }
    if tree is None or is_secret(key):
        return tree and REDACTED
    value: Any = effective
    for name in RENAMED.get(key, key.removeprefix("data_")).split("."):
        value = value.get(name) if isinstance(value, dict) else None
    if value is None or isinstance(value, dict) or key in RENAMED:
        return _guessed(tree)
    return _whole_if_a_size(key, value)


def _guessed(tree: Tree) -> object:
    if not isinstance(tree, str):
        return [_guessed(each) for each in tree] if isinstance(tree, list) else tree
    if tree.lower() in ("true", "false"):
        return tree.lower() == "true"
    with contextlib.suppress(ValueError):
        return int(tree) if _WHOLE.fullmatch(tree) else float(tree) if tree[:1] in "+-.0123456789" else tree
    return tree
