"""How often `trainmark compare` raises a false alarm, and catches a 10% slowdown. Run it on a quiet host.

Give it a folder to keep the runs in.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import trainmark

TRIALS, STEP_S, SLOWDOWN = 20, 0.2, 0.10
QUICK = {"ranks": 2, "device": "emulated", "steps": 10, "warmup": 2}


def run(folder, slowdown=0.0):
    return trainmark.run("scaling", out=folder, step_time=STEP_S * (1 + slowdown), **QUICK).folder


def compare(baseline, other):
    """The command's exit code, and the change of the step at two ranks."""
    command = [sys.executable, "-m", "trainmark", "compare", baseline, other, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    changes = json.loads(done.stdout)["changes"]
    [step] = [each for each in changes if (each["name"], each["labels"]) == ("step_time", {"ranks": 2})]
    return done.returncode, step["change"]


with tempfile.TemporaryDirectory() as scratch:
    root = Path(sys.argv[1] if sys.argv[1:] else scratch)
    usual, slow = [run(root / "usual-0")], []
    for trial in range(TRIALS):
        slow.append(run(root / f"slow-{trial}", SLOWDOWN))
        usual.append(run(root / f"usual-{trial + 1}"))
    same, planted = (list(map(compare, usual, others)) for others in (usual[1:], slow))

alarms, caught = sum(code != 0 for code, _ in same), sum(code == 1 for code, _ in planted)
for title, count, found in (("false alarms", alarms, same), ("slowdowns caught", caught, planted)):
    changes = [change for _, change in found]
    print(f"{title}: {count} in {TRIALS}; the step changed by {min(changes):+.1%} to {max(changes):+.1%}")
sys.exit(alarms > 1 or caught < TRIALS - 1)
