"""moto's S3 on loopback, behind a layer that records requests and makes them fail."""

import logging
import os
import threading
from dataclasses import dataclass
from itertools import count

import boto3
import pytest
from moto.server import create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Response

from molmo_assets.io import storage

KEY, SECRET = "test-key-id", "test-secret-value"
_CODES = {403: "AccessDenied", 500: "InternalError", 503: "ServiceUnavailable"}
_buckets = count()


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    key_id: str


class S3:
    """`fault(request)` gives a status to answer with, "ignore range", or None."""

    def __init__(self):
        self.app, self.requests, self.fault = create_backend_app("s3"), [], lambda _: None
        self.server = make_server("127.0.0.1", 0, self.answer, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self.server.server_port}"

    def answer(self, environ, start_response):
        key_id = environ.get("HTTP_AUTHORIZATION", "").partition("Credential=")[2].partition("/")[0]
        request = Request(environ["REQUEST_METHOD"], environ["PATH_INFO"], key_id)
        self.requests.append(request)
        if (fault := self.fault(request)) == "ignore range":
            environ.pop("HTTP_RANGE", None)
        elif fault:
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            body = f"<Error><Code>{_CODES[fault]}</Code><Message>about {key_id}</Message></Error>"
            return Response(body, fault, mimetype="application/xml")(environ, start_response)
        return self.app(environ, start_response)

    def begin(self):
        self.fault, self.bucket = lambda _: None, f"bucket-{next(_buckets)}"
        if not hasattr(self, "client"):
            self.client = boto3.Session().client("s3")
        self.client.create_bucket(Bucket=self.bucket)
        self.url = f"s3://{self.bucket}"
        self.requests.clear()

    def objects(self, prefix):
        listed = self.client.list_objects_v2(Bucket=self.bucket, Prefix=f"{prefix}/").get("Contents", [])
        return {
            each["Key"][len(prefix) + 1 :]: self.client.get_object(Bucket=self.bucket, Key=each["Key"])["Body"].read()
            for each in listed
        }

    def put(self, key, content):
        self.client.put_object(Bucket=self.bucket, Key=key, Body=content)

    def put_folder(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())


_running = []


@pytest.fixture
def s3(monkeypatch, tmp_path):
    """A new bucket. Nothing of this machine's AWS settings is in force, and waits are short."""
    if not _running:
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        _running.append(S3())
        threading.Thread(target=_running[0].server.serve_forever, daemon=True).start()
    (server,) = _running
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {
        "AWS_ENDPOINT_URL": server.endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(storage, "FIRST_WAIT_S", 0.001)
    monkeypatch.setitem(storage._S3_CONFIG, "retries", {"mode": "standard", "total_max_attempts": 1})
    server.begin()
    return server
