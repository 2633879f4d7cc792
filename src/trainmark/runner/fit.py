"""Fitting a plan to the cluster: choosing the world sizes and the device, and refusing what cannot work."""

from collections.abc import Iterator
from dataclasses import replace

from trainmark import registry
from trainmark.benchmarks.base import Plan
from trainmark.cluster.base import Cluster
from trainmark.cluster.host import facts
from trainmark.core.errors import UsageError
from trainmark.core.jobs import CPUS_PER_GPU, MAX_LOCAL_RANKS, doublings
from trainmark.core.units import format_seconds, name_all, plural
from trainmark.runner.notes import notes_on


def fit_sizes(plan: Plan, cluster: Cluster, local_gpus: int) -> Plan:
    """By default the sizes double up to the launcher's ranks, or else up to this host's GPUs."""
    sizes = plan.settings.ranks
    if "ranks" not in plan.given and cluster.size:
        sizes = doublings(cluster.size)
    elif (
        "ranks" not in plan.given
        and plan.settings.device in ("auto", "cuda")
        and local_gpus not in (0, sizes[-1])
    ):
        sizes = doublings(local_gpus)
        plan = plan.warned(
            f"With {plural(local_gpus, 'GPU')} found, the sizes are {', '.join(map(str, sizes))}."
        )
    plan = replace(plan, settings=plan.settings.model_copy(update={"ranks": sizes}))
    built_ins = {plan.name_of(name): registry.built_in(name) for name in registry.RUNNABLE}
    for name, benchmark in (built_ins | dict(plan.benchmarks)).items():
        if benchmark.fit and (name in plan.benchmarks or benchmark.top_level_keys):
            plan = benchmark.fit(plan, name, cluster)
    needed, launcher, size = plan.world_sizes[-1], cluster.launcher, cluster.size
    if not size and needed > MAX_LOCAL_RANKS:
        raise UsageError(f"ranks={needed}: must be at most {MAX_LOCAL_RANKS} without a launcher")
    if size and needed > size:
        raise UsageError(f"this needs {needed} ranks, and {launcher} has started {size}; leave out -n")
    if size and needed < size:
        return plan.warned(f"Only {needed} of the {size} ranks that {launcher} started are used.")
    return plan


def fit_device(plan: Plan, gpus: int) -> Plan:
    """Choose the device, given the GPUs that the ranks can use, and note the settings that have no effect."""
    device = plan.settings.device
    if device == "auto":
        device = "cuda" if gpus else "emulated"
    plan = replace(plan, settings=plan.settings.model_copy(update={"device": device}))
    _refuse_impossible(plan)
    if device == "cuda":
        facts.require_gpus(plan.world_sizes[-1], gpus)
    return plan.warned(*notes_on(plan))


def notes_on_cpus(plan: Plan, cluster: Cluster) -> Iterator[str]:
    if plan.settings.device == "cuda" and (
        hosts := cluster.hosts_short_of_cpus(plan.world_sizes[-1], CPUS_PER_GPU)
    ):
        yield (
            f"The ranks on {name_all(hosts)} have fewer than {CPUS_PER_GPU} CPUs each. NCCL's proxy thread "
            "then competes with the thread that drives the GPU, which slows communication. Give each rank "
            "more, as with srun --cpus-per-task 8 or mpiexec --bind-to none."
        )


def _refuse_impossible(plan: Plan) -> None:
    settings, largest = plan.settings, plan.settings.ranks[-1]
    for name, benchmark in plan.benchmarks.items():
        if largest < (needs := benchmark.needs).ranks:
            reason = needs.why_ranks or f"{name} needs {needs.ranks} ranks"
            lacks_gpus = settings.device == "cuda" and "ranks" not in plan.given  # so all are in use already
            device = f", and with only {plural(largest, 'GPU')}, device cpu or emulated" if lacks_gpus else ""
            raise UsageError(f"{reason}; use -n {needs.ranks} or more{device}")
    for key in ("slow_rank", "ballast_rank"):
        if (rank := getattr(settings.inject, key)) is not None and rank >= largest:
            raise UsageError(
                f"inject.{key}={rank}: must be at most {largest - 1}, with {plural(largest, 'rank')}"
            )
    for size in plan.world_sizes:
        if settings.mode == "strong" and settings.batch_size % size:
            raise UsageError(
                f"mode=strong shares batch_size={settings.batch_size} among {size} ranks; "
                f"make it a multiple of {size}"
            )
        step_s = (settings.fixed_step_s(size) if settings.has_fixed_step else 0) + (
            settings.inject.sync_delay or 0
        )
        if step_s >= settings.timeout:
            raise UsageError(
                f"a step would take {format_seconds(step_s)}, and a rank is taken for hung after "
                f"{format_seconds(settings.timeout)}; lower step_time (a bare number is seconds), "
                "or raise --timeout"
            )
