"""Planted effects at the default sizes, against what the benchmarks report. Run it on a quiet host."""

import sys
import tempfile

import trainmark

verdicts = []


def run(benchmark, **settings):
    with tempfile.TemporaryDirectory() as folder:
        return trainmark.run(benchmark, device="emulated", out=folder, **settings)


def report(line, met):
    verdicts.append(met)
    print(line if met else f"{line}  MISSED", flush=True)


def exposed_ms(delay_ms):
    result = run("gradient-sync", ranks=2, steps=40, inject={"sync_delay": delay_ms / 1e3})
    return 1e3 * result.metric("exposed_sync_time").value


usual_ms = exposed_ms(0)
print(f"exposed sync time with nothing planted: {usual_ms:.1f} ms")
for delay_ms in (20, 50):
    found_ms = exposed_ms(delay_ms) - usual_ms
    report(f"sync delay of {delay_ms} ms: found {found_ms:.1f} ms", abs(found_ms - delay_ms) < 5)

for ranks, slow in ((2, 0), (2, 1), (8, 0), (8, 5)):
    result = run(
        "scaling", ranks=[ranks], step_time=1, steps=10, warmup=2, inject={"slow_rank": slow, "slow_by": 0.25}
    )
    efficiency = result.metric("scaling_efficiency").value
    named = [rank for finding in result.findings for rank in finding.ranks]
    met = abs(efficiency - 0.8) < 0.03 and named == [slow]
    report(f"rank {slow} of {ranks} 25% slow: efficiency {efficiency:.1%}, named {named}", met)

for size_mib in (32, 256):
    result = run("memory", ranks=8, inject={"ballast_rank": 3, "ballast": f"{size_mib}MiB"})
    peaks_mib = [metric.value / 2**20 for metric in result.select("peak_memory")]
    found_mib = peaks_mib[3] - min(peaks_mib)
    report(f"ballast of {size_mib} MiB: found {found_mib:.1f} MiB", abs(found_mib / size_mib - 1) < 0.1)
sys.exit(not all(verdicts))
