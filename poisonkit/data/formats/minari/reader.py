"""Describes a Minari directory as a store of episodes, and reads its task."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import msgspec

from poisonkit.data.dataset import Dataset
from poisonkit.data.formats.episodic.hdf5_episodes import Hdf5Episodes
from poisonkit.data.formats.episodic.store import EpisodeStore, find_keys
from poisonkit.data.formats.hdf5_access import open_hdf5
from poisonkit.data.formats.minari.storage import (
    HDF5_FILE,
    STATE_DTYPES_KEY,
    describe_spaces,
    read_env_configs,
    read_metadata,
)
from poisonkit.data.formats.signatures import require_hdf5_signature
from poisonkit.data.layout import Column
from poisonkit.data.read_errors import translate_read_errors
from poisonkit.data.records import VERSION, TaskRecord, convert_task_record
from poisonkit.errors import PoisonkitError

HDF5_PATTERN = re.compile(r"episode_(?P<number>[0-9]+)(/(?P<key>.+))?")
TIMESTAMPS_KEY = "infos/timestamps"
_Dtype = Literal["float16", "float32", "float64"] | None
_KEYS = {"rewards": "rewards", "terminals": "terminations", "timeouts": "truncations"}


@contextmanager
def open_minari_store(directory: Path) -> Iterator[EpisodeStore]:
    metadata, name = read_metadata(directory), directory.resolve().name
    options = describe_spaces(directory, metadata)
    if metadata["data_format"] != "hdf5":
        from poisonkit.data.formats.minari.arrow import create_arrow_store

        yield _add_default_keys(create_arrow_store(directory, metadata, options))
        return
    path = directory / HDF5_FILE
    if not path.is_file():
        raise PoisonkitError(f"{directory} has metadata but no {HDF5_FILE}. Download or copy the dataset again.")
    require_hdf5_signature(path)
    with translate_read_errors(path), open_hdf5(path) as file:
        episodes, episode_count = Hdf5Episodes(file, path, HDF5_PATTERN, name), metadata["total_episodes"]
        if missing := set(range(episode_count)).difference(episodes.numbers):
            raise PoisonkitError(f"{directory} has no episode_{min(missing)}. Download or copy the dataset again.")
        if len(episodes.numbers) > episode_count:
            raise PoisonkitError(
                f"{directory} holds {len(episodes.numbers)} episodes but its metadata says {episode_count}. "
                "Save it again."
            )
        yield _add_default_keys(episodes.create_store({}, **options))


def apply_metadata(dataset: Dataset, metadata: dict[str, Any]) -> Dataset:
    """Minari's own keys take precedence over `poisonkit_task`, so that editing them has an effect."""
    scores = metadata.get("ref_min_score"), metadata.get("ref_max_score")
    task = TaskRecord(
        VERSION, reference_scores=None if None in scores else msgspec.convert(scores, tuple[float, float])
    )
    changes = {"declared_scores": convert_task_record(task, 0, dataset.name)["task_declaration"].declared_scores}
    env_config, recording_config = read_env_configs(metadata)
    if env_config is not None:
        changes |= {"env": env_config.env, "env_config": env_config}
        changes["recording_config"] = recording_config or dataset.task_declaration.recording_config
    dtypes = msgspec.convert(metadata.get(STATE_DTYPES_KEY, (None, None)), tuple[_Dtype, _Dtype])
    for field, dtype in zip(("observations", "next_observations"), dtypes, strict=True):
        if dtype is not None:
            changes[field] = getattr(dataset, field).astype(dtype)
    return dataset.replace(**changes)


def _add_default_keys(store: EpisodeStore) -> EpisodeStore:
    """A Text space is not numeric, and is left out."""
    keys = [*(key for key, column in store.columns.items() if not column.dtype.hasobject), *store.key_errors]
    default_keys = {field: find_keys(keys, field) for field in ("observations", "actions")}
    default_keys |= {field: [key] for field, key in _KEYS.items()}
    if missing := [key for key in _KEYS.values() if key not in keys]:
        raise PoisonkitError(f"{store.name} has no {missing[0]}. Download or copy the dataset again.")
    if store.records and _is_scalar(store.columns, TIMESTAMPS_KEY):  # as a copy stores them
        default_keys["timestamps"] = [TIMESTAMPS_KEY]
    return dataclasses.replace(store, default_keys=default_keys)


def _is_scalar(columns: Mapping[str, Column], key: str) -> bool:
    return key in columns and len(columns[key].shape) == 1 and columns[key].dtype.kind == "f"
