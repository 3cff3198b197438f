"""A dataset's name with its split, from a hub on this machine."""

import hashlib
import http.server
import json
import threading
import urllib.parse

import pytest

from program import TINY

NAME = "owner/sums"
COMMIT = "c" * 40
FILES = {
    "train.jsonl": b'{"text": "one"}\n{"text": "two"}\n',
    "test.jsonl": b'{"text": "three"}\n',
}


def describe(path):
    oid = hashlib.sha1(FILES[path]).hexdigest()
    return {"type": "file", "path": path, "size": len(FILES[path]), "oid": oid}


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        path = urllib.parse.urlparse(self.path).path
        asked = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        last = path.rsplit("/", 1)[1]
        if NAME not in path:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if "/resolve/" in path and last in FILES:
            return 200, {"ETag": describe(last)["oid"]}, FILES[last]
        if "/paths-info/" in path:
            listed = [describe(name) for name in FILES if name in asked]
        elif "/tree/" in path and last in (COMMIT, "main"):
            listed = list(map(describe, FILES))
        elif "/tree/" in path or "/resolve/" in path:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        else:
            listed = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": n} for n in FILES]}
        return 200, {}, json.dumps(listed).encode()

    def do_GET(self):
        status, headers, body = self.answer()
        self.send_response(status)
        for key, value in (
            headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(body)}
        ).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def env(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        yield {
            "HF_ENDPOINT": address,
            # datasets also asks a subdomain of the endpoint, which this keeps on this server.
            **dict.fromkeys(["http_proxy", "HTTP_PROXY"], address),
            **dict.fromkeys(["no_proxy", "NO_PROXY"], ""),
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_OFFLINE": "0",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        server.shutdown()


def show(workspace, env, path, split, status=0):
    settings = {"data.train": [{"path": path, "split": split}], "data.shuffle": False}
    topology = workspace.prepare(TINY | settings).topology
    return workspace.actorpp("data", topology, "--json", env=env, status=status)


def test_a_split_is_downloaded_and_then_serves_offline(workspace, env):
    for offline in "01":
        shown = show(workspace, env | {"HF_HUB_OFFLINE": offline}, NAME, "train").json()
        texts = ["".join(run["text"] for run in sample[0]) for sample in shown["first_samples"]]
        assert texts == ["one", "two"]
    assert "['train', 'test']" in show(workspace, env, NAME, "dev", status=2).stderr


def test_an_unknown_name_is_refused(workspace, env):
    assert "owner/other" in show(workspace, env, "owner/other", "train", status=2).stderr
