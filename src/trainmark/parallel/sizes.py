"""The world sizes of a sweep: the layout's own size, doubled again and again."""

from dataclasses import replace

from trainmark.core.jobs import MAX_LOCAL_RANKS, doublings
from trainmark.core.settings import Settings
from trainmark.parallel.refusals import SAFE_SHARE, USABLE_SHARE, Room, why_not, why_not_largest

_USUAL_LARGEST = 8


def layout_ranks(settings: Settings) -> int:
    """Every world size is a multiple of this."""
    return settings.parallel.model_ranks * settings.parallel.ep


def sweep(settings: Settings, largest: int, room: Room) -> tuple[int, ...]:
    """The doublings that can run, and then `largest`, whether it can or not.

    One that only just fits on a GPU is taken only if there would otherwise be no baseline.
    """
    settings, unit = _lenient(settings), layout_ranks(settings)
    smaller = (unit * 2**power for power in range(largest.bit_length()) if unit * 2**power < largest)
    works = [size for size in smaller if not why_not(settings, size, room)]
    safe = [size for size in works if not _only_just_fits(settings, size, room)]
    return (*(safe or works[-1:]), largest)


def up_to(settings: Settings, gpus: int, room: Room) -> tuple[int, ...]:
    """The sweep to the largest job that these GPUs can run. If there is none, it takes them all."""
    settings, unit = _lenient(settings), layout_ranks(settings)
    works = (
        size for size in range(gpus // unit * unit, 0, -unit) if not why_not_largest(settings, size, room)
    )
    return sweep(settings, next(works, max(gpus, unit) if room.shared_gpus else gpus), room)


def on_one_host(settings: Settings, room: Room) -> tuple[int, ...]:
    """The sweep up to 8 ranks, or further if that is needed for two sizes or for `parallel.shard_size`.

    If no size can run, this is the one that comes closest, so that its refusal says the most.
    """
    settings, own, unit = _lenient(settings), settings.parallel, layout_ranks(settings)
    whole_shard = own.tp * own.pp * (own.shard_size or own.cp)
    sizes = {each * factor for each in (unit, whole_shard) for factor in doublings(MAX_LOCAL_RANKS)}
    sizes = {size for size in sizes if size <= MAX_LOCAL_RANKS}
    works = (size for size in sorted(sizes) if not why_not_largest(settings, size, room))
    if (first := next(works, None)) is None:
        without_hosts = replace(room, hosts=())
        return (next((size for size in sorted(sizes) if not why_not(settings, size, without_hosts)), unit),)
    wanted = sorted(size for size in sizes if first <= size <= max(_USUAL_LARGEST, 2 * first))
    largest = next(size for size in reversed(wanted) if not why_not_largest(settings, size, room))
    return sweep(settings, largest, room)


def why_none_smaller(settings: Settings, room: Room) -> list[str]:
    """A sentence on why a sweep does not begin at the layout's own size, if it does not."""
    first, unit = settings.ranks[0], layout_ranks(settings)
    below = [unit * factor for factor in doublings(max(1, first // unit)) if unit * factor < first]
    reason = below and (why_not(settings, below[-1], room) or _only_just_fits(settings, below[-1], room))
    return [f"The smallest job has {first:,} ranks, because {reason}."] if reason else []


def _only_just_fits(settings: Settings, ranks: int, room: Room) -> str | None:
    if settings.device != "cuda" or room.gpu_bytes is None:
        return None
    if not why_not(
        settings, ranks, replace(room, gpu_bytes=round(room.gpu_bytes * SAFE_SHARE / USABLE_SHARE))
    ):
        return None
    return (
        f"a job of {ranks:,} would fill over {SAFE_SHARE:.0%} of {room.gpu_name}, and so might run out of "
        "memory; a list of sizes given with -n can include it"
    )


def _lenient(settings: Settings) -> Settings:
    """For models other than llm, a size that cannot share a strong batch is refused, and not left out."""
    return settings if settings.is_llm else settings.model_copy(update={"mode": "weak"})
