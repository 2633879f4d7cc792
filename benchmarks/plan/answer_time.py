"""How long `trainmark plan` takes to answer for 16,384 GPUs, beside the time that `import torch` takes.

Run `python benchmarks/plan/answer_time.py`. It fails if the median is over 3 s.
"""

import statistics
import subprocess
import sys
import tempfile
import time

PLAN = "model=llama3-405b accelerator=h100 -n 16384 global_batch=2048 sequence_length=8192 tokens=15T price=2"
COMMANDS = {"plan": ["-m", "trainmark", "plan", *PLAN.split()], "import torch": ["-c", "import torch"]}

times_s = {name: [] for name in COMMANDS}
with tempfile.TemporaryDirectory() as folder:
    for _ in range(7):
        for name, words in COMMANDS.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, *words], cwd=folder, check=True, capture_output=True)
            times_s[name].append(time.perf_counter() - start)
for name, own_s in times_s.items():
    print(f"{name}: {statistics.median(own_s):.2f} s ({min(own_s):.2f} to {max(own_s):.2f})")
sys.exit(statistics.median(times_s["plan"]) > 3)
