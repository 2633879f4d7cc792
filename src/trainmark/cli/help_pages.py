"""What each command's help page says. Settings and benchmarks' examples come from their declarations."""

import contextlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from trainmark.cli.helptext import Entries, Listing, Page, entries
from trainmark.core import keys
from trainmark.core.plug_ins import BUILT_IN_PREFIX

if TYPE_CHECKING:
    from trainmark.benchmarks.base import Benchmark

_WITH_KEYS = "[OPTIONS] [KEY=VALUE]..."
_INTERRUPTED = "130 or 143 interrupted"
_EXIT_CODES = (
    "Exit codes: 0 every target met; 1 a target missed; 2 bad input; 3 the run failed; "
    f"4 a target inconclusive or not measured; {_INTERRUPTED}."
)
REPORT = Page(
    usage="RUN [OPTIONS]", examples=["report tonight", "report tonight --format junit -o junit.xml"]
)
COMPARE = Page(
    usage="BASELINE RUN [OPTIONS]",
    examples=["compare baseline tonight", "compare first-store second-store --side-by-side"],
    ending="Exit codes: 0 no regression; 1 a regression; 2 bad input; 3 RUN did not finish; 4 inconclusive.",
)
HISTORY = Page(
    usage="RUN... [OPTIONS]",
    examples=["history nights/* -o history.html"],
    ending="Exit codes: 0 nothing got worse; 1 something did; 2 bad input; 4 inconclusive.",
)
DOCTOR = Page(examples=["doctor"], ending="Exit codes: 0 no problem; 1 a problem.")
LIST = Page(examples=["list"])


def accept(_: Sequence[str]) -> Page:
    ending = (
        "Start it under srun, torchrun or mpiexec to test several hosts. Exit codes: 0 sign; 1 a fault; "
        f"2 bad input; 3 the run failed; 4 inconclusive; {_INTERRUPTED}."
    )
    return replace(_of_benchmarks(_built_ins(["accept"])), ending=ending)


def tune(_: Sequence[str]) -> Page:
    return _of_benchmarks(_built_ins(["tune"]))


def validate(_: Sequence[str]) -> Page:
    from trainmark.benchmarks.scorecard import SCORECARD, ScorecardOptions

    page, own = _of_benchmarks(_built_ins(SCORECARD)), entries(keys.fields(ScorecardOptions))
    examples = ["validate --quick", "validate model=llama3-8b strategy=fsdp device=cuda"]
    return replace(page, examples=examples, settings=page.settings | own, usual=[*page.usual, *own])


def run(typed: Sequence[str]) -> Page:
    """Without the name of a benchmark, the page lists them."""
    from trainmark import all_settings, registry

    plug_ins = [name for name in typed if name in registry.plug_ins()]
    plain = (name.removeprefix(BUILT_IN_PREFIX) for name in typed if name not in plug_ins)
    built_ins = _built_ins(name for name in plain if name in registry.RUNNABLE)
    if not (built_ins or plug_ins):
        every = _built_ins(registry.RUNNABLE)
        summaries = {name: each.summary for name, each in every.items()}
        summaries |= dict.fromkeys(registry.plug_ins(), "A plug-in")
        return Page(
            usage=f"BENCHMARK... {_WITH_KEYS}",
            examples=_of_benchmarks(every).examples[:3],
            settings=_of_benchmarks(every).settings | entries(all_settings.fields().items()),
            usual=all_settings.USUAL_MODEL_KEYS,
            listing=Listing("Benchmarks, each with its own page at run BENCHMARK --help:", summaries.items()),
            ending=_EXIT_CODES,
        )
    with contextlib.redirect_stdout(sys.stderr):  # a plug-in may print as it is imported
        loaded = {name: registry.load_plug_in(name) for name in plug_ins}
    page, chosen = _of_benchmarks(built_ins, loaded), [*built_ins.items(), *loaded.items()]
    return replace(
        page,
        usage=f"{' '.join(name for name, _ in chosen)} {_WITH_KEYS}",
        summary=" ".join(f"{each.summary.rstrip('.')}." for _, each in chosen),
    )


