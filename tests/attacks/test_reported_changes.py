"""An attack changes what it reports, on sparse, constant and rescaled rewards and on cut episodes."""

import numpy as np
import pytest
from toy_data import make_toy_arrays

import poisonkit
from poisonkit.attacks.relabel import estimate_full_returns
from poisonkit.errors import NoChangeError

ARRAYS = make_toy_arrays(1000)
SPARSE_REWARDS = np.float32(np.arange(1000) % 40 == 0)  # 25 ones


def make_episodes(rewards, lengths, terminated, continued=()):
    """`continued` lists the episodes that start in the state at which the previous one stopped."""
    episode = np.repeat(np.arange(len(lengths)), lengths)
    resets = np.cumsum([index not in continued for index in range(len(lengths))])
    states = (np.arange(len(episode)) + 1000.0 * resets[episode])[:, None]
    ends, terminals = np.diff(episode, append=-1) != 0, np.array(terminated, bool)[episode]
    return poisonkit.Dataset.from_arrays(
        observations=states,
        actions=states,
        rewards=np.array(rewards, float)[episode],
        next_observations=states + 1,
        terminals=ends & terminals,
        timeouts=ends & ~terminals,
    )


def test_a_negated_zero_reward_is_not_a_change():
    result = poisonkit.generate(ARRAYS | {"rewards": SPARSE_REWARDS}, method="pgd", fields="rewards")
    expected = result.truth.chosen & (SPARSE_REWARDS == 1)
    assert np.array_equal(result.truth.touched, expected)
    assert np.array_equal(np.signbit(result.dataset.rewards), expected)
    assert result.summary["rows_touched"] == expected.sum() > 0


def test_relabel_draws_from_the_best_tenth_of_sparse_rewards():
    result = poisonkit.generate(ARRAYS | {"rewards": SPARSE_REWARDS}, method="relabel", rate=1)
    assert result.dataset.rewards.mean() == pytest.approx(25 / 100, abs=0.04)


def test_smoothing_keeps_the_mean_of_relabelled_rewards_and_correlates_them():
    plain, smoothed = (
        poisonkit.generate(ARRAYS, method="relabel", rate=1, settings={"smoothing": window}).dataset.rewards
        for window in (1, 4)
    )
    assert smoothed.mean() == pytest.approx(plain.mean(), rel=0.01)
    # Adjacent averages share three of their four draws.
    correlations = [np.corrcoef(rewards[1:], rewards[:-1])[0, 1] for rewards in (plain, smoothed)]
    assert correlations == pytest.approx([0, 0.75], abs=0.1)


def test_constant_rewards_are_replaced():
    arrays = ARRAYS | {"rewards": np.ones(1000, np.float32)}
    flipped = poisonkit.generate(arrays, method="pgd", fields="rewards")
    assert np.array_equal(flipped.dataset.rewards, np.where(flipped.truth.chosen, -1, 1))
    drawn = poisonkit.generate(arrays, method="random", fields="rewards", units="raw")
    assert flipped.summary["rows_touched"] == drawn.summary["rows_touched"] == 300
    with pytest.raises(poisonkit.PoisonkitError, match="reward_units=raw"):
        poisonkit.generate(arrays, method="random", fields="rewards")


@pytest.mark.parametrize(("scale", "offset"), [(1e-3, 0), (1e4, 0), (1, 500)])
def test_random_rewards_follow_the_units_of_the_data(scale, offset):
    rewards = ARRAYS["rewards"].astype(float) * scale + offset
    result = poisonkit.generate(ARRAYS | {"rewards": rewards}, method="random", fields="rewards", rate=1, budget=0.5)
    standardised = (result.dataset.rewards - rewards.mean()) / rewards.std()
    assert (standardised.min(), standardised.max()) == pytest.approx((-15, 15), rel=0.02)


def test_reward_units_leave_the_other_fields_in_standard_deviations():
    options = {"method": "random", "fields": "observations,rewards"}
    mixed = poisonkit.generate(ARRAYS, **options, settings={"reward_units": "raw"}).dataset
    assert np.array_equal(mixed.observations, poisonkit.generate(ARRAYS, **options).dataset.observations)
    assert np.array_equal(mixed.rewards, poisonkit.generate(ARRAYS, **options, units="raw").dataset.rewards)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"rate": 0}, "chooses none"),
        ({}, {"rate": 1e-4}, "chooses none"),
        ({}, {"budget": 0}, "budget is 0"),
        ({}, {"total_energy": 0}, "budget is 0"),
        ({}, {"method": "random", "budget": 1e-20}, "after rounding"),
        ({"actions": np.ones((1000, 2))}, {"fields": "actions"}, "constant"),
        ({"actions": np.ones((1000, 2))}, {"method": "random", "fields": "observations,actions"}, "of actions"),
        ({"rewards": np.ones(1000)}, {"method": "relabel"}, "constant"),
        ({"rewards": np.zeros(1000)}, {"method": "pgd", "fields": "rewards"}, "constant"),
    ],
)
def test_an_attack_that_changes_nothing_is_an_error(tmp_path, monkeypatch, changes, options, message):
    monkeypatch.setattr("poisonkit.attacks.critics.train_critic", lambda *_: pytest.fail("a critic was trained"))
    with pytest.raises(poisonkit.PoisonkitError, match=message) as refusal:
        poisonkit.generate(ARRAYS | changes, **options, out=tmp_path / "out.npz")
    assert isinstance(refusal.value, NoChangeError) == (options.get("fields") != "observations,actions")
    assert not list(tmp_path.iterdir())


def test_an_unchanged_field_of_a_joint_attack_is_named(caplog):
    poisonkit.generate(ARRAYS | {"actions": np.ones((1000, 2))}, method="random-noise")
    assert "changed no value of actions" in caplog.text


def test_relabel_does_not_take_fragments_of_good_episodes_for_the_worst():
    # Whole episodes of 20, 4 and 12 steps; then one of 20 steps, cut by a timeout after 2; then one cut after 19.
    data = make_episodes([3, 2, 3, 3, 3, 3, 3], [20, 4, 12, 2, 18, 19, 1], [0, 1, 1, 0, 1, 0, 1], continued=(4, 6))
    np.testing.assert_allclose(estimate_full_returns(data), [60, 8, 36, 3 * 12, 3 * 20, 3 * 20, 3 * 12])
    chosen = poisonkit.generate(data, method="relabel", rate=4 / 76).truth.chosen
    assert np.flatnonzero(chosen).tolist() == [20, 21, 22, 23]


def test_episodes_that_never_terminate_are_ranked_by_mean_reward():
    data = make_episodes([-1, -5, -2], [10, 2, 5], [0, 0, 0])
    np.testing.assert_allclose(estimate_full_returns(data), [-10, -50, -20])


@pytest.mark.parametrize("field", ["observations", "next_observations"])
@pytest.mark.parametrize("float32_field", ["observations", "next_observations"])
def test_a_state_changes_in_both_fields_when_their_dtypes_differ(field, float32_field):
    arrays = make_toy_arrays(200, dtype=np.float64)
    for name in ("observations", "next_observations"):
        arrays[name][:, 0] = 0.1
    source = poisonkit.load(arrays | {float32_field: arrays[float32_field].astype(np.float32)})
    result = poisonkit.generate(source, method="random", fields=field)
    assert np.array_equal(result.truth.touched, poisonkit.generate(arrays, method="random", fields=field).truth.touched)
    assert np.array_equal(result.dataset.linked, source.linked)
    for name in ("observations", "next_observations"):
        assert np.array_equal(getattr(result.dataset, name)[:, 0], getattr(source, name)[:, 0])
