"""Object stores, against a real server on loopback."""

# ruff: noqa: F811

import io
import itertools
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from buckets import credentials, prefix, proxy, server, url  # noqa: F401
from servers import KEY, SECRET, Proxy, failing
from support import wait_for
from workloads import (
    IMAGES,
    STORED,
    attempt,
    checkpoint,
    checkpoint_words,
    files_in,
    generate,
    ids_read,
    rank_peak_bytes,
    run,
    train_files,
    value,
    words,
    write_here,
)

import trainmark
from trainmark import UsageError

pytestmark = pytest.mark.ranks

ENDPOINT = "storage__storage_options__endpoint_url"
ATTEMPTS = "storage__storage_options__s3_max_attempts"


def test_a_prefix_is_locked_and_an_object_of_someone_elses_is_kept(server, prefix, start):
    given = {"folder": f"s3://bucket/{prefix}", "blob": 4096, "writes": 1, "reads": 0}
    first = start("-m", "trainmark", *checkpoint_words(**given, checkpoint__time_between_checkpoints=200))
    wait_for(lambda: server.objects(prefix))
    with pytest.raises(UsageError, match="another run is writing"):
        checkpoint(**given)
    first.process.kill()
    first.finish()
    checkpoint(**given)
    (name,) = server.objects(prefix)
    server.client.put_object(Bucket="bucket", Key=f"{prefix}/{name}", Body=b"mine")
    with pytest.raises(UsageError, match="that trainmark did not make"):
        checkpoint(**given)
    assert server.objects(prefix) == {name: 4}


@pytest.mark.parametrize("name", STORED)
def test_every_format_is_what_a_folder_would_hold_and_is_read(server, prefix, url, name):
    given = {
        "format": name,
        "files": 6,
        "per_file": 1 if name in IMAGES else 3,
        "dataset__num_subfolders_train": 2,
    }
    generate(**given)
    generate(folder=url, **given)
    assert server.objects(prefix) == files_in()
    in_forked_workers = [("pytorch", 2)] if name in ("npz", "indexed_binary") else []
    for loader, ranks in (("native", 1), *in_forked_workers):
        result = run(folder=url, loader=loader, ranks=ranks, threads=2, shuffle="seed", verify=True, **given)
        assert sorted(itertools.chain(*ids_read(result))) == list(range(6 * given["per_file"]))
        assert value(result, "retries") == 0 and not result.select("cached_fraction")


