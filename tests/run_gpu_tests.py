"""`make test-gpu`: run every test marked cuda, with the packages at hand. It installs nothing."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# By module. trainmark's other dependencies serve only `io`.
PACKAGES = {"yaml": "pyyaml"} | {
    name: name for name in ("cloudpickle", "numpy", "psutil", "pydantic", "pytest", "rich", "torch", "typer")
}
FIND_GPUS = "import torch; print(torch.__version__, torch.cuda.device_count())"


def refuse(reason):
    sys.exit(f"Cannot test with {sys.executable}: {reason}. For another Python, use make test-gpu PYTHON=...")


def count_gpus():
    found = subprocess.run([sys.executable, "-c", FIND_GPUS], capture_output=True, text=True, check=False)
    if found.returncode:
        refuse(f"torch cannot be imported ({found.stderr.strip().splitlines()[-1:]})")
    version, count = found.stdout.split()[-2:]
    if count == "0":
        refuse(f"its torch {version} finds no GPU, so no test was run")
    return int(count)


def main():
    if sys.version_info < (3, 11):  # noqa: UP036 (this runs before anything is installed)
        refuse("trainmark needs Python 3.11 or later")
    if missing := [package for module, package in PACKAGES.items() if not importlib.util.find_spec(module)]:
        refuse(f"it lacks {', '.join(missing)}. Install that, or put a copy on PYTHONPATH")
    if (gpus := count_gpus()) == 1:
        print("Found 1 GPU. Ranks will share it and meet over sockets, which shows nothing about links.")
    else:
        print(f"Found {gpus} GPUs.")
    # The tests change their folder, so every entry must be absolute.
    paths = [ROOT / "src", *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    variables = {
        "PYTHONPATH": os.pathsep.join(str(Path(each).resolve()) for each in paths),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TRAINMARK_SHARE_GPUS": "1",  # it takes effect only in a job with more ranks than GPUs
    }
    # The other files import packages that a GPU host may lack.
    files = [str(each) for each in sorted(ROOT.glob("tests/test_*.py")) if "mark.cuda" in each.read_text()]
    options = "--tier gpu --memory-limit 32 --durations 5 -p no:cacheprovider"
    options += " -W ignore::pytest.PytestConfigWarning"  # about the settings of the plug-ins
    sys.stdout.flush()
    words = [sys.executable, "-m", "pytest", *options.split(), *files, *sys.argv[1:]]
    os.execve(sys.executable, words, os.environ | variables)


if __name__ == "__main__":
    main()
