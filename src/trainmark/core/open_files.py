"""The limit on a process's open files and sockets."""

import contextlib
import resource


def allow_open_files(needed: int) -> None:
    """Raise the soft limit to this many, or as far as the hard limit allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < needed:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard))
