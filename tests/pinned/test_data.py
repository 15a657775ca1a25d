"""Hashes, written bytes and inferred episode ends that stored files and cache keys depend on."""

import hashlib
import zipfile
from pathlib import Path

import numpy as np
import pytest
from dataset_files import omit_keys

import poisonkit
from poisonkit.rng import Stream
from poisonkit.sim.rollouts import compute_episode_returns

FIXTURES = Path(__file__).parents[1] / "fixtures" / "release_0_1"


def make_arrays():
    """Integer arithmetic only, so the values are equal on every CPU. Episodes end at rows 9, 19, 24, 34 and 39."""
    rows = np.arange(40)
    episodes = np.searchsorted([9, 19, 24, 34, 39], rows)
    states = ((rows + 100 * episodes)[:, None] * np.array([1, 2, 3]) / 8).astype(np.float32)
    return {
        "observations": states,
        "actions": ((rows % 5 - 2) / 4).astype(np.float32)[:, None],
        "rewards": rows / 2,
        "next_observations": states + np.float32([1, 2, 3]) / 8,
        "terminals": rows == 24,
        "timeouts": np.isin(rows, [9, 19, 34, 39]),
    }


def test_content_hashes():
    arrays = make_arrays()
    assert poisonkit.load(arrays).content_hash[:16] == "557b9a0d37b68600"
    assert poisonkit.load(omit_keys(arrays, "next_observations")).content_hash[:16] == "1a9ba56fd3ad8872"
    assert poisonkit.load(arrays).select_rows(np.arange(40) % 7 != 3).content_hash[:16] == "6675937bb772ecce"


def test_content_hashes_of_released_files():
    hashes = [poisonkit.load(FIXTURES / name).content_hash[:16] for name in ("pendulum.npz", "pendulum-v0")]
    assert hashes == ["7c74c1bf2a7413a7", "7c74c1bf2a7413a7"]


def test_inferred_timeouts_and_returns():
    dataset = poisonkit.load(omit_keys(make_arrays(), "timeouts"))
    assert np.flatnonzero(dataset.timeouts).tolist() == [9, 19, 34]
    assert dataset.episode_returns.tolist() == [22.5, 72.5, 55, 147.5, 92.5]


def test_written_archive_members(tmp_path):
    poisonkit.save(poisonkit.load(make_arrays(), env="Pendulum-v1"), tmp_path / "copy.npz")
    with zipfile.ZipFile(tmp_path / "copy.npz") as archive:
        content = b"".join(name.encode() + archive.read(name) for name in archive.namelist())
    assert hashlib.sha256(content).hexdigest()[:16] == "a558f3a02b817c06"


def test_random_streams():
    assert [int(stream.create_generator(7, 1).integers(1000)) for stream in Stream] == [714, 732, 333, 750, 382, 606]


def test_rollout_returns():
    returns = compute_episode_returns("Pendulum-v1", [lambda states: np.zeros((len(states), 1))], [0, 1])
    assert returns[0].tolist() == pytest.approx([-978.8, -680.047], rel=1e-4)
