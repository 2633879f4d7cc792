"""The checksums that S3 takes with an upload, and offers with a download."""

import base64
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import google_crc32c
import numpy as np
from zlib_ng import zlib_ng

CRC32_HEADER = "x-amz-checksum-crc32"


class DamagedError(OSError):
    """The bytes that arrived are not those that were sent."""


class _Crc:
    def __init__(self, extend: Callable[[memoryview, int], int]) -> None:
        self._extend, self._value = extend, 0

    def update(self, data: memoryview) -> None:
        self._value = self._extend(data, self._value)

    def digest(self) -> bytes:
        return self._value.to_bytes(4)


def _crc32c(data: memoryview, value: int) -> int:
    return int(google_crc32c.extend(value, np.frombuffer(data, np.uint8)))  # it takes no memoryview


_ALGORITHMS: dict[str, Callable[[], Any]] = {
    CRC32_HEADER: lambda: _Crc(zlib_ng.crc32),
    "x-amz-checksum-crc32c": lambda: _Crc(_crc32c),
    "x-amz-checksum-sha1": hashlib.sha1,
    "x-amz-checksum-sha256": hashlib.sha256,
}


def for_upload(algorithm: str, body: memoryview) -> dict[str, str]:
    """Return the headers with which the server checks a body.

    Some servers ignore CRC32, and MD5 is many times slower. So `auto` sends both, until the server confirms
    CRC32 or refuses it.
    """
    headers = {}
    if algorithm in ("auto", "crc32"):
        headers[CRC32_HEADER] = _text(zlib_ng.crc32(body).to_bytes(4))
    if algorithm in ("auto", "md5"):
        headers["content-md5"] = _text(hashlib.md5(body, usedforsecurity=False).digest())
    return headers


def without_checksums(headers: Mapping[str, str]) -> dict[str, str]:
    """Drop the headers of S3's newer checksums. Content-MD5 stays."""
    return {name: value for name, value in headers.items() if not name.startswith("x-amz-checksum-")}


class Check:
    """Compares a whole object, as its pieces arrive in order, with the checksum in a response's header."""

    def __init__(self, header: str, expected: str, size: int) -> None:
        self._header, self._expected, self._left = header, expected, size
        self._hash = _ALGORITHMS[header]()

    def add(self, piece: memoryview) -> None:
        self._hash.update(piece)
        self._left -= len(piece)
        if not self._left and _text(self._hash.digest()) != self._expected:
            raise DamagedError(f"the bytes that arrived do not match the server's {self._header}")


def offered(headers: Mapping[str, str], size: int) -> Check | None:
    """The checksum of a multipart upload is left out, if it is made from the checksums of its parts."""
    for header in _ALGORITHMS:
        if (value := headers.get(header)) and "-" not in value:
            return None if headers.get("x-amz-checksum-type") == "COMPOSITE" else Check(header, value, size)
    return None


def _text(digest: bytes) -> str:
    return base64.b64encode(digest).decode()
