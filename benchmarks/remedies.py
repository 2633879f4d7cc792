"""What the balancer and `tune` win back. Run it on a quiet host; name `speed`, `memory` or `tune` for one."""

import sys
import tempfile

import trainmark


def run(benchmark, **settings):
    with tempfile.TemporaryDirectory() as folder:
        result = trainmark.run(benchmark, out=folder, **settings)
    if result.errors:
        sys.exit(result.errors[0].message)
    return result


def speed():
    slow = {"device": "emulated", "ranks": 4, "duration": 8, "inject": {"slow_rank": 1, "slow_by": 0.5}}
    rates = {"none": 0.0, "speed": 0.0}
    for balance in ("none", "speed", "speed", "none"):
        rates[balance] += run("sustained", balance=balance, **slow).metric("throughput").value
    gain = rates["speed"] / rates["none"] - 1
    return f"one of 4 ranks 50% slow: balance=speed gives {gain:.1%} more throughput", gain >= 0.25


def memory():
    job = {"device": "cpu", "ranks": 4, "model": "transformer", "batch_size": 32}
    job["transformer"] = {"layers": 2, "width": 128, "heads": 4, "vocab_size": 1000}
    ballast = round(run("memory", **job).metric("peak_memory", rank=1).value / 3)
    before, after = (
        run("memory", balance=balance, inject={"ballast_rank": 1, "ballast": ballast}, **job)
        .metric("memory_imbalance")
        .value
        for balance in ("none", "memory")
    )
    line = f"ballast of {ballast / 2**20:.0f} MiB: balance=memory takes {before:.1%} to {after:.1%}"
    return line, before > 0.24 and after < 0.1


def tune():
    result = run("tune", device="emulated", ranks=8, tensor_count=8, tensor_dims=[512, 512], accumulate=1)
    default, *tuned = result.select("communication_overhead")
    best = min(tuned, key=lambda metric: metric.value, default=default)
    cut = 1 - best.value / default.value
    return f"tune takes the overhead from {default.value:.1%} to {best.value:.1%}: {best.labels}", cut >= 0.4


verdicts = []
for measure in (speed, memory, tune):
    if measure.__name__ in (sys.argv[1:] or [measure.__name__]):
        line, met = measure()
        verdicts.append(met)
        print(line if met else f"{line}  MISSED", flush=True)
sys.exit(not (verdicts and all(verdicts)))
