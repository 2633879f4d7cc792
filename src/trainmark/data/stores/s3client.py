"""Requests to an S3 endpoint, with bounded and counted retries.

botocore signs them. Its client is not used, because it costs milliseconds of CPU for each request and copies
every byte; obstore neither shows its retries nor retries one part of an upload on request.
"""

import contextlib
import errno
import functools
import http.client
import os
import random
import ssl
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlencode, urljoin, urlsplit
from xml.etree import ElementTree

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from trainmark.core.errors import UsageError
from trainmark.core.units import plural
from trainmark.workload.schema import Workload

T = TypeVar("T")

BROKEN = (OSError, http.client.HTTPException)
"""What a connection raises when it fails."""

_PASSING = {408, 429, 500, 502, 503, 504}
_PASSING_CODES = {"InternalError", "RequestTimeout", "SlowDown"}
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 2.0
_MAX_REDIRECTS = 4
_LARGEST_PAGE_BYTES = 16 << 20
_KEYS_ADVICE = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the keys in storage.storage_options"


class Refusal(OSError):
    """The server said no, and would say so again."""

    code = ""


class Request(NamedTuple):
    method: str
    key: str = ""
    query: Mapping[str, str] = {}
    headers: Mapping[str, str] = {}
    body: bytes | memoryview = b""


class Answer:
    """A response. Closing it frees its connection for another request, if the body was read."""

    def __init__(self, response: http.client.HTTPResponse, release: Callable[[bool], None]) -> None:
        self.response, self._release = response, release

    def fill(self, view: memoryview) -> int:
        """As much of the body as fits. A body that ends early is a broken connection."""
        got = 0
        while got < len(view) and self.response.length != 0:
            if not (more := self.response.readinto(view[got:])):
                if self.response.length:
                    raise http.client.IncompleteRead(b"", self.response.length)
                break
            got += more
        return got

    def page(self) -> ElementTree.Element:
        """The body as XML, without namespaces. A server may put an error there after it has said 200."""
        root = _parse(self.response.read(_LARGEST_PAGE_BYTES))
        if root is None:
            raise Refusal("the endpoint does not answer as S3 does; check storage_options.endpoint_url")
        if root.tag == "Error":
            raise _failure(self.response.status, root, "")
        return root

    def close(self) -> None:
        if self.response.length == 0:
            self.response.read()
        self._release(self.response.isclosed() and not self.response.will_close)
        self.response.close()


class _Signer(S3SigV4Auth):  # type: ignore[misc]
    def payload(self, request: Any) -> str:
        return "UNSIGNED-PAYLOAD"  # hashing the body would be the limit of every upload


class Client:
    """Threads may share one. It asks no one but its endpoint, so it never looks for a metadata service."""

    def __init__(self, workload: Workload, bucket: str, *, aistore: bool) -> None:
        options = workload.storage.storage_options
        self.retries = 0
        self._attempts = options.s3_max_attempts
        self._timeout_s = max(1.0, workload.timeout / (self._attempts + 1))
        region = options.region or _variable("AWS_REGION", "AWS_DEFAULT_REGION") or "us-east-1"
        self.endpoint, self._stated_base = _addresses(workload, bucket, region, aistore)
        may_be_gateway = aistore and not urlsplit(self.endpoint).path
        self._gateway_base = f"{self.endpoint}/s3/{quote(bucket)}" if may_be_gateway else None
        credentials = _credentials(workload)
        self._signer = _Signer(credentials, "s3", region) if credentials else None
        self._lock = threading.Lock()
        self._idle: dict[tuple[str, str], list[http.client.HTTPConnection]] = {}
        weakref.finalize(self, _close_all, self._idle)

    def call(self, request: Request, take: Callable[[Answer], T], *, patient: bool = True) -> T:
        """`take` is given a good answer. If it fails as a connection does, the request is made again."""

        def attempt() -> T:
            with contextlib.closing(self._send(request, self._timeout_s if patient else 2.0)) as answer:
                return take(answer)

        return self._retrying(attempt, self._attempts if patient else 1)

    def open(self, request: Request) -> Answer:
        return self._retrying(lambda: self._send(request, self._timeout_s), self._attempts)

    def count_retry(self) -> None:
        with self._lock:
            self.retries += 1

    @functools.cached_property
    def _base(self) -> str:
        """The bucket's URL. AIStore serves S3 under `/s3`, unless it is set up to do so at its root."""
        if self._gateway_base:
            look = Request("GET", query={"list-type": "2", "max-keys": "1"})
            with (
                contextlib.suppress(Refusal, FileNotFoundError),
                contextlib.closing(self._send(look, self._timeout_s, self._gateway_base)) as answer,
            ):
                if answer.page().findtext("Name") == self._gateway_base.rpartition("/")[2]:
                    return self._gateway_base
        return self._stated_base

    def _retrying(self, attempt: Callable[[], T], attempts: int) -> T:
        for number in range(attempts):
            if number:
                self.count_retry()
                time.sleep(
                    min(_LONGEST_PAUSE_S, _FIRST_PAUSE_S * 2 ** min(number - 1, 8)) * random.uniform(0.5, 1)
                )
            try:
                return attempt()
            except (Refusal, FileNotFoundError):
                raise
            except ssl.SSLCertVerificationError as error:
                raise Refusal(f"{self.endpoint}: {error.verify_message}; see AWS_CA_BUNDLE") from None
            except BROKEN as error:
                reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise OSError(f"{self.endpoint} failed {plural(attempts, 'attempt')}: {reason}")

    def _send(self, request: Request, timeout_s: float, base: str | None = None) -> Answer:
        base = base or self._base
        url = f"{base}/{quote(request.key, errors='surrogateescape')}" if request.key else base
        url += "/" * (not urlsplit(url).path)
        url += f"?{urlencode(request.query, quote_via=quote)}" if request.query else ""
        signed = AWSRequest(request.method, url, dict(request.headers))
        if self._signer:
            self._signer.add_auth(signed)
        headers = dict(signed.headers.items())
        for _ in range(_MAX_REDIRECTS):
            answer = self._exchange(request, url, headers, timeout_s)
            if (status := answer.response.status) < 300:
                return answer
            with contextlib.closing(answer):
                body = answer.response.read(_LARGEST_PAGE_BYTES)
            if status not in (307, 308) or not (target := answer.response.getheader("Location")):
                break
            # AIStore's gateway sends each request on to the node that holds the object. A signature is
            # good for its own host alone, and must not reach another.
            url, headers = urljoin(url, target), dict(request.headers)
        raise _failure(status, _parse(body), answer.response.getheader("x-amz-bucket-region", ""))

    def _exchange(self, request: Request, url: str, headers: dict[str, str], timeout_s: float) -> Answer:
        parts = urlsplit(url)
        with self._lock:
            idle = self._idle.setdefault((parts.scheme, parts.netloc), [])
            kept = idle.pop() if idle else None
        connection = kept or _connection(parts.scheme, parts.netloc, timeout_s)
        try:
            if kept and kept.sock:
                kept.sock.settimeout(timeout_s)
            target = parts.path + f"?{parts.query}" * bool(parts.query)
            with_body = request.method in ("PUT", "POST")
            # A server that refuses an upload may answer and hang up before it has all of it.
            with contextlib.suppress(*[BrokenPipeError, ConnectionResetError] * (with_body and not kept)):
                connection.request(request.method, target, request.body if with_body else None, headers)
            response = connection.getresponse()
        except BaseException as error:
            connection.close()
            if kept and isinstance(error, ConnectionError | ssl.SSLEOFError):
                return self._exchange(request, url, headers, timeout_s)  # it was closed while idle
            raise
        return Answer(response, lambda reusable: idle.append(connection) if reusable else connection.close())


