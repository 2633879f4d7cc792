"""Jobs, files and saved runs for the tests of `plan`."""

import csv
import itertools
from pathlib import Path

import trainmark
from trainmark.core import keys

LLAMA_70B = {"model": "llama3-70b", "accelerator": "h100", "ranks": 512, "global_batch": 512}
LAYOUT = {"parallel.tp": 8, "parallel.pp": 4, "parallel.sequence": True, "strategy": "zero1"}
_numbers = itertools.count()


def plan(**settings):
    return trainmark.plan(out=f"plan{next(_numbers)}", report=False, **settings)


def write(rows, name=None):
    """Write a CSV file with a column for each key that any row has."""
    path = Path(name or f"rows{next(_numbers)}.csv")
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows({key: keys.show(value) for key, value in row.items()} for row in rows)
    return path


def forecast(*rows, **settings):
    """Forecast these rows as they stand."""
    return plan(layouts=write(rows), **settings)


def values(result, name="step_time", **labels):
    return [each.value for each in result.select(name, **labels)]


def margin(result, row=0):
    """The upper end of a step's interval / its value."""
    step = result.metric("step_time", row=row)
    return step.ci95[1] / step.value


def inputs(result):
    return {each.name: each for each in result.forecast.inputs}
