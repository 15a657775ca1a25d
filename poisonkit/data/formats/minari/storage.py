"""The metadata of a Minari directory, read without letting it import or run anything.

`minari.load_dataset` and `MinariStorage.read` call `gymnasium.make` on a stored entry point when the metadata has no
spaces, and decode every image. So the files are read directly.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from poisonkit.data import limits
from poisonkit.data.categories import MAX_CATEGORIES
from poisonkit.data.formats.episodic.store import COPY_RECORD_KEYS, is_image
from poisonkit.data.read_errors import translate_read_errors
from poisonkit.data.records import TASK_KEY
from poisonkit.errors import PoisonkitError
from poisonkit.sim.env_config import EnvConfig, parse_env_spec

# In a copy whose two state fields differ in dtype: Minari stores each state once, in the wider one.
STATE_DTYPES_KEY = "poisonkit_state_dtypes"
MINARI_ID = re.compile(r"([-\w]+/)*[-\w]+-v\d+")
METADATA_FILE = "data/metadata.json"
HDF5_FILE = "data/main_data.hdf5"
DATA_FORMATS = ("hdf5", "arrow", "parquet")


def get_minari_root() -> Path:
    """Return Minari's root directory. minari's own function would also create it."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")


def is_minari_id(name: str) -> bool:
    """Whether `name`, which is no existing path, has a namespace or lies in Minari's root. D4RL's ids do neither."""
    return bool(MINARI_ID.fullmatch(name)) and ("/" in name or (get_minari_root() / name).is_dir())


def get_metadata_path(directory: Path) -> Path:
    return directory / METADATA_FILE


def read_metadata(directory: Path) -> dict[str, Any]:
    path = get_metadata_path(directory)
    if not path.is_file():
        raise PoisonkitError(f"{directory} has no {METADATA_FILE}. Download or copy the dataset again.")
    with translate_read_errors(path):
        limits.require_at_most(path.stat().st_size, limits.MAX_RECORD_BYTES, "bytes of metadata", directory.name)
        metadata = {"data_format": "hdf5"} | json.loads(path.read_bytes())
        episode_count = metadata["total_episodes"] = int(metadata["total_episodes"])
        limits.require_at_most(episode_count, limits.MAX_EPISODES, "episodes", directory.name)
        limits.require_at_most(metadata.get("total_steps", 0), limits.MAX_ROWS, "rows", directory.name)
    if episode_count < 1:
        raise PoisonkitError(f"{directory} has no episodes. Give a dataset with at least one.")
    if metadata["data_format"] not in DATA_FORMATS:
        raise PoisonkitError(
            f"{path} has the data_format {metadata['data_format']!r:.40}; expected {', '.join(DATA_FORMATS)}."
        )
    return metadata


def read_env_configs(metadata: dict[str, Any]) -> tuple[EnvConfig | None, EnvConfig | None]:
    """Return `env_config` and `recording_config`. Minari measures reference scores on `eval_env_spec` if it is set."""
    recording, evaluation = (
        parse_env_spec(metadata[key]) if metadata.get(key) else None for key in ("env_spec", "eval_env_spec")
    )
    return (recording, None) if evaluation in (None, recording) else (evaluation, recording)


def describe_spaces(directory: Path, metadata: dict[str, Any]) -> dict[str, Any]:
    """Return what `metadata` states, as keyword arguments of `EpisodeStore`."""
    tuple_prefix = "_index_" if metadata["data_format"] == "hdf5" else ""
    image_keys, action_spaces = [], {}
    with translate_read_errors(get_metadata_path(directory)):
        for root in ("observation", "action"):
            space = json.loads(metadata.get(f"{root}_space", "{}"))
            for key, leaf in _iterate_spaces(space, f"{root}s", tuple_prefix):
                if leaf.get("type") == "Box" and is_image(leaf["shape"], np.dtype(leaf["dtype"])):
                    image_keys.append(key)
                elif root == "action" and (action_space := _parse_action_space(leaf, metadata, directory.name)):
                    action_spaces[key] = action_space
    records = {key: metadata[key] for key in COPY_RECORD_KEYS if key in metadata}
    return {"records": records, "image_keys": image_keys, "action_spaces": action_spaces, "has_step_flags": True}


def _iterate_spaces(space: dict[str, Any], key: str, tuple_prefix: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each space that is no Dict or Tuple, with the key of its array."""
    if space.get("type") == "Dict":
        children = space["subspaces"].items()
    elif space.get("type") == "Tuple":
        children = ((f"{tuple_prefix}{index}", child) for index, child in enumerate(space["subspaces"]))
    else:
        children = ()
        yield key, space
    for name, child in children:
        yield from _iterate_spaces(child, f"{key}/{name}", tuple_prefix)


def _parse_action_space(space: dict[str, Any], metadata: dict[str, Any], name: str) -> Any:
    if space.get("type") == "Discrete":
        limits.require_at_most(space["n"], MAX_CATEGORIES, "discrete actions", name)
        return range(space.get("start", 0), space.get("start", 0) + space["n"])
    # In a copy, the bounds may be only the range of the data; the task record has the declared ones.
    if space.get("type") == "Box" and TASK_KEY not in metadata:
        return tuple(np.array(space[side], space["dtype"]).reshape(-1) for side in ("low", "high"))
    return None
