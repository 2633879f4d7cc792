"""When something may be called the cause of a loss: only if it accounts for most of it."""

from collections.abc import Iterable
from typing import NamedTuple

from trainmark.core.result import Finding

LOSS = "loss_to_"
"""The kind of a finding about lost time is this, and then the part that took it."""
MOST = 0.5
"""The share of a loss that a cause must exceed."""
_WORTH_LISTING = 0.05


class Candidate(NamedTuple):
    """Something that was measured to cost time."""

    name: str
    """A phrase for a list, such as "waiting for rank 3"."""
    lost_s: float
    cause: str
    """The sentence that gives it as the cause, with its evidence."""
    advice: str


class Loss(NamedTuple):
    """A part of a step, or of a run, that is not useful compute."""

    kind: str
    name: str
    lost_s: float
    advice: str
    evidence: str = ""


def biggest_loss(losses: Iterable[Loss], whole: str, whole_s: float, unexplained_s: float = 0.0) -> Finding:
    """Name the loss that accounts for most of the lost time, or else list them all before the biggest."""
    kinds = {}
    for each in losses:
        cause = f"The biggest loss, {each.lost_s / whole_s:.1%} of {whole}, is {each.name}. {each.evidence}"
        kinds[Candidate(each.name, each.lost_s, cause.rstrip(), each.advice)] = each.kind
    loss_s = sum(each.lost_s for each in kinds) + unexplained_s
    biggest = max(kinds, key=lambda each: each.lost_s)
    message = f"{biggest.cause} {biggest.advice}".rstrip()
    if main_cause(kinds, loss_s):
        return Finding(kind=LOSS + kinds[biggest], message=message)
    shares, _ = explain(kinds, loss_s)
    return Finding(
        kind=f"{LOSS}several", message=f"{shares} {message}" if biggest.lost_s > unexplained_s else shares
    )


def main_cause(candidates: Iterable[Candidate], loss_s: float) -> Candidate | None:
    """The candidate that accounts for most of the loss, if one does."""
    largest = max(candidates, key=lambda each: each.lost_s, default=None)
    return largest if largest and largest.lost_s > MOST * loss_s > 0 else None


def explain(candidates: Iterable[Candidate], loss_s: float) -> tuple[str, str | None]:
    """Return the cause of a loss and the advice. Without one, list the candidates with their shares."""
    ranked = sorted(candidates, key=lambda each: -each.lost_s)
    if found := main_cause(ranked, loss_s):
        return found.cause, found.advice
    listed = [each for each in ranked if each.lost_s >= _WORTH_LISTING * loss_s > 0]
    if not listed:
        return "Nothing that this run measured accounts for the loss.", None
    shares = [f"{each.name} {each.lost_s / loss_s:.0%}" for each in listed]
    if (rest := 1 - sum(each.lost_s for each in listed) / loss_s) >= _WORTH_LISTING:
        shares.append(f"not explained {rest:.0%}")
    return f"No single cause accounts for most of the loss: {', '.join(shares)}.", listed[0].advice
