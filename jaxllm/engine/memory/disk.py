"""Prefixes on disk, one file for each page of each group of layers.

A file is named by a digest of the model and of all tokens up to its page's end, so only the same prefix of the same
model finds it. It holds `HEADER` and then the page's part of each array, as the back end lays them out.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import re
import stat
import struct
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxllm.cache.state import PageFormat
from jaxllm.config import PAGE
from jaxllm.engine.memory.manager import PageManager, reusable_length
from jaxllm.engine.memory.pool import PAGES_A_CALL, PagePool
from jaxllm.engine.sequence import Page, Sequence
from jaxllm.formats.config_json import config_to_json
from jaxllm.host import cores
from jaxllm.model.params import Params

VERSION = 1
MAGIC = b"jaxllmKV"
HEADER = struct.Struct("<8sII32s16x")  # The magic, the version, a CRC-32 of what follows, and the file's own digest.
DEFAULT_MAX_BYTES = 10 * 10**9
OWN_FILES = re.compile(r"[0-9a-f]{64}\.kv(\.\w+)?")  # Entries, and those that were left half written.


class PromptCache:
    """A failure to read or write costs only the time to compute again, so none is reported."""

    def __init__(self, folder: Path, max_bytes: int | None, params: Params) -> None:
        self._folder = _private_folder(folder)
        self._max_bytes = max_bytes or DEFAULT_MAX_BYTES
        self._model = _fingerprint(params)
        self._bytes_until_scan = 0

    def restore(
        self, sequence: Sequence, pages: PageManager, shard: int, pool: PagePool, grow: Callable[[], None]
    ) -> None:
        """Bring into the prefix tree what the disk has of a sequence, if that is more than the tree has."""
        if not pages.config.reuses_prefixes:
            return
        in_memory, path, *_ = pages.cached_prefix(sequence)
        digests = self._digests(sequence, reusable_length(sequence), len(pages.config.groups))

        def has_page(group: int, column: int) -> bool:
            in_tree = column < min(in_memory // PAGE, len(path)) and group in path[column].pages
            return in_tree or os.path.exists(self._path(digests[column][group]))

        def fill(columns: dict[Page, int]) -> list[Page]:
            grow()
            return self._load({page: digests[column][page.group] for page, column in columns.items()}, shard, pool)

        length, state_group = pages.usable_length(len(digests) * PAGE, has_page), pages.config.state_group
        while length and state_group is not None and not has_page(state_group, length // PAGE - 1):
            length = pages.usable_length(length - PAGE, has_page)
        if length > in_memory:
            pages.import_prefix(sequence, length, fill)
            self._touch(digests)

    def save(self, sequence: Sequence, pages: PageManager, shard: int, pool: PagePool) -> None:
        """Write the full pages of a sequence that the prefix tree keeps and the disk lacks."""
        path, length = pages.tree.match(sequence.identity, sequence.tokens[: sequence.computed])
        column_bytes = sum(group.page_bytes for group in pages.config.paged_groups if not group.window) + HEADER.size
        length = min(length, self._max_bytes // column_bytes * PAGE)  # Later pages would be evicted at once.
        digests = self._digests(sequence, length, len(pages.config.groups))
        kept = {
            page: own[group] for node, own in zip(path, digests, strict=False) for group, page in node.pages.items()
        }
        if pages.config.state_group is not None:  # A state's digest is that of the page which ends where it is.
            states = pages.tree.states(sequence.identity, sequence.tokens[:length])
            kept |= {page: digests[at // PAGE - 1][page.group] for at, page in states.items() if at % PAGE == 0}
        missing = {page: digest for page, digest in kept.items() if not os.path.exists(self._path(digest))}
        for group, chunk in _in_calls(missing):
            parts = pool.read(shard, group, [page.number for page in chunk])
            for row, page in enumerate(chunk):
                self._write(missing[page], [part[row] for part in parts])
        self._touch(digests)
        if self._bytes_until_scan < 0:
            self._evict()

    def _load(self, digests: dict[Page, bytes], shard: int, pool: PagePool) -> list[Page]:
        loaded, buffers = [], {}
        with ThreadPoolExecutor(cores()) as readers:
            for group, chunk in _in_calls(digests):
                if group not in buffers:
                    shapes = pool.page_shapes(group)
                    buffers[group] = [np.zeros((PAGES_A_CALL, *one.shape), one.dtype) for one in shapes]
                rows = [[part[row] for part in buffers[group]] for row in range(len(chunk))]
                whole = list(readers.map(self._read, [digests[page] for page in chunk], rows))
                pool.write(shard, group, [page.number for page in chunk], buffers[group])
                loaded += itertools.compress(chunk, whole)
        return loaded

    def _read(self, digest: bytes, parts: list[np.ndarray]) -> bool:
        """Fill `parts`, and give whether the entry was whole. A damaged one is removed, to be written again."""
        with contextlib.suppress(OSError):
            with self._path(digest).open("rb", buffering=0) as file:
                header = file.read(HEADER.size)
                filled = all([file.readinto(part.data.cast("B")) == part.nbytes for part in parts])
            if filled and header == _header(digest, parts):
                return True
            self._path(digest).unlink()
        for part in parts:  # The page will be used again, and attention relies on values that are finite.
            part.fill(0)
        return False

    def _write(self, digest: bytes, parts: list[np.ndarray]) -> None:
        """Under another name first, so that no process sees a part of it. Only its owner can read such a file."""
        path = self._path(digest)
        with contextlib.suppress(OSError):
            descriptor, name = tempfile.mkstemp(dir=self._folder, prefix=f"{path.name}.")
            try:
                with open(descriptor, "wb") as file:
                    file.write(_header(digest, parts))
                    file.writelines(part.data for part in parts)
                os.replace(name, path)
            finally:
                Path(name).unlink(missing_ok=True)
        self._bytes_until_scan -= HEADER.size + sum(part.nbytes for part in parts)

    def _touch(self, digests: list[list[bytes]]) -> None:
        """Later pages look a little older, so that a prefix is evicted from its end."""
        now = time.time_ns()
        for column, own in enumerate(digests):
            for digest in own:
                with contextlib.suppress(OSError):
                    os.utime(self._path(digest), ns=(now, now - 1000 * column))

    def _evict(self) -> None:
        """Remove the least recently used entries until the rest fit. No other file is touched."""
        entries = []
        with contextlib.suppress(OSError):
            for entry in os.scandir(self._folder):
                with contextlib.suppress(OSError):  # Another process may have removed it.
                    if OWN_FILES.fullmatch(entry.name):
                        entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        total = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if total > self._max_bytes:
                total -= size
                with contextlib.suppress(OSError):
                    os.unlink(path)
        # Other processes fill the folder too, so it is counted again well before this one could have filled it.
        self._bytes_until_scan = min(self._max_bytes - total, self._max_bytes // 64)

    def _digests(self, sequence: Sequence, length: int, groups: int) -> list[list[bytes]]:
        """For each full page of the first `length` tokens, a digest for each group."""
        prefix, digests = hashlib.sha256(self._model + bytes([sequence.long_rope])), []
        if sequence.owner is not None:  # As a model of its own, so that no tokens of anyone else's give these digests.
            prefix = hashlib.sha256(hashlib.sha256(prefix.digest() + sequence.owner.encode()).digest() + b"owner")
        tokens = np.array(sequence.tokens[: length // PAGE * PAGE], "<i4").reshape(-1, PAGE)
        for page in tokens:
            prefix.update(page.data)
            digests.append([hashlib.sha256(prefix.digest() + str(group).encode()).digest() for group in range(groups)])
        return digests

    def _path(self, digest: bytes) -> Path:
        return self._folder / f"{digest.hex()}.kv"


def _in_calls(pages: dict[Page, Any]) -> Iterator[tuple[int, list[Page]]]:
    for group in sorted({page.group for page in pages}):
        own = [page for page in pages if page.group == group]
        yield from ((group, own[first : first + PAGES_A_CALL]) for first in range(0, len(own), PAGES_A_CALL))


def _header(digest: bytes, parts: list[np.ndarray]) -> bytes:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part.data, checksum)
    return HEADER.pack(MAGIC, VERSION, checksum, digest)


def _private_folder(folder: Path) -> Path:
    if jax.process_count() > 1:
        raise ValueError("prompt_cache does not work with several processes on one mesh, whose disks could differ")
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"prompt_cache is {folder}, which is a file; give a folder")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_mode & stat.S_IWOTH:
        raise ValueError(f"any user could put entries in {folder}; give prompt_cache a folder of your own")
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        raise ValueError(f"prompt_cache is {folder}, which cannot be read and written; give another folder")
    return folder


def _fingerprint(params: Params) -> bytes:
    """A digest of all that keys and values depend on, every weight included."""
    config = config_to_json(dataclasses.replace(params.config, eos_ids=(), token_limit=None))
    page_format, backend = PageFormat.of(params), params.backend
    facts = [VERSION, config, page_format.dtype, page_format.layout, backend.linear.name, backend.attend.name]

    def digest(leaf: jax.Array) -> bytes:
        values = np.ascontiguousarray(leaf)
        own = hashlib.sha256(f"{values.dtype}{values.shape}".encode())
        own.update(values.view(np.uint8).data)
        return own.digest()

    with ThreadPoolExecutor(cores()) as threads:
        weights = b"".join(threads.map(digest, jax.tree.leaves(params)))
    weights += b"".join(table.identity() for table in params.tables)
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode() + weights).digest()
