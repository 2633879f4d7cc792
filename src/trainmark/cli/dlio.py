"""`dlio_benchmark`, `dlio_benchmark_query` and `dlio_postprocessor`, with DLIO's arguments and exit codes."""

import argparse
import functools
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from trainmark.cli.launched import run_on_first_process
from trainmark.cli.program import Program
from trainmark.core import owned, stalls
from trainmark.core.errors import UsageError, without_os_errors
from trainmark.core.launch_env import find_launch_env
from trainmark.core.secrets import hide_assigned, redact_text, secret_values
from trainmark.core.version import VERSION

if TYPE_CHECKING:
    from trainmark.cluster.base import Cluster
    from trainmark.compat.dlio.composition import DlioJob
    from trainmark.runner.debug_log import DebugLog

_FAILED = 1
_QUIETER = {"error": ("OUTPUT", "WARNING"), "critical": ("OUTPUT", "WARNING", "ERROR")}
_GRAMMAR = """overrides:
  workload=NAME              a preset, or NAME.yaml in a --config-dir's workload/ folder
  ++workload.KEY=VALUE       set a key; trainmark io --help lists them
  workload.KEY=VALUE         change a key that the workload has; +KEY adds one, and ~KEY deletes one
  hydra.run.dir=DIR          the output folder
  hydra.output_subdir=NAME   its subfolder for the saved configuration

Start it with mpiexec -n N for N accelerators. This is trainmark, standing in for DLIO."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(redact_text(hide_assigned(message), []))


def _program(command: Callable[[], int]) -> Callable[[], NoReturn]:
    """Make an entry point of `command`. It shows any error, and exits with the command's code."""

    def main() -> NoReturn:
        try:
            _PROGRAM.main(command, unencodable="backslashreplace")
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)

    return main


def _show(level: str, message: str) -> None:
    if level not in _QUIETER.get(os.environ.get("DLIO_LOG_LEVEL", "").lower(), ()):
        printable = "".join(each if each.isprintable() or each == "\n" else "?" for each in message)
        sys.stderr.write(f"[{level}] {printable}\n")


_PROGRAM = Program(functools.partial(_show, "ERROR"), lambda _: _FAILED)
_guarded = _PROGRAM.guarded


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _under_any_launcher() -> int:
    from trainmark.runner.debug_log import debug_log

    with debug_log("--verbose" in sys.argv) as log:  # the log begins before the arguments are parsed
        return run_on_first_process(
            lambda cluster: _run((cluster and cluster.size) or 1, cluster, log), _guarded
        )


def _read_job(ranks: int, summary: str) -> "tuple[DlioJob, Callable[[str], str]]":
    """Parse the command line. If it asks for the configuration, print that and exit."""
    parser = _Parser(description=summary, epilog=_GRAMMAR, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="see below; they must stand together")
    parser.add_argument("--version", action="version", version=f"trainmark {VERSION}")
    for names in (("--config-dir", "-cd"), ("--config-path", "-cp")):
        parser.add_argument(*names, dest="folders", action="append", type=_path, default=[], metavar="DIR")
    parser.add_argument("--config-name", "-cn", metavar="NAME", help="a top-level file in that folder")
    parser.add_argument("--cfg", "-c", choices=("job",), help="print the merged configuration and exit")
    parser.add_argument("--verbose", action="store_true", help="log what is done, here and in trainmark.log")
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    from trainmark.compat.dlio.composition import compose, to_yaml
    from trainmark.core import keys

    job = compose(options.overrides, options.folders, options.config_name, ranks)
    secrets = secret_values(os.environ, keys.flatten(job.request.workload.model_dump()))
    redact = functools.partial(redact_text, secrets=secrets)
    if options.cfg:
        sys.stdout.write(to_yaml(job.config, redact))
        parser.exit()
    return job, redact


def _run(ranks: int, cluster: "Cluster | None", log: "DebugLog | None") -> int:
    job, redact = _read_job(ranks, "Run a DLIO workload.")
    from trainmark.benchmarks.storage.declaration import plan_workload
    from trainmark.cli.signals import interruptions
    from trainmark.cluster.base import Cluster
    from trainmark.compat.dlio.outputs import Outputs
    from trainmark.runner.execute import execute
    from trainmark.runner.recorder import Recorder

    outputs = Outputs(job, _show, redact)
    recorder = Recorder(job.output_folder, True, log)
    with interruptions() as received:
        try:
            outputs.refuse_foreign()
            execute(plan_workload(job.request, observer=outputs), cluster or Cluster(), recorder)
        except UsageError as error:
            for warning in job.unknown:
                _show("WARNING", warning)
            raise UsageError(redact(str(error))) from None
        except BaseException:
            if not received:
                raise
    if result := recorder.result:
        outputs.finish(result)
    if received:
        return 128 + received[0]
    return 0 if result and result.status == "complete" else _FAILED


def _query() -> int:
    launch = find_launch_env(os.environ)
    if launch and launch.rank:
        return 0
    job, redact = _read_job(launch.size if launch else 1, "Print the value of ++workload.workflow.query=KEY.")
    from trainmark.compat.dlio.composition import effective_value

    if job.query is None:
        raise UsageError("name the key, as in ++workload.workflow.query=dataset.num_files_train")
    for warning in job.unknown:
        _show("WARNING", warning)
    sys.stdout.write(redact(f"{effective_value(job.request.workload, job.query)}\n"))
    return 0


def _postprocess() -> int:
    parser = argparse.ArgumentParser(
        description="Write a text report on a run of trainmark's dlio_benchmark, or of DLIO's."
    )
    parser.add_argument(
        "-of", "--output-folder", "--output_folder", type=_path, default=Path("output"), metavar="DIR"
    )
    parser.add_argument(
        "-hf", "--hydra-folder", default=".hydra", metavar="DIR", help="inside the output folder"
    )
    fallback = "unless the saved configuration has it"
    parser.add_argument("-bs", "--batch-size", type=int, default=1, metavar="N", help=fallback)
    parser.add_argument("-bse", "--batch-size-eval", type=int, default=1, metavar="N", help=fallback)
    parser.add_argument("-n", "--name", default="", help=fallback)
    for names in (
        ("-np", "--num-proc"),
        ("-e", "--epochs"),
        ("-de", "--do-eval"),
        ("-c", "--do-checkpoint"),
        ("-d", "--debug"),
    ):
        parser.add_argument(*names, nargs="?", metavar="VALUE", help="no effect; the files say what ran")
    options = parser.parse_args()
    from trainmark.compat.dlio.postprocessor import IS_REPORT, report, report_name
    from trainmark.compat.dlio.saved import Description, read_run

    described = Description(options.name, options.batch_size, options.batch_size_eval)
    folder = options.output_folder
    with without_os_errors(f"read {folder}", UsageError):
        run = stalls.Deadline("it").run(read_run, folder, os.path.expanduser(options.hydra_folder), described)
    path = folder / report_name(run)
    with without_os_errors(f"write {path}", UsageError):
        stalls.Deadline("it").run(owned.write_text, path, report(run), IS_REPORT)
    _show("OUTPUT", f"Wrote {path}")
    return 0


benchmark = _program(_under_any_launcher)
query = _program(_query)
postprocessor = _program(_postprocess)
