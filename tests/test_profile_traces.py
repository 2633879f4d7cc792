"""`trainmark profile --traces`, on real traces and on made-up ones whose answers are known."""

import gzip
import io
import json
import tracemalloc
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from profiles import finding, kinds, spent
from support import ROOT

import trainmark
from trainmark.benchmarks.profile.traces import files, spans

SAMPLES = ROOT.parent / "shared" / "samples" / "kineto"


def event(category, name, start_ms, length_ms):
    return {"ph": "X", "cat": category, "name": name, "pid": 0, "ts": 1e3 * start_ms, "dur": 1e3 * length_ms}


def trace(rank=0, size=1, steps=range(5), data_ms=10):
    """A step of 100 ms: the loader, 40 ms of kernels, and an all-reduce from 10 ms before their end."""
    events = []
    for step in steps:
        at = 100 * step
        events += [
            event("kernel", "ncclDevKernel_AllReduce", at + data_ms + 30, 65 - data_ms),
            event("user_annotation", f"ProfilerStep#{step}", at, 100),
            event(
                "user_annotation",
                "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__",
                at,
                data_ms,
            ),
            event("kernel", "gemm", at + data_ms, 25),
            event("kernel", "gemm }, { on another stream", at + data_ms + 20, 20) | {"args": {"a": [{}, {}]}},
            event("gpu_memcpy", "Memcpy HtoD", at + 95, 5),
        ]
    group = {"backend": "nccl", "rank": rank, "world_size": size}
    return {"distributedInfo": group, "traceEvents": events, "host_name": f"node{rank // 2}"}


def write(name, tree, **options):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(json.dumps(tree, **options))
    return name


def gpu_seconds(result):
    return {each.labels["part"]: each.value for each in result.select("gpu_time", rank=0)}


def read(*paths):
    return trainmark.profile(traces=paths, report=False)


@pytest.mark.parametrize(
    ("name", "theirs"), [("a100_nccl_2ranks", [17.11, 6.21, 76.68]), ("mi250", [1.08, 0.39, 98.53])]
)
def test_real_traces_agree_with_holistic_trace_analysis(name, theirs):
    """benchmarks/profile/traces.py prints its figures: compute, communication with memory, and idle."""
    if not (path := SAMPLES / f"{name}.json.gz").exists():
        pytest.skip(f"needs {path}")
    result = trainmark.profile(traces=path)
    compute, exposed, memory, idle = seconds = gpu_seconds(result).values()
    assert [100 * each / sum(seconds) for each in (compute, exposed + memory, idle)] == pytest.approx(
        theirs, abs=1
    )
    assert "The GPU idles" in result.findings[0].message and result.system.hosts[0].gpus


def test_a_trace_of_gloo_has_communication_and_no_gpu():
    if not (path := SAMPLES / "gloo_rank34_of_300.json.gz").exists():
        pytest.skip(f"needs {path}")
    result = trainmark.profile(traces=path)
    assert kinds(result)[0] == "loss_to_communication" and not result.select("gpu_time") and spent(result, 34)


def test_the_parts_of_a_known_trace(monkeypatch):
    monkeypatch.setattr(files, "_PIECE_CHARS", 1024)
    monkeypatch.setattr(spans, "_STRETCH_SPANS", 3)
    result = read(write("trace.json", trace()))
    assert gpu_seconds(result) == pytest.approx(
        {"compute": 0.2, "exposed_communication": 0.225, "memory": 0.025, "idle": 0.04}
    )
    assert result.metric("communication_overlap").value == pytest.approx(10 / 55)
    assert spent(result, 0)["data"] == pytest.approx(0.05)
    assert (result.metric("steps").value, result.metric("step_time").value) == pytest.approx((5, 0.1))


