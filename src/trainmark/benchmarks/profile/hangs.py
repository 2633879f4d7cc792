"""When a job stands still, find the ranks that the others wait for."""

from collections import Counter
from collections.abc import Sequence

from trainmark.benchmarks.profile.attach.protocol import DDP, WORLD
from trainmark.benchmarks.profile.job import ProfiledRank, hosts_of, name_with_hosts
from trainmark.core.result import Finding
from trainmark.core.units import capitalized, format_span, name_ranks

HANG = "hang"
_Collective = tuple[str, str]
"""A group and an operation."""
_SILENT_SHARE = 0.5
_SILENT_S = 2.0


def still_since(ranks: Sequence[ProfiledRank]) -> float | None:
    """When the last progress was seen. Start-up may take any time, unless a rank waits in a collective."""
    live = [each for each in ranks if each.is_connected]
    if not any(each.state.waiting or each.state.backwards for each in live):
        return None
    return max(each.progress_s for each in live)


def explain(ranks: Sequence[ProfiledRank], still_s: float, now_s: float) -> Finding:
    """The message has a sentence in its first line, and a stack in the others."""
    live = [each for each in ranks if each.is_connected]
    silent = [each for each in live if now_s - each.heard_s > max(_SILENT_S, _SILENT_SHARE * still_s)]
    blocked = [each for each in live if each.state.waiting and each not in silent]
    ended = [each for each in ranks if not each.is_connected]
    present = {each.identity.rank for each in ranks}
    absent = [number for number in range(ranks[0].identity.size) if number not in present]
    lead = f"The job has stood still for {format_span(still_s)}."
    if silent:
        culprits, state = silent, "stopped reporting: stopped, cut off, or stuck in a call that holds the GIL"
    elif ended and blocked:
        culprits, state = ended, "already ended"
    else:
        culprits, state = _behind(live, blocked), ""
    waiters = [each for each in live if each not in culprits]
    if not culprits and blocked and len(blocked) < len(live):
        culprits, waiters = [each for each in live if each not in blocked], blocked
    if not culprits:
        return _without_culprit(lead, live, blocked, absent)

    first, has = culprits[0], "has" if len(culprits) == 1 else "have"
    awaited = _awaited(waiters, first)
    if not state and (own := first.state.waiting) and awaited:
        state = f"skipped it, and gone on to {_title(own)}"
    state = state or "not reached it"
    who = name_with_hosts(culprits)
    if awaited:
        waiters = [each for each in waiters if each.state.waiting == awaited] or waiters
        wait = "waits" if len(waiters) == 1 else "wait"
        text = f"{capitalized(_numbers(waiters))} {wait} in {_title(awaited)} for {who}, which {has} {state}."
    else:
        text = f"{capitalized(who)} {has} {state}."
    return _finding(f"{lead} {text}", culprits, first)


def _count(rank: ProfiledRank, collective: _Collective) -> int | None:
    """How often the rank has entered it, or None if it is not known to be in that group."""
    counts = {(group, op): count for group, op, count in rank.state.calls}
    is_member = collective[0] == WORLD or any(group == collective[0] for group, _ in counts)
    return counts.get(collective, 0) if is_member else None


def _most(ranks: Sequence[ProfiledRank], *, only_awaited: bool) -> dict[_Collective, int]:
    most: dict[_Collective, int] = {}
    for rank in ranks:
        for group, op, count in rank.state.calls:
            if not only_awaited or rank.state.waiting == (group, op):
                most[group, op] = max(count, most.get((group, op), 0))
    return most


def _lacks(rank: ProfiledRank, most: dict[_Collective, int]) -> list[_Collective]:
    counts = ((collective, _count(rank, collective)) for collective in most)
    return [collective for collective, count in counts if count is not None and count < most[collective]]


def _behind(live: Sequence[ProfiledRank], blocked: Sequence[ProfiledRank]) -> list[ProfiledRank]:
    """The ranks that have not entered a collective that others have.

    NCCL only queues a collective, so its ranks block later and elsewhere. Their counts still show it.
    """
    for most in (_most(blocked, only_awaited=True), _most(live, only_awaited=False)):
        if behind := [each for each in live if _lacks(each, most)]:
            lacked = {collective for each in behind for collective in _lacks(each, most)}
            # Some of them may only be held up in turn, in a collective of another group.
            free = [each for each in behind if not _leads_in(each, lacked, most)]
            return free or _skippers(behind)
    return []


def _leads_in(rank: ProfiledRank, lacked: set[_Collective], most: dict[_Collective, int]) -> bool:
    return any(_count(rank, collective) == most[collective] for collective in lacked)


def _skippers(ranks: Sequence[ProfiledRank]) -> list[ProfiledRank]:
    """The ranks wait in different collectives. The fewer have strayed, or else those further on."""
    sides: dict[object, list[ProfiledRank]] = {}
    for each in ranks:
        sides.setdefault((each.state.waiting, tuple(sorted(each.state.calls))), []).append(each)

    def strayed(side: list[ProfiledRank]) -> tuple[object, ...]:
        state = side[0].state
        return -len(side), state.position, [frame.line for frame in state.stack]

    return max(sides.values(), key=strayed)


def _awaited(waiters: Sequence[ProfiledRank], culprit: ProfiledRank) -> _Collective | None:
    inside = Counter(each.state.waiting for each in waiters if each.state.waiting)
    lacked = _lacks(culprit, _most(waiters, only_awaited=False))
    commonest = [collective for collective, _ in inside.most_common()]
    return next(iter([each for each in commonest if each in lacked] or lacked or commonest), None)


def _without_culprit(
    lead: str, live: Sequence[ProfiledRank], blocked: Sequence[ProfiledRank], absent: list[int]
) -> Finding:
    if not (blocked and (collective := blocked[0].state.waiting)):
        text = f"No rank is seen to wait for another. {capitalized(name_with_hosts(live))} made no progress."
        return _finding(f"{lead} {text}", live if len(live) == 1 else [], live[0])
    inside = f"{lead} {capitalized(_numbers(blocked))} entered {_title(collective)}"
    if absent:
        text = f"{inside}, and nothing has been heard from {name_ranks(absent)}."
        return _finding(text, [], blocked[0]).model_copy(update={"ranks": absent})
    text = f"{inside}, and none is missing. Their messages may differ in size, or the network has failed."
    return _finding(text, [], blocked[0])


def _finding(text: str, culprits: Sequence[ProfiledRank], shown: ProfiledRank) -> Finding:
    lines = [text]
    if shown.is_connected and shown.state.stack:
        lines[0] += f" Rank {shown.identity.rank} is at:"
        for file, line, function, source in shown.state.stack:
            lines += [f'File "{file}", line {line}, in {function}', *([f"  {source}"] if source else [])]
    numbers = [each.identity.rank for each in culprits]
    return Finding(kind=HANG, ranks=numbers, hosts=hosts_of(culprits), message="\n".join(lines))


def _numbers(ranks: Sequence[ProfiledRank]) -> str:
    return name_ranks([each.identity.rank for each in ranks])


def _title(collective: _Collective) -> str:
    group, op = collective
    return op if group == WORLD else f"DDP's {op}" if group == DDP else f"{op} of process group {group}"
