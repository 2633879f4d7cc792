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

from trainmark.core import stalls
from trainmark.core.errors import UsageError
from trainmark.core.units import plural
from trainmark.workload.schema import Workload

T = TypeVar("T")

CONNECTION_ERRORS = (OSError, http.client.HTTPException)
"""The exceptions that a failed connection raises."""

_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_TRANSIENT_CODES = {"InternalError", "RequestTimeout", "SlowDown"}
_FIRST_BACKOFF_S, _MAX_BACKOFF_S = 0.1, 2.0
_MAX_REDIRECTS = 4
_MAX_XML_BYTES = 16 << 20
_KEYS_ADVICE = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the keys in storage.storage_options"


class FatalError(OSError):
    """An error that a retry would only repeat."""

    code = ""


class Request(NamedTuple):
    method: str
    key: str = ""
    query: Mapping[str, str] = {}
    headers: Mapping[str, str] = {}
    body: bytes | memoryview = b""


class Response:
    """An HTTP response. Closing it returns its connection to the pool, if the whole body was read."""

    def __init__(self, raw: http.client.HTTPResponse, release: Callable[[bool], None]) -> None:
        self.raw, self._release = raw, release

    def fill(self, view: memoryview) -> int:
        """Read as much of the body as fits into `view`. A body that ends early is a connection error."""
        got = 0
        while got < len(view) and self.raw.length != 0:
            if not (more := self.raw.readinto(view[got:])):
                if self.raw.length:
                    raise http.client.IncompleteRead(b"", self.raw.length)
                break
            got += more
        return got

    def xml(self) -> ElementTree.Element:
        """Parse the body as XML, without namespaces. The body may hold an error even with status 200."""
        root = _parse(self.raw.read(_MAX_XML_BYTES))
        if root is None:
            raise FatalError("the endpoint does not answer as S3 does; check storage_options.endpoint_url")
        if root.tag == "Error":
            raise _failure(self.raw.status, root, "")
        return root

    def close(self) -> None:
        if self.raw.length == 0:
            self.raw.read()
        self._release(self.raw.isclosed() and not self.raw.will_close)
        self.raw.close()


class _Signer(S3SigV4Auth):  # type: ignore[misc]
    def payload(self, request: Any) -> str:
        return "UNSIGNED-PAYLOAD"  # hashing the body would be the bottleneck of every upload


class Client:
    """A thread-safe S3 client. It contacts only its endpoint, and never an instance metadata service."""

    def __init__(self, workload: Workload, bucket: str, *, aistore: bool) -> None:
        options = workload.storage.storage_options
        self.retries = 0
        self._attempts = options.s3_max_attempts
        self._timeout_s = max(1.0, workload.timeout / (self._attempts + 1))
        region = options.region or _getenv("AWS_REGION", "AWS_DEFAULT_REGION") or "us-east-1"
        self.endpoint, self._stated_base = _addresses(workload, bucket, region, aistore)
        may_be_gateway = aistore and not urlsplit(self.endpoint).path
        self._gateway_base = f"{self.endpoint}/s3/{quote(bucket)}" if may_be_gateway else None
        credentials = _credentials(workload)
        self._signer = _Signer(credentials, "s3", region) if credentials else None
        self._lock = threading.Lock()
        self._idle: dict[tuple[str, str], list[http.client.HTTPConnection]] = {}
        weakref.finalize(self, _close_all, self._idle)

    def call(self, request: Request, handle: Callable[[Response], T], *, retry: bool = True) -> T:
        """Send a request and pass a successful response to `handle`. A connection error there is retried."""

        def attempt() -> T:
            with contextlib.closing(self._send(request, self._timeout_s if retry else 2.0)) as response:
                return handle(response)

        return self._retrying(attempt, self._attempts if retry else 1)

    def open(self, request: Request) -> Response:
        return self._retrying(lambda: self._send(request, self._timeout_s), self._attempts)

    def count_retry(self) -> None:
        with self._lock:
            self.retries += 1

    @functools.cached_property
    def _base(self) -> str:
        """The bucket's URL. AIStore serves S3 under `/s3`, unless it is set up to do so at its root."""
        if self._gateway_base:
            listing = Request("GET", query={"list-type": "2", "max-keys": "1"})
            with (
                contextlib.suppress(FatalError, FileNotFoundError),
                contextlib.closing(self._send(listing, self._timeout_s, self._gateway_base)) as response,
            ):
                if response.xml().findtext("Name") == self._gateway_base.rpartition("/")[2]:
                    return self._gateway_base
        return self._stated_base

    def _retrying(self, attempt: Callable[[], T], attempts: int) -> T:
        for number in stalls.ticking(range(attempts)):  # each attempt has a deadline of its own
            if number:
                self.count_retry()
                backoff_s = min(_MAX_BACKOFF_S, _FIRST_BACKOFF_S * 2 ** min(number - 1, 8))
                time.sleep(backoff_s * random.uniform(0.5, 1))
            try:
                return attempt()
            except (FatalError, FileNotFoundError):
                raise
            except ssl.SSLCertVerificationError as error:
                raise FatalError(f"{self.endpoint}: {error.verify_message}; see AWS_CA_BUNDLE") from None
            except CONNECTION_ERRORS as error:
                reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise OSError(f"{self.endpoint} failed {plural(attempts, 'attempt')}: {reason}")

    def _send(self, request: Request, timeout_s: float, base: str | None = None) -> Response:
        base = base or self._base
        url = f"{base}/{quote(request.key, errors='surrogateescape')}" if request.key else base
        url += "" if urlsplit(url).path else "/"
        url += f"?{urlencode(request.query, quote_via=quote)}" if request.query else ""
        signed = AWSRequest(request.method, url, dict(request.headers))
        if self._signer:
            self._signer.add_auth(signed)
        headers = dict(signed.headers.items())
        for _ in range(_MAX_REDIRECTS):
            response = self._exchange(request, url, headers, timeout_s)
            if (status := response.raw.status) < 300:
                return response
            with contextlib.closing(response):
                body = response.raw.read(_MAX_XML_BYTES)
            if status not in (307, 308) or not (target := response.raw.getheader("Location")):
                break
            # AIStore's gateway sends each request on to the node that holds the object. A signature is
            # good for its own host alone, and must not reach another.
            url, headers = urljoin(url, target), dict(request.headers)
        raise _failure(status, _parse(body), response.raw.getheader("x-amz-bucket-region", ""))

    def _exchange(self, request: Request, url: str, headers: dict[str, str], timeout_s: float) -> Response:
        parts = urlsplit(url)
        with self._lock:
            idle = self._idle.setdefault((parts.scheme, parts.netloc), [])
            reused = idle.pop() if idle else None
        connection = reused or _connection(parts.scheme, parts.netloc, timeout_s)
        try:
            if reused and reused.sock:
                reused.sock.settimeout(timeout_s)
            target = f"{parts.path}?{parts.query}" if parts.query else parts.path
            with_body = request.method in ("PUT", "POST")
            # A server that refuses an upload may answer and hang up before it has all of it.
            hang_ups = (BrokenPipeError, ConnectionResetError) if with_body and not reused else ()
            with contextlib.suppress(*hang_ups):
                connection.request(request.method, target, request.body if with_body else None, headers)
            raw = connection.getresponse()
        except BaseException as error:
            connection.close()
            if reused and isinstance(error, ConnectionError | ssl.SSLEOFError):
                return self._exchange(request, url, headers, timeout_s)  # it was closed while idle
            raise
        return Response(raw, lambda reusable: idle.append(connection) if reusable else connection.close())


