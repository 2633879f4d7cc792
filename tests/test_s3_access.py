"""How the S3 store finds its credentials and its server. Every source and server here is on loopback."""

# ruff: noqa: F811

import contextlib
import datetime
import json
import os
from pathlib import Path

import psutil
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.utils import InstanceMetadataFetcher
from buckets import credentials, get, prefix, proxy, server, short_pauses, store_at, url, workload_at  # noqa: F401
from servers import DOMAIN, KEY, SECRET, Answer, Proxy, failing, refusal

from trainmark import UsageError
from trainmark.core import stalls
from trainmark.data.stores.s3 import account, signing

pytestmark = pytest.mark.slow

BUCKET = "s3://bucket"


@pytest.fixture
def config(monkeypatch, credentials):
    """It writes AWS's configuration file. The environment holds no keys."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(path := Path("config").absolute()))
    monkeypatch.setattr(account, "_RECHECK_S", 0)
    return lambda *lines: path.write_text("\n".join(lines))


@pytest.fixture
def mock(server):
    """A server that answers only as its test says."""
    with Proxy(server.port) as mock:
        mock.fault = lambda *_: 500
        yield mock


def in_minutes(minutes):
    return f"{datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=minutes):%Y-%m-%dT%H:%M:%SZ}"


def process_giving(key, secret, minutes):
    """Return a profile's line for a program that prints these keys, and notes each of its runs in `runs`."""
    keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": secret, "Expiration": in_minutes(minutes)}
    Path("keys.json").write_text(json.dumps(keys))
    return "credential_process = sh -c 'echo >> runs; cat keys.json'"


def reads(store):
    """A new server takes seconds to accept more objects, so these tests read the one that it has."""
    return get(store, "ready") == bytes(1 << 20)


def runs():
    return len(Path("runs").read_text())


def signed_by(proxy):
    """The access key, the region and the token of the last request."""
    headers = proxy.requests[-1][2]
    key, _, region = headers["Authorization"].partition("Credential=")[2].split("/")[:3]
    return key, region, headers.get("X-Amz-Security-Token")


def in_child(work):
    if not (pid := os.fork()):
        with contextlib.suppress(BaseException):
            os._exit(0 if work() else 1)
        os._exit(2)
    return os.waitpid(pid, 0)[1] == 0


def test_the_signature_is_botocores():
    path, query = "/bucket/a%20b/%C3%A9", "partNumber=2&uploadId=x%2Fy"
    headers = {"host": "store.test:9000", "content-md5": "AAAA"}
    lines = signing.header_lines("PUT", path, query, headers, signing.Keys(KEY, SECRET, "token"), "eu-west-3")
    request = AWSRequest("PUT", f"http://store.test:9000{path}?{query}", headers)
    request.context["timestamp"] = headers["x-amz-date"]
    signer = S3SigV4Auth(Credentials(KEY, SECRET, "token"), "s3", "eu-west-3")
    text = signer.string_to_sign(request, signer.canonical_request(request))
    assert lines.endswith(f"Signature={signer.signature(text, request)}\r\n")


