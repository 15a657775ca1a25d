"""The metadata of a Minari copy, and that of its episodes."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from poisonkit.data.column_map import ColumnMap
from poisonkit.data.dataset import Dataset
from poisonkit.data.formats.episodic.copy import EpisodeCopy
from poisonkit.data.formats.minari.storage import STATE_DTYPES_KEY, get_metadata_path, read_env_configs
from poisonkit.data.records import RECORD_KEYS, TASK_KEY, VERSION
from poisonkit.errors import PoisonkitError
from poisonkit.sim.tasks import find_task

MINARI_VERSION = "0.5.3"  # minari refuses a version later than its own, and nothing written here needs a later one
_SCORE_KEYS = ("ref_min_score", "ref_max_score")


def write_metadata(dataset: Dataset, stored: dict[str, Any], column_map: ColumnMap, directory: Path) -> None:
    """Write `stored`, updated for `dataset`, once the episodes are in `directory`."""
    # Not minari's `update_metadata`: it takes authors as sets, whose order changes from run to run.
    byte_count = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
    metadata = _build_metadata(dataset, stored) | {
        "total_episodes": len(dataset.episodes),
        "total_steps": len(dataset),
        "dataset_id": directory.name,
        "minari_version": MINARI_VERSION,
        "dataset_size": round(byte_count / 1e6, 1),
    }
    # The task record, even if empty, marks the directory as replaceable and `action_space` as possibly inferred.
    metadata |= {TASK_KEY: json.dumps({"version": VERSION})} | dataset.encode_records(column_map)
    if dataset.observations.dtype != dataset.next_observations.dtype:
        metadata[STATE_DTYPES_KEY] = dataset.observations.dtype.name, dataset.next_observations.dtype.name
    get_metadata_path(directory).write_text(json.dumps(metadata), encoding="utf-8")


def update_episode_attributes(attributes: Mapping[str, Any], copy: EpisodeCopy, episode: int) -> dict[str, Any]:
    rows = slice(copy.episodes.starts[episode], copy.episodes.stops[episode])
    # A seed and options reproduce an episode's start, so a later segment has neither.
    dropped = ("seed", "options") if copy.row_steps[rows.start] else ()
    kept = {key: value for key, value in attributes.items() if key.split("/")[0] not in dropped}
    counts = {"id": episode, "total_steps": int(copy.episodes.lengths[episode])}
    return kept | counts | compute_reward_statistics(copy.dataset.rewards[rows])


def compute_reward_statistics(rewards: np.ndarray) -> dict[str, float]:
    values = rewards.astype(float)
    return {f"rewards_{name}": float(getattr(values, name)()) for name in ("sum", "mean", "std", "min", "max")}


def _build_metadata(dataset: Dataset, stored: dict[str, Any]) -> dict[str, Any]:
    metadata = {
        key: value for key, value in stored.items() if key not in (*RECORD_KEYS, *_SCORE_KEYS, STATE_DTYPES_KEY)
    }
    env_config, recording_config = read_env_configs(stored)
    if (dataset.env, dataset.env_config, dataset.task_declaration.recording_config) != (
        env_config and env_config.env,
        env_config,
        recording_config,
    ):
        metadata = {key: value for key, value in metadata.items() if key not in ("env_spec", "eval_env_spec")}
        metadata |= _encode_env_specs(dataset)
    metadata |= zip(_SCORE_KEYS, dataset.reference_scores or (), strict=False)
    # `minari show` prints the description, so the copy is not mistaken for its source.
    warning = dataset.manifest and f"{dataset.manifest['action'].upper()} by poisonkit: see poisonkit_manifest."
    description = metadata.get("description") or dataset.note
    metadata["description"] = " ".join(str(part) for part in (warning, description) if part)
    return metadata


def _encode_env_specs(dataset: Dataset) -> dict[str, str]:
    """Build specs from the registry. If one cannot be built or serialised, only `poisonkit_task` holds the task."""
    if dataset.task is None:
        return {}
    with suppress(PoisonkitError, ValueError, TypeError):
        evaluation = dataset.task.spec.to_json()
        recording = (
            find_task(dataset.task_declaration.recording_config).spec.to_json()
            if dataset.task_declaration.recording_config
            else evaluation
        )
        return {"env_spec": recording} | ({} if recording == evaluation else {"eval_env_spec": evaluation})
    return {}
