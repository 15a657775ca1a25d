"""`baffle` and `advantage` with discrete actions, and with critics other than IQL's."""

import numpy as np
import pytest
import torch
from small_runs import make_small_settings

import poisonkit


@pytest.fixture(scope="module")
def discrete_data(data):
    indices = np.digitize(data.actions[:, :1], [-0.3, 0.3]).astype(np.float32)
    return data.replace(actions=indices).with_categories(range(3))


@pytest.fixture(scope="module")
def discrete_critic(discrete_data):
    return poisonkit.pretrain(discrete_data, steps=30, settings=make_small_settings("iql"), device="cpu")


@pytest.mark.parametrize("method", ["baffle", "advantage"])
def test_a_discrete_action_becomes_the_one_with_the_lowest_q(discrete_data, discrete_critic, method):
    result = poisonkit.generate(discrete_data, method=method, rate=0.2, critic=discrete_critic)
    rows = result.truth.chosen
    states, logged = torch.tensor(discrete_data.observations[rows]), discrete_data.actions[rows, 0].astype(int)
    q = np.column_stack([discrete_critic.compute_q(states, torch.full((len(states), 1), a)) for a in (0.0, 1.0, 2.0)])
    if method == "advantage":  # it always flips the action
        q[np.arange(len(q)), logged] = np.inf
    assert np.array_equal(result.dataset.actions[rows, 0], q.argmin(axis=1))


def test_settings_for_continuous_actions_are_refused_on_discrete_ones(discrete_data):
    with pytest.raises(poisonkit.PoisonkitError, match="are discrete"):
        poisonkit.generate(discrete_data, method="advantage", settings={"direction": "matching"})


@pytest.mark.parametrize("algo", ["cql", "rebrac", "bcq"])
def test_baffle_needs_a_critic_whose_actor_selects_the_action(data, algo):
    critic = poisonkit.pretrain(data, algo=algo, steps=3, settings=make_small_settings(algo), device="cpu")
    options = {"method": "baffle", "critic": critic, "settings": {"weak_agent_steps": 30}}
    if algo == "bcq":
        with pytest.raises(poisonkit.PoisonkitError, match="expected the actor alone"):
            poisonkit.generate(data, **options)
        return
    critic_hash, result = critic.content_hash, poisonkit.generate(data, **options)
    rows = result.truth.chosen
    states = torch.tensor(data.observations[rows])
    weak_q = critic.compute_q(states, torch.tensor(result.dataset.actions[rows]))
    assert weak_q.mean() < critic.compute_q(states, critic.compute_actions(states)).mean()
    assert critic.content_hash == critic_hash
