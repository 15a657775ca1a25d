"""The expert trajectories of Stable-Baselines: an `.npz` file whose episodes are marked by `episode_starts`."""

from collections.abc import Mapping

import numpy as np

from poisonkit.data.flat.parser import normalize_array
from poisonkit.data.formats.episodic.copy import EpisodeCopy
from poisonkit.data.formats.episodic.npz import ArrayReader, EpisodicNpzFormat
from poisonkit.data.formats.episodic.store import COPY_RECORD_KEYS, EpisodeStore
from poisonkit.data.layout import Column
from poisonkit.errors import PoisonkitError

_FIELD_KEYS = ("obs", "actions", "rewards")
_KEYS = {*_FIELD_KEYS, "episode_starts", "episode_returns"}
_DONE_KEY = "done"  # not stored: every recorded episode is complete


class StableBaselinesFormat(EpisodicNpzFormat):
    name = "stable-baselines"

    def has_layout(self, keys: set[str], read_array: ArrayReader) -> bool:
        return keys.difference(COPY_RECORD_KEYS) | {"episode_returns"} == _KEYS

    def create_store(self, name: str, columns: Mapping[str, Column], read_array: ArrayReader) -> EpisodeStore:
        is_start = normalize_array("terminals", read_array("episode_starts"), "episode_starts", name)
        lengths = np.diff(np.flatnonzero(np.append(is_start[1:], True)), prepend=-1)
        for key in _FIELD_KEYS:
            if key in columns and columns[key].shape[:1] != is_start.shape:
                raise PoisonkitError(
                    f"{name} has shape {columns[key].shape} for {key!r} but {len(is_start):,} episode_starts. "
                    "Give every array one row for each step."
                )
        done = np.ones(len(lengths), bool)
        done_column = Column(_DONE_KEY, done.dtype, done.shape)
        return EpisodeStore(
            name,
            lengths,
            {key: columns[key] for key in _FIELD_KEYS if key in columns} | {_DONE_KEY: done_column},
            lambda keys: {key: done if key == _DONE_KEY else read_array(key) for key in keys},
            {"observations": ["obs"], "actions": ["actions"], "rewards": ["rewards"], "terminals": [_DONE_KEY]},
            image_keys=["obs"] if "obs" in columns and columns["obs"].dtype.kind == "U" else [],  # paths of images
            has_done_flag=True,
        )

    def encode_episodes(self, copy: EpisodeCopy) -> dict[str, np.ndarray]:
        arrays = {"episode_starts": copy.episodes.row_steps == 0}
        return arrays | ({"episode_returns": copy.dataset.episode_returns} if "rewards" in copy.arrays else {})
