"""Find the files of a user's own data set by their names: from glob patterns, or by the usual layouts."""

import bisect
import functools
import itertools
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import bracex
from wcmatch import glob

from trainmark.core import stalls
from trainmark.core.errors import UsageError
from trainmark.data.formats.base import Format
from trainmark.data.stores.base import Store
from trainmark.workload.listings import Split

MAX_EXPANSIONS = 100_000

_FEW = 20
_MAGIC = re.compile(r"[*?\[{]")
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
    folder = _MAGIC.split(pattern)[0].rpartition("/")[0]
    return folder or ("/" if pattern.startswith("/") else ""), pattern.removeprefix(folder).lstrip("/")


class Matches(NamedTuple):
    names: list[str]
    missing: list[str]
    """The patterns that its braces stand for, and that match nothing."""


def matching_files(pattern: str, folders: Iterable[str]) -> Matches:
    """Return the absolute paths that a pattern matches in the first of `folders` where it matches any."""

    def matches(folder: str, plain: str) -> Iterable[str]:
        # A name that exists is taken as it stands, even if it has brackets.
        whole = Path(os.path.abspath(Path(folder, os.path.expanduser(plain))))  # noqa: PTH100
        root = next(each for each in (whole, *whole.parents) if os.path.lexists(each))
        if not _MAGIC.search(rest := str(whole.relative_to(root))):
            return [str(whole)] if whole.is_file() else []
        return (
            str(root / name) for name in glob.iglob(rest, flags=glob.GLOBSTAR | glob.NODIR, root_dir=root)
        )

    by_folder = (_first_matches(pattern, functools.partial(matches, folder)) for folder in folders)
    return next((each for each in by_folder if each.names), Matches([], []))


def matching_names(pattern: str, store: Store) -> Matches:
    """Return the names that a relative pattern matches in a store that can only list."""
    names = sorted(stalls.ticking(store.list(fixed_part(pattern.rstrip("/"))[0])))

    def matches(plain: str) -> Iterable[str]:
        start = _MAGIC.split(plain)[0]
        near = names[
            bisect.bisect_left(names, start) : bisect.bisect_left(names, start + chr(sys.maxunicode))
        ]
        if start == plain:
            return [name for name in near[:1] if name == plain]
        return glob.globfilter(near, plain, flags=glob.GLOBSTAR)

    return _first_matches(pattern, matches)


def _first_matches(pattern: str, matches: Callable[[str], Iterable[str]]) -> Matches:
    """`matches` takes a pattern without braces."""
    try:
        plain = bracex.expand(pattern.rstrip("/"), limit=MAX_EXPANSIONS)
    except bracex.ExpansionLimitException:
        raise UsageError(f"the braces of {pattern} stand for over {MAX_EXPANSIONS:,} names; use *") from None
    for ending in _COMPLETIONS:
        found = {each: list(stalls.ticking(matches(each + ending))) for each in stalls.ticking(plain)}
        if any(found.values()):
            missing = [each for each, names in found.items() if not names]
            return Matches([name for names in found.values() for name in names], missing)
    return Matches([], [])


def of_format(names: Iterable[str], codec: Format) -> list[str]:
    """Keep the names that have the format's suffix. Shards of TFRecords often have none."""
    suffixes = codec.suffixes()
    bases = {name: _SHARD_NUMBER.sub("", name.rpartition("/")[2].lower()) for name in names}
    found = [name for name, base in bases.items() if base.endswith(suffixes) and base[:1] != "."]
    if not found and codec.series.format == "tfrecord":
        return [name for name, base in bases.items() if "." not in base and _SHARD_NUMBER.search(name)]
    return found


def format_by_suffix(name: str) -> str | None:
    base = _SHARD_NUMBER.sub("", name.rpartition("/")[2].lower())
    return None if base.startswith(".") else _BY_SUFFIX.get(f".{base.rpartition('.')[2]}")


def likely_format(names: Iterable[str]) -> str | None:
    """Return the built-in format whose suffix most of these names have."""
    counted = Counter(filter(None, map(format_by_suffix, names)))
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
    others = set(for_evaluation(names))
    return [name for name in names if name not in others] if split == "train" else [], seen


def for_evaluation(names: Sequence[str]) -> list[str]:
    return _with_word(names, _FOLDERS["valid"])


def beside_splits(store: Store) -> Iterator[str]:
    """Yield a few files of the folders that are no split's. One named `train` may be a class among them."""
    splits = {word for words in _FOLDERS.values() for word in words}
    folders = (each.name for each in store.folder.iterdir() if each.is_dir()) if store.folder else ()
    for folder in itertools.islice((name for name in folders if name not in splits), _FEW):
        yield from itertools.islice(store.list(folder), _FEW)


def _with_word(names: Sequence[str], words: Sequence[str]) -> list[str]:
    """The word may be part of a file's name. It must be all of a folder's: a class's name can hold it."""
    either = "|".join(words)
    word = re.compile(rf"(^|/)({either})\d*/|(^|[/_.-])({either})[_.\d-][^/]*$", re.IGNORECASE)
    return list(filter(word.search, names))
