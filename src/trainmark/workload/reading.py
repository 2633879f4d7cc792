"""Build a validated workload from a preset or a file, and overrides."""

import functools
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from trainmark.core import keys
from trainmark.core.errors import UsageError, nearest
from trainmark.core.keys import TIME_KEYS
from trainmark.core.stalls import Deadline, StalledError
from trainmark.core.yamlfile import read_own_yaml, read_yaml
from trainmark.workload import editions
from trainmark.workload.built_ins import SETTINGS, BuiltInName, find_shadowed, stored_name
from trainmark.workload.names import (
    FORK_KEYS,
    RENAMED,
    WITHOUT_EFFECT,
    as_in_release_2,
    current_names,
    holds_secret,
    plain_name,
    without_class_keys,
)
from trainmark.workload.schema import Workload

_PRESETS = Path(__file__).parents[1] / "presets" / "workloads.yaml"
REFERENCE = re.compile(r"\$\{([^{}]*)\}")
_MAX_REFERENCE_LEVELS = 8
_MAX_LENGTH = 4096
_FOUND_BY = {
    "dataset.num_files_train": "dataset.train_files",
    "dataset.num_files_generated": "dataset.train_files",
    "dataset.num_samples_per_file": "dataset.train_files",
    "dataset.parquet.columns": "dataset.train_files",
    "dataset.parquet.row_group_size": "dataset.train_files",
    "dataset.num_files_eval": "dataset.eval_files",
}


@dataclass(frozen=True)
class WorkloadRequest:
    workload: Workload
    source: str
    """The preset's name or the file's path."""
    notes: tuple[str, ...]
    command: str
    """The command line that generates its data."""
    drop_in: bool = False
    """Whether the run replaces one of DLIO's, and so may overwrite the checkpoints that DLIO left."""
    ignored: tuple[str, ...] = ()
    """The unknown keys of a DLIO command line that may have been meant to change the workload."""
    refusal: str | None = None
    """Why the workload must not be run, although its keys may be queried."""


def presets() -> dict[str, dict[str, object]]:
    tree = read_own_yaml(_PRESETS)
    assert isinstance(tree, dict)
    return {
        name: {key: BuiltInName(value) if key in SETTINGS.values() else value for key, value in each.items()}
        for name, each in tree.items()
        if isinstance(each, dict) and name[0] != "_"
    }


def read_workload(source: str, *overrides: Mapping[str, object]) -> WorkloadRequest:
    notes: list[str] = []
    workload = build_workload([_read_source(source, notes), *overrides], notes, source)
    return WorkloadRequest(workload, source, tuple(notes), _generating_command(source, overrides, workload))


def build_workload(layers: Sequence[Mapping[str, object]], notes: list[str], source: str = "") -> Workload:
    """Build a workload from layers of dotted keys. A later layer overrides an earlier one.

    `source` is the preset or the file, whose name may imply an edition of MLPerf Storage.
    """
    given: dict[str, object] = {}
    for layer in map(current_names, layers):
        given = keys.overlay({key: given[key] for key in given if not _is_replaced(key, layer)}, layer)
    given = {key: None if keys.is_null(value) else value for key, value in given.items()}
    typed = [plain_name(key) for layer in layers for key in layer]
    given = as_in_release_2(without_class_keys(given), typed, notes)
    numbers = [key for key in TIME_KEYS if given.get(key) is not None]
    for key in TIME_KEYS:
        for short, part in ((key, "mean"), (f"{key}_stdev", "stdev")):
            if (value := given.pop(short, None)) is not None:
                given.setdefault(f"{key}.{part}", value)
    known = dict(keys.fields(Workload))
    ignored = [key for key in given if key in WITHOUT_EFFECT]
    notes += [f"{key} has no effect, {WITHOUT_EFFECT[key]}." for key in ignored if given[key] is not None]
    keys.refuse_unknown(
        {key: value for key, value in given.items() if key not in ignored}, [*known, *FORK_KEYS]
    )
    stated = _fill_references({key: value for key, value in given.items() if value is not None})
    given, is_direct = editions.translate(stated, notes)
    given.setdefault("mlperf.edition", editions.implied_edition(source, stated, typed))
    given.setdefault("reader.data_loader", BuiltInName(given.get("framework", "tensorflow")))
    shadowed = find_shadowed()
    for kind, key in SETTINGS.items():
        given[key] = stored_name(kind, given.get(key, BuiltInName(known[key].default)), shadowed)
    try:
        workload = keys.build(Workload, given).model_copy(update={"device": "emulated"})
    except UsageError as error:
        key, _, rest = str(error).partition(".mean=")
        raise UsageError(f"{key}={rest}" if key in numbers else str(error)) from None
    workload._shadowed = shadowed
    return editions.with_defaults(workload, stated, is_direct, notes)


def replaced_by_patterns(later: Mapping[str, object]) -> set[str]:
    """Return the keys that a later layer resets by naming a user's own files, and does not set itself."""
    return {key for key in _FOUND_BY if key not in later and _is_replaced(key, later)}


