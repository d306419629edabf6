"""The file that `/save` writes and `/load` reads: a chat's messages and settings, as JSON."""

import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxllm.cli.console import parse_json, read_text
from jaxllm.text.messages import checked_messages

FORMAT, VERSION = "jaxllm-chat", 1


@dataclass(frozen=True)
class SavedChat:
    messages: list[dict[str, Any]]
    settings: dict[str, Any]


def write_chat(path: Path, chat: SavedChat) -> None:
    """The file is replaced in one step, so a full disk leaves the earlier one whole. Only its owner can read it."""
    content = {"format": FORMAT, "version": VERSION, "settings": chat.settings, "messages": chat.messages}
    if not path.parent.is_dir():
        raise ValueError(f"there is no folder {path.parent}; make it first")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.touch(0o600)
        draft.write_text(json.dumps(content, ensure_ascii=False, indent=2) + "\n", encoding="utf-8")
        os.replace(draft, path)


def read_chat(path: Path) -> SavedChat:
    match parse_json(read_text(path), str(path)):
        case {"format": str(name), "version": int(version)} if name == FORMAT and version > VERSION:
            raise ValueError(f"{path} comes from a newer jaxllm; upgrade")
        case {"format": str(name), "version": 1, "messages": list(messages), "settings": dict(settings)} if (
            name == FORMAT
        ):
            if messages:
                checked_messages(messages)
            return SavedChat(messages, settings)
    raise ValueError(f"{path} is not a chat that /save wrote")
