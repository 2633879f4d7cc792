"""The `trainmark run` command that verifies a layout, and the options that give it to other frameworks."""

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace

from trainmark.benchmarks.plan import frameworks
from trainmark.benchmarks.plan.measured import Verified
from trainmark.benchmarks.plan.model.case import Case
from trainmark.benchmarks.plan.outcomes import Forecaster
from trainmark.benchmarks.plan.rows import Row
from trainmark.benchmarks.plan.settings import fields
from trainmark.core import keys
from trainmark.core.result import Recipe
from trainmark.core.settings import Settings
from trainmark.core.units import ceil_div, format_seconds, name_all, plural
from trainmark.parallel.refusals import Room, why_not

_STEPS = {"steps": 10, "warmup": 2}


def recipes(row: Row, forecaster: Forecaster, verified: Iterable[Verified]) -> Iterator[Recipe]:
    case, recipe = row.case, _verification(row, forecaster)
    if done := [each.step.where for each in verified if _is_same(each.step.case, case)]:
        recipe = Recipe(title=f"This layout was verified by {name_all(done)}", words=recipe.words)
    yield recipe
    if case.hardware.device == "cuda":
        own = frameworks.megatron(case.job, precision=case.precision, optimizer=case.optimizer)
        yield Recipe(title=f"Megatron-LM {frameworks.MEGATRON_VERSION}", words=own.words, remarks=own.remarks)
        own = frameworks.torchtitan(case.job, precision=case.precision, compiled=case.is_compiled)
        yield Recipe(
            title=f"torchtitan {frameworks.TORCHTITAN_VERSION}", words=own.words, remarks=own.remarks
        )


def _is_same(measured: Case, planned: Case) -> bool:
    """A run on another GPU, or in bf16 for a plan in fp8, has not verified the plan."""
    gpus = {gpu and gpu.name for gpu in (measured.hardware.accelerator, planned.hardware.accelerator)}
    return len(gpus) == 1 and (measured.job, measured.precision) == (planned.job, planned.precision)


def _verification(row: Row, forecaster: Forecaster) -> Recipe:
    """trainmark's engine has no fp8, and needs more memory than Megatron, so it may run a near job."""
    on, remarks, differences = row.hardware, [], []
    room = Room(on.accelerator.memory_bytes if on.accelerator and on.device != "cpu" else None)
    nearest = next((each for each in _smaller(row) if not why_not(_as_run(each), each.ranks, room)), None)
    if nearest is None:
        remarks.append(f"trainmark's own engine will refuse it, as {why_not(_as_run(row), row.ranks, room)}.")
    elif nearest is not row:
        differences.append("needs more memory for this layout")
    nearest = nearest or row
    if row.options.precision == "fp8":
        nearest = replace(nearest, options=row.options.model_copy(update={"precision": "bf16"}))
        differences.append("has no fp8")
    if differences:
        before, (outcome,) = row.keys(), forecaster.outcomes([nearest])
        changes = [
            f"{key}={keys.show(value)}" for key, value in nearest.keys().items() if value != before[key]
        ]
        remarks.append(
            f"trainmark's own engine {name_all(differences)}, so this has {name_all(changes)}. Its forecast "
            f"is a step of {format_seconds(outcome.step_s.value)}."
        )
    hosts = ceil_div(row.ranks, on.gpus_per_host)
    launch = f"Start it under torchrun or srun on {plural(hosts, 'host')}, and give" if hosts > 1 else "Give"
    remarks.append(f"{launch} its folder to --from.")
    words = ["trainmark run breakdown", f"-n {row.ranks}", f"--device {on.device}", *_assignments(nearest)]
    return Recipe(title="Verify it", words=words, remarks=remarks)


def _as_run(row: Row) -> Settings:
    return row.settings.model_copy(update={"model": "llm"})


def _smaller(row: Row) -> Iterator[Row]:
    """Yield the row, then that with ever fewer micro-batches, and then all of those with recomputation."""
    job = row.case.job
    counts = [job.micro_batches]
    while counts[-1] % 2 == 0 and counts[-1] // 2 >= job.layout.pp > 1:
        counts.append(counts[-1] // 2)
    for recompute in dict.fromkeys([job.recompute, "full"]):
        for count in counts:
            batch = {"global_batch": count * job.batch_size * job.layout.dp, "accumulate": 1}
            is_same = (count, recompute) == (job.micro_batches, job.recompute)
            yield row if is_same else row.changed({"recompute": recompute, **batch})


def _assignments(row: Row) -> Iterator[str]:
    """Yield the keys that differ from what `run` takes for this model."""
    settings = row.settings
    # In some layouts, run would build the Hugging Face model itself, and not the decoder that was planned.
    model = "llm" if settings.model.startswith("hf:") else settings.model
    plain = keys.build(Settings, {"model": model, "accelerator": settings.accelerator})
    defaults, values = keys.dotted(plain.model_dump()), keys.dotted(settings.model_dump())
    left_out = {"ranks", "device", "model", *(["step_time"] if row.hardware.device != "emulated" else [])}
    changed = {key: values[key] for key in fields() if key in values and values[key] != defaults[key]}
    named = {"model": model} | ({"accelerator": settings.accelerator} if settings.accelerator else {})
    for key, value in (
        named | {key: changed[key] for key in changed if key not in left_out} | _STEPS
    ).items():
        yield shlex.quote(f"{key}={keys.show(value)}")
