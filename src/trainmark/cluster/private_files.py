"""Files in a folder that no other user can read or write, so that they may hold secrets and pickles."""

import contextlib
import os
import shutil
import stat
from pathlib import Path

from trainmark.core import owned
from trainmark.core.errors import RunError


def write_privately(path: Path, data: bytes) -> None:
    """Write the file atomically, and create its folder if that is missing."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(0o700, exist_ok=True)
        if not _is_private(path.parent):
            raise RunError(f"{path.parent} is open to other users; remove it")
        with owned.replacing(path, owned.any_file, sync=False, draft=temporary) as file:
            file.write(data)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from None


def read_privately(path: Path) -> bytes | None:
    """Return the file's content, or None if it is missing or its folder is not private."""
    try:
        return path.read_bytes() if _is_private(path.parent) else None
    except OSError:
        return None


def remove_private(folder: Path) -> None:
    """Remove the folder with its files. One that is not private is someone else's, and stays."""
    with contextlib.suppress(OSError):
        if _is_private(folder):
            shutil.rmtree(folder, ignore_errors=True)


def _is_private(folder: Path) -> bool:
    found = folder.lstat()
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077