def test_a_bucket_as_the_root_with_keys_in_the_workload_and_odd_names(server, prefix, monkeypatch):
    for name in ("ENDPOINT_URL", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
        monkeypatch.delenv(f"AWS_{name}")
    options = {"access_key_id": KEY, "secret_access_key": SECRET}
    options |= {"endpoint_url": f"{server.url},{server.url}/", "s3_checksum": "off", "s3_part_size": "8MiB"}
    given = {f"storage__storage_options__{key}": text for key, text in options.items()}
    given |= {
        "storage__storage_type": "s3",
        "storage__storage_root": "bucket",
        "folder": f"./{prefix}/a b+é%/",
    }
    given |= {"workflow__checkpoint": True, "checkpoint__checkpoint_folder": f"{prefix}/saved"}
    server.client.put_object(Bucket="bucket", Key=f"{prefix}/a b+é%/train/notes.txt", Body=b"mine")
    result = run(generate=True, format="npy", dataset__keep_files=False, **given)
    assert set(server.objects(prefix)) == {
        "a b+é%/train/notes.txt",
        "saved/global_epoch1_step9/model_states-0.pt",
    }
    assert value(result, "bytes_read") == 8 * (1024 + 128) and [path.name for path in Path().iterdir()] == [
        "runs"
    ]
    assert not any(secret in path.read_text() for path in result.folder.iterdir() for secret in (KEY, SECRET))


def test_samples_are_read_by_range_and_large_files_are_written_in_parts(server, proxy, prefix, url):
    given = {"folder": url, "format": "indexed_binary", "files": 1, "per_file": 80, "size": "1MiB"}
    generate(**given)
    assert sum("partNumber" in path for _, path, _ in proxy.requests) == 5
    proxy.requests.clear()
    result = run(shuffle="seed", verify=True, train__total_training_steps=10, **given)
    spans = [
        headers["Range"]
        for verb, path, headers in proxy.requests
        if verb == "GET" and path.endswith("binary")
    ]
    assert len(set(spans)) == 10 and value(result, "bytes_read") == pytest.approx(10 << 20, rel=0.001)


def test_own_shards_behind_latency_are_found_and_the_queue_is_named_as_the_limit(server, proxy, prefix, url):
    write_here(format="webdataset", files=40, per_file=2)
    for number, path in enumerate(train_files()):
        server.client.put_object(Bucket="bucket", Key=f"{prefix}/a/{number:02}.tar", Body=path.read_bytes())
    before, proxy.delay_s = server.objects(prefix), 0.05
    given = {"train.total_training_steps": 8, "train.computation_time": "15ms"}
    given |= {"reader.data_loader": "native", "reader.batch_size": 2, "reader.read_threads": 1}
    given |= {"reader.sample_shuffle": "off", "dataset.train_files": f"{url}/a/{{00..31}}.tar"}
    result = trainmark.io("image_text", **given)
    assert "Found 32 webdataset files" in result.warnings[0] and server.objects(prefix) == before
    check = result.check("accelerator_utilization")
    assert check.verdict == "fail" and re.fullmatch(r"Set reader.queue_depth=\d+\.", check.advice), (
        check.cause
    )


def test_a_large_archive_is_streamed_and_numpy_reads_it(server, prefix, url):
    run(generate=True, folder=url, files=1, size="81MiB", verify=True)
    assert np.load(io.BytesIO(server.get(f"{prefix}/train/img_0_of_1.npz")))["x"].shape == (9216, 9216, 1)


@pytest.mark.parametrize(("fault", "name", "depth"), [("cut", "npy", 4), (500, "indexed_binary", 1)])
def test_retries_of_reads_are_counted_and_the_data_is_right(proxy, url, fault, name, depth):
    generate(folder=url, format=name)
    proxy.fault = failing(3, fault, "GET", f"img_3_of_8.{name}")
    result = run(folder=url, format=name, verify=True, loader="pytorch", reader__queue_depth=depth)
    assert result.metric("retries", phase="train", epoch=None).value == 3


def test_retries_of_writes_are_counted_and_bounded(server, proxy, prefix, url):
    proxy.fault = failing(2, 500, "PUT", "img_1")
    assert generate(folder=url).metric("retries", phase="generate").value == 2
    proxy.fault = failing(2, 500, "PUT", "partNumber=2")
    result = checkpoint(blob="40MiB", folder=url, writes=1, reads=1, reader__verify=True)
    assert [result.metric("retries", phase=phase).value for phase in ("save", "load")] == [2, 0]
    proxy.fault, proxy.requests = failing(99, 500, "PUT", "partNumber=2"), []
    (error,) = checkpoint("failed", blob="40MiB", folder=url, **{ATTEMPTS: 3}).errors
    assert "model_states-0.pt" in error.message and "failed 3 attempts" in error.message
    assert sum("partNumber=2" in path for _, path, _ in proxy.requests) == 3
    assert not server.client.list_multipart_uploads(Bucket="bucket", Prefix=prefix).get("Uploads")
    with pytest.raises(UsageError, match="was interrupted"):
        checkpoint(blob="40MiB", folder=url, writes=0, reads=1)


def test_an_interrupt_leaves_no_upload(server, start, prefix, url):
    def uploads():
        return server.client.list_multipart_uploads(Bucket="bucket", Prefix=prefix).get("Uploads")

    command = start("-m", "trainmark", *checkpoint_words(blob="8GiB", folder=url))
    wait_for(uploads)
    command.process.send_signal(signal.SIGTERM)
    assert command.finish().code == 143 and not uploads()


@pytest.mark.parametrize(
    "way", [{"framework": "pytorch"}, {"framework": "tensorflow"}, {"mechanism": "dcp_async"}]
)
def test_checkpoints_are_those_of_a_folder(server, prefix, url, way):
    checkpoint(ranks=2, reads=0, **way)
    checkpoint(ranks=2, reads=0, folder=url, **way)
    assert server.objects(prefix).keys() == files_in("saved").keys()
    checkpoint(ranks=2, writes=0, folder=url, reader__verify=True, **way)
    for key in (key for key in server.objects(prefix) if key.endswith(".pt")):
        assert torch.load(io.BytesIO(server.get(f"{prefix}/{key}")), weights_only=True)


def test_aistore_goes_to_its_s3_path_and_follows_it_to_a_node(server, url, monkeypatch):
    generate(folder=url, storage__storage_type="aistore")

    def signed(method, path):
        """As a gateway does, it hands out an address that needs no key."""
        key, _, _ = path.removeprefix("/s3/bucket").lstrip("/").partition("?")
        if key:
            verb, given = "head_object" if method == "HEAD" else "get_object", {"Key": key}
        else:
            verb, given = "list_objects_v2", {"Prefix": url.partition("bucket/")[2] + "/train/"}
        return server.client.generate_presigned_url(verb, {"Bucket": "bucket"} | given)

    with Proxy(server.port) as gateway:
        gateway.fault = signed
        monkeypatch.setenv("AIS_ENDPOINT", gateway.url)
        assert value(run(folder=url, storage__storage_type="aistore", verify=True), "samples") == 8
        assert all(path.startswith("/s3/bucket") for _, path, _ in gateway.requests)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (
            {"storage__storage_options__secret_access_key": "wrong-secret-42"},
            r"SignatureDoesNotMatch \(403\); check AWS_",
        ),
        ({"storage__storage_options__access_key_id": "wrong-secret-42"}, r"InvalidAccessKeyId \(403\)"),
        ({"folder": "s3://no-such-bucket/data"}, r"s3://no-such-bucket/data: .*NoSuchBucket"),
        ({"folder": "data", "storage__storage_type": "s3"}, "no bucket's name"),
        ({"folder": "s3:/bucket/data"}, "neither a folder nor a URL"),
        ({"folder": "gs://bucket/data"}, "no store takes gs://"),
        ({ENDPOINT: "127.0.0.1:9"}, "must be a URL"),
        ({"reader__odirect": True}, "needs plain files"),
    ],
)
def test_a_store_that_cannot_be_used_is_refused(cli_here, url, given, said):
    command = cli_here(*words(generate=True, **{"folder": url} | given))
    assert command.code == 2 and re.search(said, command.err), command.err
    assert "wrong-secret-42" not in command.err + command.out and list(Path().iterdir()) == []


