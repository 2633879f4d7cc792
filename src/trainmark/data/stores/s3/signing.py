"""AWS Signature Version 4. botocore's signer costs more CPU time than all the rest of a small request."""

import functools
import hashlib
import hmac
import time
from typing import NamedTuple

_PAYLOAD = "UNSIGNED-PAYLOAD"  # hashing the body would be the bottleneck of every upload


class Keys(NamedTuple):
    access_key: str
    secret_key: str
    token: str


def header_lines(
    method: str, path: str, query: str, headers: dict[str, str], keys: Keys | None, region: str
) -> str:
    """Return a request's headers as text, with a signature if there are keys. It adds to `headers`.

    The headers' names are in lower case. The path and the query are quoted, and the query is sorted.
    """
    if keys is None:
        return "".join([f"{name}:{value}\r\n" for name, value in headers.items()])
    stamp, scope, key = _signing_key(keys.secret_key, region, int(time.time()))
    headers["x-amz-content-sha256"], headers["x-amz-date"] = _PAYLOAD, stamp
    if keys.token:
        headers["x-amz-security-token"] = keys.token
    names = sorted(headers)
    lines, signed = "\n".join([f"{name}:{headers[name]}" for name in names]), ";".join(names)
    digest = hashlib.sha256(
        f"{method}\n{path}\n{query}\n{lines}\n\n{signed}\n{_PAYLOAD}".encode()
    ).hexdigest()
    signature = key.copy()
    signature.update(f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n{digest}".encode())
    return lines.replace("\n", "\r\n") + (
        f"\r\nauthorization:AWS4-HMAC-SHA256 Credential={keys.access_key}/{scope}, SignedHeaders={signed}, "
        f"Signature={signature.hexdigest()}\r\n"
    )


@functools.lru_cache(maxsize=4)
def _signing_key(secret: str, region: str, second: int) -> tuple[str, str, hmac.HMAC]:
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(second))
    scope, key = (stamp[:8], region, "s3", "aws4_request"), f"AWS4{secret}".encode()
    for part in scope:
        key = hmac.digest(key, part.encode(), "sha256")
    return stamp, "/".join(scope), hmac.new(key, digestmod="sha256")
