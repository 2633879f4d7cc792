"""Just enough of a read-only S3 server to measure clients. A real one would be slower than they are."""

import asyncio
import contextlib
import multiprocessing
import re
import socket
from urllib.parse import parse_qs, unquote

_RANGE = re.compile(r"\r\nrange: *bytes=(\d+)-(\d+)", re.I)
_USUAL_HEADERS = (
    'Accept-Ranges: bytes\r\nContent-Type: application/octet-stream\r\nETag: "0123456789abcdef"\r\n'
    "Date: Mon, 01 Jan 2024 00:00:00 GMT\r\nLast-Modified: Mon, 01 Jan 2024 00:00:00 GMT\r\n"
    "Server: objects\r\nx-amz-request-id: 0123456789ABCDEF\r\nx-amz-id-2: 0123456789ABCDEF\r\n"
)


class _Session(asyncio.Protocol):
    def __init__(self, objects, delay_s):
        self._objects, self._delay_s, self._received = objects, delay_s, ""

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._received += data.decode("latin-1")
        if "\r\n\r\n" not in self._received:
            return
        head, self._received = self._received, ""
        method, target, _ = head.split(" ", 2)
        status, extra, body = self._answer(method, target, head)
        text = f"HTTP/1.1 {status}\r\n{_USUAL_HEADERS}{extra}Content-Length: {len(body)}\r\n\r\n"
        response = text.encode() + (b"" if method == "HEAD" else body)
        if self._delay_s:
            asyncio.get_running_loop().call_later(self._delay_s, self._transport.write, response)
        else:
            self._transport.write(response)

    def _answer(self, method, target, head):
        path, _, query = target.partition("?")
        if method not in ("GET", "HEAD"):
            return "403 Forbidden", "Connection: close\r\n", b""
        if query:
            prefix = parse_qs(query).get("prefix", [""])[0]
            keys = (key for key in self._objects if key.startswith(prefix))
            entries = "".join(f"<Contents><Key>{key}</Key></Contents>" for key in keys)
            return "200 OK", "", f"<ListBucketResult>{entries}</ListBucketResult>".encode()
        if (data := self._objects.get(unquote(path).split("/", 2)[2])) is None:
            return "404 Not Found", "", b""
        if not (span := _RANGE.search(head)):
            return "200 OK", "", data
        first, last = int(span[1]), min(int(span[2]), len(data) - 1)
        return "206 Partial", f"Content-Range: bytes {first}-{last}/{len(data)}\r\n", data[first : last + 1]


async def _serve(listener, folder, delay_s):
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    objects = {str(path.relative_to(folder)): path.read_bytes() for path in files}
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: _Session(objects, delay_s), sock=listener, backlog=1024)
    await server.serve_forever()


@contextlib.contextmanager
def serving(folder, delay_s):
    """Serve the folder's files as a bucket of any name, from another process. Yield its endpoint."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        context = multiprocessing.get_context("fork")
        process = context.Process(target=lambda: asyncio.run(_serve(listener, folder, delay_s)), daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
            process.join()
