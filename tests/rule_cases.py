"""A small simulated system, edits to its arrays, and a call of the rule detectors."""

from functools import cache

import numpy as np

from poisonkit.audit.detector import Case
from poisonkit.audit.findings import Finding
from poisonkit.audit.rules.pipeline import apply_rules
from poisonkit.audit.transitions import Transitions
from poisonkit.data.dataset import Dataset

EPISODE_LENGTH = 100


def simulate_carts(episode_count=20, seed=0, *, held_rows=(), wall=np.inf, action_scales=1.0):
    """Two carts with the state (x, y, x velocity, y velocity). The first one bounces off walls at +-`wall`."""
    arrays = _simulate_carts(episode_count, seed, tuple(held_rows), wall, tuple(np.ravel(action_scales)))
    return {key: values.copy() for key, values in arrays.items()}


@cache
def _simulate_carts(episode_count, seed, held_rows, wall, action_scales):
    rng, scales = np.random.default_rng(seed), np.resize(action_scales, (episode_count, 1))
    is_held = np.isin(np.arange(episode_count * EPISODE_LENGTH), held_rows).reshape(episode_count, -1)
    states, actions = [rng.uniform(-1, 1, (episode_count, 4)) * scales.min()], [np.zeros((episode_count, 2))]
    for step in range(EPISODE_LENGTH):
        action = (0.7 * actions[-1] + 0.4 * scales * rng.normal(size=(episode_count, 2))).clip(-1, 1)
        actions.append(np.where(is_held[:, step, None], actions[-1], action))
        noise = 0.01 * scales * rng.normal(size=(episode_count, 2))
        velocities = 0.95 * states[-1][:, 2:] + 0.2 * actions[-1] + noise
        positions = states[-1][:, :2] + 0.1 * velocities
        velocities[np.abs(positions[:, 0]) > wall, 0] *= -1
        positions[:, 0] = positions[:, 0].clip(-wall, wall)
        states.append(np.hstack([positions, velocities]))
    states, actions = np.stack(states, axis=1), np.stack(actions[1:], axis=1)
    timeouts = np.arange(episode_count * EPISODE_LENGTH) % EPISODE_LENGTH == EPISODE_LENGTH - 1
    return {
        "observations": states[:, :-1].reshape(-1, 4),
        "actions": actions.reshape(-1, 2),
        "rewards": -np.abs(states[:, 1:, 2:]).sum(axis=2).ravel(),
        "next_observations": states[:, 1:].reshape(-1, 4),
        "terminals": np.zeros_like(timeouts),
        "timeouts": timeouts,
    }


def set_states(arrays, rows, columns, values):
    """Change the observations of `rows`, and their copies in the previous rows."""
    rows = np.asarray(rows)
    arrays["observations"][np.ix_(rows, columns)] = values
    rows = rows[rows % EPISODE_LENGTH > 0]
    arrays["next_observations"][rows - 1] = arrays["observations"][rows]
    return arrays


def select_rows(arrays, rows, without=None):
    return {key: values[rows] for key, values in arrays.items() if key != without}


def create_case(arrays, timestamps=None):
    return Case(Transitions.from_dataset(Dataset.from_arrays(arrays).replace(timestamps=timestamps)))


def list_outcomes(arrays, timestamps=None):
    return [each for outcomes in create_case(arrays, timestamps).fitted(apply_rules).values() for each in outcomes]


def list_findings(arrays, severity="error", timestamps=None):
    return [
        each for each in list_outcomes(arrays, timestamps) if isinstance(each, Finding) and each.severity == severity
    ]


def find_single_error(arrays, kind, timestamps=None):
    findings = list_findings(arrays, timestamps=timestamps)
    assert [finding.kind for finding in findings] == [kind], [finding.message for finding in findings]
    return findings[0]
