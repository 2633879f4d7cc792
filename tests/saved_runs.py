"""Runs on disk that no benchmark made."""

from pathlib import Path

from support import ROOT

import trainmark
from trainmark.analysis import stats
from trainmark.core.folder import to_json
from trainmark.core.result import Metric

STORED = trainmark.load(ROOT / "tests" / "data" / "result-1.json")


def save(name, samples=(), **fields):
    """The stored result with other fields."""
    Path(name).mkdir(exist_ok=True)
    Path(name, "result.json").write_text(to_json(STORED.model_copy(update=fields)))
    Path(name, "samples.jsonl").write_text("".join(each.model_dump_json() + "\n" for each in samples))
    return name


def figure(benchmark, name, value, margin=None, unit="seconds", **labels):
    ci95 = None if margin is None else (value - margin, value + margin)
    return Metric(benchmark=benchmark, name=name, unit=unit, labels=labels, value=value, ci95=ci95)


def timing(benchmark, name, values, **labels):
    mean = stats.mean(values)
    made = figure(benchmark, name, mean.value, mean.margin, **labels)
    return made.model_copy(update={"stats": stats.describe(values)})