def _is_replaced(key: str, later: Mapping[str, object]) -> bool:
    """Whether a later layer resets this key.

    Patterns reset what described other files. A number or a type resets the parts of a time.
    """
    if key in _FOUND_BY:
        return not keys.is_null(later.get(_FOUND_BY[key]))
    if key.removesuffix("_stdev") in TIME_KEYS and key.endswith("_stdev"):
        whole = key.removesuffix("_stdev")
        return any(keys.is_null(later[each]) for each in (whole, f"{whole}.stdev") if each in later)
    whole, _, part = key.rpartition(".")
    if whole in TIME_KEYS and part == "stdev" and f"{whole}_stdev" in later:
        return True
    return whole in TIME_KEYS and (whole in later or (f"{whole}.type" in later and part != "mean"))


def _generating_command(source: str, overrides: Sequence[Mapping[str, object]], workload: Workload) -> str:
    typed = {key: value for layer in overrides for key, value in current_names(layer).items()}
    words = [
        f"{key}={'null' if value is None else keys.show(value)}"
        for key, value in typed.items()
        if f"{key}.".startswith(("dataset.", "storage.", "train.seed", "mlperf."))
        and key != "dataset.keep_files"
        and not holds_secret(key)
    ]
    if workload.loader_key == "native_dali" and workload.mlperf.edition == "3.0":  # it needs real images
        words.append("reader.data_loader=native_dali")
    words += ["workflow.generate_data=true", "workflow.train=false"]
    words += ["workflow.checkpoint=false"] if workload.workflow.checkpoint else []
    words += [] if workload.dataset.keep_files else ["dataset.keep_files=true"]
    return shlex.join(["trainmark", "io", source, *words])


def _read_source(source: str, notes: list[str]) -> dict[str, object]:
    path = Path(os.path.expanduser(source))
    is_path = "/" in source or path.suffix.lower() in (".yaml", ".yml")
    if not is_path:
        known = {name.lower(): (name, values) for name, values in presets().items()}
        if source.lower() in known:  # before a file, which is then given as ./NAME
            return known[source.lower()][1]
        if len(source) > 255 or not is_file(path):
            guess = nearest(source, known)
            hint = f"did you mean {known[guess][0]}?" if guess else "trainmark list shows the presets"
            raise UsageError(f"{source!r} is neither a preset nor a file; {hint}")
    tree = read_yaml(path)
    if isinstance(tree, dict) and isinstance(tree.get("workload"), dict):  # as DLIO saves a run's settings
        tree = tree["workload"]
    if not isinstance(tree, dict):
        raise UsageError(f"{path} holds no workload; it needs sections such as 'dataset:' and 'reader:'")
    return keys_of(tree, notes)


def is_file(path: Path) -> bool:
    return _ask(os.path.isfile, path)


def is_folder(path: Path) -> bool:
    return _ask(os.path.isdir, path)


def _ask(question: Callable[[Path], bool], path: Path) -> bool:
    try:
        return Deadline("it").run(question, path)
    except StalledError as error:
        raise UsageError(f"cannot look at {path}: {error.strerror}") from None


def keys_of(tree: Mapping[str, object], notes: list[str]) -> dict[str, object]:
    """Flatten a workload file into dotted keys."""
    tree = dict(tree)
    if "data_reader" in tree and tree.pop("reader", None):
        notes.append("The section reader is ignored, as in DLIO, because the file also has data_reader.")
    # DLIO reads only the current name, so that wins where a file has both.
    return dict(sorted(keys.flatten(tree).items(), key=lambda item: item[0] not in RENAMED))


def resolve(key: str, reference: str, now: datetime) -> str | None:
    """Resolve `now:FORMAT` or `oc.env:NAME,DEFAULT`. Return None for a reference to another key."""
    resolver, colon, argument = reference.partition(":")
    if not colon:
        return None
    if resolver == "now":
        return now.strftime(argument)
    if resolver != "oc.env":
        raise UsageError(f"{key} uses ${{{resolver}:...}}; only now and oc.env are known")
    name, comma, default = (part.strip() for part in argument.partition(","))
    if name not in os.environ and not comma:
        raise UsageError(f"{key} needs the environment variable {name}, which is not set")
    return os.environ.get(name, default.strip("'\""))


def _fill_references(given: Mapping[str, object]) -> dict[str, object]:
    """Expand `${other.key}`, `${now:...}` and `${oc.env:...}` in every value."""
    now = datetime.now()

    @functools.cache
    def value_of(key: str, level: int) -> object:
        value = given[key]
        if not isinstance(value, str) or "${" not in value:
            return value
        if level > _MAX_REFERENCE_LEVELS:
            raise UsageError(f"{key} refers to itself, or through over {_MAX_REFERENCE_LEVELS} other keys")
        if len(value) <= _MAX_LENGTH:
            value = REFERENCE.sub(lambda match: fill(key, match[1].strip(), level), value)
        if len(value) > _MAX_LENGTH:
            raise UsageError(f"{key} is over {_MAX_LENGTH:,} characters once its references are filled in")
        return value

    def fill(key: str, reference: str, level: int) -> str:
        if (resolved := resolve(key, reference, now)) is not None:
            return resolved
        if (other := next(iter(current_names({reference: ""})))) not in given:
            raise UsageError(f"{key} refers to ${{{reference}}}, which the workload does not set")
        return keys.show(value_of(other, level + 1))[: _MAX_LENGTH + 1]

    return {key: value_of(key, 0) for key in given}
