"""`hf://` through the real client library, against a mock of the Hub's HTTP interface on loopback."""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from checkpoint.mirror_kit import Machine, contents, quick  # noqa: F401

TOKEN = "hf_" + "t0ken" * 6
SHA = "0" * 40


class Handler(BaseHTTPRequestHandler):
    def answer(self, body):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if (given := self.headers["Authorization"]) != f"Bearer {TOKEN}":
            return 401, {"error": f"Invalid credentials: {given}"}
        if path == "/api/repos/create":
            known, hub.repo = hub.repo, hub.repo or json.loads(body)
            return 409 if known else 200, {"url": f"{hub.url}/me/runs"}
        if name := re.fullmatch(r"(?:/datasets)?/me/runs/resolve/main/(.*)", path):
            return 200, hub.files[name[1]]
        action, rest = re.fullmatch(r"/api/\w+/me/runs/?([\w-]*)(?:/main/?(.*))?", path).groups()
        if action == "tree":
            prefix = f"{rest}/".lstrip("/")
            names = {prefix + n.removeprefix(prefix).split("/")[0] for n in hub.files if n.startswith(prefix)}
            return (200, list(map(self.entry, names))) if names or not rest else (404, {})
        if action == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [file | mode for file in json.loads(body)["files"]]}
        if action == "commit":
            changes = [json.loads(line)["value"] for line in body.splitlines()[1:]]
            hub.commits.append([change["path"] for change in changes])
            for change in changes:
                if "content" in change:
                    hub.files[change["path"]] = base64.b64decode(change["content"])
                else:
                    del hub.files[change["path"]]
            return 200, {"commitUrl": f"{hub.url}/me/runs/commit/{SHA}", "commitOid": SHA}
        return 200, {"id": "me/runs", "sha": SHA, "private": hub.is_private()}

    def entry(self, name):
        data = self.server.files.get(name)
        return {"type": "directory" if data is None else "file", "path": name, "oid": SHA, "size": len(data or "")}

    def do_GET(self):
        status, reply = self.answer(self.rfile.read(int(self.headers["Content-Length"] or 0)))
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_GET

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repo, self.files, self.commits = None, {}, []

    def is_private(self):
        return self.repo.get("private") is True or self.repo.get("visibility") == "private"


@pytest.fixture
def hub(monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server
        server.shutdown()


@pytest.mark.parametrize(("url", "folder"), [("hf://me/runs", ""), (f"hf://me:{TOKEN}@datasets/me/runs/one", "one/")])
def test_a_private_repository_gets_one_commit_a_checkpoint(hub, url, folder, caplog, monkeypatch):
    if TOKEN in url:
        monkeypatch.setenv("HF_TOKEN", "not-this-one")
    Machine("a", url).run(1, 2, 3)
    assert hub.is_private() and not caplog.text
    assert len(hub.commits) == 4  # Three checkpoints, and the pruning of the first.
    assert hub.files == {folder + k: data for k, data in contents("a").items() if "step-00000001" not in k}
    Machine("b", url).mirror.close()
    assert contents("b") == {k: data for k, data in contents("a").items() if not re.search("0[12]/", k)}


def test_an_existing_public_repository_is_pointed_out(hub, caplog):
    hub.repo = {"private": False}
    Machine("a", "hf://me/runs").run(1)
    assert "hf://me/runs is public" in caplog.text


def test_a_wrong_token_is_reported_unseen_and_not_taken_for_an_empty_mirror(hub, caplog, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-wrong-token")
    Machine("a", "hf://me/runs")
    assert "cannot be reached" in caplog.text and "401" in caplog.text
    assert "a-wrong-token" not in caplog.text


def test_a_bucket_is_created_private(hub, monkeypatch):
    asked = {}

    def create_bucket(api, name, **options):
        asked[name] = options
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.HfApi.create_bucket", create_bucket)
    Machine("a", "hf://buckets/me/runs/one")
    assert asked["me/runs"]["private"] is True