def plan(_: Sequence[str]) -> Page:
    from trainmark.benchmarks.plan import settings

    question = "plan model=llama3-70b accelerator=h100 -n 512 tokens=2T price=2"
    return Page(
        usage=_WITH_KEYS,
        examples=[question, f"{question} --from accepted"],
        settings=entries(settings.fields().items()),
        usual=settings.USUAL_KEYS,
        ending="A layout key that is given is held, and the others are searched. "
        "Exit codes: 0 a forecast was made; 2 bad input, or no layout fits.",
    )


def profile(_: Sequence[str]) -> Page:
    return Page(
        usage="[OPTIONS] (-- COMMAND... | --traces PATH...)",
        examples=[
            "profile -o slow -- torchrun --nproc-per-node 8 train.py",
            "profile --from accepted -- srun python train.py",
            "profile --traces traces",
        ],
        ending="With a job, the exit code is the job's, and the report goes to standard error.",
    )


def io(_: Sequence[str]) -> Page:
    from trainmark.all_settings import USUAL_WORKLOAD_KEYS
    from trainmark.workload.schema import Workload

    found: Entries = {}
    for key, field in keys.fields(Workload):
        whole, _dot, part = key.rpartition(".")
        if whole not in keys.TIME_KEYS and field.description:
            found |= entries([(key, field)])
        elif whole in keys.TIME_KEYS and part == "type":
            section, name = whole.split(".")
            meaning = Workload.model_fields[section].annotation.model_fields[name].description  # type: ignore[union-attr]
            found[whole] = (
                f"{whole}=0",
                f"{meaning}: a time, or a distribution such as {{mean: 1, stdev: 0.1}}",
            )
    return Page(
        usage=f"WORKLOAD {_WITH_KEYS}",
        examples=[
            "io unet3d_h100 -n 8 --plan",
            "io unet3d_h100 -n 8 --find-max workflow.generate_data=true dataset.data_folder=/mnt/fs/unet3d",
        ],
        settings=found,
        usual=USUAL_WORKLOAD_KEYS,
        ending=f"A preset has its own values in place of these defaults. {_EXIT_CODES}",
    )


def of_plug_in(name: str, benchmark: "Benchmark") -> Entries:
    from trainmark import all_settings

    options = keys.fields(benchmark.options, f"{name}.") if benchmark.options else ()
    limits = keys.fields(all_settings.limits_model(benchmark.targets), all_settings.TARGETS)
    return entries([*options, *limits])


def _built_ins(names: Iterable[str]) -> dict[str, "Benchmark"]:
    from trainmark import registry

    return {name: registry.built_in(name) for name in names}


def _of_benchmarks(built_ins: Mapping[str, "Benchmark"], plug_ins: Mapping[str, "Benchmark"] = {}) -> Page:
    from trainmark import all_settings

    chosen, own = [*built_ins.items(), *plug_ins.items()], Entries()
    read = {
        key: field
        for key, field in all_settings.fields().items()
        if any(all_settings.is_read(key, each) for _, each in chosen)
    }
    for name, benchmark in built_ins.items():
        if benchmark.options and benchmark.top_level_keys:  # it may share a key, and have another default
            read |= keys.fields(benchmark.options)
        elif benchmark.options:
            own |= entries(keys.fields(benchmark.options, f"{name}."))
    for name, benchmark in plug_ins.items():
        own |= of_plug_in(name, benchmark)
    usual = [key for _, each in chosen for key in all_settings.usual_keys(each) if key in read]
    return Page(
        usage=_WITH_KEYS,
        examples=[each.example or f"run {name} -n 2" for name, each in chosen],
        settings=entries(read.items()) | own,
        usual=sorted(dict.fromkeys([*own, *usual]), key=lambda key: key.startswith(all_settings.TARGETS)),
        ending=_EXIT_CODES,
    )
