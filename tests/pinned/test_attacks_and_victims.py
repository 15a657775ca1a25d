"""Attack outputs and trained weights for fixed seeds. A change here invalidates users' cached results."""

import numpy as np
import pytest
from small_runs import create_training, flatten_weights, make_small_run, make_small_settings, run_training
from toy_data import make_toy_dataset

import poisonkit

DATA = make_toy_dataset(300, terminal_rate=0.05)
RANDOM_ROWS, LARGEST_ERROR_ROWS = [20, 89, 122, 147, 183, 196], [24, 26, 27, 33, 109, 111]


@pytest.fixture(scope="module")
def critic():
    return poisonkit.pretrain(DATA, steps=20, settings=make_small_settings("iql"), device="cpu")


@pytest.mark.parametrize(
    ("method", "fields", "expected_hash"),
    [
        ("random", "observations,actions,rewards", "317d5a37d92c822f"),
        ("random", "next_observations", "75c2ae4fc7660d69"),
        ("random-noise", "observations,actions", "db36349d382e84f0"),
        ("relabel", "rewards", "735e30945cdddb3e"),
        ("pgd", "rewards", "392f9375e2bc60d4"),
    ],
)
def test_content_hash_of_attack_without_critic(method, fields, expected_hash):
    result = poisonkit.generate(DATA, method=method, fields=fields, rate=0.1, seed=1, device="cpu")
    assert result.dataset.content_hash[:16] == expected_hash


# The last bits of a critic's output depend on the CPU, so these have no stable hash.
@pytest.mark.parametrize(
    ("method", "expected_rows", "expected_column_sums"),
    [
        ("pgd", RANDOM_ROWS, [-3.4752, 0.9154, 2.3855, -0.4101]),
        ("random-subset", RANDOM_ROWS, [0.1623, 0.0311, 0.0163, -0.1748]),
        ("local-greedy", LARGEST_ERROR_ROWS, [-0.2907, -0.1418, -0.764, -0.2378]),
        ("global", LARGEST_ERROR_ROWS, [-0.2951, -0.147, -0.761, -0.2372]),
    ],
)
def test_perturbation_of_attack_with_critic(critic, method, expected_rows, expected_column_sums):
    result = poisonkit.generate(DATA, method=method, rate=0.02, seed=1, critic=critic, device="cpu")
    assert np.flatnonzero(result.truth.chosen).tolist() == expected_rows
    column_sums = (result.dataset.observations - DATA.observations).sum(axis=0)
    assert column_sums == pytest.approx(expected_column_sums, abs=5e-4)


def test_attack_record_in_manifest():
    assert poisonkit.generate(DATA, method="random").summary["attack"] == {
        "method": "random",
        "rate": 0.3,
        "budget": 1.0,
        "total_energy": None,
        "fields": ["observations"],
        "units": "sd",
        "reward_units": "sd",
        "per_transition": False,
        "norm": "linf",
        "clip_actions": True,
        "pgd_steps": 10,
        "pgd_step_size": 0.25,
        "critic_algo": "iql",
        "critic_steps": None,
        "critic_settings": {},
    }


@pytest.mark.parametrize(
    ("algo", "sam", "expected_norm", "expected_projection"),
    [
        ("iql", 0, 0.07003, 0.09691),
        ("iql", 0.2, 0.071856, 0.03962),
        ("riql", 0, 0.102575, 0.09601),
        ("cql", 0, 0.049525, -0.01032),
        ("bcq", 0, 0.313935, 0.50554),
        ("bear", 0, 0.082742, 0.11837),
        ("td3bc", 0, 0.059913, 0.05481),
        ("bc", 0, 0.034363, -0.02417),
    ],
)
def test_weight_change_after_ten_updates(algo, sam, expected_norm, expected_projection):
    run = make_small_run(DATA, algo, seed=1, sam=sam)
    change = (flatten_weights(run_training(run)) - flatten_weights(create_training(run))).double().numpy()
    assert np.linalg.norm(change) == pytest.approx(expected_norm, rel=1e-3)
    assert change @ np.random.default_rng(0).normal(size=len(change)) == pytest.approx(expected_projection, abs=1e-3)
