"""An S3 server on loopback, and a proxy in front of it that delays, throttles, redirects or corrupts."""

import contextlib
import http.client
import json
import random
import re
import select
import shutil
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from support import program, wait_for

KEY, SECRET = "test-access-key", "test-secret-0123456789"
DOMAIN = "store.test"
"""The server takes BUCKET.store.test as a host name. Only a Proxy leads there."""


def free_ports(count):
    """Below those that the kernel hands out, so that no connection takes one meanwhile."""
    ports = []
    for port in random.SystemRandom().sample(range(12000, 22000), 500):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            return ports
    raise AssertionError("no free ports")


class Seaweed:
    def __init__(self, folder):
        identity = {
            "name": "test",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        ports = self._ports = free_ports(8)
        names = [
            f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
        ]
        options = dict(zip(names, ports, strict=True)) | {
            "dir": folder,
            "ip": "127.0.0.1",
            "s3.config": folder / "s3.json",
            "s3.domainName": DOMAIN,
            "s3.port.iceberg": 0,
            "s3.localSocket": "s3.sock",
            "filer.localSocket": "filer.sock",
            "master.peers": "none",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 100,
            "volume.minFreeSpace": "100MiB",
        }
        words = [program("weed"), "server", "-s3", *(f"-{key}={value}" for key, value in options.items())]
        if shutil.which("setpriv"):  # the kernel then ends the server with us, even if the watchdog is gone
            words = ["setpriv", "--pdeathsig", "KILL", *words]
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(words, cwd=folder, stdout=log, stderr=log)
        self.port, self.url = ports[0], f"http://127.0.0.1:{ports[0]}"
        self.filer = f"127.0.0.1:{ports[6]}.{ports[7]}"
        self.client = botocore.session.get_session().create_client(
            "s3",
            endpoint_url=self.url,
            region_name="us-east-1",
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=Config(
                signature_version="s3v4", retries={"total_max_attempts": 1}, proxies={}, read_timeout=20
            ),
        )
        try:
            wait_for(self._takes_objects, within_s=90)
        except BaseException:
            self.stop()
            raise

    def _takes_objects(self):
        assert self.process.poll() is None, "the server has ended"
        with contextlib.suppress(BotoCoreError, ClientError):
            self.client.create_bucket(Bucket="bucket")
        with contextlib.suppress(BotoCoreError, ClientError):
            return self.client.put_object(Bucket="bucket", Key="ready", Body=bytes(1 << 20))
        return False

    def objects(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket="bucket", Prefix=f"{prefix}/")
        entries = [entry for page in pages for entry in page.get("Contents", [])]
        return {entry["Key"].removeprefix(f"{prefix}/"): entry["Size"] for entry in entries}

    def get(self, key):
        return self.client.get_object(Bucket="bucket", Key=key)["Body"].read()

    def stop(self):
        self.process.kill()
        self.process.wait()
        for port in self._ports:  # the server puts these into /tmp, whatever TMPDIR says
            for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                with contextlib.suppress(OSError):
                    path.unlink()


class Answer(NamedTuple):
    status: int
    headers: dict[str, object]
    body: bytes = b""


def refusal(status, code, message="", **headers):
    """An error as S3 words it."""
    body = f"<Error><Code>{code}</Code><Message>{message}</Message><RequestId>REQUEST-7</RequestId></Error>"
    return Answer(status, {name.replace("_", "-"): value for name, value in headers.items()}, body.encode())


def failing(count, fault, method, part):
    """The first `count` such requests get the fault."""
    left = iter(range(count))
    return lambda verb, path: (
        fault if verb == method and part in path and next(left, None) is not None else None
    )


def flipped(data):
    return data[:-1] + bytes([data[-1] ^ 1])


class Proxy(ThreadingHTTPServer):
    """It also serves as an HTTP proxy, and then sends every request and tunnel to the server behind it.

    `fault(method, path)` gives None, or one of these:
    - a status, an Answer, or a URL to redirect to, in place of the server's answer;
    - `cut`, to drop the answer halfway, or `flip`, to flip a bit of the request's body;
    - a function that changes the server's Answer.

    Each request waits for `delay_s`, side by side with the others. `most_at_once` is the most that waited.
    """

    request_queue_size = 128

    def __init__(self, port, tls=None):
        super().__init__(("127.0.0.1", 0), _Relay)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.url, self.behind = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}", port
        self.requests, self.fault, self.bytes_per_s = [], lambda method, path: None, None
        self.lock, self.free_at = threading.Lock(), 0.0
        self.delay_s, self.at_once, self.most_at_once = 0.0, 0, 0
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, address):
        pass

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.arrive()
        if isinstance(fault, int):
            fault = Answer(fault, {})
        elif isinstance(fault, str) and fault not in ("cut", "flip"):
            fault = Answer(307, {"Location": fault})
        answer = fault if isinstance(fault, Answer) else self.ask(flipped(body) if fault == "flip" else body)
        answer = fault(answer) if callable(fault) else answer
        self.send_response_only(answer.status)
        length = {} if "Transfer-Encoding" in answer.headers else {"Content-Length": len(answer.body)}
        for key, value in (length | answer.headers).items():
            if value is not None:
                self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(answer.body[: len(answer.body) // 2] if fault == "cut" else answer.body)
        self.close_connection |= fault == "cut"

    def arrive(self):
        proxy = self.server
        with proxy.lock:
            headers = {name.title(): value for name, value in self.headers.items()}
            proxy.requests.append((self.command, self.path, headers))
            fault = proxy.fault(self.command, self.path)
            proxy.at_once += 1
            proxy.most_at_once = max(proxy.most_at_once, proxy.at_once)
        time.sleep(proxy.delay_s)
        with proxy.lock:
            proxy.at_once -= 1
        return fault

    def ask(self, body):
        proxy = self.server
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", proxy.behind, timeout=30)) as behind:
            path = re.sub(r"^http://[^/]*", "", self.path)
            behind.request(self.command, path, body or None, dict(self.headers))
            response = behind.getresponse()
            data = response.read()
        if proxy.bytes_per_s:
            with proxy.lock:
                proxy.free_at = due = max(proxy.free_at, time.monotonic()) + len(data) / proxy.bytes_per_s
            time.sleep(max(0, due - time.monotonic()))
        headers = {key: value for key, value in response.getheaders() if key != "Transfer-Encoding"}
        return Answer(response.status, headers, data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def do_CONNECT(self):
        self.send_response_only(status := self.arrive() or 200)
        self.end_headers()
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", self.server.behind)) as behind:
            other = {self.connection: behind, behind: self.connection}
            while status == 200 and (ready := select.select(other, [], [], 30)[0]):
                if not (data := ready[0].recv(1 << 16)):
                    break
                other[ready[0]].sendall(data)

    def log_message(self, *_):
        pass
