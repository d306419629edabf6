"""The folder that `save` writes, and its manifest. A save that is killed leaves one whole checkpoint there.

The new files are written in a hidden folder. Renaming that folder commits the save, and its files then move into
place. Whoever next opens the folder finishes any moves that are left.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxllm.formats.fields import Fields, is_inside, read_json

VERSION = 2  # The latest. Each format writes the one that it needs.
MANIFEST, _WRITING, _COMMITTED = "jaxllm.json", ".jaxllm-writing", ".jaxllm-committed"


def read_manifest(folder: Path) -> Fields | None:
    """The manifest of the last committed save, if `save` wrote this folder."""
    if (folder / _COMMITTED).exists():
        with _locked(folder):
            _move_in(folder)
    return _manifest(folder)


@contextmanager
def replacing(folder: Path, manifest: dict[str, Any]) -> Iterator[Path]:
    """Give a place to write files, which then replace those of the last save. Every process must enter."""
    staging = folder / _WRITING
    with ExitStack() as cleanup:

        def prepare() -> None:
            if folder.exists() and not folder.is_dir():
                raise ValueError(f"{folder} is a file. Save to a new or empty folder.")
            folder.mkdir(parents=True, exist_ok=True)
            cleanup.enter_context(_locked(folder))
            _move_in(folder)
            if not _manifest(folder) and {path.name for path in folder.iterdir()} - {_WRITING, ".DS_Store"}:
                raise ValueError(f"{folder} holds something that jaxllm did not save. Save to a new or empty folder.")
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            cleanup.callback(shutil.rmtree, staging, ignore_errors=True)

        on_first_process(prepare)
        yield staging
        on_first_process(lambda: _commit(folder, manifest))


def on_first_process(action: Callable[[], None]) -> None:
    """The other processes wait for it, and fail if it does."""
    if jax.process_count() == 1:
        return action()
    from jax.experimental.multihost_utils import broadcast_one_to_all

    done = False
    try:
        if jax.process_index() == 0:
            action()
        done = True
    finally:
        done = broadcast_one_to_all(np.array(done))
    if not done:
        raise ValueError("The save failed on process 0, whose error gives the cause.")


def _manifest(folder: Path) -> Fields | None:
    if not (folder / MANIFEST).exists():
        return None
    manifest = Fields(read_json(folder / MANIFEST))
    if not manifest.has("version") or not manifest.has("files"):
        raise ValueError(f"{folder / MANIFEST} is not a manifest that jaxllm wrote. Use another folder.")
    if (version := manifest.size("version")) > VERSION:
        raise ValueError(f"{folder} has format version {version}, and this jaxllm knows {VERSION}. Upgrade jaxllm.")
    for name in manifest.section("files"):
        if not is_inside(name):
            raise ValueError(f"{folder / MANIFEST} names {name!r:.80}, which is not a file inside its folder.")
    return manifest


def _files(folder: Path) -> Fields:
    return (_manifest(folder) or Fields()).section("files")


def _commit(folder: Path, manifest: dict[str, Any]) -> None:
    staging = folder / _WRITING
    paths = sorted(path for path in staging.rglob("*") if path.is_file())
    files = {path.relative_to(staging).as_posix(): path.stat().st_size for path in paths}
    for name in files.keys() - _files(folder).keys():
        if os.path.lexists(folder / name):
            raise ValueError(f"Saving would overwrite {folder / name}, which jaxllm did not write. Move it away.")
    _check_links(folder, [*files, *_files(folder)])
    (staging / MANIFEST).write_text(json.dumps(manifest | {"files": files}, indent=1))
    for path in *paths, staging / MANIFEST:
        with path.open("rb") as file:
            os.fsync(file.fileno())
    staging.rename(folder / _COMMITTED)
    _move_in(folder)


def _move_in(folder: Path) -> None:
    """Each step can be repeated, and the manifest moves last."""
    committed = folder / _COMMITTED
    if (committed / MANIFEST).exists():
        old, new = _files(folder), _files(committed)
        _check_links(folder, [*old, *new, *(f"{_COMMITTED}/{name}" for name in (*new, MANIFEST))])
        for name in old.keys() - new.keys():
            (folder / name).unlink(missing_ok=True)
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):  # It still holds files.
                    (folder / parent).rmdir()
        for name in *new, MANIFEST:
            if (committed / name).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (committed / name).replace(folder / name)
    shutil.rmtree(committed, ignore_errors=True)


def _check_links(folder: Path, names: list[str]) -> None:
    for parent in {(folder / name).parent for name in names}:
        if not parent.resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"{str(parent)!r} links to a place outside {folder}. Use a folder without such links.")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Saves to one folder take turns. The lock dies with its process."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems cannot lock a folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
