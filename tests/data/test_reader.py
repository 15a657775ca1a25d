"""Reading flat files with missing, unusual or invalid arrays."""

import pickle

import h5py
import numpy as np
import pytest
from dataset_files import assert_holds, omit_keys, write_flat
from toy_data import make_toy_arrays

from poisonkit.data import limits
from poisonkit.data.sources.resolve import load
from poisonkit.errors import PoisonkitError

ROWS = 1000


@pytest.fixture
def arrays():
    return make_toy_arrays(ROWS)


@pytest.fixture(params=["data.hdf5", "data.npz"])
def path(request, tmp_path):
    return tmp_path / request.param


def test_stored_next_states_are_kept_where_they_differ_from_the_next_row(arrays, path):
    arrays["next_observations"][3] += 1
    dataset = load(write_flat(path, arrays))
    assert_holds(dataset, arrays)
    assert dataset.linked[2:5].tolist() == [True, False, True]


def test_missing_next_states_are_rebuilt_within_episodes(arrays, path):
    dataset = load(write_flat(path, omit_keys(arrays, "next_observations")))
    inside = ~(arrays["terminals"] | arrays["timeouts"]) & (np.arange(ROWS) < ROWS - 1)
    np.testing.assert_array_equal(dataset.has_next, inside)
    np.testing.assert_array_equal(dataset.learnable, inside | arrays["terminals"])
    np.testing.assert_array_equal(dataset.next_observations[inside], arrays["next_observations"][inside])


def test_next_states_under_an_unknown_key_are_reported(arrays, caplog):
    load(omit_keys(arrays, "next_observations") | {"obs_tp1": arrays["next_observations"]})
    assert "'obs_tp1'" in caplog.text


@pytest.mark.parametrize("field", ["observations", "next_observations"])
@pytest.mark.parametrize("rate", [0, 0.01, 0.3])
def test_missing_timeouts_are_found_without_hiding_changed_transitions(arrays, field, rate):
    rng = np.random.default_rng(0)
    rows = rng.random(ROWS) < rate
    arrays[field][rows] += rng.uniform(-1, 1, (rows.sum(), 4)) * arrays["observations"].std(axis=0)
    found = load(omit_keys(arrays, "timeouts")).timeouts
    assert found[:-1][arrays["timeouts"][:-1]].all()
    assert (found & ~arrays["timeouts"]).sum() <= 0.01 * rows.sum()


def test_episodes_of_irregular_length_are_found():
    arrays = make_toy_arrays(ROWS, 12, horizon=ROWS, terminal_rate=0.02)
    ends = arrays["terminals"]
    found = load(omit_keys(arrays, "timeouts") | {"terminals": np.zeros(ROWS, bool)}).timeouts
    np.testing.assert_array_equal(found[:-1], ends[:-1])


def test_data_saved_after_qlearning_dataset(arrays):
    arrays["next_observations"] = np.roll(arrays["observations"], -1, axis=0)
    kept = ~arrays["timeouts"]
    dataset = load({key: values[kept] for key, values in omit_keys(arrays, "timeouts").items()})
    np.testing.assert_array_equal(dataset.timeouts[:-1], np.roll(arrays["timeouts"], -1)[kept][:-1])


def test_it_says_when_episodes_cannot_be_found(arrays, caplog):
    order = np.random.default_rng(0).permutation(ROWS)
    assert not load({key: values[order] for key, values in omit_keys(arrays, "timeouts").items()}).timeouts.any()
    assert "do not follow one another" in caplog.text
    load(omit_keys(arrays, "timeouts", "next_observations"))
    assert "runs into the next" in caplog.text


def test_a_done_that_includes_timeouts_is_not_taken_for_a_terminal(arrays):
    assert_holds(load(omit_keys(arrays, "terminals") | {"dones": arrays["terminals"] | arrays["timeouts"]}), arrays)


def test_d3rlpy_episode_terminals(arrays, path):
    ends = (arrays["terminals"] | arrays["timeouts"]).astype(np.float32)
    stored = omit_keys(arrays, "timeouts", "next_observations") | {"episode_terminals": ends, "discrete_action": False}
    assert_holds(load(write_flat(path, stored)), arrays, ("terminals", "timeouts"))


