"""What the ranks and the command agree on. `messages.py`, beside this package, describes a rank's reports."""

VARIABLE = "TRAINMARK_PROFILE"
"""It holds the invitation: JSON that says where the command listens, with its key and its options."""
END_YOURSELF = b"end\n"
"""The command sends this to the ranks of a job that hangs, if the user has asked for that."""
SAMPLE_S = 0.1
"""The mean time between two samples of the script's line."""
GRACE_S = 10.0
"""How long a process may take to end after SIGTERM."""

COLUMNS = (
    "startup",
    "data",
    "compute",
    "communication",
    "optimizer",
    "checkpoint",
    "evaluation",
    "other",
    "gc",
    "profiler",
)
"""A row of times has a column for each part, and two more that reports count as `other`."""
(STARTUP, DATA, COMPUTE, COMMUNICATION, OPTIMIZER, CHECKPOINT, EVALUATION, OTHER, GC, PROFILER) = range(10)

WORLD = "world"
"""What reports call the default process group."""
DDP = "DDP"
"""What they call the group of DDP's reducer, which does not tell its name."""
