"""`normalise_rewards` and `reward_offset`, against runs on rewards that the test transforms itself."""

import numpy as np
import pytest
import torch
from small_runs import create_training, flatten_weights, make_small_run, run_training
from toy_data import make_toy_dataset

from poisonkit import PoisonkitError, load_policy
from poisonkit.attacks.td_error import compute_td_error, evaluate_rows


def compute_factor(data):
    episodes = np.split(data.rewards.astype(float), np.flatnonzero(data.episode_ends)[:-1] + 1)
    returns = [rewards.sum() for rewards in episodes]
    return 1000 / (max(returns) - min(returns))


@pytest.mark.parametrize("algo", ["iql", "td3bc"])
def test_each_member_learns_from_its_own_transformed_rewards_and_reports_raw_units(algo, tmp_path):
    first = make_toy_dataset(200)
    datasets = first, first.replace(rewards=np.where(np.arange(200) < 20, 30, first.rewards))
    settings = {"normalise_rewards": True, "reward_offset": -1, "reward_scale": 0.5}
    training = run_training(*(make_small_run(data, algo, **settings) for data in datasets))
    for member, data in enumerate(datasets):
        factor, rows = 0.5 * compute_factor(data), np.arange(len(data))
        transformed = data.replace(rewards=(data.rewards - 1) * factor)
        plain = run_training(make_small_run(transformed, algo))
        torch.testing.assert_close(flatten_weights(training, member), flatten_weights(plain), atol=2e-5, rtol=0)
        training.build_policies()[member].save(tmp_path / "policy.safetensors")
        policy, [plain_policy] = load_policy(tmp_path / "policy.safetensors"), plain.build_policies()
        states = torch.from_numpy(data.observations)
        torch.testing.assert_close(
            policy.compute_value(states) * factor, plain_policy.compute_value(states), atol=1e-4, rtol=0
        )
        expected = evaluate_rows(compute_td_error, plain_policy, transformed, rows)
        np.testing.assert_allclose(evaluate_rows(compute_td_error, policy, data, rows) * factor, expected, atol=1e-3)


def test_normalise_rewards_rejects_equal_episode_returns():
    data = make_toy_dataset(200, terminal_rate=0)
    with pytest.raises(PoisonkitError, match="every episode of toy returns 50"):
        create_training(make_small_run(data.replace(rewards=np.ones(200)), normalise_rewards=True))
