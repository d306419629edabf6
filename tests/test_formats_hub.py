"""Hub names, through the real client with a hub that lives in this process. No socket is opened."""

import hashlib
import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http, httpx

from jaxllm.formats import open_checkpoint, write_checkpoint
from jaxllm.formats.hub import fetch

FAMILIES = Path(__file__).parent / "fixtures" / "families"
COMMIT = "a" * 40
GGUFS = ["m-Q4_K_M.gguf", "m-Q4_K.gguf", "m-BF16.gguf", "m.f16.gguf", "mmproj-F16.gguf"]


class Hub:
    def __init__(self):
        self.files, self.requests, self.downloads, self.refusal, self.reachable = {}, 0, set(), None, True

    def holds(self, name):
        self.files = {path.name: path.read_bytes() for path in (FAMILIES / name).iterdir()}

    def __call__(self, request):
        self.requests += 1
        path, headers = request.url.path, {"X-Repo-Commit": COMMIT}
        if not self.reachable:
            raise huggingface_hub.errors.OfflineModeIsEnabled("no network")
        if self.refusal:
            return httpx.Response(404, headers={"X-Error-Code": self.refusal})
        if "/tree/" in path:
            listing = [
                {"type": "file", "path": n, "size": len(data), "oid": sha(data)} for n, data in self.files.items()
            ]
            return httpx.Response(200, json=listing)
        if "/resolve/" not in path:
            siblings = [{"rfilename": name} for name in self.files]
            return httpx.Response(200, json={"id": "owner/model", "sha": COMMIT, "siblings": siblings})
        name = path.split("/", 5)[5]
        if name not in self.files:
            return httpx.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        if request.method == "GET":
            self.downloads.add(name)
        return httpx.Response(200, headers=headers | {"ETag": sha(self.files[name])}, content=self.files[name])


def sha(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(hub)))
    yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


def test_only_the_needed_files_are_fetched(hub):
    hub.holds("llama")
    needed = set(hub.files) - {"reference.npz", "variants.json"}
    hub.files |= dict.fromkeys(["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "m.gguf"], b"x")
    assert open_checkpoint("owner/model").tokenizer.has_chat_template
    assert hub.downloads == needed


@pytest.mark.parametrize("name", ["llama", "mistral"])  # With a tokenizer; in shards and without one.
@pytest.mark.parametrize("revision", [None, "v2", COMMIT])
def test_a_cached_model_opens_silently_with_no_request(hub, capfd, name, revision):
    hub.holds(name)
    first = open_checkpoint("owner/model", revision)
    hub.requests = 0
    capfd.readouterr()
    assert open_checkpoint("owner/model", revision).config == first.config
    assert (hub.requests, *capfd.readouterr()) == (0, "", "")


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("mistral", "model-00002-of-00004.safetensors"),
        ("llama", "tokenizer.json"),
        ("llama", "tokenizer_config.json"),
        ("llama", "generation_config.json"),
    ],
)
def test_a_part_download_is_completed(hub, name, file):
    hub.holds(name)
    (fetch("owner/model", None) / file).unlink()
    assert (fetch("owner/model", None) / file).read_bytes() == hub.files[file]


def test_weights_cached_by_another_program_open_offline(hub, tmp_path):
    shutil.copytree(FAMILIES / "qwen2", tmp_path / "models--owner--model" / "snapshots" / COMMIT)
    hub.reachable = False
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
    assert (hub.downloads, hub.requests) == ({GGUFS[file]}, 0)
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


def test_a_single_gguf_needs_no_suffix(hub):
    hub.files = {"m.gguf": b"model", "mmproj.gguf": b"images"}
    fetch("owner/model", None)
    hub.requests = 0
    assert (fetch("owner/model", None).name, hub.requests) == ("m.gguf", 0)


@pytest.mark.parametrize(
    ("refusal", "message"),
    [("RepoNotFound", "neither a path nor a model"), ("GatedRepo", "HF_TOKEN"), ("RevisionNotFound", "no revision")],
)
def test_a_refusal_is_explained(hub, refusal, message):
    hub.refusal = refusal
    with pytest.raises(FileNotFoundError, match=message):
        open_checkpoint("owner/model")


def test_no_network_is_explained(hub):
    hub.reachable = False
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
