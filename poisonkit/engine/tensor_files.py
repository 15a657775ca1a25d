"""Safetensors files with their kind and format version in the metadata."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from poisonkit.errors import PoisonkitError
from poisonkit.filesystem import write_atomically
from poisonkit.serialization import require_supported_version

# Policy format 2 allows float64 scaling, an infinite `state_scale` and `reward_factor`. Format 1 is a subset of it.
FORMAT_VERSIONS = {"policy": 2, "checkpoint": 1}
MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format


def write_tensors(path: Path, kind: str, tensors: Mapping[str, Tensor], details: Mapping[str, Any]) -> None:
    header = json.dumps({"kind": kind, "format_version": FORMAT_VERSIONS[kind], **details})
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with write_atomically(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(plain, {"poisonkit": header}))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not path.is_file():
        raise PoisonkitError(f"There is no file {path}. Give the path of a {kind} file (.safetensors).")
    try:
        details = json.loads(_read_header(path)["__metadata__"]["poisonkit"])
        found, version = details.pop("kind"), int(details.pop("format_version"))
        tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load(path.read_bytes()).items()}
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError, AttributeError, RecursionError) as error:
        if path.suffix != ".safetensors":
            raise PoisonkitError(f"{path} is not a {kind}. Give the path of a {kind} file (.safetensors).") from None
        remedy = "If it belongs to a run, delete it and repeat the command."
        raise PoisonkitError(f"{path} is damaged, or not a {kind} that poisonkit wrote ({error}). {remedy}") from None
    if found != kind:
        raise PoisonkitError(f"{path} holds a {found}, not a {kind}.")
    require_supported_version(version, FORMAT_VERSIONS[kind], path)
    return tensors, details


def _read_header(path: Path) -> dict[str, Any]:
    """`safetensors.safe_open` rejects a path that is not UTF-8, and `safetensors.torch.load` omits the metadata."""
    with path.open("rb") as file:
        byte_count = int.from_bytes(file.read(8), "little")
        return json.loads(file.read(min(byte_count, MAX_HEADER_BYTES)))
