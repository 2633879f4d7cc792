"""The command-line options that give a job's layout to Megatron-LM and to torchtitan.

Where a framework would refuse the layout, the options give a near one that it accepts, and a remark says so.
"""

import itertools
import math
import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from trainmark.parallel import schedule
from trainmark.parallel.job import LlmJob
from trainmark.parallel.layout import Layout

# Options change between releases. Their names and their rules were checked against these tags.
MEGATRON_VERSION = "core_v0.19.0"
TORCHTITAN_VERSION = "v0.2.2"

_Options = Mapping[str, bool | int | str | list[str]]
"""The value of each option. True gives the bare option, and False leaves it out."""
_SCHEDULES = {"1f1b": "1F1B", "gpipe": "GPipe", "interleaved": "Interleaved1F1B"}


class Arguments(NamedTuple):
    words: list[str]
    """Each item is one option with its value, quoted for a shell."""
    remarks: list[str]
    """Sentences that say where the options depart from the layout, or what the user must add."""


def megatron(job: LlmJob, *, precision: str, optimizer: str) -> Arguments:
    """The options of pretrain_gpt.py, which takes dp from the world size."""
    llm = job.llm
    layout, remarks = _megatron_layout(job)
    sharded = layout.shard > 1
    fsdp = sharded and layout.strategy == "fsdp"
    if sharded and optimizer == "sgd":
        remarks.append("Megatron-LM cannot shard the state of SGD, so these options use Adam.")
    if fsdp:
        remarks.append("Leave CUDA_DEVICE_MAX_CONNECTIONS unset, since Megatron-LM's FSDP refuses 1.")
    elif layout.tp > 1 or layout.cp > 1:
        remarks.append("On GPUs older than Blackwell, set CUDA_DEVICE_MAX_CONNECTIONS=1.")
    if fsdp and layout.pp > 1:
        remarks.append("Megatron-LM's FSDP gathers the weights for each micro-batch, not once in a step.")
    bf16 = precision in ("bf16", "fp8")
    options: _Options = {
        "tensor-model-parallel-size": layout.tp,
        "pipeline-model-parallel-size": layout.pp,
        **_megatron_pipeline(layout, llm.layers, job.micro_batches),
        "context-parallel-size": layout.cp > 1 and layout.cp,
        "expert-model-parallel-size": layout.ep > 1 and layout.ep,
        "sequence-parallel": layout.sequence,
        "use-distributed-optimizer": sharded,
        "num-distributed-optimizer-instances": 1 < layout.shard < layout.copies and layout.size("replicate"),
        "use-megatron-fsdp": fsdp,
        "data-parallel-sharding-strategy": fsdp and "optim_grads_params",
        "ckpt-format": fsdp and "fsdp_dtensor",
        "no-gradient-accumulation-fusion": fsdp,  # With FSDP, only some Transformer Engine builds can fuse.
        "overlap-grad-reduce": layout.copies > 1,
        "overlap-param-gather": sharded,
        "tp-comm-overlap": layout.sequence and bf16,  # Its buffers hold bf16 or fp8.
        "micro-batch-size": job.batch_size,
        "global-batch-size": job.batch_size * job.micro_batches * layout.dp,
        "seq-length": job.sequence_length,
        "bf16": bf16,
        "fp16": precision == "fp16",
        "fp8-format": precision == "fp8" and "hybrid",
        "grad-reduce-in-bf16": bf16 and job.gradient_bytes == 2,
        "accumulate-allreduce-grads-in-fp32": precision == "fp16" and job.gradient_bytes == 4,
        "optimizer": "sgd" if optimizer == "sgd" and not sharded else "adam",
        "recompute-granularity": job.recompute != "none" and job.recompute,
        **({"recompute-method": "uniform", "recompute-num-layers": 1} if job.recompute == "full" else {}),
        **_megatron_model(job),
    }
    return Arguments(_words(options), remarks)


