"""What reports show of `tune`: the confirmed choices, advice, and code to paste."""

from collections.abc import Iterator

from trainmark.benchmarks.base import SampleReader
from trainmark.benchmarks.common.views import INTERVALS, show_margin
from trainmark.core.blocks import BarChart, Block, Heading, Headline, Line, Point, Table, Text
from trainmark.core.result import Labels, Metric, Result
from trainmark.core.units import format_bytes, format_number, format_seconds, plural

_WORTH_ANOTHER_RUN = 0.02
_TITLES = {"default": "Default", "exact": "Same training", "changed": "Changed training"}


def view(result: Result, _: SampleReader) -> Iterator[Block]:
    yield Heading("Tuning", "compute")
    columns = [
        ["", "bucket_size", "compression", "accumulate", "Step time", "Samples/s", "Overhead", "Gain"],
        *(_column(result, step) for step in result.select("step_time")),
    ]
    if len(rates := result.select("throughput")) > 1:
        line = Line("", [Point(index, each.value, each.ci95) for index, each in enumerate(rates)])
        names = [column[0].removesuffix(" training") for column in columns[1:]]  # three must fit a phone
        yield BarChart("Confirmed throughput", [line], "training", "samples/s", names, caption=INTERVALS)
    yield Table([row for row in zip(*columns, strict=True) if any(row[1:])])
    if result.status in ("complete", "failed"):  # a confirmation that was cut short is no ground for advice
        yield from (Text(sentence, code, "conclusion") for sentence, code in advice(result))
        if result.select("confirming_rounds"):
            yield Headline(_headline(result))


def _headline(result: Result) -> str:
    how = {"exact": "with the same training", "changed": "with changed training"}
    gains = [f"{gain.value:+.1%} {how[role]}" for role, gain in _sure_gains(result).items()]
    return f"Throughput {', '.join(gains)}" if gains else "No certain gain over the default"


def _sure_gains(result: Result) -> dict[str, Metric]:
    """The gains to recommend, by choice. To change the training, it must surely be faster than keeping it."""
    sure = {str(each.labels["choice"]): each for each in result.select("throughput_gain") if _is_sure(each)}
    if "exact" in sure and "changed" in sure and not _is_sure(result.metric("gain_over_exact")):
        del sure["changed"]
    return sure


def advice(result: Result) -> Iterator[tuple[str, list[str]]]:
    """Yield sentences, each with the lines of code that go with it."""
    if not (rounds := result.select("confirming_rounds")):
        return
    default = result.metric("communication_overhead", choice="default")
    tried = len(result.select("trial_step_time"))
    yield (
        f"{plural(tried, 'choice')} tried at {plural(int(default.labels['ranks']), 'rank')}. The metrics are "
        f"from {rounds[0].value:g} later rounds on new ranks, with 95% intervals.",
        [],
    )
    gains, sure = result.select("throughput_gain"), _sure_gains(result)
    if not sure and any(gain.value >= _WORTH_ANOTHER_RUN for gain in gains):
        yield "No gain is certain: the rounds differ too much. To narrow the interval, raise budget.", []
    elif not sure:
        why = "No choice was surely faster than the default" if gains else "No trial beat the default"
        yield f"No gain. {why}; keep your settings.", []
    if sum(map(_is_sure, gains)) > len(sure):
        yield "Changing the training is not surely faster than keeping it.", []
    for role, gain in sure.items():
        assert gain.ci95
        overhead = result.metric("communication_overhead", choice=role)
        yield (
            f"{gain.value:.1%} more throughput ({gain.ci95[0]:.1%} to {gain.ci95[1]:.1%}), and an "
            f"overhead of {overhead.value:.1%} in place of {default.value:.1%}. "
            + _changes(default.labels, gain.labels),
            list(_code(gain.labels, fsdp=result.settings.get("strategy") == "fsdp")),
        )


def _column(result: Result, step: Metric) -> list[str]:
    def own(name: str) -> list[Metric]:
        return result.select(name, choice=step.labels["choice"])

    size = step.labels.get("bucket_size")
    unset = "" if result.settings.get("strategy") == "fsdp" else "DDP's own"
    return [
        _TITLES[str(step.labels["choice"])],
        unset if size is None else format_bytes(float(size)),
        str(step.labels["compression"]),
        str(step.labels["accumulate"]),
        format_seconds(step.value),
        "".join(format_number(each.value) for each in own("throughput")),
        "".join(f"{each.value:.1%} {show_margin(each)}" for each in own("communication_overhead")),
        "".join(f"{each.value:+.1%} {show_margin(each)}" for each in own("throughput_gain")),
    ]


def _is_sure(gain: Metric) -> bool:
    return gain.ci95 is not None and gain.ci95[0] > 0


def _changes(default: Labels, tuned: Labels) -> str:
    marks = []
    if tuned["compression"] != default["compression"]:
        marks.append(f"CHANGES THE NUMERICS: gradients are rounded to {tuned['compression']}.")
    if tuned["accumulate"] != default["accumulate"]:
        factor = int(tuned["accumulate"]) / int(default["accumulate"])
        marks.append(f"CHANGES THE EFFECTIVE BATCH: it is {factor:g} times as large.")
    return (
        " ".join([*marks, "Check that your model still converges."])
        if marks
        else "The training stays the same."
    )


def _code(labels: Labels, *, fsdp: bool) -> Iterator[str]:
    compression, batches = labels["compression"], labels["accumulate"]
    if fsdp:
        if compression != "none":
            dtype = "float16" if compression == "fp16" else "bfloat16"
            yield f"policy = MixedPrecisionPolicy(reduce_dtype=torch.{dtype})  # for each fully_shard"
        if batches != 1:
            yield f"# {batches} batches in a step; set_requires_gradient_sync(False) for all but the last"
        return
    size = f", bucket_cap_mb={float(labels['bucket_size']) / 2**20:g}" if "bucket_size" in labels else ""
    if compression != "none":
        yield "from torch.distributed.algorithms.ddp_comm_hooks import default_hooks"
    yield f"model = DDP(model{size}, gradient_as_bucket_view=True)"
    if compression != "none":
        yield f"model.register_comm_hook(None, default_hooks.{compression}_compress_hook)"
    if batches != 1:
        yield f"# {batches} batches in a step, all but the last under model.no_sync()"
