"""Find a model on the Hugging Face hub, and download those of its files that the cache lacks."""

import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors

from jaxllm.formats.adapters import refuse_peft_files
from jaxllm.formats.families import parse_config
from jaxllm.formats.fields import read_json
from jaxllm.formats.safetensors import INDEX, SINGLE, weight_files, weights_entry

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_SETTINGS = {
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
}
_VOCABULARIES = {"vocab.json", "merges.txt", "tekken.json", "tokenizer.model"}  # tokenizer.json holds what these do.
_NAMED_TEMPLATE = re.compile(r"additional_chat_templates/[^/]+\.jinja")


@dataclass(frozen=True)
class _Snapshot:
    """One commit of a repository. When the hub is out of reach, `files` are only those in the cache."""

    repo: str
    commit: str
    files: set[str]
    online: bool

    def get(self, file: str) -> Path:
        """Makes no request for a file that is cached."""
        return Path(hub.hf_hub_download(self.repo, file, revision=self.commit, local_files_only=not self.online))


def fetch(name: str, revision: str | None) -> Path:
    """The folder of `owner/repo`, or the GGUF file of `owner/repo[:type or file]`."""
    repo, _, choice = name.partition(":")
    try:
        return _fetch(repo, choice, revision)
    except Exception as error:  # The client's errors share no base class, and change with its HTTP library.
        if type(error) is ValueError:
            raise
        raise FileNotFoundError(_explain(error, repo, revision)) from error


def _fetch(repo: str, choice: str, revision: str | None) -> Path:
    try:
        # The only request when the model is cached. Without a timeout, the client would wait for ever.
        info = hub.model_info(repo, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except errors.RevisionNotFoundError:
        raise
    except Exception as error:
        path = _from_cache(repo, choice, revision)
        if path is None:
            raise
        if not isinstance(error, errors.OfflineModeIsEnabled):
            warnings.warn(f"{repo} opens from the cache, as the hub did not list it: {_reason(error)}", stacklevel=1)
        return path

    snapshot = _Snapshot(repo, str(info.sha), {file.rfilename for file in info.siblings or ()}, online=True)
    file = _get_model(snapshot, choice)
    path = snapshot.get(file)
    # Asking by branch records the branch's commit for offline use. That comes last, so that an update which is
    # interrupted leaves the earlier model in use.
    if hub.try_to_load_from_cache(repo, file, revision=revision) != str(path):
        hub.hf_hub_download(repo, file, revision=revision)
    return _source(path)


def _from_cache(repo: str, choice: str, revision: str | None) -> Path | None:
    try:
        folder = Path(hub.snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True))
        files = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
        snapshot = _Snapshot(repo, folder.name, files, online=False)
        return _source(snapshot.get(_get_model(snapshot, choice)))
    except errors.LocalEntryNotFoundError:
        return None


def _source(main_file: Path) -> Path:
    return main_file if main_file.suffix == ".gguf" else main_file.parent


def _get_model(snapshot: _Snapshot, choice: str) -> str:
    """Get all of the model's files, and name the main one: `config.json`, or the first part of a GGUF model."""
    if choice:
        return _get_gguf(snapshot, choice)
    refuse_peft_files(snapshot.repo, snapshot.files)
    if _ggufs(snapshot.files, "") and snapshot.files.isdisjoint([SINGLE, INDEX]):
        return _get_only_gguf(snapshot)
    return _get_folder(snapshot)


def _get_folder(snapshot: _Snapshot) -> str:
    files = snapshot.files
    if "config.json" not in files or not any(file.endswith(".safetensors") for file in files):
        raise _lack(snapshot, f"{snapshot.repo} has no safetensors model or GGUF weights. Pick another repository.")
    config_file = snapshot.get("config.json")
    hf_config = read_json(config_file)
    parse_config(hf_config)  # An unsupported model is refused before its weights are fetched.

    wanted = _SETTINGS if "tokenizer.json" in files else _SETTINGS | _VOCABULARIES
    for file in sorted(files):
        if file in wanted or _NAMED_TEMPLATE.fullmatch(file):
            snapshot.get(file)
    entry = weights_entry(hf_config, files)
    snapshot.get(entry)
    for file in weight_files(config_file.parent, entry):
        snapshot.get(file)
    return "config.json"


def _get_only_gguf(snapshot: _Snapshot) -> str:
    """Offline, one cached file may be one of many. The cache's note that safetensors are absent marks an only one."""
    noted = hub.try_to_load_from_cache(snapshot.repo, SINGLE, revision=snapshot.commit) is not None
    if not noted and not snapshot.online:
        raise ValueError(_ask_for_choice(snapshot.repo, _ggufs(snapshot.files, "")))
    file = _get_gguf(snapshot, "")
    if not noted:
        with suppress(errors.EntryNotFoundError):
            snapshot.get(SINGLE)
    return file


def _get_gguf(snapshot: _Snapshot, choice: str) -> str:
    every, matches = _ggufs(snapshot.files, ""), _ggufs(snapshot.files, choice)
    if not every:
        raise _lack(snapshot, f"{snapshot.repo} has no GGUF weights. Pick another repository.")
    if len(matches) != 1:
        raise _lack(snapshot, _ask_for_choice(snapshot.repo, matches or every))
    for part in _parts(matches[0]):
        snapshot.get(part)
    return matches[0]


def _ask_for_choice(repo: str, files: list[str]) -> str:
    return f"Name one of the GGUF files of {repo}, as {repo}:FILE or by its type: {', '.join(map(repr, files))}."


def _lack(snapshot: _Snapshot, message: str) -> Exception:
    """What the cache lacks, the repository may still have."""
    return ValueError(message) if snapshot.online else errors.LocalEntryNotFoundError(message)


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
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Accept its terms on its hub page, then run `hf auth login` or set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision!r}. Name one of its branches, tags or commits."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f"{repo} is neither a path nor a model on the hub. Check the name, or run `hf auth login` if private."
    return f"{repo} is neither a path nor a cached model, and downloading it failed: {_reason(error)}"


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