def _megatron_layout(job: LlmJob) -> tuple[Layout, list[str]]:
    """The nearest layout that Megatron-LM accepts, and a remark for each change."""
    layout, remarks = job.layout, []
    if job.llm.experts and layout.tp > 1 and not layout.sequence:
        layout = replace(layout, sequence=True)
        remarks.append("Megatron-LM needs sequence parallelism for experts under tp, so it is turned on.")
    if layout.interleave > 1 and job.micro_batches < layout.pp:
        layout = replace(layout, interleave=1)
        remarks.append(f"Megatron-LM needs {layout.pp} micro-batches to interleave, so a rank has one stage.")
    if layout.shard > 1 and layout.shard % layout.ep:
        layout = replace(layout, shard_size=math.lcm(layout.shard, layout.ep))
        remarks.append(f"Megatron-LM shards over a multiple of ep, so it shards over {layout.shard} ranks.")
    return layout, remarks


def _megatron_pipeline(layout: Layout, layers: int, micro_batches: int) -> _Options:
    options: dict[str, int | str] = {}
    if layers % layout.stages:
        # E is the embedding, t a layer and L the loss. This option also fixes the stages on each rank.
        first, *inner, last = (f"t*{len(layout.layers_of(stage, layers))}" for stage in range(layout.stages))
        runs = "".join(f"({stage}|)*{len(list(run))}," for stage, run in itertools.groupby(inner))
        options["pipeline-model-parallel-layout"] = f"E{first}|{runs}{last}L"
    elif layout.interleave > 1:
        options["num-virtual-stages-per-pipeline-rank"] = layout.interleave
    if layout.interleave > 1 and micro_batches % layout.pp:
        # The default round of pp micro-batches would leave a short last round, which Megatron-LM refuses.
        each_round = micro_batches // schedule.rounds(layout, micro_batches)
        options["microbatch-group-size-per-virtual-pipeline-stage"] = each_round
    return options


def _megatron_model(job: LlmJob) -> _Options:
    """The decoder that the plan counts has rotary positions and RMSNorm, and no bias or dropout."""
    llm = job.llm
    experts: _Options = {
        "num-experts": llm.experts,
        "moe-router-topk": llm.top_k,
        "moe-router-pre-softmax": llm.top_k == 1,  # A softmax over one chosen expert would have no gradient.
        "moe-token-dispatcher-type": "alltoall",
    }
    return {
        "num-layers": llm.layers,
        "hidden-size": llm.hidden,
        "ffn-hidden-size": llm.ffn,
        "num-attention-heads": llm.heads,
        "group-query-attention": llm.kv_head_count < llm.heads,
        "num-query-groups": llm.kv_head_count < llm.heads and llm.kv_head_count,
        "vocab-size": llm.vocab,
        "max-position-embeddings": job.sequence_length,
        "position-embedding-type": "rope",
        "normalization": "RMSNorm",
        "swiglu": llm.gated,
        "untie-embeddings-and-output-weights": not llm.tied,
        "disable-bias-linear": True,
        "attention-dropout": 0,
        "hidden-dropout": 0,
        **(experts if llm.experts else {}),
    }


