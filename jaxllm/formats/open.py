"""Tell which format a source is, and open it."""

import re
from os import PathLike
from pathlib import Path

from jaxllm.formats.adapters import refuse_peft_files
from jaxllm.formats.checkpoint import Checkpoint
from jaxllm.formats.hf import open_hf
from jaxllm.formats.saved import read_manifest
from jaxllm.formats.ulm import is_ulm, open_ulm

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:.+|(?<!\.gguf)(?<!\.safetensors))")


def open_checkpoint(source: str | PathLike, revision: str | None = None, max_context: int | None = None) -> Checkpoint:
    """Open a hub name, a folder or a GGUF file. `max_context` is the context of a format that stores none."""
    if not isinstance(source, str | PathLike) or source == "":
        raise ValueError(f"A model's source is a hub name or a path, not {source!r:.80}.")
    path = local_path(source)
    if not path.exists():
        if not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
            raise FileNotFoundError(f"{source} does not exist. Give a folder, a GGUF file or a hub name.")
        from jaxllm.formats.hub import fetch

        path = fetch(source, revision)
    elif revision is not None:
        raise ValueError(f"{source} is a local path, which has no revisions. Leave out revision={revision!r}.")

    if path.is_file():
        return _open_file(path)
    refuse_peft_files(source, (file.name for file in path.iterdir()))
    manifest = read_manifest(path)
    if manifest and manifest.get("format") != "hf":
        from jaxllm.formats.orbax import open_orbax

        return open_orbax(path, manifest)
    if (path / "config.json").exists():
        return open_hf(path)
    if is_ulm(path):
        return open_ulm(path, max_context)
    ggufs = sorted(file.name for file in path.glob("*.gguf"))
    if len(ggufs) == 1:
        return _open_file(path / ggufs[0])
    if ggufs:
        raise ValueError(f"{source} holds several GGUF files. Give the path of one: {', '.join(map(repr, ggufs))}.")
    raise FileNotFoundError(f"{source} holds no model: no config.json, jaxllm.json, GGUF file or ULM weights.")


def local_path(name: str | PathLike) -> Path:
    if re.match(r"[a-z]\w+:/", str(name)):  # `Path` would take the scheme for a folder.
        raise ValueError(
            f"{name} is a URL. Give a local path, such as that of a mounted bucket, or a hub name to load."
        )
    return Path(name).expanduser().absolute()


def _open_file(path: Path) -> Checkpoint:
    if path.suffix in (".safetensors", ".json"):
        raise ValueError(f"{path} is only a part of a model. Give its folder instead.")
    from jaxllm.formats.gguf import open_gguf

    return open_gguf(path)
