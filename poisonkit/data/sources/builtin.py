"""Six D4RL-like datasets, simulated locally with the shipped policies and then cached."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from poisonkit.data.arrays import hash_values
from poisonkit.data.dataset import Dataset
from poisonkit.data.formats.hdf5 import read_hdf5, write_hdf5
from poisonkit.data.formats.hdf5_access import open_hdf5
from poisonkit.data.read_errors import translate_read_errors
from poisonkit.data.sources.cache import load_cached
from poisonkit.data.sources.collection import RECIPE_VERSION, collect_transitions
from poisonkit.errors import PoisonkitError
from poisonkit.progress import logger

_CHECKSUM = "poisonkit_checksum"


@dataclass(frozen=True)
class Builtin:
    name: str
    env: str
    rows: int

    @property
    def d4rl_id(self) -> str:
        return f"{self.name}-v2"

    @property
    def note(self) -> str:
        return (
            f"{self.name} is D4RL-like data from poisonkit's own policies, not D4RL's. The real one is {self.d4rl_id}."
        )

    @property
    def cache_name(self) -> str:
        return f"builtin/{self.name}-r{RECIPE_VERSION}.hdf5"

    def load(self) -> Dataset:
        dataset = load_cached(self.cache_name, self._build_file, _read_intact)
        # With layout=None, writing a copy does not reopen the cached file, which may have been deleted by then.
        return dataset.replace(name=self.name, kind="builtin", env=self.env, note=self.note, layout=None)

    def _build_file(self, path: Path) -> None:
        logger.info("Simulating the %s rows of %s; later runs read them from the cache.", f"{self.rows:,}", self.name)
        arrays = collect_transitions(
            self.env, self.rows, replay=self.name.endswith("replay"), description=f"Making {self.name}"
        )
        dataset = Dataset.from_arrays(arrays)
        write_hdf5(dataset, path)
        with open_hdf5(path, "r+") as file:
            file.attrs[_CHECKSUM] = _compute_checksum(dataset)


BUILTINS = {
    builtin.name: builtin
    for task, replay_rows in (("HalfCheetah", 202_000), ("Hopper", 402_000), ("Walker2d", 302_000))
    for builtin in (
        Builtin(f"{task.lower()}-medium", f"{task}-v5", 1_000_000),
        Builtin(f"{task.lower()}-medium-replay", f"{task}-v5", replay_rows),
    )
}


def _read_intact(path: Path) -> Dataset:
    dataset = read_hdf5(path).replace(path=path)
    with translate_read_errors(path), open_hdf5(path) as file:
        if file.attrs[_CHECKSUM] != _compute_checksum(dataset):
            raise PoisonkitError(f"{path} does not match its checksum. Check the disk.")
    return dataset


def _compute_checksum(dataset: Dataset) -> str:
    return dataset.content_hash + hash_values(dataset.timeouts).hex()
