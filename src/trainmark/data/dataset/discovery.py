"""Find the files of a user's own data set by their names: from glob patterns, or by the usual layouts."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from wcmatch import glob
from wcmatch._wcparse import PatternLimitException

from trainmark.core import stalls
from trainmark.core.errors import UsageError
from trainmark.data.formats.base import Format
from trainmark.data.stores.base import Store
from trainmark.workload.listings import Split

MAX_EXPANSIONS = 100_000

_FLAGS = glob.GLOBSTAR | glob.BRACE | glob.NODIR
_COMPLETIONS = ("", "/**", ".bin")
"""A pattern may also name a folder, or the prefix of Megatron's two files."""
_FOLDERS: dict[Split, tuple[str, ...]] = {
    "train": ("train", "training"),
    "valid": ("valid", "val", "validation", "eval", "test"),
}
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+$")
_OF_DLIO = re.compile(r"_\d+_of_\d+\.[^/]+$")
_BY_SUFFIX = {
    **{f".{name}": name for name in ("npz", "npy", "png", "jpeg", "hdf5", "csv", "tfrecord", "parquet")},
    ".jpg": "jpeg",
    ".h5": "hdf5",
    ".tfrecords": "tfrecord",
    ".tar": "webdataset",
    ".bin": "megatron",
}


def fixed_part(pattern: str) -> tuple[str, str]:
    """Split a pattern into the folder that holds all its matches, and the rest."""
    folder = re.split(r"[*?\[{]", pattern)[0].rpartition("/")[0]
    return folder or ("/" if pattern.startswith("/") else ""), pattern.removeprefix(folder).lstrip("/")


def matching_files(pattern: str, folders: Iterable[str]) -> list[str]:
    """Return the absolute paths that a pattern matches in the first of `folders` where it matches any."""
    head, rest = fixed_part(os.path.expanduser(pattern.rstrip("/")))
    for folder in folders:
        root = os.path.abspath(Path(folder, head))  # noqa: PTH100
        for ending in _COMPLETIONS:
            with_limit = glob.iglob(
                rest + ending, flags=_FLAGS | glob.FOLLOW, root_dir=root, limit=MAX_EXPANSIONS
            )
            if found := [os.path.join(root, name) for name in _expanded(pattern, with_limit)]:  # noqa: PTH118
                return found
    return []


def matching_names(pattern: str, store: Store) -> list[str]:
    """Return the names that a relative pattern matches in a store that can only list."""
    head, rest = fixed_part(pattern.rstrip("/"))
    inside = {name.removeprefix(head).lstrip("/"): name for name in stalls.ticking(store.list(head))}
    for ending in _COMPLETIONS:

        def matches(ending: str = ending) -> Iterable[str]:
            yield from glob.globfilter(list(inside), rest + ending, flags=_FLAGS, limit=MAX_EXPANSIONS)

        if found := [inside[name] for name in _expanded(pattern, matches())]:
            return found
    return []


def _expanded(pattern: str, names: Iterable[str]) -> Iterable[str]:
    try:
        return list(stalls.ticking(names))
    except PatternLimitException:
        raise UsageError(f"the braces of {pattern} stand for over {MAX_EXPANSIONS:,} names; use *") from None


def of_format(names: Iterable[str], codec: Format) -> list[str]:
    """Keep the names that have the format's suffix. Shards of TFRecords often have none."""
    suffixes = codec.suffixes()
    bases = {name: _SHARD_NUMBER.sub("", name.rpartition("/")[2].lower()) for name in names}
    found = [name for name, base in bases.items() if base.endswith(suffixes) and base[:1] != "."]
    if not found and codec.series.format == "tfrecord":
        return [name for name, base in bases.items() if "." not in base and _SHARD_NUMBER.search(name)]
    return found


def likely_format(names: Iterable[str]) -> str | None:
    """Return the built-in format whose suffix most of these names have."""
    suffixes = (os.path.splitext(_SHARD_NUMBER.sub("", name.lower()))[1] for name in names)  # noqa: PTH122
    counted = Counter(_BY_SUFFIX[suffix] for suffix in suffixes if suffix in _BY_SUFFIX)
    return counted.most_common(1)[0][0] if counted else None


def is_named_by_dlio(name: str) -> bool:
    return bool(_OF_DLIO.search(name))


def in_usual_places(store: Store, split: Split, codec: Format) -> tuple[list[str], list[str]]:
    """Return a split's files of this format, and all files that were looked at.

    They are in a folder of the split's name, or else anywhere, with the split's name as a word of their path.
    Files that name no split are for training.
    """
    for folder in _FOLDERS[split]:
        if seen := list(stalls.ticking(store.list(folder))):
            return of_format(seen, codec), seen
    # The files of a generated data set further down belong to another workload.
    seen = [name for name in stalls.ticking(store.list("")) if not is_named_by_dlio(name)]
    names = of_format(seen, codec)
    for word in _FOLDERS[split]:
        if named := _with_word(names, (word,)):
            return named, seen
    others = set(_with_word(names, _FOLDERS["valid"]))
    return [name for name in names if name not in others] if split == "train" else [], seen


def _with_word(names: Sequence[str], words: Sequence[str]) -> list[str]:
    word = re.compile(rf"(^|[/_.-])({'|'.join(words)})([/_.\d-]|$)", re.IGNORECASE)
    return list(filter(word.search, names))
