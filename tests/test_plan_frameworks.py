"""The options for Megatron-LM and torchtitan describe the planned job, and obey the frameworks' rules."""

import itertools
import math
import re
import shlex
from dataclasses import replace

import pytest

from trainmark.benchmarks.plan.frameworks import Arguments, megatron, torchtitan
from trainmark.core.llm_settings import Llm
from trainmark.parallel.job import LlmJob
from trainmark.parallel.layout import Layout

LAYOUTS = [
    Layout(dp, tp, pp, cp, ep, sequence=tp > 1, strategy=strategy, shard_size=shard)
    for dp, tp, pp, cp, ep in itertools.product((1, 4, 12), (1, 2), (1, 2), (1, 2), (1, 4))
    for strategy in ("ddp", "zero1", "fsdp")
    for shard in (None, 2, 3)
    if dp % ep == 0 and dp * cp % (shard or 1) == 0
]
PIPELINES = [
    (Layout(pp=pp, interleave=interleave), layers)
    for pp, interleave, layers in itertools.product((2, 3, 4, 16), (1, 2, 3, 4), (*range(2, 34), 80, 126))
    if pp * interleave <= layers
]


def job_of(layout: Layout, *, layers: int = 8, micro_batches: int = 16) -> LlmJob:
    return LlmJob(Llm(layers=layers, experts=8 if layout.ep > 1 else 0), layout, 2, 1024, micro_batches)


def parsed(arguments: Arguments) -> dict[str, str]:
    """The value of each option as a shell would pass it, by the last part of the option's name."""
    words = map(shlex.split, arguments.words)
    return {name.removeprefix("--").split(".")[-1]: " ".join(values) for name, *values in words}


def for_megatron(job: LlmJob, precision: str = "bf16", optimizer: str = "adamw") -> dict[str, str]:
    return parsed(megatron(job, precision=precision, optimizer=optimizer))


def for_torchtitan(job: LlmJob, precision: str = "bf16", *, compiled: bool = True) -> dict[str, str]:
    return parsed(torchtitan(job, precision=precision, compiled=compiled))


def planned_split(layout: Layout, layers: int) -> list[int]:
    return [len(layout.layers_of(stage, layers)) for stage in range(layout.stages)]


def test_megatron_gets_the_ranks_and_the_batch_in_a_form_that_it_accepts() -> None:
    for layout in LAYOUTS:
        job = job_of(layout)
        options = for_megatron(job)
        axes = ("tensor-model", "pipeline-model", "context", "expert-model")
        tp, pp, cp, ep = (int(options.get(f"{axis}-parallel-size", 1)) for axis in axes)
        assert (tp * pp * cp * layout.dp, ep) == (layout.ranks, layout.ep)
        assert int(options["global-batch-size"]) * int(options["seq-length"]) == job.tokens_per_step
        assert layout.copies // ep % int(options.get("num-distributed-optimizer-instances", 1)) == 0
        if "overlap-param-gather" in options:
            assert {"overlap-grad-reduce", "use-distributed-optimizer"} <= options.keys()
        assert ("tp-comm-overlap" in options) == ("sequence-parallel" in options) == (tp > 1)
        assert ("use-megatron-fsdp" in options) == (options.get("ckpt-format") == "fsdp_dtensor")


def test_torchtitan_gets_the_ranks_and_the_batch_in_a_form_that_it_accepts() -> None:
    for layout in LAYOUTS:
        job = job_of(layout)
        arguments = torchtitan(job, precision="fp32", compiled=False)
        options = {name: int(value) for name, value in parsed(arguments).items() if value.isdigit()}
        replicate, shard = options["data_parallel_replicate_degree"], options["data_parallel_shard_degree"]
        tp, cp, pp = (options[f"{axis}_parallel_degree"] for axis in ("tensor", "context", "pipeline"))
        assert replicate * shard * tp * cp * pp == layout.ranks
        assert shard * cp % options["expert_parallel_degree"] == 0
        assert shard * cp > 1 or replicate in (1, layout.ranks)
        assert options["global_batch_size"] * options["seq_len"] == job.tokens_per_step
        assert options.get("pipeline_parallel_microbatch_size", options["local_batch_size"]) == job.batch_size
        assert options["local_batch_size"] == (32 if pp > 1 else 2)
        is_exact = shard * cp == layout.shard and (layout.strategy != "zero1" or layout.shard == 1)
        assert bool(arguments.remarks) != is_exact


