"""Turn a server's response into an error that quotes it, and that says whether a retry can help."""

import contextlib
import errno
import time
from collections.abc import Iterable, Mapping
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from xml.etree import ElementTree

from trainmark.core.secrets import redact_text

KEYS_ADVICE = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the keys in storage.storage_options"

_BUSY_STATUSES = {429, 503}
_BUSY_CODES = {"SlowDown", "OperationAborted", "ConditionalRequestConflict", "RequestLimitExceeded"}
_TRANSIENT_STATUSES = {408, 500, 502, 504}
_TRANSIENT_CODES = {"InternalError", "RequestTimeout", "IncompleteBody"}
_DAMAGED_CODES = {"BadDigest", "InvalidDigest", "XAmzContentChecksumMismatch"}
_EXPIRED_CODES = {"ExpiredToken", "TokenRefreshRequired", "InvalidToken", "InvalidAccessKeyId"}
_MAX_QUOTED = 300


class FatalError(OSError):
    """An error that a retry would only repeat. Any other OSError but FileNotFoundError is retried."""

    status = 0
    code = ""


class ExpiredError(FatalError):
    """The server does not take the credentials, perhaps because they have expired."""


class ChecksumRefusedError(FatalError):
    """The server may not know the headers of checksums."""


class BusyError(OSError):
    """The server asks the client to slow down."""

    retry_after_s = 0.0


def parse_xml(body: bytes) -> ElementTree.Element | None:
    """Parse a document and drop its namespaces. A slow server sends spaces first, to keep the connection."""
    try:
        root = ElementTree.fromstring(body.lstrip())
    except (ElementTree.ParseError, LookupError, ValueError):
        return None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


def failure(
    status: int, headers: Mapping[str, str], body: bytes, secrets: Iterable[str], keys_advice: str
) -> OSError:
    """Build the exception for an error response. The server's message may repeat one of the `secrets`."""
    root = parse_xml(body)
    fields = {} if root is None else {each.tag: each.text or "" for each in root}
    if root is None and headers.get("content-type", "").startswith(("text/plain", "application/json")):
        fields["Message"] = body.decode(errors="replace")
    hidden = sorted(filter(None, secrets), key=len, reverse=True)

    def quoted(text: str) -> str:
        words = " ".join(redact_text(text, hidden).split())[:_MAX_QUOTED]
        return "".join(filter(str.isprintable, words))

    code, message = fields.get("Code", ""), quoted(fields.get("Message", ""))
    ids = {
        "request id": fields.get("RequestId") or headers.get("x-amz-request-id"),
        "host id": headers.get("x-amz-id-2"),
    }
    details = [f'"{message}"'] if message else []
    details += [f"{name} {quoted(value)}" for name, value in ids.items() if value]
    said = f" [{', '.join(details)}]" if details else ""
    if status == 404 and code in ("", "NoSuchKey", "NotFound"):
        return FileNotFoundError(errno.ENOENT, f"No such object{said}")
    summary = f"{quoted(code) or _phrase(status)} ({status})"
    is_transient = status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES or code in _DAMAGED_CODES
    if status in _BUSY_STATUSES or code in _BUSY_CODES or (is_transient and "retry-after" in headers):
        busy = BusyError(summary + said)
        busy.retry_after_s = _retry_after_s(headers.get("retry-after", ""))
        return busy
    if is_transient:
        return OSError(summary + said)
    kind, advice = ExpiredError if code in _EXPIRED_CODES else FatalError, ""
    if code == "NoSuchBucket":
        advice = "; make the bucket, or correct its name"
    elif code == "RequestTimeTooSkewed":
        advice = "; set this host's clock"
    elif status in (401, 403) or kind is ExpiredError:
        advice = f"; {keys_advice}"
    elif status == 501 or (status == 400 and "checksum" in message.lower()):
        kind = ChecksumRefusedError
    elif status in (301, 400) and (region := headers.get("x-amz-bucket-region") or fields.get("Region")):
        advice = f"; set storage.storage_options.region={quoted(region)}"
    error = kind(f"the server answered {summary}{advice}{said}")
    error.status, error.code = status, code
    return error


def _phrase(status: int) -> str:
    return next((each.phrase for each in HTTPStatus if each == status), "an error")


def _retry_after_s(text: str) -> float:
    """Retry-After holds either seconds or a date."""
    if text.replace(".", "", 1).isdecimal():
        return float(text)
    with contextlib.suppress(ValueError, OverflowError):
        return parsedate_to_datetime(text).timestamp() - time.time()
    return 0.0
