"""The S3 store's requests, behind a proxy that delays, throttles and corrupts them."""

# ruff: noqa: F811

import base64
import contextlib
import hashlib
import random
import re
import ssl
import subprocess
import time
import zlib
from email.utils import formatdate

import google_crc32c
import pytest
from buckets import credentials, get, prefix, proxy, put, server, short_pauses, store_at, url, workload_at  # noqa: F401
from servers import DOMAIN, KEY, SECRET, Answer, Proxy, failing, flipped, refusal
from support import program

from trainmark import UsageError
from trainmark.data.files import Reader
from trainmark.data.stores.queues import Read
from trainmark.data.stores.s3 import S3

pytestmark = pytest.mark.slow

DATA = random.Random(0).randbytes(100_000)
TWO_PARTS = DATA * 53
SLOW_DOWN = refusal(503, "SlowDown", "Please reduce your request rate.")
CHECKSUMS = {
    "crc32": zlib.crc32(DATA).to_bytes(4),
    "crc32c": google_crc32c.value(DATA).to_bytes(4),
    "sha1": hashlib.sha1(DATA).digest(),
    "sha256": hashlib.sha256(DATA).digest(),
}


@pytest.fixture
def store(proxy, url):
    """It holds DATA as `a`."""
    put(store := store_at(url, s3_part_size="5MiB"), "a", DATA)
    proxy.requests.clear()
    return store


