"""OGBench's `.npz` files. Their keys look like D4RL's, but a flagged row holds a trajectory's final state."""

from collections.abc import Mapping

import numpy as np

from poisonkit.data.flat.parser import normalize_array
from poisonkit.data.formats.episodic.copy import EpisodeCopy
from poisonkit.data.formats.episodic.npz import ArrayReader, EpisodicNpzFormat
from poisonkit.data.formats.episodic.store import COPY_RECORD_KEYS, TIMEOUTS_KEY, EpisodeStore
from poisonkit.data.layout import Column
from poisonkit.errors import PoisonkitError

_REQUIRED_KEYS = {"observations", "actions", "terminals"}
_SIMULATOR_KEYS = {"qpos", "qvel", "button_states"}
_NOTE = (
    "Read as OGBench: a row flagged in `terminals` is a trajectory's final state, not a step or a terminal. "
    "To read such rows as terminal steps, add a `timeouts` array."
)


class OgbenchFormat(EpisodicNpzFormat):
    name = "ogbench"

    def has_layout(self, keys: set[str], read_array: ArrayReader) -> bool:
        """OGBench has no other keys, and stores simulator states or at least trajectories of one length."""
        if not _REQUIRED_KEYS <= keys <= {*_REQUIRED_KEYS, *_SIMULATOR_KEYS, *COPY_RECORD_KEYS}:
            return False
        if TIMEOUTS_KEY in keys or {"qpos", "qvel"} <= keys:
            return True
        flags = read_array("terminals").reshape(-1)
        lengths = np.diff(np.flatnonzero(flags), prepend=-1)
        return bool(len(lengths) > 1 and flags[-1] and lengths.min() == lengths.max() > 1)

    def create_store(self, name: str, columns: Mapping[str, Column], read_array: ArrayReader) -> EpisodeStore:
        flags = normalize_array("terminals", read_array("terminals"), "terminals", name)
        if not flags[-1:].any():
            raise PoisonkitError(
                f"{name} has OGBench's keys, but its last row is not flagged in `terminals`. Export whole "
                "trajectories, or add a `timeouts` array to have the flags read as terminal steps."
            )
        for key in ("observations", "actions"):
            if key in columns and columns[key].shape[:1] != flags.shape:
                raise PoisonkitError(f"{name} has shape {columns[key].shape} for {key!r} but {len(flags):,} flags.")
        return EpisodeStore(
            name,
            np.diff(np.flatnonzero(flags), prepend=-1) - 1,
            {key: column for key, column in columns.items() if key != "terminals"},
            lambda keys: {key: read_array(key) for key in keys},
            {"observations": ["observations"], "actions": ["actions"]},
            notes=(_NOTE,),
        )

    def encode_episodes(self, copy: EpisodeCopy) -> dict[str, np.ndarray]:
        return {"terminals": copy.append_final_rows(np.zeros(len(copy.dataset), bool), 1)}
