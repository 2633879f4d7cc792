"""`trainmark profile --traces` beside HolisticTraceAnalysis: their figures, and their time and memory.

    python benchmarks/profile/traces.py --hta-python PYTHON TRACE...

PYTHON is that of an environment that has HolisticTraceAnalysis. The first trace is also repeated into a
large one, which both tools then read in turn.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import trainmark

HTA = """
import json, os, sys
from hta.trace_analysis import TraceAnalysis
folder, name = os.path.split(sys.argv[1])
analysis = TraceAnalysis(trace_files={0: name}, trace_dir=folder, include_last_profiler_step=True)
row = analysis.get_temporal_breakdown(visualize=False).iloc[0]
print(json.dumps([row[f"{part}_time_pctg"] for part in ("compute", "non_compute", "idle")]))
"""
REPEAT = "repeat"


def repeat(source, target, size_bytes):
    """Write the events again and again, each time later and with new numbers for steps and launches."""
    trace = json.loads(gzip.decompress(Path(source).read_bytes()))
    events = trace.pop("traceEvents")
    timed = [each for each in events if each["ph"] == "X" and each.get("cat") != "Trace"]
    period = max(each["ts"] + each["dur"] for each in timed) - min(each["ts"] for each in timed)
    steps = [each for each in timed if each["name"].startswith("ProfilerStep#")]
    with Path(target).open("w") as file:
        file.write(json.dumps(trace, indent=1)[:-1] + ', "traceEvents": [\n')
        separator = ""
        while file.tell() < int(size_bytes):
            file.write(separator + ",\n".join(map(json.dumps, events)))
            separator = ",\n"
            for event in events:
                event["ts"] = round(event["ts"] + period, 3)
                for key in event.get("args", {}).keys() & {"correlation", "External id"}:
                    event["args"][key] += 10**6
            for step in steps:
                step["name"] = f"ProfilerStep#{int(step['name'].partition('#')[2]) + len(steps)}"
        file.write("\n]}\n")


def timed_run(words):
    """Return its output, its seconds and its peak of memory in MiB."""
    start = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, words
    return output, time.perf_counter() - start, usage.ru_maxrss / 1024


def both(path, hta_python, folder):
    out = Path(folder, "run")
    words = [sys.executable, "-m", "trainmark", "profile", "-o", out, "--overwrite", "--traces", path]
    _, ours_s, ours_mib = timed_run(words)
    seconds = {each.labels["part"]: each.value for each in trainmark.load(out).select("gpu_time")}
    share = {part: 100 * each / sum(seconds.values()) for part, each in seconds.items()}
    ours = [share["compute"], share["exposed_communication"] + share["memory"], share["idle"]]
    output, theirs_s, theirs_mib = timed_run([hta_python, "-c", HTA, Path(path).absolute()])
    print(
        f"{Path(path).name}, {Path(path).stat().st_size:,} bytes: % compute, communication and memory, idle"
    )
    theirs = json.loads(output.splitlines()[-1])
    for name, shares, time_s, mib in (
        ("trainmark", ours, ours_s, ours_mib),
        ("HTA", theirs, theirs_s, theirs_mib),
    ):
        print(f"  {name:10}{''.join(f'{each:8.2f}' for each in shares)}{time_s:8.1f} s{mib:8,.0f} MiB")
    print(f"  trainmark is {theirs_s / ours_s:.1f} times as fast")
    agrees = all(abs(own - other) <= 1 for own, other in zip(ours, theirs, strict=True))
    return agrees, theirs_s / ours_s >= 5 and ours_mib < 500


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+")
    parser.add_argument("--hta-python", required=True)
    parser.add_argument("--bytes", type=float, default=1e9)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        large = Path(folder, "large.json")
        # A child's peak of memory begins at its parent's, so this process must stay small.
        subprocess.run(
            [sys.executable, __file__, REPEAT, args.traces[0], large, str(int(args.bytes))], check=True
        )
        outcomes = [both(path, args.hta_python, folder) for path in (*args.traces, large)]
    sys.exit(not (all(agrees for agrees, _ in outcomes) and outcomes[-1][1]))


if __name__ == "__main__":
    repeat(*sys.argv[2:]) if sys.argv[1:2] == [REPEAT] else main()
