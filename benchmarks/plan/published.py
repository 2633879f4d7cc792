"""The published runs of ../shared/published/, as rows of the files that `trainmark plan` reads."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

from trainmark.benchmarks.plan.evidence import Measurements
from trainmark.benchmarks.plan.model.case import Case
from trainmark.benchmarks.plan.rows import RowMaker

FOLDER = Path(__file__).parents[3] / "shared" / "published"
SOURCES = (
    *("vtrain", "llm_foundry", "simumax_b200", "torchtitan", "megatron_2021", "nvidia_dgxc"),
    *("ultrascale_playbook", "nvidia_megatron_bridge"),
)
CATALOGUE = Path(__file__).with_name("catalogue.yaml")

_COLUMNS = {
    "gpus": "ranks",
    **{
        name: f"llm.{name}"
        for name in ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab", "experts", "top_k")
    },
    "gated_mlp": "llm.gated",
    "seq_len": "sequence_length",
    "global_batch": "global_batch",
    "micro_batch": "batch_size",
    **{axis: f"parallel.{axis}" for axis in ("tp", "pp", "cp", "ep")},
    "vpp": "parallel.interleave",
    "shard_size": "parallel.shard_size",
    "sequence_parallel": "parallel.sequence",
    "step_time_s": "measured_step_time",
}
_GPUS = {"A100": "a100-80gb", "H100-80GB": "h100", "H100-96GB-HBM2e-500W": "h100-hbm2e"}
_STRATEGIES = {"0": "ddp", "1": "zero1", "2": "zero1", "3": "fsdp"}
_BEFORE_FLASH = ("Megatron-DeepSpeed", "Megatron-LM 2021")
_DEFAULTS = {
    "NeMo": {"strategy": "zero1", "parallel.sequence": "1"},
    "Megatron-Bridge": {"strategy": "zero1", "parallel.sequence": "1"},
    "torchtitan": {"parallel.sequence": "1"},
    "MaxText": {"compile": "1"},
}
"""What a framework's recipes always do, where the published row is silent."""
_GROK_EXPERTS = "8"


class Run(NamedTuple):
    source: str
    group: str
    """One of the prototype's eight sets, or else why the run is in none."""
    cells: dict[str, str]
    published: dict[str, str]
    case: Case

    @property
    def step_s(self):
        return float(self.cells["measured_step_time"])


EIGHT_SETS = (
    *("vTrain, one node", "vTrain, several nodes", "llm_foundry", "simumax_b200", "torchtitan"),
    *("megatron_2021", "nvidia_dgxc", "Playbook, 8 GPUs"),
)
OTHER_SETS = ("fp8", "experts", "Megatron-Bridge")
LARGE_PLAYBOOK = "Playbook, over 8 GPUs"


def read(*, literally=False):
    """Every measured run whose shape is known, but for Megatron-Bridge's in 4 bits or an unknown precision.

    `literally` leaves each empty cell to `plan`'s default.
    """
    runs, maker = [], RowMaker("cuda", Measurements())
    for source in SOURCES:
        with (FOLDER / f"{source}.csv").open(newline="") as file:
            rows = [row for row in csv.DictReader(file) if row["status"] == "ok" and row["layers"]]
        if source == "nvidia_megatron_bridge":
            rows = [row for row in rows if row["precision"] not in ("", "NVFP4")]
        for row in rows:
            cells = _cells(row, literally)
            case = maker.row(cells | {"catalogue": str(CATALOGUE)}).case
            runs.append(Run(source, _group(source, row), cells, row, case))
    return runs


def _group(source, row):
    if source == "nvidia_megatron_bridge":
        return "Megatron-Bridge"
    if row["top_k"]:
        return "experts"
    if "fp8" in row["precision"]:
        return "fp8"
    if source == "vtrain":
        return "vTrain, one node" if row["table"] == "single" else "vTrain, several nodes"
    if source == "ultrascale_playbook":
        return "Playbook, 8 GPUs" if row["gpus"] == "8" else LARGE_PLAYBOOK
    return source


def _cells(row, literally):
    cells = {} if literally else dict(_DEFAULTS.get(row["framework"], {}))
    cells |= {key: row[column] for column, key in _COLUMNS.items() if row[column]}
    cells["accelerator"] = _GPUS.get(row["gpu"], row["gpu"].lower())
    cells["precision"] = "fp8" if "fp8" in row["precision"].lower() else "bf16"
    cells["recompute"] = row["recompute"].partition(" ")[0] or "none"
    cells["attention"] = "plain" if row["framework"] in _BEFORE_FLASH else "flash"
    if row["zero"]:
        cells["strategy"] = _STRATEGIES[row["zero"]]
    if row["top_k"]:
        cells.setdefault("llm.experts", _GROK_EXPERTS)
    if rate := re.search(r"(\d+) Gb/s .*per node", row["interconnect"]):
        cells["network"] = f"{rate[1]}Gb/s"
    # torchtitan's rows say when they were not compiled, by a bare FSDP.
    if row["framework"] == "torchtitan" and not re.search(r"(^|\| )FSDP2?$", row["notes"]):
        cells["compile"] = "1"
    return cells
