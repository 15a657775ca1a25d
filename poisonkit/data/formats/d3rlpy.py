"""The dumps of d3rlpy 2.x, which number each episode's arrays. Those of 1.x are flat HDF5."""

import re
from pathlib import Path

import h5py

from poisonkit.data.formats.episodic.copy import EpisodeCopy
from poisonkit.data.formats.episodic.hdf5 import EpisodicHdf5Format
from poisonkit.data.formats.episodic.hdf5_episodes import Hdf5Episodes
from poisonkit.data.formats.episodic.store import EpisodeStore, find_keys
from poisonkit.errors import PoisonkitError


class D3rlpyFormat(EpisodicHdf5Format):
    name = "d3rlpy"
    suffixes = (".h5", ".hdf5", ".hdf")
    pattern = re.compile(r"(?P<key>[^/]+?)_(?P<number>[0-9]+)(?P<part>_[0-9]+)?")  # a part of a tuple

    def has_layout(self, file: h5py.File) -> bool:
        return all(file.id.links.exists(name) for name in (b"num_episodes", b"columns"))

    def create_store(self, episodes: Hdf5Episodes) -> EpisodeStore:
        keys, declared_count = episodes.keys, int(episodes.file["num_episodes"][()])
        if declared_count != len(episodes.numbers):
            raise PoisonkitError(
                f"{episodes.name} holds {len(episodes.numbers):,} episodes but its num_episodes is "
                f"{declared_count:,}. Dump it again."
            )
        parts = sorted(
            (key for key in keys if re.fullmatch(r"observations_[0-9]+", key)), key=lambda key: (len(key), key)
        )
        default_keys = {
            "observations": find_keys(keys, "observations") or parts,
            "actions": find_keys(keys, "actions"),
            "rewards": find_keys(keys, "rewards"),
            "terminals": find_keys(keys, "terminated"),
        }
        # d3rlpy stores no action space, and takes integer values of any dtype as discrete.
        return episodes.create_store(default_keys, has_float_categories=True)

    def update_metadata(self, copy: EpisodeCopy, source: Hdf5Episodes, target: h5py.File, path: Path) -> None:
        target["num_episodes"][()] = len(copy.episodes)
