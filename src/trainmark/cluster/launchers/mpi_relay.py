"""A program that passes a line of text from rank 0 to the other ranks through MPI.

It prints MPI's world size and the line. Under Open MPI it uses the name service in place of a broadcast, so
that a missing rank does not block the others.
"""

import os
import sys
import time

_SERVICE = "trainmark"


def main() -> None:
    from mpi4py import MPI

    world, text = MPI.COMM_WORLD, sys.stdin.read()
    if "OMPI_COMM_WORLD_RANK" not in os.environ or world.size == 1:
        padded = bytearray(text.encode().ljust(1024))
        world.Bcast(padded)
        text = padded.decode().strip()
    elif text:
        MPI.Publish_name(_SERVICE, text)
    while not text and world.size > 1:
        try:
            text = MPI.Lookup_name(_SERVICE)
        except MPI.Exception:
            time.sleep(0.1)
    sys.stdout.write(f"{world.size} {text}\n")


if __name__ == "__main__":
    main()
