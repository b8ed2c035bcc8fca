"""A pytest plugin: the stores that tests run on, all on loopback.

`location` is a new run's path on each store in turn, and `bucket` on each bucket. `faulty` is a bucket whose
requests can be counted and spoilt. TEST_S3_ENDPOINT or TEST_GCS_ENDPOINT adds a server that is already running.
"""

import functools
import io
import json
import os
import socket
import threading
import urllib.request
import uuid
from typing import NamedTuple

import pytest

NOWHERE = "http://127.0.0.1:0"  # no server can have this port
KEY = "dummy"
BUCKET = "checkpoints"

# From the start, so that no test and no child process can find a real cloud, real keys or a metadata service.
for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "CLOUDSDK_", "TENSORSTORE_"))]:
    del os.environ[name]
os.environ |= {
    "AWS_ENDPOINT_URL": NOWHERE,
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": KEY,
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "STORAGE_EMULATOR_HOST": NOWHERE,
    "TENSORSTORE_GCS_HTTP_URL": NOWHERE,  # for stock Orbax, like the next
    "GOOGLE_AUTH_TOKEN_FOR_TESTING": KEY,
    "NO_GCE_CHECK": "true",
    "no_proxy": "127.0.0.1",
}

EMULATED = ["s3", "gs"]
RUNNING = {
    f"{scheme}-server": os.environ[variable]
    for scheme, variable in {"s3": "TEST_S3_ENDPOINT", "gs": "TEST_GCS_ENDPOINT"}.items()
    if os.environ.get(variable)
}


class Call(NamedTuple):
    method: str
    url: str
    headers: dict

    @property
    def kind(self):
        path = self.url.partition("?")[0]
        if self.method in ("GET", "HEAD"):
            return "list" if "list-type" in self.url or path.endswith(("/o", "/folders")) else "read"
        return "delete" if self.method == "DELETE" else "write"


class Server:
    """Serves an emulator, one request at a time, since neither is atomic by itself.

    `fault` is asked about each request. It returns None, a status to refuse with (or that and an error code), "drop"
    to hang up unheard, "lose" to do what was asked and hang up, or "ignore" to drop the request's conditions.
    """

    def __init__(self, scheme):
        from werkzeug.serving import WSGIRequestHandler, make_server

        class Quiet(WSGIRequestHandler):
            disable_nagle_algorithm = True

            def log(self, *_):
                pass

        if scheme == "s3":
            from moto.moto_server.werkzeug_app import create_backend_app

            self.emulator = create_backend_app("s3")
        else:
            from gcs_emulator import GcsEmulator

            self.emulator = GcsEmulator()
        self.scheme, self.calls, self.fault, self._lock = scheme, [], None, threading.Lock()
        server = make_server("127.0.0.1", 0, self._serve, threaded=True, request_handler=Quiet)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.endpoint = f"http://127.0.0.1:{server.port}"

    def _serve(self, environ, start_response):
        from werkzeug import Request, Response

        body = Request(environ).get_data()
        environ["wsgi.input"] = io.BytesIO(body)
        call = Call(environ["REQUEST_METHOD"], environ["RAW_URI"], dict(Request(environ).headers))
        self.calls.append(call)
        fault = self.fault(call) if self.fault else None
        if fault == "ignore":
            environ, fault = {name: value for name, value in environ.items() if "_IF_" not in name}, None
        if len(body) < int(environ.get("CONTENT_LENGTH") or 0):
            fault = 400
        status, *code = fault if isinstance(fault, tuple) else [fault if isinstance(fault, int) else 200]
        response = Response(b"" if call.method == "HEAD" else self._refusal(status, *code), status)
        if fault in (None, "lose"):
            with self._lock:
                response = Response.from_app(self.emulator, environ, buffered=True)
        if fault in ("drop", "lose"):
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        # As it is: a Response would recompute the length, which the answer to a HEAD must keep.
        start_response(response.status, response.headers.to_wsgi_list())
        return response.response

    def _refusal(self, status, code=None):
        code = code or {403: "AccessDenied", 503: "SlowDown"}.get(status, "InternalError")
        if self.scheme == "gs":
            return json.dumps({"error": {"code": status, "message": code}})
        return f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"


server_for = functools.cache(Server)


def environment(scheme, endpoint):
    return {"AWS_ENDPOINT_URL" if scheme == "s3" else "STORAGE_EMULATOR_HOST": endpoint}


@functools.cache
def make_bucket(scheme, endpoint):
    """Returns its name, which is new on a server that outlives the tests."""
    name = f"{BUCKET}-{uuid.uuid4().hex[:8]}"
    if scheme == "s3":
        import boto3

        boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1").create_bucket(Bucket=name)
    else:
        body, headers = json.dumps({"name": name}).encode(), {"Content-Type": "application/json"}
        urllib.request.urlopen(urllib.request.Request(f"{endpoint}/storage/v1/b?project=test", body, headers)).close()
    return name


def new_run(kind, monkeypatch):
    """The URL of an empty run. This process and its children are pointed at the server."""
    scheme = kind[:2]
    endpoint = RUNNING.get(kind) or server_for(scheme).endpoint
    for name, value in environment(scheme, endpoint).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("ckptkeeper.storage.service.FIRST_PAUSE_SECONDS", 0.002)
    if scheme == "gs":  # or the requests would depend on the pace of the test
        monkeypatch.setattr("ckptkeeper.storage.gcs.Gcs.rewrite_seconds", 0)
    return f"{scheme}://{make_bucket(scheme, endpoint)}/{uuid.uuid4().hex[:8]}/run"


@pytest.fixture(params=["local", *EMULATED, *RUNNING])
def location(request, monkeypatch, tmp_path):
    return str(tmp_path / "run") if request.param == "local" else new_run(request.param, monkeypatch)


@pytest.fixture(params=[*EMULATED, *RUNNING])
def bucket(request, monkeypatch):
    return new_run(request.param, monkeypatch)


@pytest.fixture(params=EMULATED)
def faulty(request, monkeypatch):
    """The server, with the run's URL as `url`."""
    server = server_for(request.param)
    server.url, server.calls = new_run(request.param, monkeypatch), []
    yield server
    server.fault = None
