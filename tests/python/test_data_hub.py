"""Downloads, from a hub that the test serves itself."""

import hashlib
import http.server
import json
import re
import threading
from pathlib import Path

import pytest

from data_script import Script
from program import TINY

COMMIT = "a" * 40
CONFIG = {key.split(".")[2]: value for key, value in TINY.items() if "model.config" in key}
INDEX = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors", "c": "one.safetensors"}}
MODELS = {
    "test/sharded": {
        "config.json": json.dumps(CONFIG),
        "model.safetensors.index.json": json.dumps(INDEX),
        "one.safetensors": "1",
        "two.safetensors": "2",
        "tokenizer.json": "{}",
        "consolidated.safetensors": "unwanted",
        "pytorch_model.bin": "unwanted",
        "modeling.py": "unwanted",
    },
    "test/pickled": {"config.json": "{}", "pytorch_model.bin": "unwanted"},
    "test/gated": {"config.json": "{}", "model.safetensors": "1"},
}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(f"{self.command} {self.path}")
        name, _, file = self.path.removeprefix("/api/models")[1:].partition("/resolve/main/")
        status, error, body = 200, "", ""
        if name not in MODELS:
            status, error = 401, "RepoNotFound"
        elif not file:
            files = [{"rfilename": file} for file in MODELS[name]]
            body = json.dumps({"id": name, "sha": COMMIT, "siblings": files})
        elif name == "test/gated":
            status, error = 401, "GatedRepo"
        else:
            body = MODELS[name][file]
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body.encode()).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests = []
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(cache / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
        }
        self.reachable = True
        threading.Thread(target=self.serve_forever, args=(0.02,)).start()

    def verify_request(self, *_):
        return self.reachable


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "hf") as hub:
        yield hub
        hub.shutdown()


@pytest.fixture
def download(hub):
    with Script(hub.env) as script:
        yield lambda name, weights=True: script.ask(
            "download",
            name=name,
            required=["config.json"],
            optional=["tokenizer.json", "vocab.json"],
            weights=weights,
        )


def files_of(reply):
    return {file.name for file in Path(reply["folder"]).iterdir()}


def test_only_what_is_needed_is_fetched_and_then_works_offline(hub, download):
    small = {"config.json", "tokenizer.json"}
    assert files_of(download("test/sharded", weights=False)) == small
    hub.reachable = False
    assert "cannot be reached" in download("test/sharded")["error"]

    hub.reachable = True
    reply = download("test/sharded")
    weights = {"model.safetensors.index.json", "one.safetensors", "two.safetensors"}
    assert files_of(reply) == small | weights
    assert reply["notes"] == [f"Downloading test/sharded: {file}" for file in sorted(weights)]
    hub.reachable = False
    assert download("test/sharded")["folder"] == reply["folder"]


def test_each_failure_names_its_cause(hub, download):
    assert "is gated" in download("test/gated")["error"]
    assert "does not know it" in download("test/unknown")["error"]
    assert "only safetensors" in download("test/pickled")["error"]
    assert "valid hub name" in download("test/a--b")["error"]
    hub.reachable = False
    assert "cannot be reached" in download("test/sharded")["error"]


def test_the_program_fetches_once_a_job_and_then_needs_no_python(hub, workspace):
    settings = {key: value for key, value in TINY.items() if "model.config" not in key}
    settings |= {"model.source": "test/sharded", "model.init": "random", "pipeline.stages": 2}
    first = workspace.train(settings, ranks=2, env=hub.env)
    assert [request for request in hub.requests if re.match("GET .*test/", request)] == [
        "GET /api/models/test/sharded",
        "GET /test/sharded/resolve/main/config.json",
        "GET /test/sharded/resolve/main/tokenizer.json",
    ]
    again = workspace.train(settings, name="again", env=hub.env | {"ACTORPP_PYTHON": "absent"})
    assert again.losses == pytest.approx(first.losses)

    gated = settings | {"model.source": "test/gated"}
    message = workspace.train(gated, name="gated", ranks=2, env=hub.env, status=2).outcome.stderr
    assert message.count("test/gated is gated") == 1 and "Traceback" not in message


def test_axes_that_the_model_cannot_take_are_refused_before_its_weights_come(hub, workspace):
    settings = {key: value for key, value in TINY.items() if "model.config" not in key}
    settings |= {"model.source": "test/sharded", "parallel.tensor": 64}
    assert "attention heads" in workspace.train(settings, env=hub.env, status=2).outcome.stderr
    assert not any("safetensors" in request for request in hub.requests)
