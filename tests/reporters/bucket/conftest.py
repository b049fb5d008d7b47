"""A bucket is a folder behind a file:// URL, or under `make test-s3` a bucket of an S3 server on loopback."""

import logging
import os
import threading
import uuid

import pytest

SECRET = "dummy-secret-key"


class S3Server:
    """Moto behind a switch: `mode` is "up", "refuse" or "hang".

    Attributes:
        sent: The path and the size of each answer to a GET.
    """

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.mode, self.sent, self._is_up = "up", [], threading.Event()
        self._moto = DomainDispatcherApplication(create_backend_app)
        self.server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def set(self, mode):
        self.mode = mode
        self._is_up.set() if mode == "up" else self._is_up.clear()

    def _answer(self, request, start_response):
        if self.mode == "hang":
            self._is_up.wait(120)
        if self.mode == "refuse":
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            start_response("403 Forbidden", [("Content-Length", "0")])
            return []
        body = b"".join(self._moto(request, start_response))
        if request["REQUEST_METHOD"] == "GET":
            self.sent.append((request["PATH_INFO"], len(body)))
        return [body]


@pytest.fixture(scope="session")
def _s3_server():
    pytest.importorskip("moto", reason="`make test-s3` runs it, in an environment with moto and s3fs")
    server = S3Server()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            patch.delenv(name)
        settings = {
            # By name, so that each connection looks it up, as one to a cloud does.
            "AWS_ENDPOINT_URL": f"http://localhost:{server.server.port}",
            "AWS_ACCESS_KEY_ID": "dummy-key",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        yield server
    server.server.shutdown()


@pytest.fixture
def s3_server(_s3_server):
    yield _s3_server
    _s3_server.set("up")


@pytest.fixture
def s3_bucket(s3_server):
    import s3fs

    s3fs.S3FileSystem().mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"


@pytest.fixture(params=["file", "s3"])
def bucket(request, tmp_path):
    return request.getfixturevalue("s3_bucket") if request.param == "s3" else f"file://{tmp_path}/bucket"


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    """A function that moves to the machine of a name, which has a disk of its own."""

    def move_to(name):
        monkeypatch.setenv("OSCILLOSCOPE_CACHE", str(tmp_path / "machines" / name))

    move_to("first")
    return move_to
