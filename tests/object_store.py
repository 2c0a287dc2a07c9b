"""A real MinIO on loopback, a second client to look at it with, and a proxy that makes requests fail."""

import contextlib
import http.client
import http.server
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import uuid

import pytest

BUCKET = "paceline"


@contextlib.contextmanager
def running(folder):
    program = shutil.which("minio", path=os.pathsep.join([f"{sys.prefix}/minio/bin", os.environ["PATH"]]))
    if program is None:
        why = "MinIO is not installed. `make minio` gets it from conda-forge, with micromamba."
        (pytest.fail if os.environ.get("PACELINE_TESTS_NEED_MINIO") else pytest.skip)(why)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "data" / BUCKET).mkdir(parents=True)
    variables = {"MINIO_ROOT_USER": "testing", "MINIO_ROOT_PASSWORD": "testing-secret", "MINIO_UPDATE": "off"}
    variables |= {"MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    command = [program, "server", folder / "data", "--certs-dir", folder / "certs", "--address", f"127.0.0.1:{port}"]
    with subprocess.Popen([*command, "--quiet"], env=os.environ | variables, stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_ready(port):
                assert process.poll() is None, "MinIO has ended"
                time.sleep(0.1)
            yield Server(port)
        finally:
            process.kill()


def _is_ready(port):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200


class Server:
    def __init__(self, port):
        import boto3

        self.port = port
        self.endpoint = f"http://127.0.0.1:{port}"
        self.client = boto3.client("s3", endpoint_url=self.endpoint)

    def new_place(self):
        return f"s3://{BUCKET}/{uuid.uuid4().hex}/a run"

    def names(self, url):
        """The paths of the objects below a URL."""
        prefix = f"{_key(url)}/"
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return sorted(one["Key"].removeprefix(prefix) for page in pages for one in page.get("Contents", []))

    def read(self, url):
        return self.client.get_object(Bucket=BUCKET, Key=_key(url))["Body"].read()

    def write(self, url, data):
        self.client.put_object(Bucket=BUCKET, Key=_key(url), Body=data)

    def delete(self, url):
        self.client.delete_object(Bucket=BUCKET, Key=_key(url))

    def copy(self, source, target):
        for name in self.names(source):
            self.write(f"{target}/{name}", self.read(f"{source}/{name}"))

    def download(self, url, folder):
        for name in self.names(url):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self.read(f"{url}/{name}"))


def _key(url):
    return url.split("/", 3)[3]


class Proxy(http.server.ThreadingHTTPServer):
    """`fault(method, path)` gives None, a status to answer with, "drop", or "lose" for dropping only the answer."""

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.port = server.port
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda method, path: None
        self.downloaded = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients are killed on purpose."""


class _Forward(http.server.BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        if isinstance(fault, int):
            return self.send_error(fault)
        if fault == "drop":
            return None
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.port)) as connection:
            connection.request(self.command, self.path, body, dict(self.headers))
            answer = connection.getresponse()
            data = answer.read()
        if fault == "lose":
            return None
        self.server.downloaded.append(len(data))
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.end_headers()
        return self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *arguments):
        pass
