"""JAX's cache of compiled programs, which the commands turn on. It is the whole process's, so the library does not."""

import contextlib
import os
import re
from pathlib import Path

from jaxllm.folders import cache_folder

FOLDER_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")


def enable() -> None:
    """Call it before JAX is imported. The cache stays off where there is nowhere to write."""
    if FOLDER_VARIABLE in os.environ:
        return
    with contextlib.suppress(OSError):
        folder = cache_folder("xla")
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ[FOLDER_VARIABLE] = str(folder)
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def drop_unreadable(warning: Warning | str) -> bool:
    """If this is JAX's warning about a damaged entry, deletes the entry. Says whether it did.

    JAX writes an entry in place and never replaces one, so a full disk or a kill would leave it cut short for ever.
    JAX warns before it compiles, so the same run writes the entry again. The warning is all that JAX tells, and names
    only the function, so that function's entries for other shapes go too.
    """
    unreadable = _UNREADABLE.match(str(warning))
    if unreadable is None or FOLDER_VARIABLE not in os.environ:
        return False
    entries = list(Path(os.environ[FOLDER_VARIABLE]).glob(f"{unreadable[1]}-*-cache"))
    try:
        for entry in entries:
            entry.unlink(missing_ok=True)
    except OSError:
        return False
    return bool(entries)