def test_megatron_gets_the_planned_layers_on_each_stage() -> None:
    for layout, layers in PIPELINES:
        options = for_megatron(job_of(layout, layers=layers))
        if text := options.get("pipeline-model-parallel-layout"):
            assert "num-virtual-stages-per-pipeline-rank" not in options
            assert (text[0], text[-1]) == ("E", "L")
            runs = re.findall(r"t\*(\d+)(?:\|\)\*(\d+))?", text)
            split = [int(length) for length, times in runs for _ in range(int(times or 1))]
        else:
            stages = layout.pp * int(options.get("num-virtual-stages-per-pipeline-rank", 1))
            split = [layers // stages] * stages
        assert split == planned_split(layout, layers)


def test_an_uneven_layout_is_short_and_quoted() -> None:
    words = megatron(job_of(Layout(pp=16), layers=126), precision="bf16", optimizer="adamw").words
    assert "--pipeline-model-parallel-layout 'Et*7|(t*8|)*14,t*7L'" in words


def test_torchtitan_gets_the_planned_layers_on_each_stage() -> None:
    for layout, layers in PIPELINES:
        options = for_torchtitan(job_of(layout, layers=layers))
        if names := options.get("module_fqns_per_model_part"):
            assert re.fullmatch(r"tok_embeddings,.*,norm,output", names)
            split = [stage.count("layers.") for stage in names.split()]
        else:
            first, last = (
                int(options[f"pipeline_parallel_{end}_stage_less_layers"]) for end in ("first", "last")
            )
            weight = layers + first + last
            stages = layout.pp * (2 if options["pipeline_parallel_schedule"] == "Interleaved1F1B" else 1)
            if length := options.get("pipeline_parallel_layers_per_stage"):
                stages = math.ceil(weight / int(length))
            split = [len(range(stage, weight, stages)) for stage in range(stages)]
            split[0] -= first
            split[-1] -= last
        assert split == planned_split(layout, layers)


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (Layout(dp=8), {"overlap-grad-reduce": "", "use-distributed-optimizer": None}),
        (Layout(dp=8, strategy="zero1"), {"use-distributed-optimizer": "", "use-megatron-fsdp": None}),
        (Layout(dp=8, strategy="fsdp"), {"data-parallel-sharding-strategy": "optim_grads_params"}),
        (Layout(dp=8, cp=2, strategy="fsdp", shard_size=4), {"num-distributed-optimizer-instances": "4"}),
        (Layout(tp=2), {"sequence-parallel": None, "tp-comm-overlap": None, "overlap-grad-reduce": None}),
        (Layout(dp=2, tp=2, ep=2), {"sequence-parallel": "", "num-experts": "8", "moe-router-topk": "2"}),
    ],
    ids=str,
)
def test_each_feature_gets_its_megatron_option(layout: Layout, expected: dict[str, str | None]) -> None:
    options = for_megatron(job_of(layout))
    assert {name: options.get(name) for name in expected} == expected


def test_megatron_interleaves_in_equal_rounds_of_at_least_pp() -> None:
    layout = Layout(pp=4, interleave=2)
    options = for_megatron(job_of(layout, micro_batches=10))
    assert options["microbatch-group-size-per-virtual-pipeline-stage"] == "5"
    too_few = megatron(job_of(layout, micro_batches=3), precision="bf16", optimizer="adamw")
    assert not any("virtual" in word for word in too_few.words)
    assert "one stage" in too_few.remarks[0]


def test_megatron_keeps_sgd_only_where_nothing_is_sharded() -> None:
    assert for_megatron(job_of(Layout(dp=2)), optimizer="sgd")["optimizer"] == "sgd"
    sharded = megatron(job_of(Layout(dp=2, strategy="zero1")), precision="bf16", optimizer="sgd")
    assert "--optimizer adam" in sharded.words
    assert "SGD" in sharded.remarks[0]


@pytest.mark.parametrize(
    ("precision", "flags", "dtype"),
    [
        ("fp32", set(), "float32"),
        ("bf16", {"bf16"}, "bfloat16"),
        ("fp16", {"fp16"}, "bfloat16"),
        ("fp8", {"bf16", "fp8-format"}, "bfloat16"),
    ],
)
def test_precision(precision: str, flags: set[str], dtype: str) -> None:
    job = job_of(Layout(dp=2, strategy="fsdp"))
    assert for_megatron(job, precision).keys() & {"bf16", "fp16", "fp8-format"} == flags
    arguments = torchtitan(job, precision=precision, compiled=True)
    assert parsed(arguments)["mixed_precision_param"] == dtype
    assert ("converters" in parsed(arguments)) == (precision == "fp8")
    assert bool(arguments.remarks) == (precision == "fp16")


def test_recomputation_and_compile() -> None:
    none = job_of(Layout())
    selective, full = replace(none, recompute="selective"), replace(none, recompute="full")
    given = [
        [value for name, value in for_megatron(job).items() if name.startswith("recompute")]
        for job in (none, selective, full)
    ]
    assert given == [[], ["selective"], ["full", "uniform", "1"]]
    assert [for_torchtitan(job)["mode"] for job in (none, selective, full)] == ["none", "selective", "full"]
    assert "enable" in for_torchtitan(none)
    assert "no-enable" in for_torchtitan(none, compiled=False)


def test_megatron_gets_the_shape_of_the_model() -> None:
    llama = for_megatron(replace(job_of(Layout()), llm=Llm(kv_heads=2)))
    gpt = for_megatron(replace(job_of(Layout()), llm=Llm(gated=False, tied=True)))
    only_llama = {
        "group-query-attention",
        "num-query-groups",
        "swiglu",
        "untie-embeddings-and-output-weights",
    }
    assert llama.keys() - gpt.keys() == only_llama
    assert (llama["num-query-groups"], llama["hidden-size"], llama["hidden-dropout"]) == ("2", "256", "0")
