"""trainmark's speed as ratios to DLIO, its MLCommons fork, fio and a bare loop, measured in turns.

A peer whose program is not given is skipped. Prints a Markdown table, and exits with 1 if a ratio is missed.
"""

import argparse
import compileall
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from cases import ON_DISK, WORKS

import trainmark


def medians(work, rounds):
    """A first round is not counted: it fills the caches, and a virtual disk is slow where it is new."""
    present = [name for name, measure in work.contestants.items() if measure]
    values = {name: [] for name in present}
    for turn in range(rounds + 1):
        for name in reversed(present) if turn % 2 else present:
            values[name].append(work.contestants[name]())
    for name, each in values.items():
        print(f"  {name}: {', '.join(map(shown, each[1:]))} {work.unit}", file=sys.stderr)
    return {name: statistics.median(each[1:]) for name, each in values.items()}


def shown(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:#.3g}"


def rows(work, found):
    """Each with whether its target was met."""
    timed = work.unit == "s"
    for title, ours, peers, least in work.ratios:
        if not (present := [name for name in peers if name in found]):
            yield f"| {title} | {shown(found[ours])} {work.unit} | skipped | | {least}x |", True
            continue
        best = (min if timed else max)(present, key=found.get)
        ratio = found[best] / found[ours] if timed else found[ours] / found[best]
        cells = [
            title,
            f"{shown(found[ours])} {work.unit}",
            f"{best} {shown(found[best])}",
            f"{ratio:#.3g}x",
            f"{least}x",
        ]
        yield f"| {' | '.join(cells)}{'' if ratio >= least else ', missed'} |", ratio >= least


def report(table):
    """Print the rows, and return whether a target was missed."""
    print("| Work | trainmark | Peer | Ratio | Target |\n|---|---|---|---|---|")
    print(*(row for row, _ in table), sep="\n")
    return not all(met for _, met in table)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"of {', '.join(WORKS)}; by default all")
    parser.add_argument("--dlio", metavar="PROGRAM", help="dlio_benchmark of argonne-lcf/dlio_benchmark")
    parser.add_argument("--fork", metavar="PROGRAM", help="dlio_benchmark of mlcommons/DLIO_local_changes")
    parser.add_argument("--fio", metavar="PROGRAM", default="fio")
    parser.add_argument("--ram", metavar="DIR", default="/dev/shm", help="a RAM disk with 2 GiB free")
    parser.add_argument("--disk", metavar="DIR", default=".", help="a disk with 4 GiB free")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.works) - set(WORKS):
        parser.error(f"no such work: {', '.join(unknown)}")
    peers = {}
    for name, program in (("DLIO", options.dlio), ("fork", options.fork), ("fio", options.fio)):
        found = program and shutil.which(program)
        peers[name] = found and Path(found).absolute()
        if not found:
            print(f"{name} is absent, and is skipped", file=sys.stderr)
    compileall.compile_dir(Path(trainmark.__file__).parent, quiet=1)  # as pip does for the peers
    table = []
    for name in options.works or WORKS:
        print(name, file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=options.disk if name in ON_DISK else options.ram) as folder:
            work = WORKS[name](Path(folder).absolute(), peers)
            table += rows(work, medians(work, options.rounds))
    return report(table)


if __name__ == "__main__":
    sys.exit(main())
