"""Recognises poisonkit's earlier output by its content: `--force` replaces nothing else.

Each function may raise on a file of another format, which `check_output` treats as False.
"""

import json
from pathlib import Path

from poisonkit.data.formats.npz import list_archive_keys
from poisonkit.data.limits import MAX_RECORD_BYTES


def is_own_truth(path: Path) -> bool:
    return "truth_version" in list_archive_keys(path)


def is_own_scores(path: Path) -> bool:
    return {"combined", "flagged"} <= list_archive_keys(path)


def is_own_page(path: Path) -> bool:
    with path.open("rb") as stream:
        stream.seek(max(0, path.stat().st_size - 200))
        return b"<footer>poisonkit " in stream.read()


def is_own_critic(path: Path) -> bool:
    with path.open("rb") as stream:
        header_size = min(int.from_bytes(stream.read(8), "little"), MAX_RECORD_BYTES)
        details = json.loads(json.loads(stream.read(header_size))["__metadata__"]["poisonkit"])
    return "states" in details["record"]
