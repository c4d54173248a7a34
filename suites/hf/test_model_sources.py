"""Where `--model` finds a config: a type, a folder, or a Hub that runs on loopback."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import pytest
from huggingface_hub import constants

from fixtures.versions import needs
from shardcheck import BadInput
from shardcheck.hf import hub, source
from shardcheck.hf.source import load_config

LLAMA = {"model_type": "llama", "hidden_size": 576, "num_attention_heads": 9}
REFUSALS = {
    "gated": (401, "GatedRepo"),
    "unknown": (404, "RepoNotFound"),
    "adapter": (404, "EntryNotFound"),
    "broken": (503, ""),
}


class Hub(BaseHTTPRequestHandler):
    """Answers by the model's name."""

    def do_HEAD(self):
        self.server.paths.append(self.path)
        name = self.path.split("/")[2]
        if name == "silent":
            self.server.closing.wait()
            return
        status, code = REFUSALS.get(name, (200, ""))
        body = json.dumps(LLAMA).encode()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", '"b"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths, server.closing = [], threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def cut_network(monkeypatch):
    with socket.socket() as ours:  # bound but not listening, so it refuses
        ours.bind(("127.0.0.1", 0))
        yield lambda: monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{ours.getsockname()[1]}")


def test_a_hub_id_costs_only_its_config(server):
    assert load_config("owner/model").hidden_size == 576
    assert {path.rpartition("/")[2] for path in server.paths} == {"config.json"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gated", "is gated.*\n.*hf auth login"),
        ("unknown", "no such model"),
        ("adapter", "has no config.json"),
        pytest.param("broken", "could not be reached.*HTTP 503", marks=needs("huggingface_hub>=1")),
    ],
)
def test_a_refusal_is_explained(name, message):
    with pytest.raises(BadInput, match=message):
        load_config(f"owner/{name}")


def test_a_silent_hub_is_given_up_on(monkeypatch):
    monkeypatch.setattr(hub, "PATIENCE", 0.2)
    with pytest.raises(BadInput, match="no answer"):
        load_config("owner/silent")


def test_without_a_network_only_a_cached_config_loads(cut_network):
    load_config("owner/seen")
    cut_network()
    assert load_config("owner/seen").hidden_size == 576
    with pytest.raises(BadInput, match="could not be reached"):
        load_config("owner/unseen")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("lama", "did you mean llama"),
        ("Llama", "did you mean llama"),
        ("", "not a model type"),
        ("./missing", "no folder"),
        ("owner/two words", "neither a folder nor a hub id"),
        ("x" * 5000, "cannot be read|not a model type"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_name_never_reaches_the_hub(server, model, message):
    with pytest.raises(BadInput, match=message):
        load_config(model)
    assert not server.paths


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_or_its_file(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA), encoding)
    assert load_config(str(tmp_path)).hidden_size == 576
    assert load_config(str(tmp_path / "config.json")).hidden_size == 576


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "has no config.json"),
        ("{", "cannot be read as JSON"),
        ("[]", "names no `model_type`"),
        ('{"model_type": "lama"}', "unless you meant llama"),
        pytest.param(
            '{"model_type": "llama", "hidden_size": "wide"}',
            "hidden_size",
            marks=needs("transformers>=5.17"),
        ),
        ('{"model_type": "llama", "num_hidden_layers": 1000000000}', "layers"),
    ],
)
def test_a_bad_folder(tmp_path, text, message):
    if text:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(BadInput, match=message):
        load_config(str(tmp_path))


def test_remote_code_does_not_run_unasked(tmp_path):
    ran = tmp_path / "ran"
    (tmp_path / "own.py").write_text(f"open({str(ran)!r}, 'w').close()")
    code = {"auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own"} | code))
    with pytest.raises(BadInput, match="--trust-remote-code"):
        load_config(str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | code))
    assert type(load_config(str(tmp_path))).__name__ == "LlamaConfig"
    assert not ran.exists()


@needs("transformers>=4.57")
def test_an_override_reaches_what_derives_from_it():
    assert len(load_config("qwen2", num_hidden_layers=28).layer_types) == 28
    assert load_config("gpt2", hidden_size=96).n_embd == 96
    with pytest.raises(BadInput, match="did you mean hidden_size"):
        load_config("llama", hiden_size=96)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"num_labels": 2_000_000_000}, "num_labels is 2,000,000,000"),
        ({"num_labels": 2e9}, "num_labels is 2,000,000,000"),
        ({"text_config": {"num_labels": 2_000_000_000}}, "text_config.num_labels is 2,"),
    ],
    ids=["whole", "float", "nested"],
)
def test_too_many_labels_are_refused_before_a_config_is_built(
    tmp_path, monkeypatch, settings, cause
):
    monkeypatch.setattr(source, "AutoConfig", None)  # It would fill the memory with labels.
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llava", **settings}))
    message = f"{cause}.*\nFix: .*at most 1,000,000"
    with pytest.raises(BadInput, match=message):
        load_config(str(tmp_path))
    with pytest.raises(BadInput, match=message):
        load_config("llava", **settings)


@pytest.mark.parametrize(
    ("error", "reason"), [(MemoryError(), "out of memory"), (AssertionError(), "AssertionError")]
)
def test_an_error_without_words_still_gives_a_reason(monkeypatch, error, reason):
    monkeypatch.setattr(source.AutoConfig, "for_model", Mock(side_effect=error))
    with pytest.raises(BadInput, match=reason):
        load_config("llama")


def test_a_label_is_not_taken_for_a_count_of_layers():
    labels = {"id2label": {5000: "depth"}, "label2id": {"depth": 5000}}
    assert load_config("bert", **labels).label2id == {"depth": 5000}
