import dataclasses

import numpy as np
import pytest
import torch
from small_runs import make_small_settings

import poisonkit
from poisonkit.attacks.advantage import compute_matching_gradients


def test_the_actions_with_the_largest_advantage_move_down_q_by_the_whole_budget(data, critic):
    result = poisonkit.generate(data, method="advantage", rate=0.1, budget=0.2, critic=critic)
    states, rows = torch.tensor(data.observations), result.truth.chosen
    true_q, new_q = (critic.compute_q(states, torch.tensor(each.actions)).numpy() for each in (data, result.dataset))
    advantages = true_q - critic.compute_value(states).numpy()
    assert advantages[rows].min() >= advantages[~rows].max()
    assert (new_q < true_q)[rows].all()
    lengths = np.linalg.norm((result.dataset.actions - data.actions)[rows] / data.actions.std(axis=0), axis=1)
    np.testing.assert_allclose(lengths, 0.2, rtol=0.01)


def test_matching_gradients_equal_finite_differences_through_an_imitation_step(data, critic):
    critic, states = critic.to(torch.device("cpu"), torch.float64), torch.tensor(data.observations).double()
    actor, row, learning_rate = critic.networks["actor"], 7, 1e-6

    def create_policy(weights):
        return dataclasses.replace(critic, networks={**critic.networks, "actor": actor.with_weights(weights)})

    def compute_objective_after_step(change):
        weights = [weight.clone().requires_grad_() for weight in actor.weights]
        error = create_policy(weights).compute_actions(states[[row]]) - torch.tensor(data.actions[row] + change)
        gradients = torch.autograd.grad((error / critic.scaling["action_scale"]).square().sum() / 2, weights)
        policy = create_policy([w - learning_rate * g for w, g in zip(weights, gradients, strict=True)])
        return policy.compute_q(states, policy.compute_actions(states)).mean().item()

    expected = [(compute_objective_after_step(e) - compute_objective_after_step(-e)) / 2e-6 for e in np.eye(2)]
    np.testing.assert_allclose(compute_matching_gradients(critic, data, np.array([row]))[0], expected, rtol=1e-2)


def test_a_weighted_allocation_over_surrogates_keeps_the_pooled_budget(data):
    settings = {"critic_steps": 20, "critic_settings": make_small_settings("iql"), "direction": "matching"}
    single, pair = (
        poisonkit.generate(
            data,
            method="advantage",
            rate=0.1,
            budget=0.1,
            settings=settings | {"allocation": "weighted", "surrogates": count},
        )
        for count in (1, 2)
    )
    assert single.dataset.content_hash != pair.dataset.content_hash
    assert pair.summary["energy_written"] == pytest.approx(60 * 0.1**2, rel=0.05)
    assert pair.summary["sizes"]["largest"] > 0.1 > pair.summary["sizes"]["smallest"]
