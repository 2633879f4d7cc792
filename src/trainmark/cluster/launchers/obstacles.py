"""Tell a process that is merely late from a launch that cannot work, so that nobody waits out the timeout."""

import os
import socket
import time
from collections.abc import Callable

from trainmark.core.launch_env import LaunchEnv
from trainmark.core.launch_parents import running_slurm_tasks
from trainmark.core.stalls import Deadline
from trainmark.core.units import format_seconds

_SHORTEST_GRACE_S = 5.0
_GRACE_PER_RANK_S = 0.002  # rank 0 greets one process at a time


class Patience:
    """Gives an obstacle a tenth of the timeout to go away, and says once what a long wait is for."""

    def __init__(self, env: LaunchEnv, timeout_s: float, say: Callable[[str], None]) -> None:
        self._timeout_s, self._say, self._has_said = timeout_s, say, False
        self._grace_s = max(_SHORTEST_GRACE_S, timeout_s / 10) + env.size * _GRACE_PER_RANK_S
        self._began = self._clear_at = time.monotonic()
        self.deadline = self._began + timeout_s

    def has_run_out(self, obstacle: object, waiting_for: str) -> bool:
        """Call this at each attempt, with what stands in the way, or with None."""
        now = time.monotonic()
        if not obstacle:
            self._clear_at = now
        if now >= self.deadline or now - self._clear_at > self._grace_s:
            return True
        if not (obstacle or self._has_said) and now - self._began > self._grace_s:
            self._has_said = True
            self._say(f"Waiting up to {format_seconds(self._timeout_s)} for {waiting_for}.")
        return False

    @property
    def waited(self) -> str:
        return format_seconds(min(self._timeout_s, round(time.monotonic() - self._began)))


class Resolver:
    """Looks up IPv4 addresses, with a deadline: the C library's look-up has none that a caller can set."""

    def __init__(self, timeout_s: float) -> None:
        self._deadline = Deadline("the name server", timeout_s)

    def address_of(self, name: str) -> str:
        """Raise socket.gaierror if the name has no address, or the name server does not answer."""
        try:
            return self._deadline.run(socket.gethostbyname, name)
        except OSError as error:
            reason = f"{name} does not resolve to an IPv4 address: {error.strerror}"
            raise socket.gaierror(error.errno, reason) from None


def loopback_obstacle(env: LaunchEnv, address: str) -> str | None:
    # Under Kubeflow, rank 0 may be given localhost while the other pods get its name.
    if env.on_several_hosts and is_loopback(address) and (env.rank or not in_kubernetes()):
        return f"{address} is a loopback address, and the job has several hosts; set MASTER_ADDR to rank 0's"
    return None


def name_obstacle(error: socket.gaierror) -> str | None:
    """A pod's name resolves only once the pod runs, which may take minutes. Elsewhere it is a mistake."""
    return None if in_kubernetes() else f"{error.strerror}; set MASTER_ADDR to the address of rank 0's host"


def own_address_obstacle(env: LaunchEnv, name: str, resolver: Resolver) -> str | None:
    """Say why the other processes may be unable to reach rank 0 under this name."""
    if in_kubernetes():  # a Service's address belongs to no pod
        return None
    try:
        with socket.socket() as probe:
            probe.bind((resolver.address_of(name), 0))
    except socket.gaierror as error:
        return name_obstacle(error)
    except OSError:
        return (
            f"{name} is not an address of {socket.gethostname()}, where rank 0 runs; set MASTER_ADDR to one"
        )
    return loopback_obstacle(env, name)


def ended_tasks_obstacle(env: LaunchEnv) -> str | None:
    """Unlike other launchers, srun lets a step go on when some of its tasks have ended."""
    if env.kind == "Slurm" and env.local_size and (running_slurm_tasks() or env.local_size) < env.local_size:
        return "some of srun's tasks on this host have ended; all must run this command, or give srun -n1"
    return None


def is_loopback(address: str) -> bool:
    return address in ("localhost", "0.0.0.0") or address.startswith("127.")


def in_kubernetes() -> bool:
    return any(name == "KUBERNETES_SERVICE_HOST" or name.startswith("PET_") for name in os.environ)
