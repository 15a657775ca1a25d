"""Writes a Dataset from any other format as a Minari directory."""

import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from poisonkit.data.dataset import Dataset
from poisonkit.data.extra_keys import convert_extra_keys
from poisonkit.data.formats.episodic.copy import join_states
from poisonkit.data.formats.minari.metadata import compute_reward_statistics, write_metadata
from poisonkit.data.formats.minari.reader import TIMESTAMPS_KEY
from poisonkit.data.formats.minari.storage import HDF5_FILE
from poisonkit.data.layout import is_per_row
from poisonkit.progress import logger


def write_minari(dataset: Dataset, directory: Path) -> None:
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    episodes, states = dataset.episodes.list_slices(), join_states(dataset)
    timestamps = [] if dataset.timestamps is None else [(TIMESTAMPS_KEY, dataset.timestamps)]
    episode_infos = _iterate_infos(itertools.chain(convert_extra_keys(dataset), timestamps), episodes, len(dataset))
    categories, truncations = dataset.categories, dataset.timeouts | (dataset.episode_ends & ~dataset.terminals)
    actions = dataset.actions
    if categories:
        actions = actions[:, 0] + categories.start
        actions = actions if np.any(actions % 1) else actions.astype(np.int64)  # NaN stays NaN

    directory = directory.absolute()  # minari cannot measure a dataset at a relative path
    directory.mkdir()
    storage = MinariStorage.new(directory / "data", *_build_spaces(dataset, states.dtype), data_format="hdf5")
    # HDF5 crashes the process if the disk fills under minari's chunked arrays, so that file is built in memory.
    storage._file_path = image = io.BytesIO()  # minari passes this to `h5py.File`
    storage.update_episodes(
        EpisodeBuffer(
            observations=states[rows.start + episode : rows.stop + episode + 1],
            actions=actions[rows],
            rewards=dataset.rewards[rows],
            terminations=dataset.terminals[rows],
            truncations=truncations[rows],
            infos=infos,
        )
        for episode, (rows, infos) in enumerate(zip(episodes, episode_infos, strict=True))
    )
    storage.update_episode_metadata([compute_reward_statistics(dataset.rewards[rows]) for rows in episodes])
    if image.getbuffer().nbytes:  # or a later minari has renamed that attribute, and written the file itself
        (directory / HDF5_FILE).write_bytes(image.getbuffer())
    write_metadata(dataset, MinariStorage.read_raw_metadata(directory / "data"), {}, directory)


def add_final_states(dataset: Dataset) -> Dataset:
    """Return `dataset` with a next state in every row, as Minari needs, if its source stores none.

    The last row of an episode that timed out becomes its final state. After a terminal row, which needs no next state,
    the last state is repeated.
    """
    if dataset.stores_next_observations:
        return dataset
    is_kept = dataset.learnable
    logger.warning(
        "%s has no next observations, so the last row of %d episodes is stored as a final state only, without its "
        "action and reward.",
        *(dataset.name, np.count_nonzero(~is_kept)),
    )
    return dataset.replace(has_next=np.ones(len(dataset), bool)).select_rows(is_kept)


def _iterate_infos(
    extras: Iterable[tuple[str, np.ndarray]], episodes: list[slice], rows: int
) -> Iterator[dict[str, Any]]:
    infos, omitted_keys = {}, []
    for key, values in extras:
        if is_per_row(key, values.shape, rows):
            infos[key] = values
        else:
            omitted_keys.append(key)
    if omitted_keys:
        logger.warning("Minari cannot store the keys %s; they are left out.", ", ".join(map(repr, omitted_keys[:8])))
    # Minari has one info more than steps. It is the last row's `next_infos` entry, or else a repeat of its own.
    final_infos = {key: infos.pop(f"next_{key}") for key in list(infos) if _has_next_info(infos, key)}
    for episode in episodes:
        padded = {
            key.removeprefix("infos/"): _append_final_info(values[episode], final_infos.get(key, values)[episode])
            for key, values in infos.items()
        }
        yield _build_nested_infos(padded)


def _append_final_info(values: np.ndarray, next_values: np.ndarray) -> np.ndarray:
    joined = np.concatenate([values, next_values[-1:]])
    return joined.view(values.dtype) if joined.dtype == values.dtype else joined  # keeps h5py's dtype metadata


def _has_next_info(infos: dict[str, np.ndarray], key: str) -> bool:
    next_values = infos.get(f"next_{key}") if key.startswith("infos/") else None
    return next_values is not None and (next_values.shape, next_values.dtype.kind) == (
        infos[key].shape,
        infos[key].dtype.kind,
    )


def _build_nested_infos(infos: dict[str, np.ndarray]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, values in infos.items():
        *groups, leaf = key.split("/")
        branch = tree
        for group in groups:
            branch = branch.setdefault(group, {})
        # Minari takes text as lists of str, and single values as plain numbers.
        if values.dtype.kind in "OU" and values.ndim == 1:
            branch[leaf] = [_decode_text(value) for value in values]
        else:
            branch[leaf] = np.char.encode(values) if values.dtype.kind == "U" else values[()]
    return tree


def _decode_text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _build_spaces(dataset: Dataset, state_dtype: Any) -> tuple[Any, Any]:
    from gymnasium.spaces import Box, Discrete

    states = Box(-np.inf, np.inf, (dataset.schema.observations.size,), state_dtype)
    if dataset.categories:
        return states, Discrete(len(dataset.categories), start=dataset.categories.start)
    action_dtype: Any = dataset.schema.actions.dtype
    low, high = (side.astype(action_dtype) for side in dataset.action_bounds)
    return states, Box(low, high, dtype=action_dtype)