def _connection(scheme: str, host: str, timeout_s: float) -> http.client.HTTPConnection:
    if scheme == "https":
        return http.client.HTTPSConnection(host, timeout=timeout_s, context=_tls(_getenv("AWS_CA_BUNDLE")))
    return http.client.HTTPConnection(host, timeout=timeout_s)


@functools.cache
def _tls(bundle: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=bundle and os.path.expanduser(bundle))
    except OSError as error:
        raise FatalError(f"AWS_CA_BUNDLE={bundle} cannot be used: {error.strerror}") from None


def _close_all(idle: dict[tuple[str, str], list[http.client.HTTPConnection]]) -> None:
    for connections in idle.values():
        for connection in connections:
            connection.close()


def _getenv(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


def _addresses(workload: Workload, bucket: str, region: str, aistore: bool) -> tuple[str, str]:
    """Return the endpoint and the bucket's URL. Only on AWS is the bucket part of the host name."""
    options = workload.storage.storage_options
    gateway = _getenv("AIS_ENDPOINT") if aistore else None
    stated = options.endpoint_url or gateway or _getenv("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
    if not stated and aistore:
        raise UsageError(
            "aistore needs its gateway; set storage.storage_options.endpoint_url or AIS_ENDPOINT"
        )
    if not stated:
        host = f"s3.{region}.amazonaws.com" + (".cn" if region.startswith("cn-") else "")
        in_path = options.s3_force_path_style or "." in bucket
        return f"https://{host}", f"https://{host}/{bucket}" if in_path else f"https://{bucket}.{host}"
    try:
        parts = urlsplit(stated)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        usable = usable and stated.count("@") == parts.netloc.count("@")  # else a password has a / ? or #
    except ValueError:
        usable = False
    if not usable or not stated.isascii() or len(stated.split()) > 1:
        shown = stated.rpartition("@")[2]
        raise UsageError(f"the endpoint {shown!r} must be a URL such as http://HOST:PORT")
    path = parts.path.rstrip("/")
    endpoint = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
    return endpoint, f"{endpoint}/{quote(bucket)}"


def _credentials(workload: Workload) -> Any:
    """Return the credentials, or None for anonymous requests."""
    options = workload.storage.storage_options
    pair, token = (options.access_key_id, options.secret_access_key), None
    if not all(pair):
        from_environment = _getenv("AWS_ACCESS_KEY_ID"), _getenv("AWS_SECRET_ACCESS_KEY")
        token = None if any(pair) else _getenv("AWS_SESSION_TOKEN")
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


def _failure(status: int, body: ElementTree.Element | None, region: str) -> OSError:
    """Build the exception for an error response. It omits the server's message, which may repeat a key."""
    code = "" if body is None else body.findtext("Code", "")[:64]
    summary = f"{code or http.client.responses.get(status, 'an error')} ({status})"
    if status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES:
        return OSError(summary)
    if status == 404 and code in ("", "NoSuchKey", "NotFound"):
        return FileNotFoundError(errno.ENOENT, "No such object")
    advice = ""
    if code == "NoSuchBucket":
        advice = "; make the bucket, or correct its name"
    elif status in (401, 403):
        advice = f"; {_KEYS_ADVICE}"
    elif region and status in (301, 400):
        advice = f"; set storage.storage_options.region={region}"
    error = FatalError(f"the server answered {summary}{advice}")
    error.code = code or str(status)
    return error
