"""Tell by its contents whether a file with a checkpoint's name is trainmark's, DLIO's or someone else's."""

import contextlib
import functools
import io
import os
import pickletools
import re
import zipfile

from trainmark.core import owned
from trainmark.data.checkpoints import tfbundle, torchzip
from trainmark.data.files import File, FileObject, Reader
from trainmark.data.stores.base import Store
from trainmark.workload.shards import DCP_METADATA, TF_ENDINGS, TF_STATE

_MAX_BYTES = 64 << 20
_HEAD_BYTES = 4096
_DCP_SEED = re.compile(rb"PK\x03\x04.*ctorch\nLongStorage\n.{0,64}K\x01\x85", re.DOTALL)
"""Each rank's file begins with the seed of its contents, which is one 64-bit integer."""
_DLIO_STRINGS = re.compile(r"a|b|combined|\d+|storage|cpu|cuda:\d+")
_DLIO_STATE = re.compile(rb'model_checkpoint_path: "[^"]*_states(-\d+)?\.pb-1"')


class Recognizer:
    """Judges the files of one checkpoint. The drop-in stands in for DLIO, so it sets `or_dlio`."""

    def __init__(self, store: Store, folder: str, *, is_unfinished: bool, or_dlio: bool) -> None:
        self._store, self._folder = store, folder
        self._is_unfinished, self._or_dlio = is_unfinished, or_dlio

    def refuse_foreign(self, name: str) -> None:
        """Raise ForeignFileError unless the file is ours, empty or missing."""
        if root := self._store.folder:
            owned.refuse_foreign(path := root / self._folder / name, owned.any_file)
            if not os.path.lexists(path):
                return
        with contextlib.suppress(FileNotFoundError), Reader(self._store).open(self._path(name)) as file:
            if file.size and not self._is_ours(name, file):
                raise owned.ForeignFileError(self._store.where(file.name))

    def _is_ours(self, name: str, file: File) -> bool:
        if name.endswith(".pt"):
            return torchzip.is_ours(file) or (self._or_dlio and _is_dlio_archive(file))
        if name == TF_STATE:
            return tfbundle.is_ours(file) or (self._or_dlio and bool(_DLIO_STATE.match(_head(file))))
        if name == DCP_METADATA:
            return self._has_our_metadata
        if name.endswith(".distcp"):
            return bool(_DCP_SEED.match(_head(file))) and (self._is_unfinished or self._has_our_metadata)
        # TensorFlow's data file is only random bytes, so its index speaks for it.
        data_ending, index_ending = TF_ENDINGS
        index = self._read(name.replace(data_ending, index_ending))
        if not index:
            return self._is_unfinished
        if self._or_dlio and b"mapped/" in index:  # the attribute under which DLIO saves its tensors
            return True
        data_bytes = tfbundle.data_bytes_if_ours(index)
        return data_bytes is not None and (name.endswith(index_ending) or data_bytes == file.size)

    @functools.cached_property
    def _has_our_metadata(self) -> bool:
        return b"trainmark_seed_0" in self._read(DCP_METADATA)

    def _read(self, name: str) -> bytes:
        if (root := self._store.folder) and not (root / self._path(name)).is_file():
            return b""
        with contextlib.suppress(FileNotFoundError), Reader(self._store).open(self._path(name)) as file:
            return _head(file, _MAX_BYTES)
        return b""

    def _path(self, name: str) -> str:
        return f"{self._folder}/{name}"


def _head(file: File, size: int = _HEAD_BYTES) -> bytes:
    return bytes(file.read(0, min(file.size, size)))


def _is_dlio_archive(file: File) -> bool:
    """DLIO saves a dict whose keys are numbers, `a`, `b` and `combined`. The pickle is parsed, never run."""
    try:
        archive = zipfile.ZipFile(io.BufferedReader(FileObject(file)))
        with archive, archive.open(archive.infolist()[0]) as entry:
            steps = list(pickletools.genops(entry.read(_MAX_BYTES)))
        strings = (argument for code, argument, _ in steps if "UNICODE" in code.name)
        return steps[1][0].name == "EMPTY_DICT" and all(
            _DLIO_STRINGS.fullmatch(str(each)) for each in strings
        )
    except (zipfile.BadZipFile, IndexError, RuntimeError, ValueError):
        return False
