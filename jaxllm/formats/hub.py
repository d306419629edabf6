"""Find a model of the Hugging Face hub in its cache, or download the files that it needs."""

import glob
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants

from jaxllm.formats.families import parse_config
from jaxllm.formats.fields import read_json
from jaxllm.formats.safetensors import INDEX, SINGLE, weight_files

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
# A model opens without these, but answers differently.
_EXPECTED = ["generation_config.json", "tokenizer.json", "tokenizer_config.json"]
_SMALL_FILES = [
    *_EXPECTED,
    "config.json",
    INDEX,
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]


def fetch(name: str, revision: str | None) -> Path:
    """The folder of `owner/repo`, or the GGUF file of `owner/repo[:type or file]`."""
    repo, _, choice = name.partition(":")
    root = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    ref = root / "refs" / (revision or "main")
    commit = ref.read_text().strip() if ref.is_file() else revision or "main"
    cached = _cached(root / "snapshots" / commit, choice)
    absent = root / ".no_exist" / commit  # Where the cache notes the files that the repository lacks.
    if cached and cached.is_file() and (choice or (absent / SINGLE).exists()):
        return cached
    # Another program may have fetched the weights alone.
    if cached and all((cached / file).exists() or (absent / file).exists() for file in _EXPECTED):
        return cached
    try:
        return _download(repo, choice, revision)
    except Exception as error:  # The client's errors share no base class, and change with its HTTP library.
        if type(error) is ValueError:
            raise
        if cached:
            return cached
        raise FileNotFoundError(_explain(error, repo, revision)) from error


def _cached(snapshot: Path, choice: str) -> Path | None:
    if not choice and (snapshot / "config.json").is_file():
        if all((snapshot / file).is_file() for file in weight_files(snapshot)):
            return snapshot
        if (snapshot / INDEX).is_file():
            return None
    matches = _ggufs((path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf")), choice)
    whole = len(matches) == 1 and all((snapshot / part).is_file() for part in _parts(matches[0]))
    return snapshot / matches[0] if whole else None


def _download(repo: str, choice: str, revision: str | None) -> Path:
    files = hub.list_repo_files(repo, revision=revision)

    def get(patterns: list[str], revision: str | None) -> Path:
        return Path(hub.snapshot_download(repo, revision=revision, allow_patterns=patterns))

    def note_absence(file: str) -> None:
        with suppress(hub.errors.EntryNotFoundError):
            hub.hf_hub_download(repo, file, revision=revision)

    if not choice and (SINGLE in files or INDEX in files):
        # The small files come first: an unsupported model is refused early, and cached weights imply the rest.
        folder = get(_SMALL_FILES, revision)
        parse_config(read_json(folder / "config.json"))
        for file in set(_EXPECTED) - set(files):
            note_absence(file)
        weights = [SINGLE] if SINGLE in files else weight_files(folder)
        return get([glob.escape(file) for file in weights], folder.name)

    every, matches = _ggufs(files, ""), _ggufs(files, choice)
    if not every:
        raise ValueError(f"{repo} has no {'' if choice else 'safetensors or '}GGUF weights. Pick another repository.")
    if len(matches) != 1:
        listing = ", ".join(map(repr, matches or every))
        raise ValueError(f"Name one of the GGUF files of {repo}, as {repo}:FILE or by its type: {listing}.")
    if not choice:  # Tells a repository of one file from one of which a single file is cached.
        note_absence(SINGLE)
    return get([glob.escape(part) for part in _parts(matches[0])], revision) / matches[0]


def _ggufs(files: Iterable[str], choice: str) -> list[str]:
    """The language models among `files` that `choice` names, by file name or by type. A split one is its first part."""
    models = sorted({_parts(file)[0] for file in files if file.endswith(".gguf") and "mmproj" not in file.lower()})
    if _parts(choice)[0] in models:
        return _parts(choice)[:1]
    ending = re.compile(rf"(^|[-._/]){re.escape(choice.removesuffix('.gguf'))}\.gguf$", re.IGNORECASE)
    return [file for file in models if not choice or ending.search(_PART.sub(".gguf", file))]


def _parts(file: str) -> list[str]:
    split = _PART.search(file)
    numbers = range(1, int(split[1]) + 1) if split else ()
    return [_PART.sub(rf"-{number:05}-of-\1.gguf", file) for number in numbers] or [file]


def _explain(error: Exception, repo: str, revision: str | None) -> str:
    if isinstance(error, hub.errors.GatedRepoError):
        return f"{repo} is gated. Accept its terms on its hub page, then run `hf auth login` or set HF_TOKEN."
    if isinstance(error, hub.errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision!r}. Name one of its branches, tags or commits."
    if isinstance(error, hub.errors.RepositoryNotFoundError | hub.errors.HFValidationError):
        return f"{repo} is neither a path nor a model on the hub. Check the name, or run `hf auth login` if private."
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"{repo} is neither a path nor a cached model, and downloading it failed: {reason}"
