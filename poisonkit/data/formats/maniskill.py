"""ManiSkill's trajectories: an HDF5 file, and a JSON file of the same stem that lists its episodes."""

import json
import re
from pathlib import Path
from typing import Any

import h5py

from poisonkit.data.formats.episodic.copy import EpisodeCopy
from poisonkit.data.formats.episodic.directory import read_json
from poisonkit.data.formats.episodic.hdf5 import EpisodicHdf5Format
from poisonkit.data.formats.episodic.hdf5_episodes import Hdf5Episodes
from poisonkit.data.formats.episodic.store import EpisodeStore, find_keys
from poisonkit.data.read_errors import translate_read_errors
from poisonkit.errors import PoisonkitError

_WRITER_KEY = "written_by_poisonkit"
_IMAGE_GROUPS = ("obs/sensor_data/", "obs/image/", "obs/pointcloud/")
_CAMERA_GROUPS = ("obs/sensor_param/", "obs/camera_param/")


class ManiSkillFormat(EpisodicHdf5Format):
    name = "maniskill"
    suffixes = (".h5", ".hdf5", ".hdf")
    pattern = re.compile(r"traj_(?P<number>[0-9]+)(/(?P<key>.+))?")

    def get_sidecar_path(self, path: Path) -> Path:
        return path.with_suffix(".json")

    def check_output_path(self, path: Path) -> None:
        index_path = self.get_sidecar_path(path)
        if not index_path.exists():
            return
        is_shared = any(path.with_suffix(suffix).exists() for suffix in self.suffixes if suffix != path.suffix)
        if is_shared or not _is_own_index(index_path):
            raise PoisonkitError(f"Writing {path} would replace {index_path}. Choose another output name.")

    def create_store(self, episodes: Hdf5Episodes) -> EpisodeStore:
        _read_index(episodes)
        image_keys = [key for key in episodes.keys if key.startswith(_IMAGE_GROUPS)]
        keys = [key for key in episodes.keys if not key.startswith(_IMAGE_GROUPS + _CAMERA_GROUPS)]
        observations = find_keys(keys, "obs", "observations")
        default_keys = {
            "observations": observations or find_keys(keys, "env_states"),
            "actions": find_keys(keys, "actions"),
            "rewards": find_keys(keys, "rewards"),
            "terminals": find_keys(keys, "terminated"),  # recording continues after a flag, so only the last counts
            "timeouts": find_keys(keys, "truncated"),
        }
        notes = () if observations else ("There is no `obs`, so the simulator's `env_states` are the observations.",)
        return episodes.create_store(default_keys, image_keys=image_keys, notes=notes)

    def update_metadata(self, copy: EpisodeCopy, source: Hdf5Episodes, target: h5py.File, path: Path) -> None:
        index = _read_index(source) or {"episodes": [{"episode_id": number} for number in source.numbers]}
        entries = {entry["episode_id"]: entry for entry in index["episodes"]}
        index["episodes"] = []
        for episode, number in enumerate(copy.assign_episode_numbers(source.numbers)):
            origin = copy.origins[episode]
            entry = entries[source.numbers[origin]] | {"episode_id": number}
            if not copy.is_intact[episode]:
                group = target[source.rename_object(source.names[origin][""], number)]
                entry["elapsed_steps"] = int(copy.episodes.lengths[episode])
                entry |= {key: bool(group[key][-1]) for key in ("success", "fail") if key in entry and key in group}
            index["episodes"].append(entry)
        self.get_sidecar_path(path).write_text(json.dumps(index | {_WRITER_KEY: True}, indent=2), encoding="utf-8")


def _is_own_index(path: Path) -> bool:
    try:
        return _WRITER_KEY in read_json(path)
    except (PoisonkitError, TypeError):
        return False


def _read_index(episodes: Hdf5Episodes) -> dict[str, Any] | None:
    """Return the JSON file beside the trajectories, if there is one."""
    path = episodes.path.with_suffix(".json")
    if not path.is_file():
        return None
    index = read_json(path)
    with translate_read_errors(path):
        listed = {entry["episode_id"] for entry in index["episodes"]}
    if differing := listed.symmetric_difference(episodes.numbers):
        raise PoisonkitError(
            f"Only one of {episodes.name} and {path.name} has the episode {min(differing)}. Copy or record both again."
        )
    return index
