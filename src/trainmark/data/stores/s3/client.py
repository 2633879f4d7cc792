"""Requests to a bucket: signed, spread over its endpoints, redirected, and retried within bounds."""

import contextlib
import itertools
import os
import random
import re
import ssl
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar
from urllib.parse import parse_qsl, quote, urljoin
from xml.etree import ElementTree

from trainmark.core import stalls
from trainmark.core.units import format_seconds, plural
from trainmark.core.version import VERSION
from trainmark.data.stores.s3 import errors, signing
from trainmark.data.stores.s3.account import find_account
from trainmark.data.stores.s3.checksums import without_checksums
from trainmark.data.stores.s3.connection import PAUSE, Connection, Origin, Steps, complete
from trainmark.data.stores.s3.endpoints import Endpoint, Routes, find_endpoints, parse_url
from trainmark.data.stores.s3.errors import BusyError, ChecksumRefusedError, ExpiredError, FatalError
from trainmark.workload.locations import bucket_and_prefix, store_name
from trainmark.workload.schema import Workload

T = TypeVar("T")

_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.1, 2.0
_FIRST_BUSY_PAUSE_S, _MAX_BUSY_PAUSE_S = 0.5, 4.0
"""Even at their shortest, the pauses between five attempts then add up to 3.75 s."""
_LEAST_PATIENCE_S = 3.0
_CLEAN_UP_TIMEOUT_S = 2.0
_AVOID_S = 30.0
_MAX_REDIRECTS = 4
_UNSIGNED_LINES = f"accept-encoding:identity\r\nuser-agent:trainmark/{VERSION}\r\n"
_UNRESERVED = re.compile(r"[\w./~-]*", re.A)
_DOCUMENT_STARTS = (b"<?xml", b"<List", b"<Initiate", b"<Complete", b"<Error")


class Request(NamedTuple):
    method: str
    key: str = ""
    query: Mapping[str, str] = {}
    headers: Mapping[str, str] = {}
    """By their names in lower case."""
    body: bytes | memoryview = b""


