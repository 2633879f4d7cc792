"""Naming the devices whose results are wrong, although they reported no error."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from trainmark.benchmarks.health.inspection import Inspection
from trainmark.benchmarks.health.load import Measured
from trainmark.benchmarks.health.metrics import RESULTS
from trainmark.core.result import Finding
from trainmark.core.units import capitalized, name_all, plural


def kind_of(inspection: Inspection, rank: int, measured: Measured) -> Hashable:
    """Devices of one kind must be equally fast, and give the same bits."""
    name = inspection.gpus[rank].name if inspection.cuda else inspection.pool.slots[rank].host.cpu
    return name, measured.kernels


def judge(inspection: Inspection, runs: Sequence[Mapping[int, Measured]], doubts: Sequence[str]) -> None:
    """One wrong result is proof, and may not come again, so no device is cleared by a later run."""
    wrong: dict[int, list[str]] = {}
    digests: dict[Hashable, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for run in runs:
        for rank, own in run.items():
            if own.wrong:
                wrong.setdefault(rank, list(own.wrong))
            if own.digest:
                digests[kind_of(inspection, rank, own)][own.digest].add(rank)
    count, doubts = (
        len({rank for own in digests.values() for ranks in own.values() for rank in ranks}),
        [*doubts],
    )
    for by_digest in digests.values():
        most, *others = sorted(by_digest.values(), key=lambda ranks: len(ranks - wrong.keys()), reverse=True)
        for ranks in others:
            # Faults do not agree to the last bit. Devices that do have another library or another setting.
            if len(ranks) == 1 and (len(most) > 1 or ranks <= wrong.keys()):
                text = f"its product differed from that of {plural(len(most), 'like device')}"
                wrong.setdefault(min(ranks), []).append(text)
            elif left := sorted(ranks - wrong.keys()):
                names = name_all([inspection.device(rank) for rank in left])
                doubts.append(
                    f"The products of {names} differ from those of {inspection.device(min(most))}, and "
                    "nothing shows which are wrong. Compare their libraries and environment variables."
                )
    for rank, texts in sorted(wrong.items()):
        device = inspection.device(rank)
        message = f"{capitalized(device)} gives wrong results: {', and '.join(texts)}. Do not train on it."
        message += inspection.uuid_sentence(rank)
        hosts = [inspection.pool.host_of(rank)]
        fault = Finding(kind="silent_corruption", subject=device, ranks=[rank], hosts=hosts, message=message)
        inspection.faults.append(fault)
    reason = f"{len(wrong) or 'none'} of {plural(count, 'device')} gave a wrong result"
    inspection.conclude(
        RESULTS, reason, failed=wrong, doubts=doubts if count else ["No device was measured."]
    )