def test_a_frozen_server_is_given_up_on(server, url):
    server.process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(UsageError, match=r"failed \d attempts?: timed out"):
            attempt(folder=url, timeout=1, **{ATTEMPTS: 2})
    finally:
        server.process.send_signal(signal.SIGCONT)


@pytest.mark.alone
@pytest.mark.parametrize(("readers", "steps"), [(1, 8), (4, 4)])
def test_the_most_accelerators_are_those_that_the_bandwidth_allows(server, proxy, url, readers, steps):
    given = {"folder": url, "format": "npy", "files": 64, "size": "256KiB", "compute": 0.1}
    generate(**given)
    proxy.bytes_per_s = 5 * (256 << 10) / 0.1
    result = run(find_max=True, threads=readers, train__total_training_steps=steps, **given)
    assert result.metric("max_accelerators").value == pytest.approx(int(5 / 0.9), abs=1)
    assert result.verdict == "pass" and [finding.kind for finding in result.findings] == ["storage_limit"]


def test_half_a_gibibyte_goes_through_little_memory(server, start, prefix, url):
    peak = rank_peak_bytes(
        start("-m", "trainmark", *checkpoint_words(blob="512MiB", folder=url, writes=1, reads=1), "-o", "out")
    )
    (size,) = server.objects(prefix).values()
    assert 0 < peak < 256 << 20 and size > 512 << 20
    assert trainmark.load("out").metric("checkpoint_file_bytes", phase="load").value == size


def test_a_server_that_stops_in_mid_run_ends_it(server, start, url):
    """It is the last, since the server does not come back."""
    generate(folder=url)
    command = start("-m", "trainmark", *words(folder=url, epochs=100, compute=0.05, ranks=2), "-o", "out")
    wait_for(lambda: Path("out/result.json").exists() and trainmark.load("out").select("steps", epoch=1))
    server.stop()
    stopped = time.monotonic()
    assert command.finish().code == 3 and time.monotonic() - stopped < 60
    assert f"cannot read {url}/train/" in command.err and "failed 5 attempts" in command.err
    assert "Traceback" not in command.err and value(trainmark.load("out"), "samples") == 8