class Client:
    """A thread-safe client of one bucket."""

    def __init__(self, workload: Workload) -> None:
        options = workload.storage.storage_options
        self.bucket, self.prefix = bucket_and_prefix(workload)
        self.retries = 0
        self.checksum: str = options.s3_checksum
        """`auto` becomes `crc32` once the server confirms that, and `md5` once it refuses it."""
        self._account = find_account(workload)
        self._region, self._routes = self._account.region, Routes(self._account.settings)
        aistore = store_name(workload) == "aistore"
        self.endpoints = find_endpoints(options, self._account, self._routes, self.bucket, aistore=aistore)
        self._turns = itertools.count(random.SystemRandom().randrange(len(self.endpoints)))
        self._is_bound_stated = "s3_max_attempts" in options.model_fields_set
        self._attempts = options.s3_max_attempts + (0 if self._is_bound_stated else len(self.endpoints) - 1)
        self._timeout_s = max(1.0, workload.timeout / (self._attempts + 1))
        self._patience_s = max(_LEAST_PATIENCE_S, workload.timeout)
        self._lock = threading.Lock()
        self._idle: dict[tuple[int, Origin], list[Connection]] = {}
        """By process too, since a forked child must not use its parent's."""
        self.close = weakref.finalize(self, _close_all, self._idle)

    def call(self, request: Request, handle: Callable[[Connection], Steps[T]]) -> T:
        return complete(self.steps(request, handle))

    def call_once(self, request: Request, handle: Callable[[Connection], Steps[T]]) -> T:
        """Make a single short attempt on each endpoint until one answers, to clean up."""
        *others, last = sorted(self.endpoints, key=lambda each: each.avoided_until)
        for endpoint in others:
            with contextlib.suppress(OSError):
                return complete(self._attempt(endpoint, request, handle, _CLEAN_UP_TIMEOUT_S))
        return complete(self._attempt(last, request, handle, _CLEAN_UP_TIMEOUT_S))

    def steps(self, request: Request, handle: Callable[[Connection], Steps[T]]) -> Steps[T]:
        """Send a request, and pass a successful response to `handle`. An OSError there is retried too.

        If `handle` returns the connection itself, the caller must `release` it.
        """
        started, attempts, failures = time.monotonic(), 0, 0
        while True:
            endpoint, keys = self._choose(), None
            try:
                keys = self._account.keys()
                return (yield from self._attempt(endpoint, request, handle, self._timeout_s))
            except ChecksumRefusedError as error:
                if (kept := without_checksums(request.headers)) == request.headers:
                    raise
                if self.checksum == "crc32":
                    raise FatalError(f"{error}; try storage.storage_options.s3_checksum=md5") from None
                self.checksum, request = "md5", request._replace(headers=kept)
                continue
            except ExpiredError as error:
                if not self._account.replace(keys):
                    raise
                last: OSError = error
            except (FatalError, FileNotFoundError):
                raise
            except ssl.SSLCertVerificationError as error:
                raise FatalError(f"{endpoint.name}: {error.verify_message}; see AWS_CA_BUNDLE") from None
            except OSError as error:
                last = error
            now, attempts = time.monotonic(), attempts + 1
            if attempts == 1:  # time in which the transfer made progress does not count
                started = max(started, now - self._timeout_s)
            failures += self._is_bound_stated or not isinstance(last, BusyError)
            pause_s = self._after_failure(endpoint, last, attempts)
            message = f"{endpoint.name} failed {plural(attempts, 'attempt')}: {endpoint.failure}"
            if failures >= self._attempts:
                raise OSError(message)
            if now + pause_s + self._timeout_s > started + self._patience_s:
                raise OSError(f"{message}; another in {format_seconds(pause_s)} could outlast the timeout")
            stalls.tick()  # each attempt has a deadline of its own
            self.count_retry()
            yield PAUSE, 0, pause_s

    def count_retry(self) -> None:
        with self._lock:
            self.retries += 1

    def release(self, connection: Connection) -> None:
        if connection.is_reusable:
            self._idle.setdefault((os.getpid(), connection.origin), []).append(connection)
        else:
            connection.close()

    def xml(self, response: Connection) -> Steps[ElementTree.Element]:
        """Read a response's document. It may hold an error, or break off, even with status 200."""
        body = yield from response.read()
        if (root := errors.parse_xml(body)) is None:
            if any(start.startswith(body.lstrip()[: len(start)]) for start in _DOCUMENT_STARTS):
                raise ConnectionError("the response's XML broke off")
            raise FatalError("the endpoint does not answer as S3 does; check storage_options.endpoint_url")
        if root.tag == "Error":
            raise self._failure(response, body)
        return root

    def _choose(self) -> Endpoint:
        """Take the endpoints in turn, and leave out those that failed a moment ago."""
        if len(self.endpoints) == 1:
            return self.endpoints[0]
        if working := self._working():
            return working[next(self._turns) % len(working)]
        return min(self.endpoints, key=lambda each: each.avoided_until)

    def _working(self) -> list[Endpoint]:
        now = time.monotonic()
        return [each for each in self.endpoints if each.avoided_until <= now]

    def _after_failure(self, endpoint: Endpoint, error: OSError, attempts: int) -> float:
        """Note the failure, and return the pause before the next attempt."""
        endpoint.failure = error.strerror or str(error) or type(error).__name__
        growth, jitter = 2.0 ** min(attempts - 1, 8), random.SystemRandom().uniform(0.5, 1)
        if isinstance(error, BusyError):
            pause_s = max(error.retry_after_s, jitter * min(_MAX_BUSY_PAUSE_S, _FIRST_BUSY_PAUSE_S * growth))
            endpoint.avoided_until = time.monotonic() + 2 * pause_s  # so that the retry goes to another
            return pause_s
        if not isinstance(error, ExpiredError):
            endpoint.avoided_until = time.monotonic() + _AVOID_S
        has_another = len(self.endpoints) > 1 and self._working()
        return 0.0 if has_another else jitter * min(_MAX_PAUSE_S, _FIRST_PAUSE_S * growth)

    def _attempt(
        self, endpoint: Endpoint, request: Request, handle: Callable[[Connection], Steps[T]], timeout_s: float
    ) -> Steps[T]:
        if endpoint.gateway_path:
            yield from self._find_gateway_path(endpoint, endpoint.gateway_path, timeout_s)
        origin, keys = endpoint.origin, self._account.keys()
        path = f"{endpoint.path}/{_quote(request.key, '/')}" if request.key else endpoint.path or "/"
        query = _canonical(list(request.query.items())) if request.query else ""
        target = f"{path}?{query}" if query else path
        for _ in range(_MAX_REDIRECTS + 1):
            headers = {"host": origin.authority, **request.headers}
            lines = signing.header_lines(request.method, path, query, headers, keys, self._region)
            connection, outcome = self._connection(origin), None
            connection.timeout_s = timeout_s
            try:
                yield from connection.request(request.method, target, lines + _UNSIGNED_LINES, request.body)
                if connection.status < 300:
                    outcome = yield from handle(connection)
                    return outcome
                body = yield from connection.read()
                if connection.status not in (307, 308) or not (
                    location := connection.headers.get("location")
                ):
                    raise self._failure(connection, body, keys)
            finally:
                if outcome is not connection:
                    self.release(connection)
            # AIStore's gateway sends a request on to the node that holds the object, and AWS to a new
            # bucket's region. A signature is good for one host alone, so the request is signed again.
            origin, path, stated_query = self._redirected(origin, target, location)
            pairs = parse_qsl(stated_query, keep_blank_values=True, errors="surrogateescape")
            query, target = _canonical(pairs), f"{path}?{stated_query}" if stated_query else path
            if any(name in ("X-Amz-Signature", "Signature") for name, _ in pairs):
                # The URL is signed already, and a header of S3's that it did not sign would make it invalid.
                keys, request = None, request._replace(headers=without_checksums(request.headers))
        raise FatalError(f"{endpoint.name} redirects the request more than {_MAX_REDIRECTS} times")

    def _connection(self, origin: Origin) -> Connection:
        try:
            return self._idle[os.getpid(), origin].pop()
        except LookupError:
            return Connection(origin)

    def _redirected(self, origin: Origin, target: str, location: str) -> tuple[Origin, str, str]:
        """Return the origin, the path and the query that a Location header names."""
        url = None
        with contextlib.suppress(ValueError):
            url = parse_url(
                urljoin(f"{'https' if origin.tls else 'http'}://{origin.authority}{target}", location)
            )
        if not url:
            raise FatalError("the server redirects the request to something that is no URL of HTTP")
        if origin.tls and url.scheme != "https":
            raise FatalError(f"the server redirects the request from HTTPS to plain HTTP on {url.hostname}")
        return self._routes.to(url), url.path or "/", url.query

    def _find_gateway_path(self, endpoint: Endpoint, path: str, timeout_s: float) -> Steps[None]:
        """AIStore serves S3 under `/s3`, unless it is set up to do so at its root."""
        listing = Request("GET", query={"list-type": "2", "max-keys": "1"})
        with contextlib.suppress(FatalError, FileNotFoundError):
            trial = Endpoint(endpoint.name, endpoint.origin, path, None)
            page = yield from self._attempt(trial, listing, self.xml, timeout_s)
            if page.findtext("Name") == self.bucket:
                endpoint.path = path
        endpoint.gateway_path = None

    def _failure(self, response: Connection, body: bytes, keys: signing.Keys | None = None) -> OSError:
        secrets = keys or self._account.keys() or ()
        return errors.failure(response.status, response.headers, body, secrets, self._account.advice)


def headers_of(response: Connection) -> Steps[dict[str, str]]:
    yield from response.read()
    return response.headers


def _quote(text: str, safe: str) -> str:
    return text if safe and _UNRESERVED.fullmatch(text) else quote(text, safe, errors="surrogateescape")


def _canonical(query: list[tuple[str, str]]) -> str:
    return "&".join(map("=".join, sorted((_quote(name, ""), _quote(value, "")) for name, value in query)))


def _close_all(idle: dict[tuple[int, Origin], list[Connection]]) -> None:
    for connection in itertools.chain(*idle.values()):
        connection.close()
