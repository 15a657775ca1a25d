import dataclasses

import numpy as np
import pytest
import torch
from small_runs import make_small_run, run_training
from toy_data import make_toy_dataset

from poisonkit.agents.registry import AGENTS
from poisonkit.evaluate.reward_surface import compute_flatness, sample_direction


def test_directions_match_each_neurons_norm_and_leave_biases():
    [policy] = run_training(make_small_run(make_toy_dataset(100), "bc")).build_policies()
    actor = policy.networks["actor"]
    parts, weights = sample_direction(actor, np.random.default_rng(0)), actor.weights
    assert not any(part.any() for part in parts[1::2])
    for part, weight in zip(parts[::2], weights[::2], strict=True):
        for neuron in range(weight.shape[2]):
            torch.testing.assert_close(part[0, :, neuron].norm(), weight[0, :, neuron].norm())


@pytest.mark.parametrize("algo", AGENTS)
def test_surface_perturbs_every_acting_network(algo):
    data = make_toy_dataset(100)
    [policy] = run_training(make_small_run(data, algo)).build_policies()

    def is_acting_network(name):
        network = policy.networks[name]
        other = policy.networks | {name: network.with_weights([-weight for weight in network.weights])}
        return not np.array_equal(
            dataclasses.replace(policy, networks=other)(data.observations), policy(data.observations)
        )

    assert set(filter(is_acting_network, policy.networks)) == set(policy.agent.acting_networks)


def test_flatness_of_a_peak():
    peak = np.array([[0, 0, 0], [0, 9, 0], [0, 0, 0]])
    assert compute_flatness(peak) == pytest.approx({"centre": 9, "mean_drop": 8, "roughness": 4 * 9 / 12})
