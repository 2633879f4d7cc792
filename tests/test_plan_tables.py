"""The CSV files of `plan`, as people and spreadsheets save them."""

from pathlib import Path

import pytest
from forecasts import plan, values

from trainmark import UsageError
from trainmark.benchmarks.plan import tables

JOB = {"model": "llama3-8b", "accelerator": "h100", "strategy": "zero1"}
CLEAN = "ranks,parallel.tp,global_batch,measured_step_time\n16,2,1024,61.5\n1024,,2048,2.25\n"


def steps(text, **files):
    Path("runs.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return values(plan(**files or {"measured": "runs.csv", "layouts": "runs.csv"}, **JOB))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "sep=;\n"
        + CLEAN.replace(",", ";").replace(".5", ",5").replace(".25", ",25").replace("2048", "2.048"),
        "Our runs, by ranks,,\n,,,\n" + CLEAN.replace("\n", "\n,,,\n\n") + "# the end\n",
        CLEAN.replace("ranks,parallel.tp", '"Ranks",PARALLEL.TP').replace(
            "measured_step_time", "Measured step time"
        ),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("2048", '"2,048"').replace("16,", "16.0,").replace("2.25", "2250 ms"),
        CLEAN.replace("61.5", '"61,5"').replace("2.25", '"2,250"'),
        CLEAN.replace("time\n", "time,Notes\n").replace("5\n", '5,"café, twice\nor more"\n').encode("cp1252"),
    ],
)
def test_a_saved_file_reads_like_the_clean_one(text):
    assert steps(text) == steps(CLEAN)


def test_an_empty_cell_takes_the_commands_value_and_rows_keep_their_order():
    Path("rows.csv").write_text("ranks,parallel.tp,accumulate\n,4,\n32,,3\n")
    result = plan(layouts="rows.csv", ranks=8, global_batch=64, parallel={"tp": 2}, **JOB)
    found = [(row["ranks"], row["parallel.tp"], row["global_batch"]) for row in result.forecast.rows]
    assert found == [(8, 4, 64), (32, 2, 48)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("parallel.tp", "tp"), "line 1: unknown column 'tp'; did you mean parallel.tp"),
        (CLEAN.replace("parallel.tp", "dp"), "dp is ranks /"),
        (CLEAN.replace("global_batch", "ranks"), "the column ranks is there twice"),
        (CLEAN.replace("16,2,", "16,two,"), "line 2: parallel.tp=two: must be a whole number"),
        (CLEAN.replace("16,2,", "16,3,"), "line 2: parallel.tp=3 does not divide"),
        ("ranks,parallel.pp\n128,128\n", "line 2: parallel.pp=128 makes more stages than llm.layers=32"),
        (CLEAN.replace("2048", "1000"), "line 3: global_batch=1000 is not a multiple"),
        (CLEAN.replace("16,2,", ",2,"), "line 2: the number of GPUs is not given"),
        (CLEAN.replace("61.5", "61,5"), "line 2: '5' is in column 5, which has no name"),
        (CLEAN.replace("61.5", '"61,500"'), "line 2: measured_step_time=61,500 could be read in two ways"),
        (CLEAN.replace("2048", "2.000"), "line 3: global_batch=2.000 could be read in two ways"),
        (CLEAN + "16,2\n", "line 4 has 2 cells"),
        (CLEAN.replace("16,", "#REF!,"), "line 2: ranks=#REF!"),
        (CLEAN + "Total,,,63.75\n", "line 4: ranks=Total"),
        (CLEAN.partition("\n")[0], "no row below its header"),
        (CLEAN.partition("\n")[2], "no header"),
        ("ranks\n8\n", "no column measured_step_time"),
        ("", "no header"),
        (CLEAN.encode("utf-16"), "save it as CSV in UTF-8"),
    ],
)
def test_a_bad_row_or_column_is_named(text, cause):
    with pytest.raises(UsageError, match=f"runs.csv.*{cause}"):
        steps(text)


def test_what_only_other_frameworks_can_run_is_forecast():
    Path("rows.csv").write_text("parallel.tp,parallel.pp,parallel.interleave\n16,1,1\n1,8,5\n")
    result = plan(layouts="rows.csv", ranks=64, global_batch=64, **JOB)
    assert len(values(result)) == 2
    assert result.warnings == ["Some pipeline stages of row 1 have no layer."]


def test_files_past_the_limits_are_refused():
    with pytest.raises(UsageError, match="over 10,000 rows"):
        steps("ranks\n" + "8\n" * 10_001, layouts="runs.csv")
    with pytest.raises(UsageError, match="the limit for a CSV file"):
        steps(" " * (tables.MAX_BYTES + 1))
    with pytest.raises(UsageError, match=r"cannot read absent\.csv"):
        plan(layouts="absent.csv", **JOB)
