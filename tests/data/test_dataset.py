import numpy as np
import pytest
from dataset_files import omit_keys
from toy_data import make_toy_arrays, make_toy_dataset

from poisonkit.data.dataset import FIELDS, Dataset
from poisonkit.errors import PoisonkitError


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr("poisonkit.data.arrays.BLOCK_VALUES", 100)


def test_moments_equal_numpys_and_a_constant_dimension_has_none():
    arrays = make_toy_arrays(333, dtype=np.float64)
    arrays["observations"][:, 1] = 0.1
    arrays["observations"][:, 2] += 1e8
    dataset = Dataset.from_arrays(arrays)
    for field in ("observations", "actions", "rewards"):
        np.testing.assert_allclose(dataset.get_std(field), arrays[field].std(axis=0), rtol=1e-7, atol=1e-14)
        np.testing.assert_allclose(dataset.get_mean(field), arrays[field].mean(axis=0))
    assert dataset.get_std("observations")[1] == 0
    assert dataset.get_std("next_observations") is dataset.get_std("observations")


def test_one_episode_without_rewards_or_flags():
    arrays = make_toy_arrays(30, terminal_rate=0) | {"rewards": np.zeros(30)}
    dataset = Dataset.from_arrays(**arrays)
    assert (dataset.get_std("rewards"), dataset.episode_returns.tolist(), dataset.linked.sum()) == (0, [0], 29)


def test_episode_returns():
    dataset = make_toy_dataset(300)
    pieces = np.split(dataset.rewards.astype(float), np.flatnonzero((dataset.terminals | dataset.timeouts)[:-1]) + 1)
    np.testing.assert_allclose(dataset.episode_returns, [piece.sum() for piece in pieces])


@pytest.mark.parametrize("field", FIELDS)
def test_the_hash_ignores_the_type_but_sees_the_last_bit(field):
    dataset = make_toy_dataset(200)
    wider = getattr(dataset, field).astype(np.float64)
    nudged = wider.copy()
    nudged[-1] = np.nextafter(nudged[-1], 9)
    assert dataset.content_hash == dataset.replace(**{field: wider}).content_hash
    assert dataset.content_hash != dataset.replace(**{field: nudged}).content_hash
    assert dataset.content_hash != dataset.replace(terminals=~dataset.terminals).content_hash


def test_action_bounds_are_the_tasks_else_the_datas():
    dataset = make_toy_dataset(100, 3, 1)
    np.testing.assert_array_equal(dataset.with_env("Pendulum-v1").action_bounds, [[-2], [2]])
    in_data = [[dataset.actions.min()], [dataset.actions.max()]]
    for env in (None, "NotInstalled-v0", "Hopper-v5"):
        np.testing.assert_array_equal(dataset.replace(env=env).action_bounds, in_data)
        assert dataset.replace(env=env).reference_scores is None
    assert make_toy_dataset(10, 11, 3, env="Hopper-v4").reference_scores == (-20.272305, 3234.3)


def test_a_task_of_other_sizes_is_refused():
    with pytest.raises(PoisonkitError, match="11 observations and 3 actions, but toy has 4 and 2"):
        make_toy_dataset(10, env="Hopper-v5")


def test_the_first_non_finite_row_is_named():
    arrays = make_toy_arrays(300)
    arrays["observations"][250, 1], arrays["actions"][177, 1] = np.nan, np.inf
    dataset = Dataset.from_arrays(arrays)
    assert np.isfinite(dataset.action_bounds).all()
    with pytest.raises(PoisonkitError, match="actions at row 177"):
        dataset.require_finite()


@pytest.mark.parametrize("stores_next", [True, False])
def test_dropping_rows_ends_the_episode_at_each_cut(stores_next):
    arrays = make_toy_arrays(10, terminal_rate=0)
    arrays["terminals"][6] = True
    dataset = Dataset.from_arrays(arrays if stores_next else omit_keys(arrays, "next_observations"))
    kept = dataset.select_rows(~np.isin(np.arange(10), [0, 3, 4, 7]))
    np.testing.assert_array_equal(kept.rewards, arrays["rewards"][[1, 2, 5, 6, 8, 9]])
    assert kept.timeouts.tolist() == [0, 1, 0, 0, 0, 0]
    assert kept.learnable.tolist() == ([1] * 6 if stores_next else [1, 0, 1, 1, 1, 0])
    assert not dataset.timeouts.any()


@pytest.mark.parametrize(
    ("keep", "message"),
    [(np.zeros(10, bool), "No row of toy"), (np.arange(10), "dtype int64"), (np.ones(9, bool), r"shape \(9,\)")],
)
def test_an_invalid_row_mask_is_refused(keep, message):
    with pytest.raises(PoisonkitError, match=message):
        make_toy_dataset(10).select_rows(keep)
