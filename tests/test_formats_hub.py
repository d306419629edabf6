"""Hub names, through the real client and a small hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

from jaxllm.formats import open_checkpoint, write_checkpoint
from jaxllm.formats.hub import fetch

FAMILIES = Path(__file__).parent / "fixtures" / "families"
COMMIT, NEXT_COMMIT = "a" * 40, "b" * 40
GGUFS = ["m-Q4_K_M.gguf", "m-Q4_K.gguf", "m-BF16.gguf", "m.f16.gguf", "mmproj-F16.gguf"]
VOCABULARIES = {"vocab.json", "merges.txt", "tokenizer.model"}


class Hub(ThreadingHTTPServer):
    """Has one repository, in which every revision is `commit`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.commit = {}, COMMIT
        self.requests, self.downloads = 0, set()
        self.refusal, self.broken_file, self.stalls = None, None, False
        self.closing = threading.Event()

    def holds(self, name):
        self.files = {path.name: path.read_bytes() for path in (FAMILIES / name).iterdir()}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        if hub.stalls:
            return hub.closing.wait()
        if hub.refusal:
            return self.answer(404, {"X-Error-Code": hub.refusal})
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in hub.files]
            info = {"id": "owner/model", "sha": hub.commit, "siblings": siblings}
            return self.answer(200, {}, json.dumps(info).encode())
        name = path.split("/", 5)[5]
        if name == hub.broken_file:
            return self.answer(403, {})
        if name not in hub.files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            hub.downloads.add(name)
        return self.answer(200, {"ETag": hashlib.sha1(hub.files[name]).hexdigest()}, hub.files[name])

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": self.server.commit, "Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        # The client reads HF_ENDPOINT and the other variables once, when it is imported.
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(huggingface_hub.model_info.__self__, "endpoint", endpoint)
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.closing.set()
        hub.shutdown()
    huggingface_hub.close_session()


@pytest.fixture
def go_offline(hub, monkeypatch):
    def switch():
        hub.requests = 0
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    return switch


def test_only_the_needed_files_are_fetched(hub):
    hub.holds("llama")
    needed = set(hub.files) - {"reference.npz", "variants.json"}
    hub.files |= dict.fromkeys(["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "m.gguf"], b"x")
    hub.files |= dict.fromkeys(VOCABULARIES, b"x")
    assert open_checkpoint("owner/model").tokenizer.has_chat_template
    assert hub.downloads == needed


def test_without_tokenizer_json_the_older_files_are_fetched(hub):
    hub.holds("qwen2")
    older = VOCABULARIES | {"added_tokens.json", "additional_chat_templates/tool_use.jinja"}
    hub.files |= {name: name.encode() for name in older}
    fetch("owner/model", None)
    assert older < hub.downloads


def test_the_config_may_name_the_weights(hub):
    hub.holds("qwen2")
    config = json.loads(hub.files["config.json"]) | {"transformers_weights": "tuned.safetensors"}
    hub.files |= {"config.json": json.dumps(config).encode(), "tuned.safetensors": hub.files["model.safetensors"]}
    hub.files["model.safetensors"] = b"x"
    assert open_checkpoint("owner/model").config.family == "qwen2"
    assert "model.safetensors" not in hub.downloads


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["llama", "mistral"])  # With a tokenizer; in shards and without one.
@pytest.mark.parametrize("revision", [None, "v2", COMMIT])
def test_a_cached_model_opens_silently_with_one_request_or_offline_with_none(hub, go_offline, capfd, name, revision):
    hub.holds(name)
    first = open_checkpoint("owner/model", revision)
    hub.requests = 0
    capfd.readouterr()
    assert open_checkpoint("owner/model", revision).config == first.config
    assert hub.requests == 1
    go_offline()
    assert open_checkpoint("owner/model", revision).config == first.config
    assert (hub.requests, *capfd.readouterr()) == (0, "", "")


@pytest.mark.parametrize("name", ["owner/model", "owner/model:Q8_0"])
def test_a_push_is_followed_and_an_interrupted_update_keeps_the_old_model(hub, go_offline, name):
    def weights():
        path = fetch(name, None)
        return (path if path.is_file() else path / file).read_bytes()

    hub.holds("qwen2")
    file = "m-Q8_0.gguf" if ":" in name else "model.safetensors"
    hub.files[file] = b"old"
    assert weights() == b"old"
    hub.commit, hub.files[file], hub.broken_file = NEXT_COMMIT, b"new", file
    with pytest.raises(FileNotFoundError, match="downloading it failed"):
        weights()
    hub.refusal = "RepoNotFound"
    with pytest.warns(UserWarning, match="opens from the cache"):
        assert weights() == b"old"
    hub.refusal = hub.broken_file = None
    assert weights() == b"new"
    go_offline()
    assert weights() == b"new"


def test_a_hub_that_stalls_is_given_up_after_the_clients_timeout(hub, monkeypatch):
    hub.holds("qwen2")
    folder = fetch("owner/model", None)
    hub.stalls, hub.requests = True, 0
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    with pytest.warns(UserWarning, match="opens from the cache.*timed out"):
        assert fetch("owner/model", None) == folder
    with pytest.raises(FileNotFoundError, match="timed out"):
        fetch("owner/other", None)
    assert hub.requests <= 2


@pytest.mark.parametrize("base", [True, False])
def test_an_adapter_is_refused_before_anything_is_fetched(hub, base):
    if base:
        hub.holds("qwen2")
    hub.files |= {"adapter_config.json": b"{}", "adapter_model.safetensors": b"x"}
    with pytest.raises(ValueError, match="owner/model holds a peft adapter"):
        open_checkpoint("owner/model")
    assert not hub.downloads


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("mistral", "model-00002-of-00004.safetensors"),
        ("llama", "tokenizer.json"),
        ("llama", "tokenizer_config.json"),
        ("llama", "generation_config.json"),
        ("llama", "chat_template.jinja"),
    ],
)
def test_a_part_download_is_completed(hub, name, file):
    hub.holds(name)
    (fetch("owner/model", None) / file).unlink()
    assert (fetch("owner/model", None) / file).read_bytes() == hub.files[file]