def test_a_wait_for_a_late_rank_is_charged_to_its_loader_across_files_and_archives():
    Path("traces").mkdir()
    with zipfile.ZipFile("traces/more.zip", "w") as archive:
        for rank in range(100):
            for part, steps in enumerate((range(3), range(10, 13))):  # a schedule that repeats
                text = json.dumps(trace(rank, 100, steps, 45 if rank == 7 else 5)).encode()
                if rank % 2:
                    archive.writestr(f"{rank}/{part}.json", text)
                else:
                    Path(f"traces/{rank}.{part}.pt.trace.json.gz").write_bytes(gzip.compress(text))
    write("traces/config.json", {"lr": 1})
    result = trainmark.profile(traces="traces")
    slow = finding(result, "slow_rank")
    assert (kinds(result)[0], slow.ranks, slow.hosts, slow.cause) == (
        "loss_to_data",
        [7],
        ["node3"],
        "loading",
    )
    assert spent(result, 0)["data"] == pytest.approx(6 * 0.045) and result.status == "complete"
    assert "config.json is no trace" in " ".join(result.warnings)


json_values = st.recursive(
    st.integers() | st.text('{}[],"\\ :é'),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("a}"), inner, max_size=2),
    max_leaves=6,
)


@given(
    st.lists(st.dictionaries(st.text("ab"), json_values, max_size=2), max_size=8),
    st.sampled_from([None, 2]),
    st.integers(1, 300),
)
def test_any_json_is_read_as_a_whole_parser_reads_it(monkeypatch, events, indent, piece):
    monkeypatch.setattr(files, "_PIECE_CHARS", piece)
    monkeypatch.setattr(files, "_CUT_WITHIN_CHARS", 40)
    text = json.dumps(
        {"a": 12345, "traceEvents": [{"name": each} for each in events], "b": [{}, {}], "host_name": "x"},
        indent=indent,
    )
    reader = files.Reader(io.StringIO(text))
    assert [each.name for batch in reader.batches() for each in batch] == events and reader.header == {
        "host_name": "x"
    }


def test_a_trace_that_is_cut_anywhere_is_said_to_be():
    text = json.dumps(trace(steps=[0]), indent=1)
    for length in range(1, len(text)):
        with pytest.raises(files.DamagedError, match="is cut short"):
            list(files.Reader(io.StringIO(text[:length])).batches())


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"step,time\n", "is no trace"),
        (b"{}", "is no trace"),
        (b"[1, 2]", "is no trace"),
        (b'{"traceEvents": []}', "no operator and no kernel"),
        (b'[{"cat": "kernel", "name": "k", "ts": NaN, "dur": 1}]', "is no trace"),
        (b"[" * 10**5, "nested too deeply"),
        (gzip.compress(json.dumps(trace()).encode(), mtime=0)[:-30], "is cut short"),
        (json.dumps(trace()).replace('"pid"', "pid", 9).encode(), "is damaged"),
        (json.dumps(trace(rank=9)).encode(), "distributedInfo"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_alone_or_among_good_ones(cli_here, data, cause):
    Path("bad.json").write_bytes(data)
    alone = cli_here("profile", "--traces", "bad.json", "-o", "run")
    assert alone.code == 2 and "bad.json" in alone.err and cause in alone.err and not Path("run").exists()
    among = cli_here("profile", "--traces=bad.json", write("good.json", trace()), "-o", "run", "--no-report")
    assert among.code == 3 and "bad.json" in among.err and gpu_seconds(trainmark.load("run"))


@pytest.mark.parametrize(
    ("other", "cause"), [(trace(), "both trace rank 0"), (trace(1, 2), "different jobs")]
)
def test_traces_that_do_not_belong_together_are_refused(other, cause):
    with pytest.raises(trainmark.UsageError, match=cause):
        read(write("a.json", trace()), write("b.json", other))


def test_memory_does_not_grow_with_the_kernels(monkeypatch):
    monkeypatch.setattr(files, "_PIECE_CHARS", 2**15)
    monkeypatch.setattr(spans, "_STRETCH_SPANS", 1000)
    peaks = []
    for count in (100, 4000, 32000):  # the first read imports modules
        write("trace.json", {"traceEvents": [event("kernel", "k", 2 * index, 1) for index in range(count)]})
        tracemalloc.start()
        assert gpu_seconds(read("trace.json"))["compute"] == pytest.approx(count / 1e3)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]
