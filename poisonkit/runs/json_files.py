"""The versioned JSON documents in an output directory."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from poisonkit.errors import PoisonkitError
from poisonkit.filesystem import encode_json, write_atomically
from poisonkit.serialization import require_supported_version

FORMAT_VERSION = 1


def write_json(path: Path, document: Mapping[str, Any]) -> None:
    with write_atomically(path) as temporary:
        temporary.write_bytes(encode_json({"format_version": FORMAT_VERSION, **document}))


def read_json(path: Path) -> dict[str, Any]:
    with report_damaged_file(path):
        document = json.loads(path.read_bytes())
        require_supported_version(document.pop("format_version", 0), FORMAT_VERSION, path)
    return document


@contextmanager
def report_damaged_file(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, AttributeError, msgspec.ValidationError) as error:
        raise PoisonkitError(f"{path} is damaged ({error}). Delete it, and it will be written again.") from None
