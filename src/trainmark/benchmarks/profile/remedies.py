"""What to do about each kind of loss."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from trainmark.benchmarks.profile.attach import protocol
from trainmark.benchmarks.profile.job import ProfiledJob
from trainmark.benchmarks.profile.stalls import Stall
from trainmark.benchmarks.profile.transfers import Transfers
from trainmark.core.units import format_number, name_all

HOST_BOUND = (
    "Use torch.compile, CUDA graphs or larger batches, and avoid calls that wait for the GPU, such as "
    "item(). The profiler itself adds to this time."
)
COLLECT_LESS = (
    "Call gc.freeze() once the model and the data are built, or gc.disable() and then gc.collect() on all "
    "ranks in the same, rare step."
)
_AIM = 0.05
"""The share that a remedy brings checkpoints or evaluations down to."""
_SMALL_MESSAGE_BYTES = 2**18


def speed_up(share: float) -> str:
    return format_number(round(1 / (1 - share), 2))


def mostly_on(job: ProfiledJob, column: int) -> list[int]:
    """The ranks that spend time on this, if they are at most half of all."""
    own = (job.account.steady.own + job.account.tail.own)[:, column]
    ranks: list[int] = np.flatnonzero(own > own.max() / 4).tolist()
    return ranks if 2 * len(ranks) <= len(job.ranks) else []


def sampled(job: ProfiledJob, part: str) -> tuple[str, float]:
    """The commonest lines of the script's own code within a part, and a rank's seconds in that code."""
    places = sum((Counter(each.state.places.get(part, {})) for each in job.ranks.values()), Counter[str]())
    samples = sum(each.state.samples.get(part, 0) for each in job.ranks.values())
    found = [
        f"{place} ({count / samples:.0%})" for place, count in places.most_common(3) if count > samples / 10
    ]
    return name_all(found) if found else "", samples * protocol.SAMPLE_S / len(job.ranks)


def for_slow_ranks(job: ProfiledJob, part: str, ranks: list[int]) -> str:
    lead, hosts = f"The others wait for {job.name(ranks)}.", job.hosts(ranks)
    if part == "data":
        return f"{lead} Check that host's way to the storage, and whether those samples are larger."
    if part == "other":
        return f"{lead} Run that code less often, or in the background."
    lead += " Unless that work is larger by design,"
    if len(job.hosts()) > len(hosts) > 0:
        return f"{lead} drain {name_all(hosts)} and run trainmark accept there."
    return f"{lead} check that device's clocks and what else runs on it."


def for_data(job: ProfiledJob, share: float, stalls: Sequence[Stall]) -> str:
    first = job.first
    if not (loader := first.state.loader):
        return "Give the DataLoader more workers, or make a sample cheaper to load."
    # Workers that fall behind deliver in bursts too, of a batch each.
    bursts = (each for each in stalls if each.column == protocol.DATA and each.every_steps > loader.workers)
    if loader.workers and not loader.persistent and sum(each.share for each in bursts) > share / 2:
        return "It comes in bursts, as when each epoch starts new workers. Set persistent_workers=True."
    # Without workers, loading takes `share` of a step. With them, each takes a whole step for its batch.
    needed = max(2, math.ceil(1.2 * (loader.workers or share) / (1 - share)))
    text = f"Raise the DataLoader's num_workers from {loader.workers} to {needed}."
    if (cores := first.identity.cores) and needed > cores:
        return f"{text} A rank has {cores} cores, so if loading keeps them busy, make a sample cheaper."
    return text


def for_uneven_compute() -> str:
    return (
        "No rank is always the slow one by that much, so their work differs from step to step. Give them "
        "batches of equal size, as by packing sequences, and a core each."
    )


def for_communication(job: ProfiledJob, share: float, transfers: Transfers | None) -> str:
    state = job.first.state
    if job.missing:
        return "This may be a wait for a late rank, since not all ranks are known. Profile all of them first."
    facts = f"{transfers.sentence} " if transfers else ""
    if (syncs := state.synced_backwards / max(state.updates, state.steps, 1)) >= 1.5:
        text = f"{facts}Gradients are reduced {format_number(round(syncs, 1))} times in a step. Run"
        if state.strategy == "fsdp":  # it still gathers the weights for each micro-batch
            return (
                f"{text} all micro-batches but the last under no_sync() or set_requires_gradient_sync(False)."
            )
        gain = speed_up(share * (1 - 1 / syncs))
        text += " both passes of all micro-batches but the last under no_sync()"
        return f"{text}, to be {gain} times as fast."
    if transfers and transfers.is_slow:
        return f"{facts}Check the job's network interface, and run trainmark accept on its hosts."
    remedy = "Give each rank a larger batch, accumulate gradients, or reduce them in bf16."
    if transfers and max(size_bytes for _, size_bytes in transfers.messages) < _SMALL_MESSAGE_BYTES:
        remedy = "The messages are small, so their number counts. Take fewer steps of larger batches."
    if transfers and (transfers.paths or transfers.why_not_compared):
        return facts + remedy
    return f"{facts}{remedy} To see whether the network is at fault, give a run of accept to --from."


def for_optimizer() -> str:
    return "Make it with fused=True, or take fewer steps of larger batches."


def for_checkpoints(job: ProfiledJob, share: float) -> str:
    if _is_only_at_the_end(job, protocol.CHECKPOINT):
        return "It saves only after its last step, so a longer training would lose less."
    in_background = "in the background with torch.distributed.checkpoint.async_save"
    return f"Save less often, {_rarer(share)}, or {in_background}."


def for_evaluation(job: ProfiledJob, share: float, lost_s: float) -> str:
    places, own_code_s = sampled(job, "evaluation")
    text = ""
    if places and own_code_s > lost_s / 4:
        text = f"Much of it is the script's own code before training goes on, at {places}. "
    if ranks := mostly_on(job, protocol.EVALUATION):
        return f"{text}It runs only on {job.name(ranks)}. Share it among all ranks, or evaluate less often."
    if _is_only_at_the_end(job, protocol.EVALUATION):
        return f"{text}It evaluates only after its last step, so a longer training would lose less."
    return f"{text}Evaluate less often, {_rarer(share)}, or on fewer samples."


def for_other_code(job: ProfiledJob) -> str:
    places, _ = sampled(job, "other")
    text = f"The script was sampled at {places}. " if places else ""
    text += "Move that work into the DataLoader's workers, or do it less often, as with logging."
    if job.on_gpus:
        text += (
            " Copies to the GPU count here too, so use pin_memory=True and non_blocking=True. A line that "
            "reads a value from the GPU may only be waiting for it."
        )
    return text


def _is_only_at_the_end(job: ProfiledJob, column: int) -> bool:
    return bool(job.account.steady.own[:, column].max() < 0.05 * job.account.tail.own[:, column].max())


def _rarer(share: float) -> str:
    factor = math.ceil(share / (1 - share) * (1 - _AIM) / _AIM)
    return f"at {factor:,} times the interval to get under {_AIM:.0%}"
