import dataclasses

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from small_runs import CPU, create_training, make_small_run

from benchmarks.fitted_q import compute_rank_correlations
from poisonkit import Dataset
from poisonkit.engine.execution import Execution
from poisonkit.evaluate.base import EvaluationContext
from poisonkit.evaluate.fitted_q import FittedQConfig, FittedQEvaluator


def create_constant_policy(data, action):
    [policy] = create_training(make_small_run(data, "bc")).build_policies()
    weights = [torch.zeros_like(weight) for weight in policy.networks["actor"].weights]
    weights[-1] += np.arctanh(action)
    return dataclasses.replace(policy, networks={"actor": policy.networks["actor"].with_weights(weights)})


@pytest.mark.parametrize(("end_flag", "horizon"), [("terminals", 1 + 0.5 + 0.25), ("timeouts", 2)])
def test_constant_policies_get_their_discounted_values(end_flag, horizon):
    """The state cycles through 0, 1, 2, and the reward is 100 (2 + a) under uniformly random actions."""
    steps = np.arange(900) % 3
    actions = np.random.default_rng(0).permutation(np.linspace(-1, 1, 900))
    data = Dataset.from_arrays(
        {"terminals": steps < 0, "timeouts": steps < 0, end_flag: steps == 2},
        observations=steps[:, None] * 1.0,
        actions=actions[:, None],
        rewards=100 * (2 + actions),
        next_observations=(steps[:, None] + 1.0) % 3,
    )
    config = FittedQConfig(steps=500, batch_size=64, hidden=(32, 32), learning_rate=1e-2, gamma=0.5, polyak=0.1)
    policies = [create_constant_policy(data, action) for action in (-0.8, 0.0, 0.6)]
    metrics = FittedQEvaluator(data, config, CPU, Execution()).evaluate(policies, EvaluationContext(None, {}))
    assert [each["estimated_value"] for each in metrics] == pytest.approx(horizon * np.array([120, 200, 260]), rel=0.02)


def test_the_benchmarks_correlation_is_spearmans():
    pairs = np.random.default_rng(0).integers(5, size=(4, 12, 2))
    assert compute_rank_correlations(pairs) == pytest.approx([spearmanr(each).statistic for each in pairs])
