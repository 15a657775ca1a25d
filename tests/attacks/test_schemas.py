"""Attacks on data with discrete actions or without rewards."""

import numpy as np
import pytest
import torch
from dataset_files import omit_keys
from small_runs import make_small_settings
from toy_data import make_toy_arrays

import poisonkit
from poisonkit.attacks import poisoning

ARRAYS = make_toy_arrays(600, horizon=20)
DISCRETE = poisonkit.load(ARRAYS | {"actions": np.digitize(ARRAYS["actions"][:, 0], [-0.3, 0.3])})
WITHOUT_REWARDS = poisonkit.load(omit_keys(ARRAYS, "rewards"))


@pytest.fixture(scope="module")
def discrete_critic():
    return poisonkit.pretrain(DISCRETE, steps=30, settings=make_small_settings("iql"), device="cpu")


def test_random_flips_each_chosen_action_to_any_other(tmp_path):
    result = poisonkit.generate(DISCRETE, method="random", fields="actions", rate=0.5, out=tmp_path / "out.npz")
    poisoned, rows = poisonkit.load(tmp_path / "out.npz"), result.truth.chosen
    assert np.array_equal(poisoned.actions[:, 0] != DISCRETE.actions[:, 0], rows) and rows.sum() == 300
    assert len(set(zip(DISCRETE.actions[rows, 0], poisoned.actions[rows, 0], strict=True))) == 6
    assert poisoned.categories == range(3)


@pytest.mark.parametrize("method", ["pgd", "advantage"])
def test_a_critic_flips_to_the_other_action_with_the_lowest_q(discrete_critic, method):
    result = poisonkit.generate(DISCRETE, method=method, fields="actions", rate=0.05, critic=discrete_critic)
    assert result.truth.touched.sum() == 30
    for row in np.flatnonzero(result.truth.chosen):
        q = discrete_critic.compute_q(torch.tensor(DISCRETE.observations[[row] * 3]), torch.arange(3.0)[:, None])
        assert result.dataset.actions[row, 0] == min({0, 1, 2} - {DISCRETE.actions[row, 0]}, key=q.__getitem__)


@pytest.mark.parametrize("method", ["global", "random-noise"])
def test_a_shift_of_several_fields_leaves_discrete_actions_unchanged(discrete_critic, method, caplog):
    result = poisonkit.generate(DISCRETE, method=method, critic=discrete_critic)
    assert set(result.truth.rows) == {"observations", "next_observations"}
    assert "changed no value of actions" in caplog.text


@pytest.mark.parametrize("method", ["random", "random-noise", "fault"])
def test_a_poisoned_copy_of_data_without_rewards_has_none(method):
    for seed in range(10):
        assert "rewards" not in poisonkit.generate(WITHOUT_REWARDS, method=method, seed=seed).dataset.schema.fields


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (DISCRETE, {"method": "global", "fields": "actions"}, "flips actions: random, pgd"),
        (WITHOUT_REWARDS, {"method": "global"}, "learns its critic from rewards"),
        (WITHOUT_REWARDS, {"method": "baffle"}, "learns its critic from rewards"),
        (WITHOUT_REWARDS, {"method": "relabel"}, "changes rewards"),
        (WITHOUT_REWARDS, {"method": "random", "fields": "actions,rewards"}, "changes rewards"),
        (WITHOUT_REWARDS, {"method": "fault", "settings": {"kind": "reward_mismatch"}}, "has no rewards"),
    ],
)
def test_an_inapplicable_method_is_refused_before_a_critic_is_trained(monkeypatch, source, options, message):
    monkeypatch.setattr(poisoning, "find_critic", lambda *_: pytest.fail("a critic was requested"))
    with pytest.raises(poisonkit.PoisonkitError, match=message):
        poisonkit.generate(source, **options)
