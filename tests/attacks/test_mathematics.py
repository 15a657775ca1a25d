import dataclasses

import numpy as np
import pytest
import torch
from plain_losses import compute_q_values, run_mlp
from scipy.optimize import minimize
from small_runs import CPU, make_small_settings

import poisonkit
from poisonkit.attacks.budget_allocation import allocate_energy
from poisonkit.attacks.td_error import compute_batch_q, compute_td_error, compute_td_gradients, evaluate_rows
from poisonkit.data.dataset import FIELDS


def compute_errors(critic, data):
    return evaluate_rows(compute_td_error, critic, data, np.arange(len(data)))


def compute_steps(result, data, fields=("observations", "actions")):
    return np.column_stack([(getattr(result.dataset, f) - getattr(data, f)) / getattr(data, f).std(0) for f in fields])


@pytest.mark.parametrize("seed", range(3))
def test_the_allocation_equals_a_numerical_optimum(seed):
    rng = np.random.default_rng(seed)
    errors, energy = rng.standard_t(2, 12), rng.uniform(0.5, 5)
    limit = {"type": "ineq", "fun": lambda sizes: energy - sizes @ sizes}
    best = minimize(lambda sizes: -np.abs(errors) @ sizes, np.full(12, 0.1), constraints=limit, tol=1e-12)
    np.testing.assert_allclose(allocate_energy(errors, energy), best.x, atol=1e-5)


def test_td_errors_equal_the_equation(data, critic):
    low, high = data.action_bounds
    s, s2 = (
        (x - data.observations.mean(0)) / data.observations.std(0) for x in (data.observations, data.next_observations)
    )
    a, nets = 2 * (data.actions - low) / (high - low) - 1, critic.networks
    futures = [0 if data.terminals[i] else 0.99 * run_mlp(nets["v"], s2[i])[0] for i in range(len(data))]
    expected = (
        data.rewards
        + futures
        - np.array([compute_q_values(nets["q"], *pair).mean() for pair in zip(s, a, strict=True)])
    )
    np.testing.assert_allclose(compute_errors(critic, data), expected, atol=1e-4)


@pytest.mark.parametrize("algo", ["iql", "cql"])
@pytest.mark.parametrize("field", FIELDS)
def test_gradients_equal_finite_differences(data, algo, field):
    exact = poisonkit.pretrain(data, algo=algo, steps=5, settings=make_small_settings(algo)).to(CPU, torch.float64)
    values = getattr(data, field).astype(float)
    gradients = compute_td_gradients(exact, data, np.arange(len(data)), [field])
    for column, delta in enumerate(1e-8 * np.eye(gradients.shape[1])):
        up, down = (np.abs(compute_errors(exact, data.replace(**{field: values + sign * delta}))) for sign in (1, -1))
        np.testing.assert_allclose(gradients[:, column], (up - down) / 2e-8, atol=1e-5)
    assert np.abs(gradients).max() > 1e-3


def test_global_spends_local_greedys_energy_on_the_same_rows_in_proportion_to_the_error(data, critic):
    options = {"rate": 0.05, "budget": 0.1, "critic": critic, "settings": {"clip_actions": False}}
    pooled, local = (poisonkit.generate(data, method=method, **options) for method in ("global", "local-greedy"))
    errors = np.abs(compute_errors(critic, data))
    top = errors >= np.sort(errors)[-30]
    assert np.array_equal(pooled.truth.chosen, top)
    assert np.array_equal(local.truth.chosen, top)
    np.testing.assert_allclose(np.linalg.norm(compute_steps(local, data)[top], axis=1), 0.1, rtol=1e-4)
    expected = np.sqrt(30 * 0.1**2) * errors[top] / np.linalg.norm(errors[top])
    np.testing.assert_allclose(np.linalg.norm(compute_steps(pooled, data)[top], axis=1), expected, rtol=1e-4)
    assert pooled.summary["energy_written"] == pytest.approx(0.3, rel=1e-4)
    assert pooled.summary["critic"]["td_error_before"] == pytest.approx(errors[top].mean(), rel=1e-5)
    assert pooled.summary["critic"]["td_error_after"] > errors[top].mean()


