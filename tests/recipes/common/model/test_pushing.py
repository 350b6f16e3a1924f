"""export --push, against a stand-in for the hub on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import CAUSAL, REWARD, command, here, train
from huggingface_hub import HfApi, constants
from transformers import AutoModelForCausalLM

from launcher.errors import UserError


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        hub, path = self.server, self.path.partition("?")[0].removeprefix("/api/")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        parts = path.split("/")
        name, action = "/".join(parts[1:3]), "".join(parts[3:4])
        status, reply, repo = 200, {}, hub.repos.get(name)
        if self.headers.get("Authorization") != f"Bearer {hub.token}":
            status = 401
        elif path == "repos/create":
            asked = json.loads(body)
            name, private = f"{asked['organization']}/{asked['name']}", asked.get("visibility") == "private"
            hub.repos.setdefault(name, {"private": private or asked.get("private", False), "files": {}})
            reply = {"url": f"{hub.url}/{name}"}
        elif parts[0] != "models":
            reply = {"name": "me"}
        elif repo is None:
            status = 404
        elif action == "tree":
            reply = [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in repo["files"]]
        elif action == "preupload":
            reply = {"files": [f | {"uploadMode": "regular", "shouldIgnore": False} for f in json.loads(body)["files"]]}
        elif action == "commit" and hub.is_full:
            status = 403
        elif action == "commit":
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    repo["files"][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del repo["files"][line["value"]["path"]]
            reply = {"commitUrl": f"{hub.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}
        else:
            reply = {"id": name, "private": repo["private"]}
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.repos = f"http://127.0.0.1:{server.server_port}", {}
        server.token, server.is_full = "stand-in", False
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name, value in {"HF_ENDPOINT": server.url, "HF_TOKEN": server.token, "HF_HUB_OFFLINE": "0"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)  # this process has read the variables already
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        assert HfApi().endpoint == server.url
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def run(llama, tmp_path_factory):
    train(CAUSAL, folder := tmp_path_factory.mktemp("run"), "--model.name", llama, "--data.text", "A secret dog.")
    return folder


def test_a_push_is_private_whole_and_has_a_card_that_runs(hub, run, tmp_path, monkeypatch):
    command("-m", CAUSAL, "export", run, tmp_path / "export", "--push", "me/model")
    repo = hub.repos["me/model"]
    assert repo["private"]
    assert repo["files"] == {path.name: path.read_bytes() for path in (tmp_path / "export").iterdir()}
    assert not any(word in data for data in repo["files"].values() for word in (b"secret dog", bytes(tmp_path.parent)))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "me").mkdir()
    (tmp_path / "export").rename("me/model")
    exec(repo["files"]["README.md"].decode().split("```python")[1].split("```")[0], names := {})
    assert type(names["model"]) is type(AutoModelForCausalLM.from_pretrained("me/model"))


def test_an_earlier_uploads_weights_do_not_stay_beside_the_new(hub, run, tmp_path):
    hub.repos["me/old"] = {"private": True, "files": {"model.safetensors.index.json": b"", "notes.txt": b""}}
    here(CAUSAL, "export", run, tmp_path / "export", "--push", "me/old")
    assert hub.repos["me/old"]["files"].keys() == {"notes.txt", *(p.name for p in (tmp_path / "export").iterdir())}


def test_only_public_makes_a_model_public(hub, run, tmp_path):
    here(CAUSAL, "export", run, tmp_path / "first", "--push", "me/open", "--public")
    assert not hub.repos["me/open"]["private"]
    with pytest.raises(UserError, match="everyone can see it"):
        here(CAUSAL, "export", run, tmp_path / "second", "--push", "me/open")
    assert not (tmp_path / "second").exists()
    with pytest.raises(UserError, match="owner/name"):
        here(CAUSAL, "export", run, tmp_path / "second", "--push", "model")


def test_refusals_name_their_remedy(hub, run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UserError, match="hf auth login"):
        patch.setattr(hub, "token", "another")
        here(CAUSAL, "export", run, tmp_path / "export", "--push", "me/model")
    monkeypatch.setattr(hub, "is_full", True)
    with pytest.raises(UserError, match="hf upload me/full .*export --private"):
        here(CAUSAL, "export", run, tmp_path / "export", "--push", "me/full")
    assert (tmp_path / "export/model.safetensors").is_file()


def test_a_reward_model_is_pushed_too(hub, llama, pairs, tmp_path):
    train(REWARD, tmp_path / "run", "--model.name", llama, "--data.train", pairs)
    here(REWARD, "export", tmp_path / "run", tmp_path / "export", "--push", "me/reward")
    assert hub.repos["me/reward"]["private"] and b'"me/reward"' in hub.repos["me/reward"]["files"]["README.md"]
