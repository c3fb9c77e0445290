"""A real MinIO, and a proxy in front of a server that can slow or break its answers. Both listen on loopback."""

import http.client
import os
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import boto3

ACCESS_KEY, SECRET_KEY = "test-access-key", "test-secret-key-4f1c"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=60, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s for {what}."
        time.sleep(0.02)
    return found


def start_minio(folder, address, prefix=()):
    settings = {
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = [
        *prefix,
        "minio",
        "server",
        "--quiet",
        "--certs-dir",
        f"{folder}-certs",
        "--address",
        address,
        str(folder),
    ]
    return subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def s3_environment(url):
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
    }


@contextmanager
def minio(folder):
    port = free_port()
    url, process = f"http://127.0.0.1:{port}", start_minio(folder, f"127.0.0.1:{port}")
    client = boto3.client(
        "s3", "us-east-1", endpoint_url=url, aws_access_key_id=ACCESS_KEY, aws_secret_access_key=SECRET_KEY
    )

    def ready():
        with suppress(Exception), socket.create_connection(("127.0.0.1", port)):
            return client.create_bucket(Bucket="bucket")

    try:
        wait_until(ready, what="MinIO")
        yield SimpleNamespace(port=port, url=url, client=client, bucket="bucket", environment=s3_environment(url))
    finally:
        process.kill()
        process.wait()


class Server:
    """Subclasses give `answer(method, path, headers, body) -> (status, headers, body)`.

    `fault(method, path)` may return a status to send in its place, "drop" to close the connection unanswered, or "cut"
    to close it half-way through the body.
    """

    def __init__(self):
        self.fault = lambda method, path: None
        self.requests = []
        self.faults = 0
        owner = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def handle(self):
                with suppress(ConnectionError):
                    super().handle()

            def serve(self):
                owner._serve(self)

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
        self.server.block_on_close = False
        self.server.request_queue_size = 128
        self.server.server_bind()
        self.server.server_activate()
        self.url = f"http://127.0.0.1:{self.server.server_port}"

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.server.shutdown()
        self.server.server_close()

    def _serve(self, request):
        method, path = request.command, request.path
        sent = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        self.requests.append((method, path, request.headers))
        fault = self.fault(method, path)
        self.faults += fault is not None
        request.close_connection = fault in ("drop", "cut")
        if fault == "drop":
            return
        if isinstance(fault, int):
            status, headers, body = fault, {"Retry-After": "0"}, b""
        else:
            status, headers, body = self.answer(method, path, request.headers, sent)
        request.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            request.send_header(name, value)
        request.end_headers()
        if method != "HEAD":
            request.wfile.write(body[: len(body) // 2] if fault == "cut" else body)


class FaultyProxy(Server):
    def __init__(self, port):
        super().__init__()
        self.port = port
        self.latency, self.bandwidth, self.delayed = 0, float("inf"), 0

    def answer(self, method, path, headers, body):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request(method, path, body, {name: value for name, value in headers.items() if name != "Expect"})
        response = connection.getresponse()
        answer = response.read()
        connection.close()
        self.delayed += (delay := self.latency + (len(body) + len(answer)) / self.bandwidth)
        time.sleep(delay)
        dropped = ("transfer-encoding", "connection")
        return (
            response.status,
            {name: value for name, value in response.getheaders() if name.lower() not in dropped},
            answer,
        )


def every(count, *faults):
    """A `fault` that spoils one request in `count`, going through `faults` in turn."""
    numbers = iter(range(1, 1 << 62))

    def fault(method, path):
        number = next(numbers)
        return None if number % count else faults[number // count % len(faults)]

    return fault
