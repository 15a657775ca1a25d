"""The learned models, and what the detectors of perturbations do with them."""

import numpy as np
import torch
from audit_cases import make_case
from toy_data import make_toy_arrays

import poisonkit
from poisonkit.audit.detector import ModelConfig
from poisonkit.audit.models.features import fit_features
from poisonkit.audit.models.transition import fit_dynamics

ROW_COUNT = 1500


def simulate_rotor(actions, applied_actions):
    """A wrapped angle and its speed, without rewards."""
    states = [np.zeros(2)]
    for action in applied_actions:
        speed = 0.8 * states[-1][1] + 0.2 * action + 0.05
        states.append(np.array([(states[-1][0] + speed) % (2 * np.pi), speed]))
    states, flags = np.array(states), np.zeros(len(actions), bool)
    return dict(observations=states[:-1], actions=actions[:, None], next_observations=states[1:], terminals=flags)


def test_the_jacobians_match_finite_differences_across_a_wrapped_angle():
    actions = np.random.default_rng(0).uniform(-1, 1, ROW_COUNT)
    case = make_case(simulate_rotor(actions, np.sin(2 * actions)), effort=ModelConfig(steps=30, width=16))
    model, rows, step = case.fitted(fit_dynamics), np.arange(100), 0.02
    assert model.features.periodic_columns.tolist() == [0]
    batch = model.features.build_batch(case.data, rows)
    scales = model.compute_errors(batch, rows)[1]
    for field, jacobian in model.linearize_errors(batch, rows)[1].items():
        for column, offset in enumerate(step * torch.eye(jacobian.shape[2])):
            above, below = (model.compute_errors(batch | {field: batch[field] + x}, rows)[0] for x in (offset, -offset))
            expected = (above - below) / (2 * step * scales)
            assert (jacobian[..., column] - expected).norm() < 0.02 * expected.norm() + 0.5


def test_flipped_discrete_actions_are_restored(suite):
    rng = np.random.default_rng(0)
    actions, is_flipped = rng.integers(3, size=ROW_COUNT), rng.random(ROW_COUNT) < 0.03
    logged = (actions + is_flipped * rng.integers(1, 3, ROW_COUNT)) % 3
    result = poisonkit.clean(simulate_rotor(logged, actions - 1), suite=suite)
    assert result.kept.mean() > 0.995
    assert np.array_equal(result.dataset.actions[:, 0], actions[result.kept])


def test_lost_commands_are_a_warning(suite):
    rng = np.random.default_rng(0)
    actions = rng.uniform(-1, 1, ROW_COUNT)
    audit = poisonkit.audit(simulate_rotor(actions, actions * (rng.random(ROW_COUNT) > 0.1)), suite=suite)
    assert [(each["severity"], each["field"]) for each in audit.summary["findings"]] == [("warning", "actions")]


def test_imputation_keeps_true_columns_and_a_true_state_between_two_changed_ones(suite):
    source, rows = make_toy_arrays(ROW_COUNT, 6, terminal_rate=0), np.arange(10, ROW_COUNT, 50)
    arrays, rows = {key: values.copy() for key, values in source.items()}, np.append(rows, rows + 2)
    arrays["observations"][rows, 1] += 1
    arrays["next_observations"][rows - 1, 1] += 1
    result = poisonkit.clean(arrays, suite=suite)
    assert result.kept.mean() > 0.99
    errors = np.abs(result.dataset.observations - source["observations"][result.kept])
    assert errors.max() < 0.1
    assert not errors[~np.isin(np.flatnonzero(result.kept), rows)].any()
    assert np.mean(np.delete(errors, 1, axis=1) > 0) < 0.005


def test_wide_observations_are_projected_and_a_changed_state_still_stands_out():
    arrays = make_toy_arrays(400, 300, terminal_rate=0)
    arrays["next_observations"][49] += 0.5 * np.random.default_rng(0).normal(size=300).astype(np.float32)
    case = make_case(arrays, effort=ModelConfig(steps=20, width=16))
    assert case.fitted(fit_features).states.projection.shape == (300, 48)
    scores = case.fitted(fit_dynamics).compute_residuals(case.data).scores
    # A reset draws all 300 columns, so an episode's first states lie outside the projection too.
    assert np.argmax(np.where(case.data.episodes.row_steps >= 25, scores, 0)) == 49
