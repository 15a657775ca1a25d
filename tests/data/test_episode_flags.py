"""Terminal, timeout and done flags in the combinations that loggers write."""

import numpy as np
import pytest
from dataset_files import assert_holds, assert_same_arrays, omit_keys, read_flat, write_flat, write_minari
from toy_data import make_toy_arrays

from poisonkit import clean, generate, load, save
from poisonkit.data.sources.manifest import find_clean_source

ARRAYS = make_toy_arrays(1000, 3, 1, horizon=200, terminal_rate=0.003)  # 200 is Pendulum's time limit
ENDS = ARRAYS["terminals"] | ARRAYS["timeouts"]
TRANSITIONS = omit_keys(ARRAYS, "terminals", "timeouts")


@pytest.mark.parametrize("omitted_keys", [(), ("next_observations",)])
@pytest.mark.parametrize("flags", [{"dones": ENDS}, {"terminals": ARRAYS["terminals"]}])
def test_the_time_limit_marks_timeouts(flags, omitted_keys, tmp_path, caplog):
    assert ARRAYS["terminals"].any()
    assert ARRAYS["timeouts"].sum() > 1
    dataset = load(omit_keys(TRANSITIONS, *omitted_keys) | flags, env="Pendulum-v1")
    assert_holds(dataset, ARRAYS, ("terminals", "timeouts"))
    assert dataset.content_hash == load(omit_keys(ARRAYS, *omitted_keys)).content_hash
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    save(dataset.replace(env=None), tmp_path / "copy.npz")
    assert_holds(load(tmp_path / "copy.npz"), ARRAYS, ("terminals", "timeouts"))
    assert_same_arrays({key: read_flat(tmp_path / "copy.npz")[key] for key in flags}, flags)


@pytest.mark.parametrize(("key", "env"), [("dones", None), ("terminals", "Pendulum-v1")])
def test_terminals_at_one_episode_length_are_reported(key, env, caplog):
    assert_holds(load(TRANSITIONS | {key: ENDS}, env=env), {"terminals": ENDS}, ["terminals"])
    assert "at step 200 of their episode" in caplog.text


@pytest.mark.parametrize("env", [None, "Pendulum-v1"])
def test_a_poisoned_copy_of_lone_done_data_keeps_its_truth_and_source(env, tmp_path):
    source = write_flat(tmp_path / "source.npz", TRANSITIONS | {"dones": ENDS})
    result = generate(source, method="random", env=env, out=tmp_path / "copy.npz")
    copy = load(tmp_path / "copy.npz", env="Pendulum-v1")
    result.truth.require_match(copy)
    baseline = find_clean_source(copy)
    for dataset in (baseline, copy):
        np.testing.assert_array_equal(dataset.with_task_of(baseline).terminals, ARRAYS["terminals"])


def test_clean_applies_the_time_limit_before_it_drops_rows(tmp_path):
    poisoned = generate(TRANSITIONS | {"dones": ENDS}, method="random", rate=0.01).dataset
    poisoned = poisoned.replace(rewards=np.where(np.arange(1000) % 50 == 7, np.nan, poisoned.rewards))
    (tmp_path / "suite.toml").write_text('facts = ["non_finite"]')
    result = clean(poisoned, env="Pendulum-v1", suite=tmp_path / "suite.toml")
    np.testing.assert_array_equal(result.dataset.terminals, ARRAYS["terminals"][result.kept])


@pytest.mark.parametrize(
    "flags",
    [
        {"terminated": ARRAYS["terminals"], "truncated": ARRAYS["timeouts"], "done": ENDS},
        {"terminated": ARRAYS["terminals"], "done": ENDS},
        {"truncated": ARRAYS["timeouts"], "done": ENDS},
    ],
)
def test_gymnasium_flags_are_read_and_stay_consistent_when_rows_are_dropped(flags, tmp_path):
    dataset = load(TRANSITIONS | flags)
    assert_holds(dataset, ARRAYS)
    keep = np.arange(1000) != 5
    save(dataset.select_rows(keep), tmp_path / "copy.npz")
    cut = np.arange(1000) == 4
    expected = {key: (values | (cut & (key != "terminated")))[keep] for key, values in flags.items()}
    assert_same_arrays(omit_keys(read_flat(tmp_path / "copy.npz"), *TRANSITIONS), expected)


def test_a_done_that_repeats_the_terminals_does_not_hide_timeouts():
    assert_holds(load(omit_keys(ARRAYS, "timeouts") | {"done": ARRAYS["terminals"]}), ARRAYS)


def test_missing_terminals_are_false_beside_timeouts():
    assert_holds(load(TRANSITIONS | {"timeouts": ENDS}), ARRAYS | {"terminals": ENDS & False, "timeouts": ENDS})


def test_simulator_states_beside_observations_are_extra_keys(tmp_path):
    stored = omit_keys(ARRAYS, "next_observations") | {"state": np.ones((1000, 3)), "next_state": np.ones((1000, 3))}
    dataset = load(stored)
    assert dataset.content_hash == load(omit_keys(ARRAYS, "next_observations")).content_hash
    save(dataset, tmp_path / "copy.npz")
    assert_same_arrays(read_flat(tmp_path / "copy.npz"), stored)


def test_a_flat_copy_of_minari_data_never_sets_both_flags(tmp_path):
    save(load(write_minari(tmp_path / "source-v0", ARRAYS | {"timeouts": ENDS})), tmp_path / "copy.hdf5")
    copy = read_flat(tmp_path / "copy.hdf5")
    np.testing.assert_array_equal(copy["terminals"], ARRAYS["terminals"])
    np.testing.assert_array_equal(copy["timeouts"][:-1], ARRAYS["timeouts"][:-1])


@pytest.fixture
def nan_arrays():
    arrays = make_toy_arrays(150, terminal_rate=0.05)
    arrays["next_observations"][arrays["terminals"], 1:] = np.nan
    return arrays


def test_clean_keeps_terminal_rows_whose_next_state_is_nan(nan_arrays, tmp_path):
    nan_arrays["next_observations"][0, 0] = nan_arrays["observations"][1, 0] = np.nan
    result = clean(nan_arrays, out=tmp_path / "clean.npz")
    assert np.flatnonzero(~result.kept).tolist() == [0, 1]
    assert_same_arrays(read_flat(tmp_path / "clean.npz"), {key: values[2:] for key, values in nan_arrays.items()})


@pytest.mark.parametrize(("name", "output_format"), [("copy.hdf5", None), ("copy-v0", "minari")])
def test_nan_after_a_terminal_is_trainable_and_survives_poisoning(name, output_format, nan_arrays, tmp_path):
    result = generate(nan_arrays, method="random", out=tmp_path / name, format=output_format)
    copy = load(tmp_path / name)
    copy.require_finite()
    assert copy.learnable.all()
    restored = result.truth.restore_source(copy)
    np.testing.assert_array_equal(restored.restore_next_observations(), nan_arrays["next_observations"])
