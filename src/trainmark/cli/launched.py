"""Running a command as one of several processes that a launcher started."""

import os
from collections.abc import Callable

from trainmark.cluster import attach

Command = Callable[[], int]


def lead_or_follow(command: Callable[[attach.Peers | None], int], guarded: Callable[[Command], int]) -> int:
    """Only the first process runs it, and all return its exit code. `guarded` turns an error into one."""
    if (place := attach.find_place(os.environ)) is None:
        return command(None)
    if place.rank:
        return attach.follow(place)
    with attach.Peers(place) as peers:

        def lead() -> int:
            peers.gather()
            return command(peers)

        # The error is printed before the others are let go: a launcher may end all once one has exited.
        peers.exit_code = guarded(lead)
    return peers.exit_code
