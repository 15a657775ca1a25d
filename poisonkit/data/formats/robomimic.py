"""robomimic's HDF5 files, with extracted observations or with raw simulator states as robosuite records them."""

import re
from collections import defaultdict
from pathlib import Path

import h5py
import numpy as np

from poisonkit.data.formats.episodic.copy import EpisodeCopy
from poisonkit.data.formats.episodic.hdf5 import EpisodicHdf5Format
from poisonkit.data.formats.episodic.hdf5_episodes import Hdf5Episodes
from poisonkit.data.formats.episodic.store import EpisodeStore, find_keys
from poisonkit.data.formats.hdf5_metadata import copy_attributes


class RobomimicFormat(EpisodicHdf5Format):
    name = "robomimic"
    pattern = re.compile(r"data/demo_(?P<number>[0-9]+)(/(?P<key>.+))?")

    def create_store(self, episodes: Hdf5Episodes) -> EpisodeStore:
        keys = episodes.keys
        default_keys = {
            "observations": find_keys(keys, "obs", "states"),
            "actions": find_keys(keys, "actions"),
            "rewards": find_keys(keys, "rewards"),
            "terminals": find_keys(keys, "dones"),  # set at every successful step, so only the last one counts
        }
        is_raw = default_keys["observations"] == ["states"]
        notes = ("There is no `obs` group, so the simulator's `states` are the observations.",) if is_raw else ()
        return episodes.create_store(default_keys, has_done_flag=True, notes=notes)

    def update_metadata(self, copy: EpisodeCopy, source: Hdf5Episodes, target: h5py.File, path: Path) -> None:
        if copy.has_same_episodes:
            return
        new_names = defaultdict(list)  # by a demonstration's name in the source
        numbers = copy.assign_episode_numbers(source.numbers)
        for number, origin, length in zip(numbers, copy.origins, copy.episodes.lengths, strict=True):
            old_name = source.names[origin][""]
            new_name = source.rename_object(old_name, number)
            new_names[old_name.removeprefix("data/")].append(new_name.removeprefix("data/"))
            if "num_samples" in target[new_name].attrs:
                target[new_name].attrs["num_samples"] = length
        for key, count in {"total": len(copy.dataset), "num_demos": len(numbers)}.items():
            if key in target["data"].attrs:
                target["data"].attrs[key] = count
        for name in source.shared_names:
            if name.startswith("mask/") and source.headers[name] is not None:
                members = [new for old in source.file[name][()].astype("S") for new in new_names[old.decode()]]
                del target[name]
                target[name] = np.array(members, "S")
                copy_attributes(source.file[name], target[name])
