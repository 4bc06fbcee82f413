"""Uploads, to a mock Hub on loopback. Xet and telemetry are off, and the client refuses any other address."""

import base64
import http.server
import json
import threading

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils._http import default_client_factory

import jaxdomain as jd
from jaxdomain.cli import main
from jaxdomain.converting import export_to_torch
from jaxdomain.export import check_access, read_export, upload
from tests.synthetic import write_run


class Hub(http.server.BaseHTTPRequestHandler):
    """One repository, team/cards, whose state is on the server."""

    def do_GET(self):
        if self.path.endswith("/auth-check/write"):
            return self.reply(403 if self.server.read_only else 200, {})
        self.reply(200, {"id": "team/cards", "private": self.server.private})

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if hub.refuses and hub.refuses in self.path:
            self.reply(hub.status, {"error": "The quota is used up."})
        elif self.path == "/api/repos/create":
            existed = hub.private is not None
            hub.private = hub.private if existed else json.loads(body)["visibility"] == "private"
            self.reply(409 if existed else 200, {"url": f"{hub.url}/team/cards"})
        elif self.path == "/api/models/team/cards/preupload/main":
            files = [each | {"uploadMode": "regular", "shouldIgnore": False} for each in json.loads(body)["files"]]
            self.reply(200, {"files": files})
        elif self.path == "/api/models/team/cards/commit/main":
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            self.reply(200, {"commitUrl": f"{hub.url}/team/cards/commit/abc123", "commitOid": "abc123"})
        else:
            self.reply(200 if self.path == "/api/validate-yaml" else 404, {})

    def reply(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(offline, without_torch, monkeypatch):
    server = http.server.HTTPServer(("127.0.0.1", 0), Hub)
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.private, server.refuses, server.files = None, None, {}
    server.status, server.read_only = 400, False

    def only_the_mock(request):
        if not str(request.url).startswith(f"{server.url}/"):
            pytest.fail(f"A request was about to go to {request.url}.")

    huggingface_hub.set_client_factory(lambda: httpx2.Client(event_hooks={"request": [only_the_mock]}, trust_env=False))
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)  # so a real token is never read
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()
    huggingface_hub.set_client_factory(default_client_factory)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("flags", "private"), [([], True), (["--no-hub-private"], False)])
def test_an_upload_is_whole_and_private_unless_asked(hub, model, tmp_path, capsys, flags, private):
    main(["export", str(model), "--output", str(tmp_path / "export"), "--hub-model-id", "team/cards", *flags])
    assert hub.private is private and hub.files == contents(tmp_path / "export")
    assert f"Uploaded it to {hub.url}/team/cards" in capsys.readouterr().out


def test_nothing_goes_to_a_repository_that_is_public_already(hub, model, tmp_path):
    hub.private = False
    with pytest.raises(jd.InputError, match="team/cards is public"):
        export_to_torch(model, tmp_path / "export", hub_model_id="team/cards")
    assert not hub.files


@pytest.mark.parametrize("step", ["create", "commit"])
def test_a_failed_upload_loses_nothing(hub, model, tmp_path, step):
    hub.refuses, folder = step, tmp_path / "export"
    with pytest.raises(jd.RunError, match=r"(?s)quota is used up.*is intact"):
        export_to_torch(model, folder, hub_model_id="team/cards")
    read_export(folder)
    assert not hub.files

    hub.refuses, whole = None, contents(folder)
    (folder / "customers.csv").write_text("not part of the model")
    upload(folder, "team/cards")
    assert hub.files == whole


def test_a_bad_model_id_is_refused_before_any_work(hub, model, tmp_path):
    with pytest.raises(jd.InputError, match="hub_model_id"):
        export_to_torch(model, tmp_path / "export", hub_model_id="team/cards/v2")
    assert not (tmp_path / "export").exists() and hub.private is None


@pytest.mark.parametrize(
    ("fault", "message"),
    [({"refuses": "create", "status": 403}, "HF_TOKEN"), ({"private": False}, "is public")],
    ids=["read-only token", "public"],
)
def test_what_the_upload_would_meet_is_refused_before_pre_training(hub, tmp_path, fault, message):
    vars(hub).update({"private": True, "read_only": True} | fault)
    with pytest.raises(jd.InputError, match=message):
        jd.run(jd.RunConfig.read(write_run(tmp_path, pretrain={"hub_model_id": "team/cards"})))
    assert not (tmp_path / "run" / "checkpoints").exists()


def test_a_hub_that_is_down_does_not_keep_a_run_from_starting(hub, caplog):
    hub.refuses, hub.status = "create", 503
    check_access("team/cards")
    assert "Could not check" in caplog.text


@pytest.mark.slow
def test_pre_training_uploads_once_and_a_failure_is_made_good_by_running_again(hub, tmp_path, caplog):
    config = jd.RunConfig.read(write_run(tmp_path, pretrain={"max_steps": 1, "hub_model_id": "team/cards"}))
    hub.refuses = "commit"
    with pytest.raises(jd.RunError, match="is intact"):
        jd.run(config, "pretrain")
    jd.run(config.replace(finetune=config.finetune.replace(mode="frozen", max_steps=1)), "finetune")
    assert "is intact" in caplog.text and not hub.files
    hub.refuses = None
    jd.run(config, "pretrain")
    assert hub.private and hub.files == contents(tmp_path / "run" / "pretrained-export")
    hub.files = {}
    jd.run(config, "pretrain")
    assert not hub.files