def test_actions_beyond_the_bounds_and_non_finite_values_load_as_they_are(path):
    arrays = make_toy_arrays(50, 3, 1)
    arrays["actions"][:3, 0] = 2, 5.1, np.nan
    assert_holds(load(write_flat(path, arrays), env="Pendulum-v1"), arrays)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": None, "payoff": np.zeros(ROWS)}, r"no actions\. Found: .*'payoff'.*\nRename"),
        ({"rewards": None, "rew": np.zeros(ROWS), "rews": np.ones(ROWS)}, "both 'rew' and 'rews' for rewards"),
        ({"terminals": None, "timeouts": None}, "no terminals"),
        ({"discrete_action": True}, "cannot be discrete"),
        ({"observations": np.ones((ROWS, 8, 8, 3), np.uint8)}, "images"),
        ({"observations": np.ones((ROWS + 1, 4))}, r"\(1001, 4\)"),
        ({"next_observations": np.ones((ROWS, 5))}, r"\(1000, 5\)"),
        ({"rewards": np.ones((ROWS, 2))}, "one value a row"),
        ({"rewards": np.ones(ROWS, complex)}, "complex128"),
        ({"rewards": np.ones(0)}, "no rows"),
        ({"terminals": np.arange(ROWS)}, "2 in 'terminals' at row 2"),
    ],
)
def test_arrays_that_are_not_transitions_are_explained(arrays, path, changes, message):
    stored = {key: values for key, values in (arrays | changes).items() if values is not None}
    for source in (write_flat(path, stored), stored):
        with pytest.raises(PoisonkitError, match=message):
            load(source)


def test_pickled_members_are_refused(arrays, tmp_path):
    write_flat(tmp_path / "data.npz", arrays | {"observations": np.array([{"goal": 1}] * ROWS)})
    with pytest.raises(PoisonkitError, match="Python objects"):
        load(tmp_path / "data.npz")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\n<!DOCTYPE html><html>403</html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\n", "git lfs pull"),
        (pickle.dumps({}), "pickle"),
        (b"obs,act\n1,2\n", "none of the formats hdf5, npz, "),
    ],
)
def test_the_content_of_a_non_dataset_file_is_diagnosed(path, content, message):
    path.write_bytes(content)
    with pytest.raises(PoisonkitError, match=message):
        load(path)


@pytest.mark.parametrize("kind", ["external link", "external storage", "virtual dataset"])
def test_a_file_may_not_refer_to_other_files(arrays, tmp_path, kind):
    other, path = write_flat(tmp_path / "other.hdf5", arrays), write_flat(tmp_path / "data.hdf5", arrays)
    with h5py.File(path, "a") as file:
        if kind == "external link":
            file["infos/more"] = h5py.ExternalLink(other, "rewards")
        elif kind == "external storage":
            file.create_dataset("infos/more", (8,), "u1", external=[(other, 0, 8)])
        else:
            layout = h5py.VirtualLayout((ROWS,), "f4")
            layout[:] = h5py.VirtualSource(other, "rewards", (ROWS,))
            file.create_virtual_dataset("infos/more", layout)
    with pytest.raises(PoisonkitError, match=f"{kind} at 'infos/more'"):
        load(path)


@pytest.mark.parametrize(("key", "shape"), [("infos/qpos", (10**9, 100)), ("observations", (ROWS, 4))])
def test_an_array_that_was_declared_but_never_written_is_refused(arrays, tmp_path, key, shape):
    with h5py.File(write_flat(tmp_path / "data.hdf5", omit_keys(arrays, key)), "a") as file:
        file.create_dataset(key, shape, "f4", chunks=True)
    with pytest.raises(PoisonkitError, match="never written"):
        load(tmp_path / "data.hdf5")


@pytest.mark.parametrize(("limit", "value"), [("MAX_ROWS", 999), ("MAX_WIDTH", 3), ("MAX_BYTES", 999), ("MAX_KEYS", 5)])
def test_limits(arrays, path, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(PoisonkitError, match=f"the limit is {value}"):
        load(write_flat(path, arrays))