def torchtitan(job: LlmJob, *, precision: str, compiled: bool) -> Arguments:
    """The options that override the user's config file. Degrees of 1 are given too, as it may set others."""
    layout = job.layout
    shard, remarks = _torchtitan_shard(layout)
    if layout.tp > 1 and not layout.sequence:
        remarks.append("torchtitan always uses sequence parallelism with tp.")
    if job.sequence_length % (multiple := 2 * layout.cp * layout.tp):
        remarks.append(f"Change the sequence length to a multiple of {multiple}, which torchtitan needs.")
    if precision != "fp32" and shard == 1 and layout.tp * layout.pp > 1:
        remarks.append("With tp or pp, torchtitan mixes precisions only under FSDP, so this job uses fp32.")
    elif precision == "fp16":
        remarks.append("torchtitan has no fp16, so these options use bf16.")
    if precision == "fp8" and not compiled:
        remarks.append("torchtitan's float8 is fast only when compiled, so consider --compile.enable.")
    if job.recompute == "selective":
        remarks.append("torchtitan's selective mode keeps attention's result and recomputes other operators.")
    # A pipeline cuts the local batch into micro-batches. Without one, the global batch sets their number.
    step_batch = job.batch_size * job.micro_batches
    keeps_weights = layout.strategy != "fsdp" and shard > 1
    options: _Options = {
        "parallelism.data_parallel_replicate_degree": layout.copies // shard,
        "parallelism.data_parallel_shard_degree": shard // layout.cp,
        "parallelism.fsdp_reshard_after_forward": keeps_weights and "never",
        "parallelism.tensor_parallel_degree": layout.tp,
        "parallelism.context_parallel_degree": layout.cp,
        "parallelism.expert_parallel_degree": layout.ep,
        "parallelism.expert_tensor_parallel_degree": layout.ep > 1 and layout.tp,
        "parallelism.pipeline_parallel_degree": layout.pp,
        **(_torchtitan_pipeline(job) if layout.pp > 1 else {}),
        "training.local_batch_size": step_batch if layout.pp > 1 else job.batch_size,
        "training.global_batch_size": step_batch * layout.dp,
        "training.seq_len": job.sequence_length,
        "training.mixed_precision_param": "float32" if precision == "fp32" else "bfloat16",
        "activation_checkpoint.mode": job.recompute,
        "activation_checkpoint.selective_ac_option": job.recompute == "selective" and "op",
        "compile.enable" if compiled else "compile.no-enable": True,
        "model.converters": precision == "fp8" and "quantize.linear.float8",
    }
    return Arguments(_words(options), remarks)


def _torchtitan_shard(layout: Layout) -> tuple[int, list[str]]:
    """The size of torchtitan's FSDP group, which is dp_shard x cp and must hold whole ep groups."""
    shard = math.lcm(layout.shard, layout.cp, layout.ep)
    if shard == 1 and 1 < layout.dp < layout.ranks:
        return layout.dp, [f"torchtitan has no DDP with tp or pp, so it uses FSDP over {layout.dp} ranks."]
    remarks = []
    if shard > layout.shard:
        remarks.append(f"torchtitan shards over a multiple of cp and ep, so it uses FSDP over {shard} ranks.")
    if layout.strategy == "zero1" and shard > 1:
        remarks.append("torchtitan has no ZeRO-1, so it uses FSDP and keeps the weights between the passes.")
    return shard, remarks


def _torchtitan_pipeline(job: LlmJob) -> _Options:
    """torchtitan gives extra layers to the first stages. A weight for the embedding moves them on by one."""
    layout, layers = job.layout, job.llm.layers
    stages = [layout.layers_of(stage, layers) for stage in range(layout.stages)]
    embedding_weight = int(len(stages[0]) < len(stages[1]))
    longest = max(map(len, stages))
    options: dict[str, int | str | list[str]] = {
        "pipeline_parallel_schedule": _SCHEDULES[schedule.kind(layout, job.micro_batches)],
        "pipeline_parallel_microbatch_size": job.batch_size,
    }
    if math.ceil((layers + embedding_weight) / longest) == layout.stages:
        options["pipeline_parallel_layers_per_stage"] = longest
    elif layout.interleave > 2:
        # No stage length gives this many stages, and the default is at most two a rank, so each is named.
        names = [[f"layers.{index}" for index in stage] for stage in stages]
        names[0].insert(0, "tok_embeddings")
        names[-1] += ["norm", "output"]
        options["module_fqns_per_model_part"] = [",".join(stage) for stage in names]
    options["pipeline_parallel_first_stage_less_layers"] = embedding_weight
    options["pipeline_parallel_last_stage_less_layers"] = 0
    return {f"parallelism.{name}": value for name, value in options.items()}


def _words(options: _Options) -> list[str]:
    words = []
    for name, value in options.items():
        if value is True:
            words.append(f"--{name}")
        elif value is not False:
            words.append(shlex.join([f"--{name}", *(value if isinstance(value, list) else [str(value)])]))
    return words
