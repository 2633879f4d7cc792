"""`accept` from the part to the whole: each stage gets its share of what is left of the budget."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from trainmark.analysis.verdicts import TRANSPORT
from trainmark.benchmarks.accept import costs, groups, host_links, metrics, rail_links, schedule, training
from trainmark.benchmarks.accept.rails import Rails
from trainmark.benchmarks.base import Context, Observation
from trainmark.benchmarks.collectives.metrics import CORRECT
from trainmark.benchmarks.health import devices, installation, readings
from trainmark.benchmarks.health.inspection import Inspection
from trainmark.benchmarks.health.metrics import INSTALLATION
from trainmark.cluster.node_agent import NodeAgent
from trainmark.cluster.spawner import GROUP_LIBRARIES
from trainmark.core.result import CheckDef
from trainmark.core.units import format_seconds

_LIBRARIES = (*GROUP_LIBRARIES, __name__)
_STARTING_S = 1.0  # of the command itself
_BREAK_JOBS = ("port_down", "missing_hardware", "gpu_errors")


def prepare(context: Context) -> Inspection:
    context.stored.drain = []
    return Inspection(context, metrics.CHECKS)


def run(context: Context) -> Iterator[Observation]:
    inspection: Inspection = context.prepared
    pool = inspection.pool
    began = pool.now() - context.elapsed_s() - (context.cluster.joining_s or _STARTING_S)
    _announce(inspection, "checking the installation")
    loading_began = pool.now()
    pool.ask(NodeAgent.prepare, _LIBRARIES, every_rank=True)
    with inspection.doing(INSTALLATION):
        installation.examine(inspection)
    loading_s = pool.now() - loading_began  # the training's libraries take about as long to load again
    before = readings.read(inspection)
    starting_s = pool.now() - began
    pool.deadline = _deadline(inspection, began, loading_s)
    rails = Rails(inspection, before)
    trained: list[training.Trained] = []

    def load_devices(seconds: float) -> None:
        devices.examine(inspection, _load_s(inspection, seconds))
        faults = readings.examine(inspection, before, before).faults if inspection.cuda else ()
        if pool.ranks_of.keys() - (broken := {each.hosts[0] for each in faults if each.kind in _BREAK_JOBS}):
            for host in broken:
                pool.leave_out(host)

    stages: dict[str, tuple[Callable[[float], object], tuple[CheckDef, ...]]] = {
        "devices": (load_devices, devices.CHECKS),
        "links inside hosts": (lambda s: host_links.examine(inspection, s), (metrics.HOST_LINKS,)),
        "rails": (lambda s: rail_links.examine(rails, s), (metrics.LINKS,)),
        "collectives": (lambda s: groups.examine(rails, s), (metrics.COLLECTIVES, CORRECT, TRANSPORT)),
        "training": (lambda s: trained.append(training.examine(rails, s, loading_s)), (metrics.TRAINING,)),
    }
    if reason := host_links.why_not(inspection):
        inspection.does_not_apply(stages.pop("links inside hosts")[1][0], reason)
    if len(inspection.hosts) == 1:
        del stages["rails"]
        rail_links.skip_on_one_host(inspection)
    if not inspection.cuda or len(inspection.hosts) == 1:
        inspection.does_not_apply(TRANSPORT, "it needs GPUs on two hosts")
    for number, (name, (examine, checks)) in enumerate(stages.items(), start=1):
        _announce(inspection, f"[{number}/{len(stages)}] {name}")
        with inspection.doing(*checks):
            inspection.require(INSTALLATION)
            examine(schedule.stage_s(name, stages, pool.deadline - pool.now() - loading_s, len(pool.slots)))
    readings.judge(inspection, before, readings.read(inspection))
    costs.add(rails, trained[0] if trained else None)
    inspection.finish()
    if pool.now() - began > context.options.budget:
        context.warn(f"The run exceeded its budget, of which starting took {format_seconds(starting_s)}.")
    yield from ()  # the stages have recorded their metrics


def _deadline(inspection: Inspection, began: float, loading_s: float) -> float:
    """If loading libraries takes most of the budget, an answer that is late serves better than none."""
    pool, budget_s = inspection.pool, float(inspection.context.options.budget)
    starting_s, closing_s = pool.now() - began, min(schedule.closing_s(len(pool.slots)), budget_s / 10)
    with_half_s = min(starting_s + loading_s + budget_s / 2, schedule.LONGEST_RUN * budget_s)
    return began + max(budget_s, with_half_s, starting_s + budget_s / 2) - closing_s


def _load_s(inspection: Inspection, stage_s: float) -> float:
    """A `duration` that the user gives leaves as long again for a suspect, and for the other stages."""
    pool = inspection.pool
    if "duration" not in inspection.context.plan.given:
        first_s = max(1.0, schedule.FIRST_PASS * stage_s)
        return first_s if inspection.cuda else min(first_s, devices.CPU_LOAD_S)
    most_s, asked_s = max(1.0, (pool.deadline - pool.now()) / 3), inspection.settings.duration
    if asked_s > most_s:
        inspection.context.warn(
            f"The load lasted only {format_seconds(most_s)}; raise budget for a longer one."
        )
    return min(asked_s, most_s)


def _announce(inspection: Inspection, title: str) -> None:
    progress, pool = inspection.context.progress, inspection.pool
    progress(title, "starting", None)
    pool.executor = replace(pool.executor, on_heartbeat=lambda beat: progress(title, beat.phase, beat.done))
