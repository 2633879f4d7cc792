"""Fixtures for tests that use the S3 store in their own process, against a real server on loopback."""

import shutil
import uuid

import pytest
from servers import KEY, SECRET, Proxy, Seaweed

from trainmark.data.files import Reader
from trainmark.data.stores.s3 import S3, client
from trainmark.workload.schema import Workload


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    yield (seaweed := Seaweed(folder := tmp_path_factory.mktemp("weed")))
    seaweed.stop()
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def credentials(monkeypatch, server):
    for name in ("S3_ENDPOINT_URIS", "S3DLIO_MULTIPART_PART_SIZE_MB"):
        monkeypatch.delenv(name, raising=False)
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    for name, text in (("ENDPOINT_URL", server.url), ("ACCESS_KEY_ID", KEY), ("SECRET_ACCESS_KEY", SECRET)):
        monkeypatch.setenv(f"AWS_{name}", text)


@pytest.fixture
def prefix():
    return uuid.uuid4().hex


@pytest.fixture
def url(prefix):
    return f"s3://bucket/{prefix}"


@pytest.fixture
def proxy(server, credentials, monkeypatch):
    with Proxy(server.port) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
        yield relay


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_PAUSE_S", 0.001)
    monkeypatch.setattr(client, "_FIRST_BUSY_PAUSE_S", 0.001)


def workload_at(url, timeout=60, **options):
    tree = {"dataset": {"data_folder": url}, "storage": {"storage_options": options}, "timeout": timeout}
    return Workload.model_validate(tree)


def store_at(url, **options):
    return S3(workload_at(url, **options))


def put(store, name, data):
    with store.stream(name, len(data), sync=True) as file:
        file.write(data)


def get(store, name):
    return bytes(Reader(store).fetch(name))