@pytest.fixture
def queue(store, url):
    with contextlib.closing(S3.open_queue(workload_at(url), 64)) as queue:
        yield queue


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """A server's context, and the file of its certificate."""
    certificate, key = (folder := tmp_path_factory.mktemp("tls")) / "certificate.pem", folder / "key.pem"
    words = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=test"
    names = f"subjectAltName=IP:127.0.0.1,DNS:bucket.{DOMAIN}"
    files = ["-addext", names, "-keyout", key, "-out", certificate]
    subprocess.run([program("openssl"), *words.split(), *files], check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    return context, str(certificate)


def read_of(name, offset=0, length=200_000):
    return Read(name, offset, memoryview(bytearray(length)))


def drain(queue, *reads):
    """Return the reads in the order in which they ended."""
    ended = []
    for read in reads:
        queue.submit(read)
    while len(ended) < len(reads):
        ended += queue.wait()
    return ended


def with_headers(headers, change=bytes):
    return lambda answer: Answer(answer.status, answer.headers | headers, change(answer.body))


def in_chunks(body):
    pieces = [body[start : start + 777] for start in range(0, len(body), 777)]
    return b"".join(b"%x;note\r\n%s\r\n" % (len(each), each) for each in pieces) + b"0\r\nA: b\r\n\r\n"


def halved(body):
    return body[: len(body) // 2]


CHUNKED = {"Transfer-Encoding": "chunked", "Content-Length": None}
UNTIL_CLOSED = {"Connection": "close", "Content-Length": None}
BROKEN_OFF = {
    "by length": "cut",
    "in chunks": with_headers(CHUNKED | {"Connection": "close"}, lambda body: halved(in_chunks(body))),
    "without length": with_headers(UNTIL_CLOSED, halved),
    "only spaces": with_headers(UNTIL_CLOSED, lambda body: b"  "),
}


def test_a_queue_has_all_its_requests_in_flight_and_each_is_one_get(queue, proxy):
    def hold_until_all_have_come(answer):
        deadline = time.monotonic() + 20
        while len(proxy.requests) < 32 and time.monotonic() < deadline:
            time.sleep(0.01)
        seen.append(len(proxy.requests))
        return answer

    seen, proxy.delay_s, proxy.fault = [], 0.05, lambda *_: hold_until_all_have_come
    reads = drain(queue, *(read_of("a", 3000 * number, 3000) for number in range(32)))
    assert seen == [32] * 32 and {method for method, _, _ in proxy.requests} == {"GET"}
    for read in reads:
        assert (read.got, read.size, read.view) == (3000, len(DATA), DATA[read.offset :][:3000])
        assert read.seconds >= 0.05


def test_a_queue_reads_to_the_end_of_an_object_whose_size_it_does_not_know(store, queue):
    put(store, "empty", b"")
    reads = [read_of("a"), read_of("a", 99_990), read_of("a", 100_000), read_of("empty"), read_of("a", 0, 0)]
    drain(queue, *reads, missing := read_of("missing"))
    expected = [(100_000, 100_000), (10, 100_000), (0, 100_000), (0, 0), (0, 100_000)]
    assert [(each.got, each.size) for each in reads] == expected and not any(each.error for each in reads)
    assert isinstance(missing.error, FileNotFoundError) and queue.retries == 0


def test_a_server_that_ignores_or_shortens_a_range_gives_no_wrong_bytes(queue, proxy):
    proxy.fault = lambda *_: Answer(200, {}, DATA)
    drain(queue, first := read_of("a", 0, 10), later := read_of("a", 10, 10))
    assert (first.got, first.size, first.view) == (10, len(DATA), DATA[:10])
    assert "does not answer with the range" in str(later.error)
    proxy.fault = failing(1, Answer(206, {"Content-Range": "bytes 5-9/100000"}, DATA[5:10]), "GET", "")
    (read,) = drain(queue, read_of("a", 5, 100))
    assert (read.got, read.view) == (100, DATA[5:105])


def test_a_pause_in_a_queue_holds_up_no_other_request(store, queue, proxy):
    put(store, "busy", DATA)
    proxy.fault = failing(1, refusal(503, "SlowDown", Retry_After=40), "GET", "/busy")
    queue.submit(read_of("busy"))
    while not queue.retries:
        assert drain(queue, read := read_of("a")) == [read] and read.got == len(DATA)
    assert drain(queue, read := read_of("a")) == [read] and read.seconds < 30


def test_a_queue_retries_what_is_cut_and_gives_up_on_a_silent_server(store, proxy, url, short_pauses):
    with contextlib.closing(S3.open_queue(workload_at(url), 2)) as queue:
        proxy.fault = failing(3, "cut", "GET", "")
        assert all(each.view[: each.got] == DATA for each in drain(queue, read_of("a"), read_of("a")))
        assert queue.retries == 3
    with contextlib.closing(S3.open_queue(workload_at(url, timeout=2, s3_max_attempts=1), 2)) as queue:
        proxy.delay_s = 30
        assert all("timed out" in str(each.error) for each in drain(queue, read_of("a"), read_of("a")))


@pytest.mark.parametrize("headers", [CHUNKED, UNTIL_CLOSED])
def test_a_body_without_a_length_is_read(store, queue, proxy, headers):
    change = with_headers(headers, in_chunks if headers is CHUNKED else bytes)
    proxy.fault = lambda method, path: change if method == "GET" else None
    assert get(store, "a") == DATA and list(store.list("")) == ["a"] and store.retries == 0
    assert [each.view for each in drain(queue, read_of("a", 1, 5000))] == [DATA[1:5001]]


def test_three_seconds_of_throttling_are_survived_even_in_five_attempts(store, proxy, url):
    until = time.monotonic() + 3
    proxy.fault = lambda *_: SLOW_DOWN if time.monotonic() < until else None
    store = store_at(url, s3_max_attempts=5)
    assert get(store, "a") == DATA and store.retries == len(proxy.requests) - 1 > 0


@pytest.mark.parametrize("answer", [SLOW_DOWN, refusal(409, "OperationAborted"), 429])
def test_only_stated_attempts_bound_throttling(store, proxy, url, short_pauses, answer):
    proxy.fault = failing(7, answer, "PUT", "")
    put(store, "b", DATA)
    assert store.retries == 7
    proxy.fault = lambda *_: answer
    with pytest.raises(OSError, match="failed 2 attempts"):
        put(store_at(url, s3_max_attempts=2), "b", DATA)


def test_retry_after_is_obeyed_unless_it_outlasts_the_timeout(store, proxy, short_pauses):
    proxy.fault, start = failing(1, refusal(503, "SlowDown", Retry_After=1), "GET", ""), time.monotonic()
    assert get(store, "a") == DATA and time.monotonic() - start >= 1
    for when in (600, formatdate(time.time() + 600, usegmt=True)):
        proxy.fault = failing(1, refusal(503, "SlowDown", Retry_After=when), "GET", "")
        with pytest.raises(OSError, match=r"failed 1 attempt: SlowDown .* could outlast the timeout"):
            get(store, "a")


@pytest.mark.parametrize("how", BROKEN_OFF)
def test_a_listing_or_a_completion_that_breaks_off_is_retried(
    store, proxy, server, prefix, short_pauses, how
):
    proxy.fault = failing(1, BROKEN_OFF[how], "GET", "list-type")
    assert list(store.list("")) == ["a"] and store.retries == 1
    proxy.fault = failing(1, BROKEN_OFF[how], "POST", "uploadId")
    put(store, "b", TWO_PARTS)
    assert store.retries == 2 and server.get(f"{prefix}/b") == TWO_PARTS


def test_an_older_object_is_not_taken_for_an_upload_that_was_lost(store, proxy, short_pauses):
    gone = refusal(404, "NoSuchUpload")
    proxy.fault = failing(1, lambda answer: gone, "POST", "uploadId")  # the server did complete it
    put(store, "b", TWO_PARTS)
    answers = iter([refusal(200, "InternalError"), gone])
    proxy.fault = lambda method, path: next(answers) if method == "POST" and "uploadId" in path else None
    with pytest.raises(OSError, match="NoSuchUpload"):
        put(store, "b", flipped(TWO_PARTS))


def test_a_page_that_is_no_listing_is_not_an_empty_bucket(store, proxy):
    for page in (b"<html><body>Sign in</body></html>", b"Sign in"):
        proxy.fault = failing(1, Answer(200, {}, page), "GET", "")
        with pytest.raises(OSError, match="does not answer as S3 does"):
            list(store.list(""))


def test_odd_keys_are_listed_and_read(proxy, url, prefix):
    names = ["a b+c", "100%25", "x/é☃&<>'", "bell\x07", "return\r", "q?=#;:@*", "~_-."]
    store = store_at(url)
    for name in names:
        put(store, name, name.encode())
    assert sorted(store.list("")) == sorted(names) and list(store.list("x")) == ["x/é☃&<>'"]
    assert [get(store, name).decode() for name in names] == names
    assert f"{prefix}/a b+c" in store_at("s3://bucket").list("")


def test_a_listing_goes_through_all_its_pages(store, proxy, monkeypatch):
    names = ["a", *(f"b/{number} +" for number in range(6))]
    for name in names[1:]:
        put(store, name, b"")
    page = store._page
    monkeypatch.setattr(store, "_page", lambda query: page(query | {"max-keys": "3"}))
    assert list(store.list("")) == names
    assert sum("continuation-token" in path for _, path, _ in proxy.requests) >= 2


def test_a_whole_object_is_one_get(store, proxy):
    assert get(store, "a") == DATA and [method for method, _, _ in proxy.requests] == ["GET"]


def test_tls_is_verified_and_goes_through_a_tunnel(server, tls, url, monkeypatch, short_pauses):
    data = DATA * 30
    with Proxy(server.port, tls[0]) as secure, Proxy(secure.server_port) as tunnel:
        with pytest.raises(OSError, match=r"self.signed certificate; see AWS_CA_BUNDLE"):
            store_at(url, endpoint_url=secure.url).reach()
        monkeypatch.setenv("AWS_CA_BUNDLE", tls[1])
        put(store := store_at(url, endpoint_url=secure.url), "a", data)
        assert get(store, "a") == data
        secure.fault = failing(1, f"{server.url}/bucket/a", "GET", "")
        with pytest.raises(OSError, match="from HTTPS to plain HTTP"):
            get(store, "a")
        monkeypatch.setenv("https_proxy", tunnel.url)
        tunnel.fault = failing(1, 502, "CONNECT", "")
        workload = workload_at(url, endpoint_url=f"https://{DOMAIN}", s3_addressing_style="virtual")
        with contextlib.closing(S3.open_queue(workload, 1)) as queue:
            queue.submit(read := Read("a", 0, memoryview(bytearray(len(data)))))
            assert queue.wait() == [read] and read.view == data and queue.retries == 1
        assert [each[:2] for each in tunnel.requests] == [("CONNECT", f"bucket.{DOMAIN}:443")] * 2


def test_a_redirected_request_is_signed_again(store, proxy, server):
    proxy.fault = lambda method, path: server.url + path
    put(store, "b c", TWO_PARTS)
    assert get(store, "b c") == TWO_PARTS and sorted(store.list("")) == ["a", "b c"] and store.retries == 0
    for target, said in (
        (f"{proxy.url}/bucket/a", "more than 4 times"),
        ("ftp://127.0.0.1/", "no URL of HTTP"),
    ):
        proxy.fault = failing(9, target, "GET", "")
        with pytest.raises(OSError, match=said):
            get(store, "a")


@pytest.mark.parametrize("data", [DATA, TWO_PARTS], ids=["whole", "in parts"])
def test_a_bit_that_flips_in_an_upload_is_caught(store, proxy, server, prefix, url, short_pauses, data):
    proxy.fault = failing(1, "flip", "PUT", "")
    put(store, "b", data)
    assert store.retries == 1 and server.get(f"{prefix}/b") == data
    proxy.fault = failing(1, "flip", "PUT", "")
    put(store_at(url, s3_checksum="off"), "b", data)
    assert server.get(f"{prefix}/b") == flipped(data)


def test_md5_is_dropped_once_crc32_is_confirmed_and_crc32_once_it_is_refused(store, proxy, url):
    def checksums_sent():
        names = ("Content-Md5", "X-Amz-Checksum-Crc32")
        return [tuple(name in headers for name in names) for _, _, headers in proxy.requests]

    crc = base64.b64encode(CHECKSUMS["crc32"]).decode()
    proxy.fault = lambda *_: with_headers({"x-amz-checksum-crc32": crc})
    put(store, "b", DATA)
    put(store, "b", DATA)
    assert checksums_sent() == [(True, True), (False, True)]
    assert proxy.requests[1][2]["X-Amz-Checksum-Crc32"] == crc
    unknown = refusal(400, "InvalidArgument", "Unsupported header x-amz-checksum-crc32")
    proxy.requests, proxy.fault = [], lambda *_: unknown if checksums_sent()[-1][1] else None
    put(store := store_at(url), "b", DATA)
    put(store, "b", DATA)
    assert checksums_sent() == [(True, True), (True, False), (True, False)] and store.retries == 0
    with pytest.raises(OSError, match=r"Unsupported header.*s3_checksum=md5"):
        put(store_at(url, s3_checksum="crc32"), "b", DATA)


@pytest.mark.parametrize("algorithm", CHECKSUMS)
def test_a_bit_that_flips_in_a_download_is_caught(store, queue, proxy, short_pauses, algorithm):
    header = {f"x-amz-checksum-{algorithm}": base64.b64encode(CHECKSUMS[algorithm]).decode()}

    def flip_first(count):
        answers = iter([with_headers(header, flipped)] * count)
        proxy.fault = lambda *_: next(answers, with_headers(header))

    flip_first(2)
    assert get(store, "a") == DATA and store.retries == 2
    assert all(headers["X-Amz-Checksum-Mode"] == "ENABLED" for _, _, headers in proxy.requests)
    flip_first(1)
    drain(queue, whole := read_of("a"))
    drain(queue, piece := read_of("a", 0, 10))
    assert whole.view[: whole.got] == DATA and piece.view == DATA[:10] and queue.retries == 1
    assert Reader(store, transfer_bytes=4096).fetch("a") == DATA
    for reader in (Reader(store), Reader(store, transfer_bytes=4096)):
        flip_first(9)
        with pytest.raises(OSError, match=f"do not match the server's x-amz-checksum-{algorithm}"):
            reader.fetch("a")


def test_a_checksum_of_parts_is_not_compared_with_the_object(store, proxy):
    proxy.fault = lambda *_: with_headers({"x-amz-checksum-crc32": "AAAAAA==-2"})
    assert get(store, "a") == DATA and store.retries == 0


def test_an_error_quotes_the_server_without_the_keys(store, proxy):
    proxy.fault = lambda *_: refusal(
        403, "AccessDenied", f"No\npolicy lets {KEY} in with {SECRET}." + "x" * 999
    )
    with pytest.raises(OSError) as caught:
        get(store, "a")
    said = str(caught.value)
    assert '"No policy lets [redacted] in with [redacted].x' in said and "request id REQUEST-7" in said
    assert len(said) < 600
    proxy.fault = lambda *_: None
    with pytest.raises(FileNotFoundError, match=r"request id \w+"):
        store.open("missing")


def test_the_part_size_is_the_settings_or_else_the_variables(proxy, url, monkeypatch):
    def part_sizes(**options):
        proxy.requests.clear()
        put(store_at(url, **options), "b", bytes(7 << 20))
        return sorted(int(each["Content-Length"]) >> 20 for verb, _, each in proxy.requests if verb == "PUT")

    monkeypatch.setenv("S3DLIO_MULTIPART_PART_SIZE_MB", "6")
    assert (part_sizes(), part_sizes(s3_part_size="5MiB")) == ([1, 6], [2, 5])
    monkeypatch.setenv("S3DLIO_MULTIPART_PART_SIZE_MB", "4")
    with pytest.raises(UsageError, match="from 5 to 5120"):
        store_at(url)
    with pytest.raises(ValueError, match="from 5MiB to 5GiB"):
        store_at(url, s3_part_size="1MiB")


def test_requests_are_spread_over_endpoints_and_leave_one_that_fails(
    store, proxy, server, url, monkeypatch, caplog, short_pauses
):
    with Proxy(server.port) as other:
        monkeypatch.setenv("S3_ENDPOINT_URIS", f"{proxy.url}, {other.url}")
        store = store_at(url)
        assert all(get(store, "a") == DATA for _ in range(10))
        assert len(proxy.requests) == len(other.requests) == 5
        other.fault = lambda *_: 502
        assert all(get(store, "a") == DATA for _ in range(10))
        assert (len(proxy.requests), len(other.requests), store.retries) == (15, 6, 1)
        store_at(url).reach()
        assert re.search(f"{other.url} failed.*Bad Gateway", caplog.text)
        proxy.fault = other.fault
        with pytest.raises(OSError, match="failed 6 attempts"):
            get(store, "a")
