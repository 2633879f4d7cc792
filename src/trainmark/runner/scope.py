"""What a run's verdict proves, and what the run did not cover."""

from collections.abc import Iterator

from trainmark.benchmarks.base import Plan, Stored
from trainmark.core.result import Result
from trainmark.core.units import name_all


def sentences(plan: Plan, result: Result, stored: Stored) -> list[str]:
    own = [text for each in plan.benchmarks.values() if each.scope for text in each.scope(result)]
    own += stored.scope
    if plan.trains and plan.settings.is_llm and result.system.device == "emulated":
        own.append("The traffic went over Gloo, so its times say nothing about NVLink or RDMA.")
    if gaps := [] if plan.standalone else [*stored.not_covered, *_not_covered(plan, result)]:
        own.append(f"Not covered: {'; '.join(gaps)}.")
    return list(dict.fromkeys(own))


def _not_covered(plan: Plan, result: Result) -> Iterator[str]:
    system, benchmarks = result.system, plan.benchmarks
    if system.device != "cuda":
        yield "GPUs and their links"
    elif not any(each.needs.model or each.judges_hosts for each in benchmarks.values()):
        yield "the GPUs' compute"
    if len(system.hosts) == 1:
        yield "the network between hosts"
    elif (
        plan.needs_every_host
        and not any(each.diagnose for each in benchmarks.values())
        and not any("source" in each.labels for each in result.metrics)
    ):
        yield "the links between hosts, which `trainmark run links` times"
    if system.shared_gpus:
        yield "the links between GPUs, since ranks shared one"
    if not any(each.needs.storage for each in benchmarks.values()):
        yield "storage"
    if left_out := [*plan.turned_off, *plan.skipped]:
        yield f"{name_all(left_out)}, which did not run"
