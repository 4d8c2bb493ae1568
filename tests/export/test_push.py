import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.export.published import without_places
from raytune_ft.export.stage import ExportStage
from raytune_ft.stage.folder import StageFolder
from raytune_ft.stage.origin import read_origin, write_origin
from tests.export.test_export import context_for, export, nothing_merged, train
from tests.llama_cpp import edit_json, save_family


@pytest.fixture
def adapter(tmp_path):
    return train(save_family(tmp_path / "tiny"), tmp_path / "adapter")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """One repository, which exists once `private` is set."""
    repo = SimpleNamespace(private=None, files={}, commits=0, status=200)

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            if "whoami" in self.path:
                self.reply({"name": "me", "orgs": [{"name": "lab"}]})
            elif repo.private is None:
                self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
            elif "/tree/" in self.path:
                self.reply([{"type": "file", "path": name, "size": 1, "oid": "a"} for name in repo.files])
            else:
                self.reply({"id": "lab/rover", "private": repo.private})

        def do_POST(self):
            body, status = self.rfile.read(int(self.headers["Content-Length"])), 200
            if self.path.endswith("/repos/create") and repo.private is None:
                repo.private = bool(json.loads(body).get("private") or json.loads(body).get("visibility") == "private")
            if "/commit/" in self.path and (status := repo.status) == 200:
                repo.commits += 1
                for row in map(json.loads, body.splitlines()):
                    if row["key"] == "file":
                        repo.files[row["value"]["path"]] = base64.b64decode(row["value"]["content"])
                    elif row["key"] == "deletedFile":
                        del repo.files[row["value"]["path"]]
            asked = json.loads(body)["files"] if "/preupload/" in self.path else []
            files = [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in asked]
            address = f"{constants.ENDPOINT}/lab/rover"
            self.reply({"url": address, "files": files, "commitUrl": f"{address}/commit/a", "commitOid": "a"}, status)

        def reply(self, value, status=200, headers=None):
            self.send_response(status)
            for header in (headers or {}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        monkeypatch.setenv("PATH", str(tmp_path))  # without llama.cpp
        yield repo
        server.shutdown()


def test_a_push_is_private_and_holds_the_whole_export(adapter, tmp_path, hub):
    (adapter.folder / "trained_prompts.npy").write_bytes(b"hashes")
    result = export(adapter, tmp_path, gguf="f16", push="lab/rover")
    assert result["pushed"].endswith("/lab/rover") and hub.private
    assert {"README.md", "Modelfile", "config.json", "adapter/adapter_model.safetensors"} <= hub.files.keys()
    assert hub.files["model.safetensors"] == (tmp_path / "ship/export/merged/model.safetensors").read_bytes()
    assert hub.files["tiny-warm_up-F16.gguf"].startswith(b"GGUF")
    at_home = {file.name for file in (tmp_path / "ship/export").rglob("*.*")} - {n.split("/")[-1] for n in hub.files}
    assert at_home == {"origin.json", "verification.json", "trained_prompts.npy"}
    assert len(list((tmp_path / "ship/export").glob("*/trained_prompts.npy"))) == 2


def test_nothing_faulty_is_pushed_and_a_failed_push_fails_the_stage(adapter, tmp_path, hub, monkeypatch):
    with pytest.raises(InputError, match="belongs to me, who is not in others"):
        ExportStage(push="others/rover").check(context_for(adapter, tmp_path))
    with monkeypatch.context() as patch, pytest.raises(RunError, match="strays"):
        nothing_merged(patch)
        export(adapter, tmp_path, push="lab/rover")
    assert hub.private is None
    hub.status = 403
    with pytest.raises(RunError, match="the push to lab/rover failed"):
        export(adapter, tmp_path, push="lab/rover")
    assert StageFolder(tmp_path / "ship").result() is None


def test_a_private_push_to_a_public_repository_is_refused(adapter, tmp_path, hub):
    hub.private = False
    with pytest.raises(InputError, match=r"lab/rover is public.*private: false"):
        ExportStage(push="lab/rover").check(context_for(adapter, tmp_path))

    def made_public_meanwhile():
        hub.private = False

    hub.private = True
    with pytest.raises(InputError, match="is public"):
        ExportStage(push="lab/rover").run(context_for(adapter, tmp_path, stop_requested=made_public_meanwhile))
    assert hub.commits == 0
    assert export(adapter, tmp_path, push={"repo": "lab/rover", "private": False})["pushed"]


def test_a_push_replaces_the_earlier_model_and_leaves_the_owners_files(adapter, tmp_path, hub):
    stale = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "old-Q8_0.gguf"]
    stale += ["Modelfile", "adapter_config.json", "adapter/adapter_model.bin", "special_tokens_map.json"]
    own = [
        ".gitattributes",
        "LICENSE",
        "demo.py",
        "results.json",
        "v1/model.safetensors",
        "v1/old.gguf",
        "adapter/a.md",
    ]
    hub.private, hub.files = True, dict.fromkeys([*stale, *own, "config.json"], b"old")
    export(adapter, tmp_path, push="lab/rover")
    assert [name for name, content in hub.files.items() if content == b"old"] == own
    assert hub.commits == 1


def test_no_pushed_file_holds_a_path_an_address_or_a_plug_ins_option(adapter, tmp_path, hub):
    edit_json(tmp_path / "tiny/config.json", _name_or_path="/srv/private/tiny", mirror="https://private.example/m")
    edit_json(adapter.folder / "tokenizer_config.json", cache_dir="/srv/private/cache")
    origin = read_origin(adapter.folder)
    env = {"use": "openenv", "url": "http://private.example:8000", "instructions": "private words"}
    settings = {
        "data": {"env": env, "episodes": 4},
        "validation": [{"path": "/srv/private/*/held.csv", "columns": {"prompt": "private"}}],
        "eval": {"env": {"use": "/srv/private/desk.py:Desk", "host": "private.example"}},
        "teacher": "/srv/private/teacher",
        "rewards": {"helpful": {"use": "/srv/private/judge.py:judge", "weight": 2, "rubric": "private words"}},
        "train": {"beta": 0.3, "run_name": "private", "vllm_server_base_url": "http://private.example"},
    }
    own = {"name": "mine", "kind": "/srv/private/stage.py:Mine", "settings": {"data": "private", "env": ["private"]}}
    write_origin(adapter.folder, origin | {"parents": [own], "stage": origin["stage"] | {"settings": settings}})
    export(adapter, tmp_path, gguf="f16", push="lab/rover")
    leaks = (b"private", str(tmp_path).encode())
    assert [name for name, content in hub.files.items() if any(leak in content for leak in leaks)] == []
    assert all(fact in hub.files["README.md"] for fact in (b"beta: 0.3", b"held.csv", b"weight: 2", b"env: openenv"))


def test_hub_names_and_tokens_that_look_like_paths_stay():
    config = {"base_model_name_or_path": "lab/base", "eos_token": "/a/b", "added_tokens_decoder": {"1": {"c": "/a/b"}}}
    assert without_places(config | {"vocab_file": "vocab.json"}) == config
