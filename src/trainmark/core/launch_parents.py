"""What the processes above this one tell about its launch, where the variables do not.

psutil is imported late, since even --help imports this module.
"""

import os
import sys
from collections.abc import Mapping


def launcher_id(kind: str, marker: str) -> str:
    """Identify the launcher's own process on this host: the nearest ancestor that lacks `marker`."""
    import psutil

    name = str(os.getppid())
    for ancestor in psutil.Process().parents():
        try:
            name = f"{ancestor.pid}-{round(100 * (ancestor.create_time() - psutil.boot_time()))}"
            # A launcher may fork once for each rank before it sets the variables. torchrun does not.
            parent = None if kind == "torchrun" else ancestor.parent()
            is_fork = parent is not None and parent.cmdline() == ancestor.cmdline()
            if marker not in ancestor.environ() and not is_fork:
                break
        except psutil.Error:
            break
    return name


def is_slurm_shell(environment: Mapping[str, str]) -> bool:
    """Check whether the step's other tasks do not run this command, though it has the variables of task 0.

    That is so in the shell of `srun --pty bash`, and in a batch script that was submitted from there.
    SLURM_PTY_PORT alone does not tell: `srun --pty trainmark` sets it, and an srun in that shell inherits it.
    """
    if "SLURM_PTY_PORT" not in environment or environment["SLURM_PROCID"] != "0":
        return False
    if hasattr(sys, "ps1") or not environment.get("SLURM_TASK_PID", "").isdecimal():  # ps1 is Python's prompt
        return True
    import psutil

    try:
        task = psutil.Process(int(environment["SLURM_TASK_PID"]))
        if task.terminal():  # an interactive shell gives each command a process group of its own
            return os.getpgid(task.pid) != os.getpgrp()
        return (daemon := task.parent()) is not None and ".batch]" in "".join(daemon.cmdline())
    except (psutil.Error, OSError):  # a container hides the task
        return psutil.Process().terminal() is not None


def running_slurm_tasks() -> int | None:
    """Count the tasks of this Slurm step that still run on this host, if its daemon is visible."""
    import psutil

    daemons = (each for each in psutil.Process().parents() if each.name() == "slurmstepd")
    try:
        return next((len(daemon.children()) for daemon in daemons), None)
    except psutil.Error:
        return None
