import subprocess
import sys

import h5py
import numpy as np
import pytest
from dataset_files import assert_same_arrays

from poisonkit.data.formats.saving import save
from poisonkit.data.sources import builtin, collection
from poisonkit.data.sources.cache import clear_cache
from poisonkit.data.sources.manifest import create_manifest, find_clean_source
from poisonkit.data.sources.resolve import list_datasets, load
from poisonkit.sim import workers
from poisonkit.sim.tasks import make_env


@pytest.fixture
def small_builtin(empty_cache, monkeypatch):
    monkeypatch.setitem(builtin.BUILTINS, "hopper-medium", builtin.Builtin("hopper-medium", "Hopper-v5", 300))
    return load("hopper-medium")


@pytest.mark.parametrize(("env", "reward"), [("HalfCheetah-v5", 4.68), ("Hopper-v5", 3.05), ("Walker2d-v5", 2.96)])
def test_each_medium_policy_earns_its_usual_reward_a_step(env, reward):
    dataset = load(collection.collect_transitions(env, 2000, replay=False, description=""), env=env)
    assert dataset.rewards.mean() == pytest.approx(reward, rel=0.15)
    assert len(dataset) == 2000
    assert (dataset.linked ^ (dataset.terminals | dataset.timeouts)).all()


def test_rows_are_steps_of_the_simulator():
    arrays = collection.collect_transitions("HalfCheetah-v5", 140, replay=True, description="")
    with make_env("HalfCheetah-v5") as env:
        env.reset(seed=0)
        for row in (0, 9, 75, 139):
            state = arrays["observations"][row].astype(float)
            env.unwrapped.set_state(np.append(0, state[:8]), state[8:])
            after, reward, *_ = env.step(arrays["actions"][row])
            np.testing.assert_allclose(arrays["next_observations"][row], after, atol=1e-3)
            assert arrays["rewards"][row] == pytest.approx(reward, abs=1e-3)


def test_the_bytes_do_not_depend_on_the_number_of_cores(monkeypatch):
    monkeypatch.setattr(workers, "MIN_PARALLEL_STEPS", 0)
    results = []
    for count in "12":
        monkeypatch.setenv("POISONKIT_WORKERS", count)
        results.append(collection.collect_transitions("Hopper-v5", 1000, replay=True, description=""))
    assert_same_arrays(*results)


def test_a_builtin_says_that_it_is_not_d4rl_and_so_do_its_copies(small_builtin, tmp_path):
    assert [entry["name"] for entry in list_datasets() if entry["local"]] == ["hopper-medium"]
    clear_cache()
    save(small_builtin.replace(manifest=create_manifest("poisoned", small_builtin, {})), tmp_path / "copy.hdf5")
    copy = load(tmp_path / "copy.hdf5")
    assert "not D4RL" in copy.note
    assert "hopper-medium-v2" in copy.note
    assert find_clean_source(copy).name == "hopper-medium"


def test_a_changed_value_in_the_cache_is_noticed(small_builtin):
    with h5py.File(small_builtin.path, "r+") as file:
        file["rewards"][7] = 0
    np.testing.assert_array_equal(load("hopper-medium").rewards, small_builtin.rewards)


def test_a_warm_load_and_save_imports_nothing_heavy(small_builtin, tmp_path):
    script = (
        "import sys; from poisonkit.data.formats import saving; from poisonkit import load\n"
        "data = load('hopper-medium'); data.action_bounds; saving.save(data, sys.argv[1])\n"
        "print(len(data), *{'gymnasium', 'joblib', 'minari', 'mujoco', 'pooch', 'torch'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "out.hdf5"]).split() == [b"300"]
