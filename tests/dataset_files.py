"""Writes and reads dataset files with the formats' own libraries, so that tests are independent of poisonkit's code."""

import json

import h5py
import numpy as np

from poisonkit.data.dataset import FIELDS


def write_flat(path, arrays, compress=False):
    if path.suffix == ".npz":
        (np.savez_compressed if compress else np.savez)(path, **arrays)
        return path
    with h5py.File(path, "w") as file:
        for key, values in arrays.items():
            file.create_dataset(key, data=values, compression="gzip" if compress and np.ndim(values) else None)
    return path


def read_flat(path):
    if path.suffix == ".npz":
        with np.load(path) as archive:
            return {key: archive[key] for key in archive if not key.startswith("poisonkit_")}
    with h5py.File(path) as file:
        keys = []
        file.visit(keys.append)
        return {key: np.asarray(file[key][()]) for key in keys if isinstance(file[key], h5py.Dataset)}


def write_minari(directory, arrays, **metadata):
    """Each episode gets a seed, and an info that holds the dataset row index of each state."""
    from gymnasium.spaces import Box
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    directory.mkdir(parents=True)
    states, actions = arrays["observations"], arrays["actions"]
    spaces = Box(-np.inf, np.inf, states.shape[1:], states.dtype), Box(-2, 2, actions.shape[1:], actions.dtype)
    stops = [*np.flatnonzero((arrays["terminals"] | arrays["timeouts"])[:-1]) + 1, len(states)]
    MinariStorage.new(directory / "data", *spaces).update_episodes(
        EpisodeBuffer(
            seed=1000 + int(start),
            observations=np.vstack([states[start:stop], arrays["next_observations"][stop - 1]]),
            actions=actions[start:stop],
            rewards=arrays["rewards"][start:stop],
            terminations=arrays["terminals"][start:stop],
            truncations=arrays["timeouts"][start:stop],
            infos={"row": np.arange(start, stop + 1)},
        )
        for start, stop in zip([0, *stops], stops, strict=False)
    )
    update_metadata(directory, dataset_id=directory.name, minari_version="0.5.0", **metadata)
    return directory


def update_metadata(directory, **changes):
    """None removes a key."""
    path = directory / "data" / "metadata.json"
    metadata = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in metadata.items() if value is not None}))


def omit_keys(arrays, *keys):
    return {key: values for key, values in arrays.items() if key not in keys}


def assert_holds(dataset, arrays, keys=(*FIELDS, "terminals", "timeouts")):
    for key in keys:
        np.testing.assert_array_equal(getattr(dataset, key), arrays[key], err_msg=key)


def assert_same_arrays(actual, expected):
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_array_equal(actual[key], values, err_msg=key, strict=True)
