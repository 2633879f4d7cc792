"""A rehearsal's breakdown and its projections, as rows and sentences."""

from collections.abc import Iterator

from trainmark.core.result import Result
from trainmark.core.units import format_seconds, format_span, plural

BENCHMARK = "rehearsal"
TITLES = {
    "compute": "Kept compute",
    "data": "Waiting for data",
    "communication": "Exposed communication",
    "checkpoint": "Checkpoints",
    "recovery": "Recovery",
    "redo": "Redone work",
    "other": "Other",
}


def table(result: Result) -> list[list[str]]:
    if not (parts := result.select("time_spent", benchmark=BENCHMARK)):
        return []
    wall_s = result.metric("wall_time", benchmark=BENCHMARK).value
    spent = [(TITLES[str(each.labels["part"])], each.value) for each in parts]
    rows = [[title, f"{seconds:,.2f} s", f"{seconds / wall_s:.1%}"] for title, seconds in spent]
    return [["Rehearsal", "Time", "Share"], *rows, ["Wall time", f"{wall_s:,.2f} s", ""]]


def sentences(result: Result) -> Iterator[str]:
    def value(name: str, **labels: object) -> float | None:
        return next((each.value for each in result.select(name, benchmark=BENCHMARK, **labels)), None)

    if (share := value("goodput")) is None:
        return
    ranks = int(result.metric("goodput", benchmark=BENCHMARK).labels["ranks"])
    counts = plural(int(value("kept_steps") or 0), "step"), plural(int(value("failures") or 0), "failure")
    yield f"Goodput {share:.1%} on {plural(ranks, 'rank')}: {counts[0]} kept through {counts[1]}."
    projection = result.settings.get("projection")
    for best in result.select("recommended_checkpoint_interval", benchmark=BENCHMARK):
        job, who = best.labels["job"], "This job"
        if job == "larger" and isinstance(projection, dict):
            each = format_span(float(str(projection["host_mtbf"])))
            who = f"A job of {projection['hosts']:,} hosts that each fail every {each}, with the same costs"
        text = (
            f"PROJECTION  {who}, losing a rank every {format_span(float(best.labels['mtbf_s']))}, should "
            f"checkpoint every {format_seconds(best.value)}"
        )
        shares = [value("projected_goodput", job=job, interval=each) for each in ("recommended", "given")]
        yield text + (
            f": goodput {shares[0]:.1%}, against {shares[1]:.1%} at the rehearsed interval."
            if shares[0]
            else "."
        )
