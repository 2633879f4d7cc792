"""How well `plan` forecasts emulated `breakdown` runs on shaped hosts, from `collectives` and `links` alone.

Run it as root: `tests/contained.sh python benchmarks/plan/own_ground.py`. The hosts are network
namespaces. It fails if the forecast of a layout in REQUIRED is off by over 10%. The others show the limits.
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from hosts import Hosts
from joined import joined

import trainmark
from trainmark.core import keys
from trainmark.parallel.layout import AXES

RATE, MOST_ERROR, LEAST_EXPOSED = "300mbit", 0.1, 0.3
CLUSTERS = {"4 hosts": [0, 1, 2, 3], "2 hosts of 2 ranks": [0, 0, 1, 1]}
JOB = "model=llm llm.layers=8 llm.hidden=384 llm.vocab=2048 sequence_length=512 batch_size=2 precision=bf16"
LAYOUTS = {
    "dp 4": "step_time=0.5",
    "dp 4, ZeRO-1": "step_time=0.5 strategy=zero1 accumulate=2",
    "dp 4, FSDP": "step_time=0.5 strategy=fsdp accumulate=2",
    "dp 4, HSDP": "step_time=0.5 strategy=fsdp parallel.shard_size=2",
    "tp 4": "step_time=0.5 parallel.tp=4",
    "tp 4, sequence": "step_time=0.5 parallel.tp=4 parallel.sequence=true",
    "tp 2 x dp 2": "step_time=0.5 parallel.tp=2",
    "tp 2 x dp 2, FSDP": "step_time=0.5 parallel.tp=2 strategy=fsdp",
    "tp 2 x pp 2": "step_time=0.2 parallel.tp=2 parallel.pp=2 accumulate=4",
    "pp 4": "step_time=0.15 parallel.pp=4 accumulate=8",
    "pp 4, interleaved": "step_time=0.15 parallel.pp=4 parallel.interleave=2 accumulate=8",
    "pp 2 x dp 2": "step_time=0.2 parallel.pp=2 accumulate=4",
    "pp 2 x dp 2, ZeRO-1": "step_time=0.2 parallel.pp=2 accumulate=4 strategy=zero1",
    "cp 4": "step_time=0.5 parallel.cp=4",
    "dp 4, ep 4": "step_time=0.5 parallel.ep=4 llm.experts=4",
}
REQUIRED = ("dp 4, FSDP", "tp 2 x dp 2", "tp 2 x pp 2")


def errors(run, name, scratch):
    ops = "all_reduce,all_gather,reduce_scatter,all_to_all,send_recv"
    network = run("collectives", "links", ops=ops, min_size="16KiB", max_size="16MiB", steps=10, within_s=600)
    for title, layout in LAYOUTS.items():
        values = keys.parse_assignments([*JOB.split(), *layout.split()])
        measured = run("breakdown", steps=4, warmup=1, within_s=600, **values)
        step_s = measured.metric("step_time").value
        exposed_s = sum(measured.metric("time_spent", part=axis).value for axis in AXES)
        (row := scratch / "row.csv").write_text("ranks\n4\n")
        forecast = trainmark.plan(
            from_runs=network.folder,
            layouts=row,
            device="emulated",
            out=scratch / "plan",
            overwrite=True,
            **values,
        )
        error = forecast.metric("step_time").value / step_s - 1
        print(f"| {name} | {title} | {exposed_s / step_s:.0%} | {step_s:.2f} s | {error:+.1%} |", flush=True)
        assert exposed_s >= LEAST_EXPOSED * step_s, "the links are too fast for this job"
        yield title, abs(error)


with tempfile.TemporaryDirectory() as scratch, Hosts(Path(scratch), 4) as cluster:
    for number in range(4):
        cluster.shape(number, RATE)
    print("| Cluster | Layout | Exposed | Step | Error |\n|---|---|---|---|---|")
    found = []
    for name, numbers in CLUSTERS.items():
        with joined(cluster, numbers) as run:
            found += errors(run, name, Path(scratch))
missed = [title for title, error in found if error > MOST_ERROR]
mean = sum(error for _, error in found) / len(found)
print(
    f"{len(found) - len(missed)} of {len(found)} are within {MOST_ERROR:.0%}. The mean error is {mean:.1%}."
)
sys.exit(any(title in REQUIRED for title in missed))