def test_weights_cached_by_another_program_open_offline(go_offline, tmp_path):
    shutil.copytree(FAMILIES / "qwen2", tmp_path / "models--owner--model" / "snapshots" / COMMIT)
    go_offline()
    assert open_checkpoint("owner/model", COMMIT).config.family == "qwen2"


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    hub.files = {"config.json": json.dumps({"model_type": "mamba"}).encode(), "model.safetensors": b"x"}
    with pytest.raises(ValueError, match="mamba"):
        open_checkpoint("owner/model")
    assert hub.downloads == {"config.json"}


@pytest.mark.parametrize(("choice", "file"), [("q4_k_m", 0), ("Q4_K", 1), ("m-BF16.gguf", 2), ("F16", 3)])
def test_a_gguf_is_chosen_by_type_or_name(hub, choice, file):
    hub.files = {name: name.encode() for name in GGUFS}
    assert fetch(f"owner/model:{choice}", None).name == GGUFS[file]
    hub.requests = 0
    assert fetch(f"owner/model:{choice}", None).read_text() == GGUFS[file]
    assert (hub.downloads, hub.requests) == ({GGUFS[file]}, 1)
    for unclear in "owner/model", "owner/model:Q2_K":
        with pytest.raises(ValueError, match=r"m-BF16.gguf.*m-Q4_K_M.gguf"):
            fetch(unclear, None)


def test_every_part_of_a_split_gguf_is_fetched(hub):
    parts = ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"]
    hub.files = {name: name.encode() for name in [*GGUFS, *parts]}
    first = fetch("owner/model:Q8_0", None)
    assert (first.name, hub.downloads) == (parts[0], set(parts))
    first.with_name(parts[1]).unlink()
    assert fetch(f"owner/model:{parts[1]}", None) == first and first.with_name(parts[1]).exists()


def test_a_single_gguf_needs_no_suffix(hub, go_offline):
    hub.files = {"m.gguf": b"model", "mmproj.gguf": b"images"}
    fetch("owner/model", None)
    hub.requests = 0
    assert (fetch("owner/model", None).name, hub.requests) == ("m.gguf", 1)
    go_offline()
    assert fetch("owner/model", None).name == "m.gguf"


def test_offline_the_one_cached_gguf_of_many_is_not_taken_for_the_only_one(hub, go_offline):
    hub.files = {name: name.encode() for name in GGUFS}
    path = fetch("owner/model:F16", None)
    go_offline()
    assert fetch("owner/model:F16", None) == path
    with pytest.raises(ValueError, match="Name one of the GGUF files"):
        fetch("owner/model", None)
    with pytest.raises(FileNotFoundError, match="offline"):
        fetch("owner/model:Q4_K", None)


def test_offline_a_missing_shard_is_explained(hub, go_offline):
    hub.holds("mistral")
    (fetch("owner/model", None) / "model-00002-of-00004.safetensors").unlink()
    go_offline()
    with pytest.raises(FileNotFoundError, match=r"nor a cached model.*offline"):
        fetch("owner/model", None)


@pytest.mark.parametrize(
    ("refusal", "message"),
    [("RepoNotFound", "neither a path nor a model"), ("GatedRepo", "HF_TOKEN"), ("RevisionNotFound", "no revision")],
)
def test_a_refusal_is_explained(hub, refusal, message):
    hub.refusal = refusal
    with pytest.raises(FileNotFoundError, match=message):
        open_checkpoint("owner/model")


def test_no_network_is_explained(go_offline):
    go_offline()
    with pytest.raises(FileNotFoundError, match=r"owner/model.*downloading it failed"):
        open_checkpoint("owner/model")


@pytest.mark.parametrize("source", ["./nothing", "/no/such", "a/b/c", "models/m.gguf", Path("owner/model")])
def test_a_missing_path_is_not_sent_to_the_hub(hub, source):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        open_checkpoint(source)
    assert hub.requests == 0


@pytest.mark.parametrize("url", ["gs://bucket/model", Path("s3://bucket/model")])
def test_a_url_is_neither_a_hub_name_nor_a_folder_to_make(hub, tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for call in open_checkpoint, lambda folder: write_checkpoint(open_checkpoint(FAMILIES / "qwen2"), folder, "hf"):
        with pytest.raises(ValueError, match="is a URL"):
            call(url)
    assert not hub.requests and not any(tmp_path.iterdir())