def test_a_profile_gives_the_keys_the_region_and_the_endpoint(config, proxy, url, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    config(
        *("[profile lab]", f"aws_access_key_id = {KEY}", f"aws_secret_access_key = {SECRET}"),
        *("region = eu-west-3", "endpoint_url = not this", "services = own"),
        *("[services own]", "s3 =", f"  endpoint_url = {proxy.url}"),
    )
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert store_at(url).endpoint == proxy.url
    store_at(url).reach()
    assert signed_by(proxy) == (KEY, "eu-west-3", None)
    for name, text in (("PROFILE", "gone"), ("ACCESS_KEY_ID", "other"), ("SECRET_ACCESS_KEY", "other")):
        monkeypatch.setenv(f"AWS_{name}", text)
    store_at(url, s3_profile="lab", endpoint_url=proxy.url).reach()
    with pytest.raises(OSError, match="InvalidAccessKeyId"):
        store_at(url, endpoint_url=proxy.url).reach()
    with pytest.raises(UsageError, match=r"profile \(gone\) could not be found"):
        store_at(url, s3_profile="gone", endpoint_url=proxy.url)


def test_a_process_and_its_children_ask_for_credentials_once(config, proxy):
    config("[default]", process_giving(KEY, SECRET, 60))
    assert reads(store := store_at(BUCKET))
    with account.find_account(workload_at(BUCKET))._lock():  # as if another thread were refreshing them
        assert in_child(lambda: reads(store) and reads(store_at(BUCKET)))
    assert reads(store) and reads(store_at(BUCKET)) and runs() == 1


def test_credentials_are_renewed_before_they_expire_also_in_a_child(config, proxy, url):
    config("[default]", process_giving("old", "old", 5))
    store = store_at(url)
    process_giving(KEY, SECRET, 60)
    assert in_child(lambda: store.reach() is None)
    store.reach()
    assert len(proxy.requests) == 2 and store.retries == 0


def test_credentials_that_the_server_calls_expired_are_replaced(config, proxy, url, short_pauses):
    config("[default]", process_giving("old", "old", 60))
    store, proxy.fault = store_at(url), failing(1, refusal(400, "ExpiredToken"), "GET", "")
    process_giving(KEY, SECRET, 60)
    store.reach()
    assert store.retries == 1
    proxy.fault = lambda *_: refusal(400, "ExpiredToken", "The token has expired.")
    with pytest.raises(OSError, match=r"ExpiredToken \(400\).*custom-process.*The token has expired"):
        store.reach()


@pytest.mark.parametrize(
    ("line", "timeout", "said"),
    [
        ("credential_process = sh -c 'echo log in >&2; exit 1'", 60, "log in"),
        ("credential_process = sleep 99", 2, "does not end"),
        ("mfa_serial = device", 60, "needs an MFA code"),
    ],
)
def test_a_source_that_fails_or_would_hang_is_named(config, url, monkeypatch, line, timeout, said):
    monkeypatch.setattr(stalls, "SHORTEST_S", 1.0)
    config("[default]", line)
    with pytest.raises(UsageError, match=f"cannot get AWS credentials: .*{said}"):
        store_at(url, timeout=timeout)
    assert "sleep" not in [each.name() for each in psutil.Process().children()]


@pytest.mark.parametrize("source", ["AssumeRole", "AssumeRoleWithWebIdentity", "container", "instance"])
def test_a_role_gives_temporary_credentials(config, mock, proxy, url, monkeypatch, source):
    keys = {"AccessKeyId": "role-key", "SecretAccessKey": "role-secret", "Expiration": in_minutes(60)}
    role = ["[default]", "role_arn = arn:aws:iam::123456789012:role/reader"]
    body = json.dumps(keys | {"Token": "role-token", "Code": "Success"})
    if source == "container":
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", mock.url)
    elif source == "instance":
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", mock.url)
        store_at(url)
        assert not mock.requests  # AWS_EC2_METADATA_DISABLED is still true
        monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    else:
        Path("token").write_text("from the identity provider")
        base = ["source_profile = default", "aws_access_key_id = base", "aws_secret_access_key = base"]
        config(*role, *(base if source == "AssumeRole" else ["web_identity_token_file = token"]))
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", mock.url)
        fields = "".join(f"<{name}>{text}</{name}>" for name, text in keys.items())
        body = f"<Credentials>{fields}<SessionToken>role-token</SessionToken></Credentials>"
        body = f"<{source}Response><{source}Result>{body}</{source}Result></{source}Response>"
    is_name = ("/token", "/security-credentials/")
    mock.fault = lambda method, path: Answer(200, {}, b"name" if path.endswith(is_name) else body.encode())
    proxy.fault = lambda *_: refusal(403, "AccessDenied", "role-token is not enough")
    with pytest.raises(OSError, match=r'"\[redacted\] is not enough"'):
        store_at(url).reach()
    assert signed_by(proxy) == ("role-key", "us-east-1", "role-token")


def test_without_credentials_requests_are_anonymous_and_only_ec2_has_metadata(
    config, proxy, url, monkeypatch
):
    asked = []
    monkeypatch.setattr(InstanceMetadataFetcher, "retrieve_iam_role_credentials", lambda _: asked.append(1))
    monkeypatch.setattr(account, "_EC2_MARKS", {"vendor": "amazon ec2"})
    for vendor, count in (("Dell Inc.", 0), ("Amazon EC2", 1)):
        Path("vendor").write_text(vendor)
        account._account.cache_clear()
        for _ in range(2):
            with pytest.raises(OSError, match="the request had no credentials"):
                store_at(url).reach()
        assert len(asked) == count and "Authorization" not in proxy.requests[-1][2]
    with pytest.raises(OSError, match="the request had no credentials"):
        store_at(url, s3_anonymous=True, access_key_id=KEY, secret_access_key=SECRET).reach()


def test_a_proxy_carries_both_addressing_styles(proxy, server, monkeypatch, caplog):
    monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:pass%40word@"))
    assert reads(store_at(BUCKET, endpoint_url=DOMAIN, secure=False))
    assert reads(store_at(BUCKET, endpoint_url=f"http://{DOMAIN}", s3_addressing_style="virtual"))
    assert [path for _, path, _ in proxy.requests] == [
        f"http://{DOMAIN}/bucket/ready",
        f"http://bucket.{DOMAIN}/ready",
    ]
    assert proxy.requests[0][2]["Proxy-Authorization"] == "Basic bWU6cGFzc0B3b3Jk"
    store_at(BUCKET, endpoint_url=server.url).reach()
    assert f"through the proxy 127.0.0.1:{proxy.server_port}" in caplog.text and "word" not in caplog.text
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert reads(store_at(BUCKET, endpoint_url=server.url)) and len(proxy.requests) == 3


@pytest.mark.parametrize(
    ("bucket", "options", "expected"),
    [
        ("bucket", {}, ("bucket.s3.eu-west-3.amazonaws.com", "")),
        ("bucket", {"s3_force_path_style": True}, ("s3.eu-west-3.amazonaws.com", "/bucket")),
        ("a.b", {}, ("s3.eu-west-3.amazonaws.com", "/a.b")),
        ("bucket", {"endpoint_url": [f"https://{DOMAIN}:443/s3/"]}, (DOMAIN, "/s3/bucket")),
    ],
)
def test_the_bucket_is_in_the_host_name_only_on_aws(monkeypatch, bucket, options, expected):
    """It sends no request."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    (endpoint,) = store_at(f"s3://{bucket}", region="eu-west-3", **options)._client.endpoints
    assert (endpoint.origin.authority, endpoint.path) == expected


@pytest.mark.parametrize(
    ("options", "variables", "said"),
    [
        ({"s3_addressing_style": "virtual"}, {}, "bucket.127.0.0.1 is no host's name"),
        ({"s3_addressing_style": "virtual", "s3_force_path_style": True}, {}, "contradicts"),
        ({"endpoint_url": "http://127.0.0.1:9,second"}, {}, "'second' must be a URL"),
        ({}, {"http_proxy": "socks5://me:hunter2@127.0.0.1:9"}, "http_proxy must be a URL"),
        ({}, {"AWS_SESSION_TOKEN": "two\nlines"}, "as plain text"),
    ],
)
def test_settings_that_cannot_work_are_refused(url, monkeypatch, options, variables, said):
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    with pytest.raises((UsageError, ValueError), match=said) as caught:
        store_at(url, **options)
    assert "hunter2" not in str(caught.value)