def _connection(scheme: str, host: str, timeout_s: float) -> http.client.HTTPConnection:
    if scheme == "https":
        return http.client.HTTPSConnection(host, timeout=timeout_s, context=_tls(_variable("AWS_CA_BUNDLE")))
    return http.client.HTTPConnection(host, timeout=timeout_s)


@functools.cache
def _tls(bundle: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=bundle)
    except OSError as error:
        raise Refusal(f"AWS_CA_BUNDLE={bundle} cannot be used: {error.strerror}") from None


def _close_all(idle: dict[tuple[str, str], list[http.client.HTTPConnection]]) -> None:
    for connections in idle.values():
        for connection in connections:
            connection.close()


def _variable(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


def _addresses(workload: Workload, bucket: str, region: str, aistore: bool) -> tuple[str, str]:
    """The endpoint, and the bucket's URL. Only AWS's own has the bucket in its host name."""
    options = workload.storage.storage_options
    stated = options.endpoint_url or _variable(
        *["AIS_ENDPOINT"] * aistore, "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"
    )
    if not stated and aistore:
        raise UsageError(
            "aistore needs its gateway; set storage.storage_options.endpoint_url or AIS_ENDPOINT"
        )
    if not stated:
        host = f"s3.{region}.amazonaws.com" + ".cn" * region.startswith("cn-")
        in_path = options.s3_force_path_style or "." in bucket
        return f"https://{host}", f"https://{host}/{bucket}" if in_path else f"https://{bucket}.{host}"
    try:
        parts = urlsplit(stated)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not stated.isascii() or len(stated.split()) > 1:
        raise UsageError(f"the endpoint {stated!r} must be a URL such as http://HOST:PORT")
    path = parts.path.rstrip("/")
    endpoint = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
    return endpoint, f"{endpoint}/{quote(bucket)}"


def _credentials(workload: Workload) -> Any:
    """None makes requests anonymous."""
    options = workload.storage.storage_options
    pair, token = (options.access_key_id, options.secret_access_key), None
    if not all(pair):
        from_environment = _variable("AWS_ACCESS_KEY_ID"), _variable("AWS_SECRET_ACCESS_KEY")
        token = None if any(pair) else _variable("AWS_SESSION_TOKEN")
        pair = pair[0] or from_environment[0], pair[1] or from_environment[1]
    if any(pair) != all(pair) or not all(each.isascii() and each.isprintable() for each in pair if each):
        raise UsageError(f"an access key and its secret go together, as plain text; {_KEYS_ADVICE}")
    return Credentials(*pair, token) if all(pair) else None


def _parse(body: bytes) -> ElementTree.Element | None:
    try:
        root = ElementTree.fromstring(body)
    except ElementTree.ParseError:
        return None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


def _failure(status: int, page: ElementTree.Element | None, region: str) -> OSError:
    """Only the code is quoted, since a server's message may repeat a key."""
    code = "" if page is None else page.findtext("Code", "")[:64]
    said = f"{code or http.client.responses.get(status, 'an error')} ({status})"
    if status in _PASSING or code in _PASSING_CODES:
        return OSError(said)
    if status == 404 and code in ("", "NoSuchKey", "NotFound"):
        return FileNotFoundError(errno.ENOENT, "No such object")
    advice = ""
    if code == "NoSuchBucket":
        advice = "; make the bucket, or correct its name"
    elif status in (401, 403):
        advice = f"; {_KEYS_ADVICE}"
    elif region and status in (301, 400):
        advice = f"; set storage.storage_options.region={region}"
    refusal = Refusal(f"the server answered {said}{advice}")
    refusal.code = code or str(status)
    return refusal