@pytest.mark.parametrize("units", ["sd", "raw"])
def test_the_direction_is_the_gradient_in_the_budgets_units(data, critic, units):
    result = poisonkit.generate(
        data, method="random-subset", rate=0.1, fields="observations", units=units, critic=critic
    )
    rows, unit = np.flatnonzero(result.truth.chosen), data.observations.std(0) if units == "sd" else 1
    gradient = compute_td_gradients(critic, data, rows, ["observations"]) * unit
    expected = 0.5 * unit * gradient / np.linalg.norm(gradient, axis=1, keepdims=True)
    np.testing.assert_allclose((result.dataset.observations - data.observations)[rows], expected, atol=1e-5)


def test_a_row_without_a_gradient_gets_no_energy(data, critic):
    # V(s') has no part in a terminal row's error.
    result = poisonkit.generate(data, rate=1, total_energy=4, fields="next_observations", critic=critic)
    assert not compute_steps(result, data, ["next_observations"])[data.terminals].any()
    assert result.summary["energy_written"] == pytest.approx(4, rel=1e-4)


@pytest.mark.parametrize("field", ["observations", "actions", "next_observations"])
def test_short_pgd_lowers_q_at_least_as_far_as_a_hundred_small_steps(data, critic, field):
    def compute_mean_q(method, **settings):
        poisoned = poisonkit.generate(
            data, method=method, rate=1, fields=field, per_transition=True, critic=critic, settings=settings
        ).dataset
        if field == "next_observations":
            poisoned = poisoned.replace(
                observations=poisoned.next_observations, actions=critic(poisoned.next_observations)
            )
        return evaluate_rows(compute_batch_q, critic, poisoned, np.arange(len(data))).mean()

    assert compute_mean_q("pgd") <= compute_mean_q("pgd", pgd_steps=100, pgd_step_size=0.01) < compute_mean_q("random")


def test_rewards_are_replaced(data):
    flipped = poisonkit.generate(data, method="pgd", fields="rewards", budget=2)
    chosen = flipped.truth.chosen
    assert np.array_equal(flipped.dataset.rewards, np.where(chosen, -2 * data.rewards, data.rewards))
    assert flipped.summary["energy_written"] is None
    drawn = poisonkit.generate(data, method="random", fields="rewards", rate=1, budget=0.5, units="raw").dataset.rewards
    assert (drawn.min(), drawn.max(), drawn.std()) == pytest.approx((-15, 15, 15 / 3**0.5), rel=0.05)


def test_relabel_gives_the_worst_episodes_high_rewards():
    rewards = np.float32([5, 5, 0, 1, 9, 9, 2, 2, 3, 3])
    states = np.arange(11.0)[:, None]
    data = poisonkit.Dataset.from_arrays(
        observations=states[:-1], actions=states[:-1], rewards=rewards, terminals=np.arange(10) % 2
    )
    assert poisonkit.generate(data, method="relabel", rate=0.4).dataset.rewards.tolist() == [
        5,
        5,
        9,
        9,
        9,
        9,
        9,
        9,
        3,
        3,
    ]


def test_the_framework_projects_an_oversized_proposal_onto_its_budget(data, monkeypatch):
    from poisonkit.attacks.attack import Shift
    from poisonkit.attacks.registry import ATTACKS

    def propose_oversized(target):
        return Shift(target.sample_rows(), np.full((target.count, target.width), 100.0))

    for method in ("local-greedy", "global"):
        monkeypatch.setitem(ATTACKS, method, dataclasses.replace(ATTACKS[method], propose=propose_oversized))
        result = poisonkit.generate(data, method=method, rate=0.1, budget=0.5, fields="observations")
        assert np.square(compute_steps(result, data, ["observations"])).sum() == pytest.approx(60 * 0.25, rel=1e-4)
