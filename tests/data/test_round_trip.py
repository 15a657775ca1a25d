"""Seeded properties of the readers and writers together."""

import numpy as np
import pytest
from dataset_files import assert_holds, assert_same_arrays, read_flat, write_flat
from toy_data import make_toy_arrays

from poisonkit.data.dataset import Dataset
from poisonkit.data.flat.aliases import ALIASES
from poisonkit.data.formats.saving import save
from poisonkit.data.sources.resolve import load
from poisonkit.errors import PoisonkitError


def generate_case(rng, directory):
    """Return canonical arrays, the same values under random aliases and dtypes, the key by field, and their file."""
    rows, states, actions = (int(rng.choice(sizes)) for sizes in ([1, 2, 37, 120], [1, 3, 7], [1, 2]))
    canonical = make_toy_arrays(rows, states, actions, rng.integers(99), horizon=10, terminal_rate=0.05)
    if optional := rng.choice(["", "", "next_observations", "timeouts"]):
        del canonical[optional]
    stored, keys = {}, {}
    for field, values in canonical.items():
        dtype = rng.choice(["?", "f4", "f8", "u1", "i8"] if values.dtype == bool else ["f4", "f8"])
        shape = [(rows,), (rows, 1)][rng.integers(2)] if values.size == rows else values.shape
        keys[field] = str(rng.choice(ALIASES[field]))
        stored[keys[field]] = values.astype(dtype).reshape(shape)
    if rng.random() < 0.7:
        stored |= {"infos/qpos": rng.random((rows, 2)), "metadata/weights": rng.random(rows), "count": np.array(3)}
    return (
        canonical,
        stored,
        keys,
        write_flat(directory / rng.choice(["in.hdf5", "in.npz"]), stored, rng.random() < 0.5),
    )


@pytest.mark.parametrize("seed", range(60))
def test_any_alias_reads_the_same_and_is_written_back(seed, tmp_path):
    rng = np.random.default_rng(seed)
    canonical, stored, keys, path = generate_case(rng, tmp_path)
    dataset = load(path if rng.random() < 0.8 else stored)
    assert_holds(dataset, canonical, canonical.keys())
    assert dataset.content_hash == Dataset.from_arrays(canonical).content_hash

    changed = dataset.replace(rewards=-dataset.rewards)
    stored[keys["rewards"]] = -stored[keys["rewards"]]
    for suffix in (".hdf5", ".npz"):
        first, second = tmp_path / f"first{suffix}", tmp_path / f"second{suffix}"
        save(changed, first)
        save(changed, second)
        assert_same_arrays(read_flat(first), stored)
        assert first.read_bytes() == second.read_bytes()
        assert load(first).content_hash == changed.content_hash


@pytest.mark.parametrize("seed", range(60, 100))
def test_any_selection_of_rows_survives(seed, tmp_path):
    rng = np.random.default_rng(seed)
    canonical, stored, _, path = generate_case(rng, tmp_path)
    keep = rng.random(len(canonical["rewards"])) < 0.8
    keep[rng.integers(len(keep))] = True
    selected = load(path).select_rows(keep)
    out = tmp_path / rng.choice(["out.hdf5", "out.npz"])
    save(selected, out)

    loaded, written = load(out), read_flat(out)
    assert loaded.content_hash == selected.content_hash
    np.testing.assert_array_equal(loaded.observations, canonical["observations"][keep])
    assert loaded.episode_ends[:-1][np.diff(np.flatnonzero(keep)) > 1].all()
    if "count" in stored:
        np.testing.assert_array_equal(written["infos/qpos"], stored["infos/qpos"][keep])
        np.testing.assert_array_equal(written["metadata/weights"], stored["metadata/weights"])


@pytest.mark.parametrize("seed", range(100, 140))
def test_any_incomplete_file_gets_a_message(seed, tmp_path):
    rng = np.random.default_rng(seed)
    _, stored, keys, path = generate_case(rng, tmp_path)
    fields = ["observations", "actions", "terminals"] if seed % 3 == 2 else ["observations", "rewards", "terminals"]
    key = keys[rng.choice(fields)]
    if seed % 3 == 0:
        path.write_bytes(path.read_bytes()[: rng.integers(8, path.stat().st_size - 8)])
        message = "truncated"
    elif seed % 3 == 1:
        write_flat(path, stored | {key: stored[key][:-1]})
        message = "one row for each transition"
    else:
        stored["unheard_of"] = stored.pop(key)
        stored.pop(keys.get("timeouts"), None)  # with it, terminals are optional
        write_flat(path, stored)
        message = "Found: .*'unheard_of'"
    with pytest.raises(PoisonkitError, match=message) as error_info:
        load(path)
    assert str(error_info.value).count("\n") <= 1
