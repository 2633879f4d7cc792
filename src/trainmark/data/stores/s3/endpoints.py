"""Work out where a bucket's requests go: the endpoints, the addressing style, TLS and proxies."""

import base64
import functools
import os
import re
import ssl
from dataclasses import dataclass
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

from trainmark.core.errors import UsageError
from trainmark.data.stores.s3.account import Account, getenv
from trainmark.data.stores.s3.connection import Origin, Proxy
from trainmark.data.stores.s3.errors import FatalError
from trainmark.workload.storage_options import StorageOptions

_PORTS = {"http": 80, "https": 443}
_DNS_BUCKET = re.compile(r"[a-z0-9][a-z0-9.-]*")


@dataclass
class Endpoint:
    name: str
    """Its URL and its proxy, without any password."""
    origin: Origin
    path: str
    """The bucket's path, which is empty if the bucket is in the host name."""
    gateway_path: str | None
    """Where an AIStore gateway may serve the bucket instead, until that has been tried."""
    failure: str = ""
    avoided_until: float = 0.0


class Routes:
    """Finds the way to a server. `settings` are those of the AWS profile."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._bundle = getenv("AWS_CA_BUNDLE") or settings.get("ca_bundle")
        self._proxies = getproxies_environment()

    def to(self, url: SplitResult) -> Origin:
        host, port = url.hostname or "", url.port or _PORTS[url.scheme]
        authority = url.netloc.rpartition("@")[2].lower().removesuffix(f":{_PORTS[url.scheme]}")
        proxy = self._proxies.get(url.scheme)
        is_direct = not proxy or proxy_bypass_environment(authority, self._proxies)
        tls = _tls(self._bundle) if url.scheme == "https" else None
        return Origin(host, port, authority, tls, None if is_direct else _proxy(proxy or "", url.scheme))


def find_endpoints(
    options: StorageOptions, account: Account, routes: Routes, bucket: str, *, aistore: bool
) -> list[Endpoint]:
    settings, region = account.settings, account.region
    for_s3 = settings.get("s3", {})
    stated = (
        options.endpoint_url
        or (getenv("AIS_ENDPOINT") if aistore else None)
        or getenv("S3_ENDPOINT_URIS", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        or for_s3.get("endpoint_url")
        or settings.get("endpoint_url")
    )
    if not stated and aistore:
        raise UsageError(
            "aistore needs its gateway; set storage.storage_options.endpoint_url or AIS_ENDPOINT"
        )
    style = options.s3_addressing_style
    if style == "auto":
        style = "path" if options.s3_force_path_style else for_s3.get("addressing_style", "auto")
    in_host = style == "virtual" or (style == "auto" and not stated and "." not in bucket)
    if not stated:
        stated = f"https://s3.{region}.amazonaws.com" + (".cn" if region.startswith("cn-") else "")
    endpoints = []
    for url in _urls(stated, options.secure):
        host, root = url.netloc.rpartition("@")[2], url.path.rstrip("/")
        name, path = f"{url.scheme}://{host}{root}", f"{root}/{quote(bucket)}"
        gateway_path = f"/s3{path}" if aistore and not root else None
        if (
            in_host
            and _DNS_BUCKET.fullmatch(bucket)
            and not re.fullmatch(r"[\d.]+|.*:.*", url.hostname or "")
        ):
            url, path, gateway_path = url._replace(netloc=f"{bucket}.{host}"), root, None
        elif options.s3_addressing_style == "virtual":
            raise UsageError(
                f"{bucket}.{url.hostname} is no host's name; "
                "set storage.storage_options.s3_addressing_style=path"
            )
        try:
            origin = routes.to(url)
        except FatalError as error:
            raise UsageError(str(error)) from None
        name += f" through the proxy {origin.proxy.host}:{origin.proxy.port}" if origin.proxy else ""
        endpoints.append(Endpoint(name, origin, path, gateway_path))
    return endpoints


def parse_url(text: str) -> SplitResult | None:
    """Return None unless this is a URL of HTTP or HTTPS."""
    try:
        url = urlsplit(text)
        usable = url.scheme in _PORTS and url.hostname and url.port != 0
    except ValueError:
        return None
    return url if usable and text.isascii() and text.isprintable() and " " not in text else None


def _urls(stated: str, secure: bool | None) -> list[SplitResult]:
    separator = r",(?=\s*https?://)" if "@" in stated else ","  # a password may hold a comma
    urls = []
    for text in [each.strip() for each in re.split(separator, stated) if each.strip()] or [stated]:
        if secure is not None and "://" not in text:
            text = f"{'https' if secure else 'http'}://{text}"
        url = parse_url(text)
        if not url or text.count("@") != url.netloc.count("@"):  # the second is a password with a / ? or #
            raise UsageError(
                f"the endpoint {text.rpartition('@')[2]!r} must be a URL such as http://HOST:PORT"
            )
        urls.append(url)
    return urls


def _proxy(text: str, scheme: str) -> Proxy:
    url = parse_url(text if "://" in text else f"http://{text}")
    if not url or url.scheme != "http" or text.count("@") != url.netloc.count("@"):
        raise FatalError(
            f"{scheme}_proxy must be a URL such as http://HOST:PORT; or add the store to no_proxy"
        )
    login = base64.b64encode(f"{unquote(url.username or '')}:{unquote(url.password or '')}".encode()).decode()
    line = f"Proxy-Authorization: Basic {login}\r\n" if url.username else ""
    return Proxy(url.hostname or "", url.port or _PORTS["http"], line)


@functools.cache
def _tls(bundle: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=bundle and os.path.expanduser(bundle))
    except OSError as error:
        raise FatalError(f"AWS_CA_BUNDLE or ca_bundle: {bundle} cannot be used: {error.strerror}") from None
