"""An S3 server on loopback, and a proxy in front of it that fails, redirects or throttles as it is told."""

import contextlib
import http.client
import json
import random
import shutil
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from support import program, wait_for

KEY, SECRET = "test-access-key", "test-secret-0123456789"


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


class Proxy(ThreadingHTTPServer):
    """`fault(method, path)` gives a status to answer with, `cut` to drop an answer halfway, or a URL.

    Each request waits for `delay_s`, side by side with the others. `most_at_once` is the most that waited.
    """

    request_queue_size = 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.url, self.behind = f"http://127.0.0.1:{self.server_port}", port
        self.requests, self.fault, self.bytes_per_s = [], lambda method, path: None, None
        self.lock, self.free_at = threading.Lock(), 0.0
        self.delay_s, self.at_once, self.most_at_once = 0.0, 0, 0
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def handle_error(self, request, address):
        pass

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with proxy.lock:
            proxy.requests.append((self.command, self.path, dict(self.headers)))
            fault = proxy.fault(self.command, self.path)
            proxy.at_once += 1
            proxy.most_at_once = max(proxy.most_at_once, proxy.at_once)
        time.sleep(proxy.delay_s)
        with proxy.lock:
            proxy.at_once -= 1
        if fault and fault != "cut":
            redirects = isinstance(fault, str)
            self.answer(
                307 if redirects else fault,
                {"Content-Length": 0} | ({"Location": fault} if redirects else {}),
            )
            return
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", proxy.behind, timeout=30)) as behind:
            behind.request(self.command, self.path, body or None, dict(self.headers))
            response = behind.getresponse()
            data = response.read()
        if proxy.bytes_per_s:
            with proxy.lock:
                proxy.free_at = due = max(proxy.free_at, time.monotonic()) + len(data) / proxy.bytes_per_s
            time.sleep(max(0, due - time.monotonic()))
        headers = {key: value for key, value in response.getheaders() if key != "Transfer-Encoding"}
        self.answer(response.status, {"Content-Length": len(data)} | headers)
        self.wfile.write(data[: len(data) // 2] if fault else data)
        self.close_connection = bool(fault)

    def answer(self, status, headers):
        self.send_response_only(status)
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass
